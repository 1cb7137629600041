"""Ranks quantize their own rows into the servers' tables, and get one process's bytes."""

import pytest
from torch.distributed.tensor import DTensor, Shard

import shardq
from shardq import _world
from shardq.format import SERVED
from tests.distributed.test_placements import needs_record
from tests.hf import tiny
from tests.hf.calibrated import batches, share_of_equal_bytes


def save(path, world, family):
    """The last rank holds a row far above the others, and the first one far below."""

    def stretch(tensors):
        weight = tensors["model.layers.0.self_attn.k_proj.weight"]
        weight[-1] *= 100
        weight[0] /= 1000

    with _world.together():
        if world.rank == 0:
            tiny.edit_weights(tiny.save(path / "model", family), stretch)
    return path / "model"


@pytest.mark.parametrize("table", SERVED)
def test_loading_and_checkpoints(table, world, shared_path):
    path = save(shared_path, world, "qwen3_moe")
    model = shardq.from_pretrained(path, table=table)
    assert all(isinstance(model.get_parameter(n), DTensor) for n in tiny.packed_names(model))
    whole = tiny.loaded_whole(path, world.device, table=table)
    tiny.assert_same(model, whole)
    tiny.assert_same_logits(model, whole, world.device)
    shardq.save_checkpoint(shared_path / "checkpoint", model)
    other = shardq.from_pretrained(path)
    shardq.load_checkpoint(shared_path / "checkpoint", other)
    tiny.assert_same(other, whole)


@needs_record
@pytest.mark.parametrize("table", ["nvfp4", "iq4_nl"])
def test_columns(table, world, shared_path):
    if 2 % world.size:
        pytest.skip("the shards would not be whole blocks")
    path = save(shared_path, world, "llama")
    placed = {"shard_placement_fn": lambda p: Shard(1) if p.dim() == 2 else None}
    model = shardq.from_pretrained(path, table=table, fsdp_options=placed)
    whole = tiny.loaded_whole(path, world.device, table=table)
    tiny.assert_same(model, whole)
    tiny.assert_same_logits(model, whole, world.device)


def test_calibration_keeps_the_shared_tensor_scale(world, shared_path):
    path, options = save(shared_path, world, "llama"), {"table": "nvfp4", "calibration": batches()}
    ours = tiny.contents(shardq.from_pretrained(path, **options))
    whole = tiny.loaded_whole(path, world.device, **options)
    assert share_of_equal_bytes(ours, tiny.contents(whole)) > 0.95
    name = "model.layers.0.self_attn.k_proj.weight"
    at = whole.get_parameter(name).row_format.groups_offset
    assert len(ours[name][:, at : at + 4].unique(dim=0)) == 1
