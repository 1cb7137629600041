"""`from_pretrained` and `export` with a `shard_placement_fn`, against the default placement."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import Shard
from transformers import AutoModelForCausalLM

import shardq
from shardq import _world
from shardq.hf import tree
from shardq.hf.formats import files
from shardq.hf.load import stream
from shardq.hf.optimize.experts import expert_layers
from shardq.parallel import shards
from tests.distributed import test_experts
from tests.distributed.test_placements import needs_record, slow
from tests.hf import mixtures, published, tiny
from tests.hf.calibrated import batches

pytestmark = needs_record
# Whole blocks of 16 on 1 to 4 ranks.
SIZES = {"hidden_size": 192, "intermediate_size": 192, "head_dim": 48, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def _pieces_end_inside_experts(monkeypatch):
    monkeypatch.setattr(stream, "PIECE_ELEMENTS", 192 * 37)


def written(write, *args, **options):
    with _world.together():
        if _world.rank() == 0:
            # Or compressed-tensors would wait for the other ranks.
            with mock.patch("torch.distributed.is_initialized", lambda: False):
                write(*args, **options)
    return args[0]


def frozen_along(dim, least=2):
    def place(parameter):
        wanted = parameter.dim() >= least and not parameter.requires_grad
        return Shard(min(dim, parameter.dim() - 1)) if wanted else None

    return {"shard_placement_fn": place}


def values(model):
    wholes = {name: shards.whole(p) for name, p in model.named_parameters()}
    return {name: whole.to("cpu", whole.dtype) for name, whole in wholes.items()}


def assert_same_exports(model, expected, path, *formats, **options):
    for format in formats:
        folders = path / f"{format}-placed", path / f"{format}-rows"
        for each, folder in zip((model, expected), folders, strict=True):
            shardq.export(each, folder, format, **options)
        ours, theirs = (load_file(next(folder.glob("*.safetensors"))) for folder in folders)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "dim"),
    [
        ("qwen3_moe", 1),
        ("gpt_oss", 1),
        slow("qwen3_moe", 2),
        slow("gpt_oss", 2),
        slow("llama4_text", 1),
    ],
)
@pytest.mark.filterwarnings("error:shardq leaves")
def test_load_train_and_export(family, dim, world, shared_path):
    sizes = {**SIZES, "moe_intermediate_size": 192, "intermediate_size_mlp": 192}
    path = written(mixtures.save, shared_path / "base", family, **sizes)
    model, expected = (
        tiny.perturb_(
            shardq.from_pretrained(
                path, peft_config=mixtures.lora(), block_size=16, fsdp_options=options
            )
        )
        for options in (frozen_along(dim), None)
    )
    for name in tiny.packed_names(model):
        weight = tree.base_state(model.get_base_model())[name]
        cut = min(dim, weight.dim() - 1)
        assert weight.to_local().shape[cut] * world.size == weight.shape[cut]
    tiny.assert_same(model, expected)
    assert_same_exports(model, expected, shared_path, "adapter", "merged")
    # PEFT swaps the factors of an adapter on Llama 4's experts, which then run their own code.
    swapped = family == "llama4_text"
    with pytest.warns(match="no kernel has PEFT's adapter") if swapped else nullcontext():
        ours, theirs = (
            tiny.gradients(shardq.optimize_(each).train(), world.device)
            for each in (model, expected)
        )
    torch.testing.assert_close(ours, theirs)


def test_with_expert_parallelism_on_a_2x2_mesh(world, shared_path):
    if world.size != 4:
        pytest.skip("needs a 2 x 2 mesh")
    path = written(mixtures.save, shared_path / "base")
    options = {"expert_parallel": 2, "fsdp_options": frozen_along(1, least=3)}
    model = tiny.perturb_(test_experts.load(path, **options))
    assert next(expert_layers(model)).experts.down_proj.to_local().shape == (3, 32, 32)
    expected = tiny.perturb_(test_experts.load(path))
    tiny.assert_same(model, expected)
    test_experts.assert_step_is_that_of_one_process(model, path, world)
    shardq.save_checkpoint(shared_path / "checkpoint", model)
    other = test_experts.load(path, search=False)
    shardq.load_checkpoint(shared_path / "checkpoint", other)
    tiny.assert_same(other, expected)


def test_a_rank_reads_only_its_rows_of_each_expert(world, shared_path, monkeypatch):
    path, read, read_into = written(mixtures.save, shared_path / "base"), [], files.Span.read_into
    expected = shardq.from_pretrained(path, peft_config=mixtures.lora())
    monkeypatch.setattr(
        files.Span, "read_into", lambda span, out: read.append(span.length) or read_into(span, out)
    )
    options = frozen_along(1, least=3)
    model = shardq.from_pretrained(path, peft_config=mixtures.lora(), fsdp_options=options)
    total = sum(tensor.nbytes for tensor in load_file(path / "model.safetensors").values())
    assert sum(_world.gather(sum(read))) == total
    tiny.assert_same(model, expected)


@pytest.mark.parametrize("kind", ["bitsandbytes", slow("packed"), slow("mxfp4"), slow("fp8")])
@pytest.mark.filterwarnings("error:Quantizing")
def test_quantized_checkpoints_keep_their_values(kind, world, shared_path):
    if world.size > 2:
        pytest.skip("these models are two blocks wide")
    path, options = shared_path / "stored", {"peft_config": tiny.lora(target_modules=["q_proj"])}
    if kind == "mxfp4":
        written(published.mxfp4, path)
    elif kind == "fp8":
        written(published.fp8, path, "qwen3_moe")
        options["block_size"] = 16
    else:
        dense = written(tiny.save, shared_path / "dense", hidden_size=128, head_dim=32)
        if kind == "packed":
            config = {"quantization_config": shardq.NF4Config()}
            load = AutoModelForCausalLM.from_pretrained
            written(lambda path: load(dense, **config).save_pretrained(path), path)
        else:
            shardq.export(shardq.from_pretrained(dense), path, "bitsandbytes")
    model = shardq.from_pretrained(path, fsdp_options=frozen_along(1), **options)
    expected = shardq.from_pretrained(path, **options)
    torch.testing.assert_close(values(model), values(expected), rtol=0, atol=0)
    if kind == "bitsandbytes":
        assert_same_exports(model, expected, shared_path, "bitsandbytes")
    tiny.assert_same_logits(model, expected, world.device)


def test_what_needs_rows_is_refused_on_every_rank(world, shared_path):
    if world.size == 1:
        pytest.skip("one rank makes no cut")
    path = written(tiny.save, shared_path / "base", **SIZES)
    options = {"peft_config": tiny.lora(), "block_size": 16}
    with pytest.raises(NotImplementedError, match=r"Calibration needs.*Shard\(0\)"):
        shardq.from_pretrained(
            path, fsdp_options=frozen_along(1), calibration=batches(count=1), **options
        )
    with pytest.raises(NotImplementedError, match="inside a block of 256"):
        shardq.from_pretrained(path, fsdp_options=frozen_along(1), block_size=256)


def test_a_new_adapter_starts_alike_in_any_placement(world, shared_path):
    path = written(tiny.save, shared_path / "base", **SIZES)
    options = {"peft_config": tiny.lora(init_lora_weights=False, use_dora=True), "block_size": 16}
    everything = {"shard_placement_fn": lambda parameter: Shard(parameter.dim() - 1)}
    model = shardq.from_pretrained(path, fsdp_options=everything, **options)
    expected = shardq.from_pretrained(path, **options)
    tiny.assert_same(model, expected)
    assert_same_exports(model, expected, shared_path, "adapter", "merged")
    torch.testing.assert_close(*(tiny.gradients(each, world.device) for each in (model, expected)))
