"""New heads, new tokens, packed embeddings and published formats, on shards."""

import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import shardq
from shardq import _world
from tests.hf import calibrated, families, tiny
from tests.jobs import ROOT


@pytest.fixture(autouse=True)
def _few_ranks(world):
    if world.size > 3:
        pytest.skip("three ranks cover uneven shards")


@pytest.fixture(scope="module")
def own_mesh(world):
    """This rank alone."""
    return init_device_mesh(world.device.type, (world.size, 1), mesh_dim_names=("a", "b"))["b"]


def written(write):
    """What `write` returns on rank 0."""
    with _world.together():
        found = write() if _world.rank() == 0 else None
    return _world.gather(found)[0]


@pytest.mark.filterwarnings("ignore:The (model has no place|checkpoint has no)")
def test_a_new_head_starts_the_same_on_any_mesh_and_is_exported(world, own_mesh, shared_path):
    folder = written(lambda: tiny.save(shared_path / "base"))
    keywords = {"peft_config": tiny.lora(task_type="SEQ_CLS"), "num_labels": 3}
    model = shardq.from_pretrained(folder, **keywords)
    tiny.assert_same(model, shardq.from_pretrained(folder, mesh=own_mesh, **keywords))
    shardq.export(tiny.perturb_(model), shared_path / "adapter")
    stock = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    stock = tiny.decode_(
        shardq.quantize_(stock.to(world.device), filter_fn=lambda m, n: "proj" in n)
    )
    assert tiny.logits(model, world.device).shape == (2, 3)
    tiny.assert_same_logits(
        model, PeftModel.from_pretrained(stock, shared_path / "adapter"), world.device
    )


def test_new_rows_are_the_mean_and_resizing_shards_is_refused(world, shared_path):
    folder = written(lambda: tiny.save(shared_path / "base"))
    model = shardq.from_pretrained(folder, vocab_size=104)
    stored = AutoModelForCausalLM.from_pretrained(folder).lm_head.weight.detach()
    expected = torch.cat([stored, stored.mean(0).expand(3, -1)])
    torch.testing.assert_close(tiny.contents(model)["lm_head.weight"], expected)
    with pytest.raises(ValueError, match="Pass vocab_size=110"):
        model.resize_token_embeddings(110)


def test_packed_embeddings_tied_and_for_each_layer(world, shared_path):
    folder = written(lambda: families.save(shared_path / "base", "gemma4"))
    model = shardq.from_pretrained(folder, quantize_embeddings=True)
    tables = {f"model.language_model.embed_tokens{end}.weight" for end in ("", "_per_layer")}
    assert tables <= tiny.packed_names(model)
    shardq.export(model, shared_path / "merged", "merged")
    decoded = families.FAMILIES["gemma4"].model_class.from_pretrained(shared_path / "merged")
    tiny.assert_same_logits(model, decoded.to(world.device), world.device)


def test_published_formats_give_the_same_bytes_sharded(world, own_mesh, shared_path):
    if world.size != 3:
        pytest.skip("three ranks cut through tiles and experts")
    # In a process with no group, or compressed-tensors would wait for the other ranks.
    command = [sys.executable, "-m", "tests.hf.published", shared_path]
    written(lambda: subprocess.run(command, check=True, cwd=ROOT))
    folders = sorted(shared_path.glob("*/model"))
    assert len(folders) > 10
    for folder in folders:
        model, alone = (shardq.from_pretrained(folder, mesh=m) for m in (world.mesh, own_mesh))
        tiny.assert_same(model, alone)
        tiny.assert_same_logits(model, alone, world.device)


def test_a_merged_export_in_4_bits_keeps_a_small_update(world, shared_path):
    folder = written(lambda: tiny.save(shared_path / "base"))
    config = tiny.lora(r=8, lora_alpha=0.5)
    model = tiny.perturb_(shardq.from_pretrained(folder, peft_config=config))
    before = tiny.contents(model)
    batches = calibrated.batches()
    shardq.export(model, shared_path / "out", "merged-bitsandbytes", calibration=batches)
    torch.testing.assert_close(tiny.contents(model), before, rtol=0, atol=0)
    shardq.export(model, shared_path / "merged", "merged")
    ours, nearest, base = (
        shardq.from_pretrained(shared_path / name) for name in ("out", "merged", "base")
    )
    assert tiny.packed_names(ours) == tiny.packed_names(model)
    ids = torch.cat(calibrated.batches(seed=1, count=2)).to(world.device)
    with torch.no_grad():
        change, *kept = (m(ids).logits - base(ids).logits for m in (model, ours, nearest))
    shares = [float((each * change).sum() / change.square().sum()) for each in kept]
    assert shares[0] == pytest.approx(1, abs=0.1) and shares[1] < 0.5
