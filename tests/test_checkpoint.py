import collections
import copy
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from shardq import NF4Tensor, load_checkpoint, quantize_, save_checkpoint, to_nf4
from shardq.checkpoint import CheckpointError, fingerprint, folder, is_complete
from shardq.format import RowFormat
from shardq.kernels.reference import pack_rows
from shardq.tensor.nf4 import from_packed
from tests.fixtures.checkpoints import (
    STORED,
    STORED_WIDTHS,
    WIDTH,
    adamw,
    assert_same,
    build,
    is_base,
    scramble_adapters,
    snapshot,
    train,
)

ROOT = Path(__file__).parents[1]
FILES = [folder.MANIFEST, ".metadata", "values.pt", "__0_0.distcp"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "checkpoint"


def trained(seed=0):
    model = build(seed)
    optimizer = adamw(model)
    train(model, optimizer, range(2))
    return model, optimizer


def refused(path, model, optimizer=None, *, match):
    """Loading fails and changes nothing."""
    before = snapshot(model, optimizer)
    with pytest.raises(CheckpointError, match=match):
        load_checkpoint(path, model, optimizer)
    assert_same(snapshot(model, optimizer), before)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.AdamW(p, lr=0.01, amsgrad=True),
        lambda p: torch.optim.AdamW(p, lr=torch.tensor(0.01), foreach=False),
        lambda p: torch.optim.AdamW(p, lr=0.01, fused=True),
        lambda p: torch.optim.SGD(p, lr=0.1),
        lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
        lambda p: torch.optim.Adafactor(p),
        lambda p: torch.optim.NAdam(p),
    ],
    ids=["amsgrad", "tensor-lr", "fused", "sgd", "momentum", "adafactor", "nadam"],
)
def test_a_resumed_run_equals_an_unbroken_one(path, make, device):
    model, resumed = build(0).to(device), build(1).to(device)
    optimizer, fresh = (
        make([p for p in m.parameters() if p.requires_grad]) for m in (model, resumed)
    )
    train(model, optimizer, range(2), device)
    optimizer.param_groups[0]["lr"] *= 0.5
    save_checkpoint(path, model, optimizer)
    assert load_checkpoint(path, resumed, fresh) is None
    assert isinstance(resumed[0].base.weight, NF4Tensor)
    train(model, optimizer, range(2, 4), device)
    train(resumed, fresh, range(2, 4), device)
    assert_same(snapshot(resumed, fresh), snapshot(model, optimizer))


def test_an_optimizer_that_never_stepped_stays_that_way(path):
    model = build(0)
    optimizer = adamw(model)
    before = snapshot(model)
    save_checkpoint(path, model, optimizer)
    assert not optimizer.state
    used_model, used = trained(1)
    load_checkpoint(path, used_model, used)
    assert_same(snapshot(used_model, used), before)


def test_optimizer_state_follows_names_and_keeps_the_local_implementation(path):
    model = build(0)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    train(model, optimizer, range(2))
    optimizer.param_groups[0]["lr"] = np.cos(1.0)
    save_checkpoint(path, model, optimizer)
    other = build(1)
    backwards = torch.optim.AdamW(list(other.named_parameters())[::-1])
    load_checkpoint(path, other, backwards)
    assert_same(snapshot(other, backwards), snapshot(model, optimizer))
    group = backwards.param_groups[0]
    assert (group["lr"], group["fused"], group["param_names"][0]) == (
        np.cos(1),
        None,
        "1.up.weight",
    )


def test_an_optimizer_that_does_not_fit_is_refused(path):
    save_checkpoint(path, *trained())
    model = build(1)
    first, second = ([p for p in block.parameters() if p.requires_grad] for block in model)
    refused(path, model, torch.optim.SGD(first + second), match="AdamW, not of SGD")
    refused(path, model, torch.optim.AdamW(first), match=r"1\.down\.weight")
    refused(path, model, torch.optim.AdamW([{"params": first}, {"params": second}]), match="2 par")
    refused(path, model, adamw(build(2)), match="not in the model")
    load_checkpoint(path, model)
    save_checkpoint(path, model)
    refused(path, model, adamw(model), match="without an optimizer")


def test_extra_comes_back_exactly(path):
    model, optimizer = trained()
    plain = {
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5]).state_dict(),
        "random": random.Random(1).getstate(),
        "a.b": {1: (2**100, -0.1, None), (1, 2): [[], {}, {3}], "": b"\x00\xff"},
        "a": {"b": collections.OrderedDict(x=float("inf"), y="é")},
    }
    tensors = [torch.get_rng_state(), {"x": torch.randn(0, 3), "y": torch.randn(3).bfloat16()}]
    save_checkpoint(path, model, extra=(plain, tensors))
    loaded = load_checkpoint(path, model)
    assert isinstance(loaded, tuple) and loaded[0] == plain
    assert_same(loaded[1], tensors)


@pytest.mark.parametrize("value", [Path("x"), np.arange(2), lambda: 0], ids=["path", "array", "fn"])
def test_extra_that_could_not_be_loaded_is_refused_when_saving(path, value):
    with pytest.raises(CheckpointError, match=r"extra\['data'\]\[1\] is a "):
        save_checkpoint(path, build(0), extra={"step": 1, "data": [0, value]})
    assert not path.exists()


@pytest.mark.parametrize("wrapped_side", ["save", "load"])
def test_wrappers_do_not_change_the_keys(path, wrapped_side):
    (model, optimizer), (other, other_optimizer) = trained(0), trained(1)

    def wrap(model, side):
        if side != wrapped_side:
            return model
        return torch.compile(nn.Sequential(checkpoint_wrapper(model[0]), torch.compile(model[1])))

    save_checkpoint(path, wrap(model, "save"), optimizer)
    load_checkpoint(path, wrap(other, "load"), other_optimizer)
    assert_same(snapshot(other, other_optimizer), snapshot(model, optimizer))


class Tied(nn.Module):
    def __init__(self, note, tie=True):
        super().__init__()
        self.embed, self.head, self.note = nn.Embedding(512, 64), nn.Linear(64, 512, False), note
        if tie:
            self.head.weight = self.embed.weight

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_tied_weights_are_stored_once_and_extra_state_is_kept(path):
    model, other = Tied({"seen": [1, 2]}), Tied(None)
    save_checkpoint(path, model)
    assert next(path.rglob("*.distcp")).stat().st_size < 1.1 * model.embed.weight.nbytes
    load_checkpoint(path, other)
    assert other.note == model.note and other.head.weight is other.embed.weight
    assert_same(other.head.weight, model.head.weight)
    save_checkpoint(path, Tied(None, tie=False))
    with pytest.raises(CheckpointError, match=r"model lacks head\.weight"):
        load_checkpoint(path, other)


def test_a_model_that_does_not_fit_is_refused(path):
    save_checkpoint(path, build(0))
    refused(path, build(1, widths=(WIDTH, 70, 2, 2)), match=r"checkpoint lacks 2\.base\.bias")
    refused(path, build(1, widths=(WIDTH, 70)), match=r"model lacks 1\.base\.bias")
    shapes = r"1\.base\.weight \(saved \(2, 70\), model \(3, 70\)\)"
    refused(path, build(1, widths=(WIDTH, 70, 3)), match=shapes)


def test_a_meta_model_loads_after_to_empty(path):
    model = build(0)
    save_checkpoint(path, model)
    with torch.device("meta"):
        other = build(1)
    with pytest.raises(CheckpointError, match="to_empty"):
        load_checkpoint(path, other)
    load_checkpoint(path, other.to_empty(device="cpu"))
    assert_same(snapshot(other), snapshot(model))


def test_only_quantizing_twice_warns(path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        save_checkpoint(path, build(0, quantized=False))
        model, dense = build(1), build(2, quantized=False)
        load_checkpoint(path, model)
        assert_same(snapshot(model), snapshot(build(0)))
        save_checkpoint(path, model)
        load_checkpoint(path, dense)
        assert_same(dense[0].base.weight.data, model[0].base.weight.dequantize())
        load_checkpoint(path, build(1, search=False))
    other = build(1, block_size=32)
    with pytest.warns(UserWarning, match="block_size=64.*requantizes"):
        load_checkpoint(path, other)
    assert_same(snapshot(other), snapshot(quantize_(dense, filter_fn=is_base, block_size=32)))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "flipped"])
def test_damage_names_the_file_and_changes_nothing(path, name, damage):
    save_checkpoint(path, *trained(0))
    file = next(path.rglob(name))
    data = bytearray(file.read_bytes())
    file.unlink()
    if damage == "flipped":
        data[len(data) // 2] ^= 1
    if damage != "missing":
        file.write_bytes(data[: {"empty": 0, "truncated": -9, "flipped": None}[damage]])
    refused(path, *trained(1), match=name)


def test_every_bit_flip_in_the_manifest_is_noticed(path):
    save_checkpoint(path, build(0))
    file = path / folder.MANIFEST
    original = file.read_bytes()
    for position in range(len(original)):
        flipped = bytearray(original)
        flipped[position] ^= 1 << position % 8
        file.write_bytes(flipped)
        with pytest.raises(CheckpointError, match=folder.MANIFEST):
            folder.read(path)


def test_version_1_from_two_ranks_loads_with_no_process_group():
    assert not torch.distributed.is_initialized()
    expected = torch.load(STORED / "expected.pt", weights_only=True)
    model = build(1, widths=STORED_WIDTHS)
    refused(STORED / "adapters", model, match="different one")
    for name in ("whole", "adapters"):
        optimizer = adamw(scramble_adapters(model))
        assert load_checkpoint(STORED / name, model, optimizer) == {"step": 2}
        assert_same(snapshot(model, optimizer), expected["state"])
        assert_same(model[0].base.weight.dequantize(), expected["decoded"])


def test_fingerprints_of_sampled_weights_are_stable():
    fmt = RowFormat(1024, double_quant=False)
    codes = (torch.arange(2304 * 1024) % 13).to(torch.uint8).view(2304, 1024)
    packed = pack_rows(codes, torch.full((2304, fmt.blocks), 0.5), fmt)
    found = fingerprint.take({"w": from_packed(packed, codes.shape, torch.float32, fmt)})["w"]
    # Recorded when version 1 was fixed. Other values would orphan stored checkpoints.
    assert found["digest"] == 16426741299811118024


def test_a_newer_format_is_refused(path):
    save_checkpoint(path, build(0))
    (path / folder.MANIFEST).write_text(json.dumps({"version": folder.VERSION + 1}))
    refused(path, build(1), match=rf"{folder.MANIFEST} has format version 2.*Upgrade")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_data_folder_is_plain_dcp(path):
    model, other = build(0), build(1)
    save_checkpoint(path, model)
    data = folder.read(path).data
    dcp.load({"model": other.state_dict()}, checkpoint_id=data)
    assert_same(snapshot(other), snapshot(model))
    refused(data, other, match="plain DCP folder")


def test_an_index_with_foreign_classes_is_not_unpickled(path):
    save_checkpoint(path, build(0))
    manifest = folder.read(path)
    index = manifest.data / ".metadata"
    index.write_bytes(pickle.dumps(random.Random(0)))
    folder.commit(folder.Manifest(manifest.data, manifest.files | {index.name: folder.seal(index)}))
    refused(path, build(1), match=r"\.metadata.*random\.Random does not belong")


def test_overwriting_deletes_only_the_old_data(path):
    (path / "shardq-data-mine").mkdir(parents=True)
    (path / "notes.txt").write_text("keep")
    assert not is_complete(path)
    for step in (1, 2):
        save_checkpoint(path, build(step), extra=step)
    assert is_complete(path) and load_checkpoint(path, build(0)) == 2
    kept = {"notes.txt", "shardq-data-mine", folder.MANIFEST, folder.read(path).data.name}
    assert set(os.listdir(path)) == kept
    with pytest.raises(CheckpointError, match="is a file"):
        save_checkpoint(path / "notes.txt", build(0))
    assert (path / "notes.txt").read_text() == "keep"


# Forks a saver for each point at which a save syncs to disk, and kills it there.
KILLED_SAVES = """
import itertools, os, shutil, signal, sys
import torch
from shardq import save_checkpoint

torch.set_num_threads(1)
def save(path, value):
    model = torch.nn.Linear(4, 4)
    torch.nn.init.constant_(model.weight, value)
    save_checkpoint(path, model, extra=value)

save(sys.argv[1], 1)
for last in itertools.count():
    path = shutil.copytree(sys.argv[1], f"{sys.argv[1]}-{last:02}")
    if not os.fork():
        calls = itertools.count()
        os.fsync = lambda _: next(calls) == last and os.kill(os.getpid(), signal.SIGKILL)
        save(path, 2)
        os._exit(0)
    if (status := os.wait()[1]) != signal.SIGKILL:
        sys.exit(status != 0)
"""


def test_a_kill_at_any_stage_leaves_a_whole_checkpoint(path):
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", KILLED_SAVES, path], check=True, cwd=ROOT, env=no_gpu)
    found = []
    for survivor in sorted(path.parent.glob("checkpoint-*")):
        model = nn.Linear(4, 4)
        found.append(load_checkpoint(survivor, model))
        assert (model.weight == found[-1]).all()
        save_checkpoint(survivor, model)
        assert len(os.listdir(survivor)) == 2
    assert found == sorted(found) and found.count(1) >= 5 and found.count(2) >= 2


@pytest.mark.parametrize("limit", [100, 10_000])
def test_a_failed_write_leaves_the_earlier_checkpoint(path, limit):
    resource = pytest.importorskip("resource")
    model, larger = build(0), build(1, quantized=False)
    save_checkpoint(path, model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    with pytest.raises(CheckpointError, match=r"not write.*shardq-data"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
        try:
            save_checkpoint(path, larger)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    other = build(2)
    load_checkpoint(path, other)
    assert_same(snapshot(other), snapshot(model))
    assert len(os.listdir(path)) == 2


def test_leaving_out_the_base(path):
    model, optimizer = trained()
    save_checkpoint(path, model, optimizer, include_frozen=False)
    keys = dcp.FileSystemReader(folder.read(path).data).read_metadata().state_dict_metadata
    assert "model.0.up.weight" in keys and not any("base" in key for key in keys)
    other = scramble_adapters(build(0))
    fresh = adamw(other)
    load_checkpoint(path, other, fresh)
    assert_same(snapshot(other, fresh), snapshot(model, optimizer))


def test_a_parameter_frozen_after_training_is_still_saved(path):
    model, optimizer = trained()
    model[0].up.requires_grad_(False)
    save_checkpoint(path, model, optimizer, include_frozen=False)
    other = build(0)
    load_checkpoint(path, other)
    assert_same(snapshot(other), snapshot(model))


def test_another_base_is_refused(path):
    save_checkpoint(path, build(0), include_frozen=False)
    one_value, swapped_rows, one_bias = (build(0, quantized=False) for _ in range(3))
    one_value[0].base.weight[69, 127] += 0.05
    swapped_rows[0].base.weight[:2] = swapped_rows[0].base.weight[:2].flip(0)
    one_bias[0].base.bias[3] *= -1
    others = [quantize_(m, filter_fn=is_base) for m in (one_value, swapped_rows, one_bias)]
    others += [build(1), build(0, block_size=32), build(0, search=False), build(0, quantized=False)]
    for other in others:
        refused(path, scramble_adapters(other), match=r"different one: 0\.base\.")


def test_fingerprints_see_values_and_not_their_dtype():
    weight = torch.randn(3, 5, 64).bfloat16()
    tensors = {"bf16": weight, "fp32": weight.float(), "negated": -weight, "empty": weight[:0]}
    tensors |= {
        "nf4": to_nf4(weight),
        "nf4 fp32": to_nf4(weight.float()),
        "scalar": weight[0, 0, 0],
    }
    digests = {name: entry["digest"] for name, entry in fingerprint.take(tensors).items()}
    assert digests["bf16"] == digests["fp32"] and digests["nf4"] == digests["nf4 fp32"]
    assert len(set(digests.values())) == 5


def test_one_changed_block_is_another_base():
    weight = torch.randn(2304, 1024)
    saved = fingerprint.take({"w": to_nf4(weight, search=False)})
    weight[0, :64] *= 1.1
    nearly = fingerprint.take({"w": to_nf4(weight, search=False)})
    with pytest.raises(CheckpointError, match="different one"):
        fingerprint.check(saved, nearly)


@pytest.mark.gpu
@pytest.mark.parametrize("source, target", [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("include_frozen", [True, False])
def test_moving_between_cpu_and_gpu(path, source, target, include_frozen):
    model = build(0).to(source)
    other = scramble_adapters(build(1) if include_frozen else copy.deepcopy(model)).to(target)
    optimizer, fresh = adamw(model), adamw(other)
    train(model, optimizer, range(2), source)
    save_checkpoint(path, model, optimizer, include_frozen=include_frozen)
    load_checkpoint(path, other, fresh)
    assert_same(snapshot(other, fresh), snapshot(model, optimizer))
    train(other, fresh, [2], target)


@pytest.mark.gpu
def test_loading_waits_for_copies_of_offloaded_shards(path):
    layer, seen = nn.Linear(64, 64, bias=False), torch.empty(64, 64, device="cuda")
    layer.weight = nn.Parameter(torch.zeros(64, 64, pin_memory=True))
    save_checkpoint(path, layer)
    layer.weight.data.fill_(1)
    torch.cuda._sleep(2_000_000_000)
    seen.copy_(layer.weight.data, non_blocking=True)
    load_checkpoint(path, layer)
    assert (seen.mean().item(), layer.weight.mean().item()) == (1, 0)


@pytest.mark.gpu
def test_a_base_quantized_on_the_other_device_is_recognised(path):
    wide = {"widths": (WIDTH, 2048, 1024)}
    model = build(0, **wide)
    save_checkpoint(path, model, include_frozen=False)
    other = quantize_(build(0, quantized=False, **wide).cuda(), filter_fn=is_base)
    load_checkpoint(path, scramble_adapters(other))
    assert_same(other[1].up.weight.cpu(), model[1].up.weight)
