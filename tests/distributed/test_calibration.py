"""Ranks share the batches, and each solves its own rows."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from shardq import _world
from shardq.hf import from_pretrained
from shardq.quantize.batches import Batch
from tests.hf import tiny
from tests.hf.calibrated import batches, share_of_equal_bytes


def save(path, world, family):
    with _world.together():
        if world.rank == 0:
            tiny.save(path, family)
    return path


def assert_like_one_process(model, path, given, device):
    """Sums in another order may tip a code, and the rest of its row then follows."""
    assert all(isinstance(model.get_parameter(n), DTensor) for n in tiny.packed_names(model))
    ours = tiny.contents(model)
    whole = tiny.contents(tiny.loaded_whole(path, device, calibration=given))
    assert share_of_equal_bytes(ours, whole) > 0.95
    assert share_of_equal_bytes(ours, tiny.contents(tiny.loaded_whole(path, device))) < 0.9


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_matches_one_process(family, world, shared_path, monkeypatch):
    path, given, seen, run = save(shared_path, world, family), batches(count=3), set(), Batch.run
    monkeypatch.setattr(Batch, "run", lambda b, m: (seen.add(id(b.args[0])), run(b, m)))
    model = from_pretrained(path, calibration=given)
    assert seen == set(map(id, given[world.rank :: world.size]))
    assert_like_one_process(model, path, given, world.device)


@pytest.mark.slow
def test_ranks_may_bring_their_own_batches(world, shared_path):
    path, given = save(shared_path, world, "qwen2"), batches()
    model = from_pretrained(path, calibration=given[world.rank :: world.size])
    assert_like_one_process(model, path, given, world.device)


def test_hsdp(world, shared_path):
    if world.size != 4:
        pytest.skip("needs a 2 x 2 mesh")
    mesh = init_device_mesh(world.device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    model = from_pretrained(save(shared_path, world, "llama"), calibration=batches(), mesh=mesh)
    assert_like_one_process(model, shared_path, batches(), world.device)


def test_a_bad_batch_fails_on_every_rank(world, shared_path):
    folder, short = save(shared_path, world, "llama"), torch.zeros(1, 7, dtype=torch.long)
    for name, message in (
        ("position_ids", "position_ids of calibration batch 0 covers 7 tokens"),
        ("attention_mask", "attention_mask of calibration batch 0 covers 7 tokens"),
        ("inputs_embeds", "exactly one of input_ids or inputs_embeds"),  # The model's own error.
    ):
        with pytest.raises((RuntimeError, ValueError), match=message):
            from_pretrained(folder, calibration=[{"input_ids": batches()[0], name: short}])
