"""save_checkpoint and load_checkpoint across layouts, and their errors on every rank."""

import os
import resource
import warnings

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from shardq import _world, load_checkpoint, save_checkpoint, to_nf4
from shardq.checkpoint import CheckpointError, fingerprint, folder
from tests.fixtures.checkpoints import (
    STORED,
    STORED_WIDTHS,
    WIDTH,
    adamw,
    assert_same,
    assert_sharded,
    build,
    scramble_adapters,
    shard,
    snapshot,
    train,
)


@pytest.fixture(scope="module")
def hybrid_mesh(world):
    shape = (2, 2) if world.size == 4 else (world.size, 1)
    return init_device_mesh(world.device.type, shape, mesh_dim_names=("outer", "inner"))


@pytest.fixture
def lay_out(world, hybrid_mesh):
    def lay_out(model, layout):
        if layout == "whole":
            return model.to(world.device)
        mesh = hybrid_mesh if layout == "hybrid" else world.mesh
        offload = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
        shard(model, mesh, **({"offload_policy": offload} if layout == "offloaded" else {}))
        assert_sharded(model, mesh)
        return model

    return lay_out


def trained(world, seed):
    model = shard(build(seed), world.mesh)
    optimizer = adamw(model)
    train(model, optimizer, [0], world.device)
    return model, optimizer


@pytest.mark.parametrize(
    "source, target, include_frozen",
    [
        ("sharded", "sharded", True),
        ("sharded", "whole", False),
        ("whole", "hybrid", False),
        ("hybrid", "offloaded", True),
        ("offloaded", "sharded", False),
    ],
)
def test_resuming_on_another_layout(world, shared_path, lay_out, source, target, include_frozen):
    model = lay_out(build(0), source)
    other = lay_out(scramble_adapters(build(1 if include_frozen else 0)), target)
    optimizer, fresh = adamw(model), adamw(other, lr=1.0)
    train(model, optimizer, range(2), world.device)
    extra = {"from rank": world.rank}
    save_checkpoint(shared_path, model, optimizer, extra, include_frozen=include_frozen)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The base differs")
        assert load_checkpoint(shared_path, other, fresh) == {"from rank": 0}
    assert_same(snapshot(other, fresh), snapshot(model, optimizer))
    train(model, optimizer, [2], world.device)
    train(other, fresh, [2], world.device)
    compare = assert_same if source == target else torch.testing.assert_close
    compare(snapshot(other, fresh), snapshot(model, optimizer))


def test_version_1_from_two_ranks_loads_on_this_world(world):
    expected = torch.load(STORED / "expected.pt", weights_only=True)["state"]
    model = shard(build(1, widths=STORED_WIDTHS), world.mesh)
    for name in ("whole", "adapters"):
        optimizer = adamw(model)
        load_checkpoint(STORED / name, model, optimizer)
        assert_sharded(model, world.mesh)
        assert_same(snapshot(model, optimizer), expected)
        train(model, optimizer, [2], world.device)


def test_saving_and_loading_after_a_forward_with_no_backward(world, shared_path):
    x = torch.randn(3, WIDTH, device=world.device)
    model, other = (shard(build(seed), world.mesh, reshard_after_forward=False) for seed in (0, 1))
    optimizer, fresh = adamw(model), adamw(other)
    with torch.no_grad():
        expected = model(x)
        other(x)
        save_checkpoint(shared_path, model, optimizer)
        load_checkpoint(shared_path, other, fresh)
        assert_same(other(x), expected)


def test_a_ddp_checkpoint_loads_into_a_sharded_model(world, shared_path):
    model, other = build(0).to(world.device), shard(build(1), world.mesh)
    wrapped = DistributedDataParallel(model)
    optimizer, fresh = adamw(wrapped), adamw(other)
    train(wrapped, optimizer, range(2), world.device)
    save_checkpoint(shared_path, wrapped, optimizer)
    load_checkpoint(shared_path, other, fresh)
    assert_same(snapshot(other, fresh), snapshot(model, optimizer))


@pytest.mark.parametrize("include_frozen", [True, False])
def test_tensor_parallel_cuts_on_block_edges(world, shared_path, hybrid_mesh, include_frozen):
    tensor_mesh = hybrid_mesh["inner"] if world.size == 4 else world.mesh

    def make(seed, parallel):
        model = scramble_adapters(build(seed, widths=(WIDTH, 384, 6))).to(world.device)
        if not parallel:
            return shard(model, world.mesh)
        plan = {"0.base": ColwiseParallel(), "1.base": RowwiseParallel()}
        parallelize_module(model, tensor_mesh, plan)
        if world.size == 4:
            for block in model:
                fully_shard(block.base, mesh=hybrid_mesh["outer"])
        assert model[1].base.weight.to_local().shape[1] == 384 // tensor_mesh.size()
        return model

    def decoded(model):
        weights = (block.base.weight for block in model)
        return [w.full_tensor().dequantize() for w in weights] + [snapshot(model)["1.up.weight"]]

    for parallel in (True, False):
        model, other = make(0, parallel), make(1 if include_frozen else 0, not parallel)
        save_checkpoint(shared_path, model, include_frozen=include_frozen)
        load_checkpoint(shared_path, other)
        assert_same(decoded(other), decoded(model))


@pytest.mark.parametrize("shape", [(2, 768), (3, 5, 768), (2800, 768)], ids=str)
def test_fingerprints_do_not_depend_on_the_sharding(world, shape):
    dense = torch.randn(shape)
    for whole in (dense, to_nf4(dense, search=False)):
        expected = fingerprint.take({"w": whole})["w"]
        for placement in (Replicate(), Shard(0), Shard(1)):
            part = distribute_tensor(whole, world.mesh, [placement], src_data_rank=None)
            found = fingerprint.take({"w": part})["w"]
            assert found["digest"] == expected["digest"]


def test_a_base_that_differs_on_one_rank_is_refused_on_all(world, shared_path):
    save_checkpoint(shared_path, shard(build(0), world.mesh), include_frozen=False)
    other = shard(build(0), world.mesh)
    if world.rank == world.size - 1:
        other[0].base.bias.to_local()[0] += 1
    with pytest.raises(CheckpointError, match=r"different one: 0\.base\.bias"):
        load_checkpoint(shared_path, other)


@pytest.mark.parametrize("damage", ["missing", "truncated", "flipped"])
def test_damage_to_one_shard_raises_on_every_rank(world, shared_path, damage):
    save_checkpoint(shared_path, *trained(world, 0))
    file = folder.read(shared_path).data / f"__{world.size - 1}_0.distcp"
    with _world.together():
        if world.rank == 0:
            data = bytearray(file.read_bytes())
            data[len(data) // 2] ^= damage == "flipped"
            file.unlink()
            if damage != "missing":
                file.write_bytes(data[:-1] if damage == "truncated" else data)
    other, optimizer = trained(world, 1)
    before = snapshot(other, optimizer)
    with pytest.raises(CheckpointError, match=file.name):
        load_checkpoint(shared_path, other, optimizer)
    assert_same(snapshot(other, optimizer), before)


def test_a_write_that_fails_on_one_rank_keeps_the_earlier_checkpoint(world, shared_path):
    model, other = shard(build(0), world.mesh), shard(build(1), world.mesh)
    save_checkpoint(shared_path, model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(CheckpointError, match=f"Rank {world.size - 1} could not write"):
        if world.rank == world.size - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        try:
            save_checkpoint(shared_path, other)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    load_checkpoint(shared_path, other)
    assert_same(snapshot(other), snapshot(model))
    assert len(os.listdir(shared_path)) == 2


def test_bad_arguments_raise_on_every_rank(world, shared_path):
    model = shard(build(0), world.mesh)
    with pytest.raises(CheckpointError, match="no checkpoint at"):
        load_checkpoint(shared_path, model)
    with pytest.raises(CheckpointError, match=r"extra\['w'\] is a DTensor"):
        save_checkpoint(shared_path, model, extra={"w": model[0].up.weight})
    optimizer = adamw(model)
    optimizer.state[model[0].up.weight]["moment"] = torch.zeros(4)
    with pytest.raises(CheckpointError, match=r"'moment' of the sharded parameter 0\.up\.weight"):
        save_checkpoint(shared_path, model, optimizer)
    save_checkpoint(shared_path, model)
    last = world.rank == world.size - 1
    with pytest.raises(CheckpointError, match=r"shapes differ for 1\.base"):
        load_checkpoint(shared_path, build(0, widths=(WIDTH, 70, 3 if last else 2)))


def test_ranks_that_disagree_raise_on_every_rank(world, shared_path):
    if world.size == 1:
        pytest.skip("needs two ranks")
    model, leader = shard(build(0), world.mesh), world.rank == 0
    with pytest.raises(CheckpointError, match=r"disagree on .*0\.base"):
        save_checkpoint(shared_path, model, include_frozen=leader)
    with pytest.raises(CheckpointError, match="file system that all ranks share"):
        save_checkpoint(shared_path / str(world.rank), model)
    for name in "ab":
        save_checkpoint(shared_path / name, model, extra=name)
    with pytest.raises(CheckpointError, match="different checkpoints"):
        load_checkpoint(shared_path / "ab"[leader], model)
