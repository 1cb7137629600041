"""`Shard(1)` and later dimensions under stock `fully_shard`, against one process."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import shardq
from shardq import NF4Tensor, quantize_, to_nf4
from shardq._compat import fsdp_internals
from shardq.checkpoint import CheckpointError
from shardq.tensor.nf4 import as_swapped
from tests.checks import assert_same_bytes, relative_error
from tests.distributed import test_parallel
from tests.distributed.test_fsdp import check_gathers, shard, train_both
from tests.distributed.toy import LoRALinear, packed_weights

needs_record = pytest.mark.skipif(
    not fsdp_internals.all_gather_record(), reason="this torch lacks AllGatherInput"
)
# Whole blocks of 64 on 1 to 4 ranks. One less leaves the last rank a short block.
WIDE = 768


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Stack(nn.Module):
    def __init__(self, outputs, inputs, swapped=False, **options):
        super().__init__()
        packed = to_nf4(torch.randn(2, outputs, inputs) * inputs**-0.5, **options)
        self.up = nn.Parameter(as_swapped(packed) if swapped else packed, requires_grad=False)
        self.swapped = swapped

    def forward(self, x):
        return sum(x @ (each if self.swapped else each.T) for each in self.up.unbind())


def build(device, seed=0, **options):
    """Every kind of weight has an even cut and an uneven one, and one leaves ranks nothing."""
    torch.manual_seed(seed)

    def block(wide, few):
        return nn.Sequential(
            LoRALinear(70, wide),
            LoRALinear(wide, 70),
            Stack(wide, 70, **options),
            Stack(few, wide, **options),
            Stack(wide, few, swapped=True, **options),
            Stack(70, wide, swapped=True, **options),
            nn.Tanh(),
        )

    model = nn.Sequential(block(WIDE, 1), block(WIDE - 1, 5), LoRALinear(70, 12))
    return quantize_(model, filter_fn=lambda *_: True, **options).to(device)


def along(dim):
    """`dim`, or the last one, for every parameter that can be cut there."""

    def place(parameter):
        chosen = min(dim, parameter.dim() - 1)
        packed = isinstance(parameter, NF4Tensor)
        blocks = parameter.dim() - 1 - (packed and parameter._swapped)
        fits = not packed or chosen != blocks or parameter.shape[chosen] >= WIDE - 1
        return Shard(chosen if fits else 0)

    return place


def assert_placed(model, whole, dim, mesh):
    """Each rank holds its own part of each weight, and no other bytes."""
    ranks, rank = mesh.size(mesh.ndim - 1), mesh.get_local_rank(mesh.ndim - 1)
    pairs = zip(packed_weights(model).values(), packed_weights(whole).values(), strict=True)
    for parameter, expected in pairs:
        cut, local = along(dim)(expected).dim, parameter.to_local()
        assert parameter.placements[-1] == Shard(cut)
        chunks = expected.chunk(ranks, cut)
        assert local.packed.untyped_storage().nbytes() <= chunks[0].packed.numel()
        if rank < len(chunks):
            assert_same_bytes(local, chunks[rank])
        assert_same_bytes(parameter.to(mesh.device_type).full_tensor(), expected)


@needs_record
@pytest.mark.parametrize(
    ("dim", "packing", "options"),
    [
        (1, {}, {}),
        (2, {}, {"reshard_after_forward": False}),
        slow(1, {"block_size": 16, "double_quant": False}, {}),
        slow(1, {}, {"offload_policy": CPUOffloadPolicy(torch.cuda.is_available())}),
        slow(1, {}, {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}),
    ],
)
def test_matches_one_process(world, dim, packing, options):
    whole = build(world.device, **packing)
    model = shard(copy.deepcopy(whole), world.mesh, shard_placement_fn=along(dim), **options)
    seen = check_gathers(model, whole)
    dtype = torch.bfloat16 if "mp_policy" in options else torch.float32
    train_both(model, whole.to(dtype), world, micro_batches=2, dtype=dtype)
    assert len(seen) == 4 * len(packed_weights(whole))
    assert_placed(model, whole, dim, world.mesh)


@needs_record
def test_hsdp(world):
    replicas = 2 if world.size == 4 else world.size
    shape, names = (replicas, world.size // replicas), ("replicate", "shard")
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=names)
    whole = build(world.device)
    model = shard(copy.deepcopy(whole), mesh, shard_placement_fn=along(1))
    train_both(model, whole, world)
    assert_placed(model, whole, 1, mesh)


@needs_record
def test_compiled_blocks_under_activation_checkpointing(world):
    whole = build(world.device)
    model, backend = (
        copy.deepcopy(whole),
        "inductor" if world.device.type == "cuda" else "aot_eager",
    )
    model[0][1] = torch.compile(checkpoint_wrapper(model[0][1]), fullgraph=True, backend=backend)
    model[1] = checkpoint_wrapper(model[1])
    train_both(shard(model, world.mesh, shard_placement_fn=along(1)), whole, world)


@needs_record
def test_with_tensor_parallelism_on_a_2x2_mesh(world):
    mesh, whole = test_parallel.mesh_2x2(world), test_parallel.mlp(world.device)
    model = test_parallel.parallelize(copy.deepcopy(whole), mesh["tp"])
    columns = model[2].weight
    place = lambda parameter: Shard(1) if parameter is columns else None  # noqa: E731
    fully_shard(model, mesh=mesh["dp"], shard_placement_fn=place)
    assert model[2].weight.to_local().shape == (33, test_parallel.HIDDEN // 4)
    test_parallel.assert_same_model(model, whole, world.device)


@needs_record
def test_a_joined_weight_is_ordinary_held_once_and_freed(world):
    model = shard(build(world.device), world.mesh, shard_placement_fn=along(1))
    (group,), buffers = model[0]._get_fsdp_state()._fsdp_param_groups, []
    layer = model[0][1].base
    (record,) = (each for each in group.fsdp_params if each.sharded_param is layer.weight)

    def look(module, args):
        assert type(module.weight) is NF4Tensor and module.weight._window is None
        assert module.weight.packed.is_contiguous()
        buffers[:] = [
            t.untyped_storage() for t in (module.weight.packed, *record.all_gather_outputs)
        ]
        assert all(
            each.nbytes() == 0 or each.data_ptr() == buffers[0].data_ptr() for each in buffers
        )

    layer.register_forward_pre_hook(look)
    x = torch.ones(2, 70, device=world.device)
    first = model(x)
    assert not any(each.nbytes() for each in buffers)
    first.sum().backward()
    assert not any(each.nbytes() for each in buffers)
    with torch.inference_mode():
        assert relative_error(model(x), first) < 1e-6


def through_shardq(source, target, path):
    shardq.save_checkpoint(path, source)
    shardq.load_checkpoint(path, target)


def through_dcp(source, target, path):
    dcp.save(get_model_state_dict(source), checkpoint_id=path)
    dcp.load(state := get_model_state_dict(target), checkpoint_id=path)
    set_model_state_dict(target, state)


def through_rank_0(source, target, path):
    state = get_model_state_dict(
        source, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
    )
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(target, state, options=options)


def through_a_full_state_dict(source, target, path):
    options = StateDictOptions(full_state_dict=True)
    set_model_state_dict(target, get_model_state_dict(source, options=options), options=options)


@needs_record
@pytest.mark.parametrize(
    "move", [through_shardq, through_dcp, slow(through_rank_0), slow(through_a_full_state_dict)]
)
def test_checkpoints_move_between_placements(world, shared_path, move):
    whole, x = build(world.device), torch.ones(2, 70, device=world.device)
    source = shard(copy.deepcopy(whole), world.mesh)
    for seed, dim in enumerate((1, 2, 1, 0), 1):
        target = shard(build("meta"), world.mesh, shard_placement_fn=along(dim))
        target.to_empty(device=world.device)
        if seed % 2:  # FSDP2 has made its buffers by then.
            target = shard(build(world.device, seed), world.mesh, shard_placement_fn=along(dim))
            target(x).sum().backward()
        move(source, target, shared_path / str(seed))
        assert_placed(target, whole, dim, world.mesh)
        with torch.no_grad():
            assert relative_error(target(x), whole(x)) < 1e-5
        source = target


@needs_record
def test_a_base_that_was_left_out_is_recognised_in_another_placement(world, shared_path):
    def start(dim, seed=0):
        model = shard(build(world.device, seed), world.mesh, shard_placement_fn=along(dim))
        return model, torch.optim.Adam(p for p in model.parameters() if p.requires_grad)

    def step(model, optimizer):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            return model(x)

    x, first, second = torch.ones(2, 70, device=world.device), start(0), start(1)
    step(*first)
    shardq.save_checkpoint(shared_path, *first, include_frozen=False)
    shardq.load_checkpoint(shared_path, *second)
    assert relative_error(step(*second), step(*first)) < 1e-4
    with pytest.raises(CheckpointError, match="different one"):
        shardq.load_checkpoint(shared_path, *start(1, seed=1))


@needs_record
def test_a_checkpoint_replaces_scales_far_from_its_own(world, shared_path):
    """Old and new scales together would need more windows than a row has."""

    def layer(octaves, dim):
        scales = 2.0 ** (octaves + 8 * (torch.arange(WIDE) // 64 % 4))
        linear = nn.Linear(WIDE, 4, bias=False, device=world.device)
        linear.weight = nn.Parameter(to_nf4(scales.expand(4, -1).to(world.device)), False)
        return fully_shard(linear, mesh=world.mesh, shard_placement_fn=lambda _: Shard(dim))

    source, target = layer(0, 1), layer(-60, 0)
    through_shardq(source, target, shared_path)
    assert_same_bytes(target.weight.full_tensor(), source.weight.full_tensor())


@needs_record
@pytest.mark.parametrize("inputs", [WIDE, 72])
def test_a_checkpoint_whose_blocks_run_the_other_way(world, shared_path, inputs):
    torch.manual_seed(0)
    saved = Stack(8, inputs, swapped=True).to(world.device)
    model = Stack(inputs, 8).to(world.device)
    before = model.up.detach().clone()
    fully_shard(model, mesh=world.mesh, shard_placement_fn=lambda _: Shard(1))
    shardq.save_checkpoint(shared_path, saved)
    if inputs == WIDE or world.size == 1:
        shardq.load_checkpoint(shared_path, model)
        before = saved.up
    else:
        with pytest.raises(CheckpointError, match=r"Shard\(1\).*inside a block"):
            shardq.load_checkpoint(shared_path, model)
    model.unshard()
    assert_same_bytes(model.up, before)


def test_a_cut_inside_a_block_is_refused(world):
    if world.size == 1:
        pytest.skip("one rank makes no cut")
    layer = quantize_(nn.Linear(24 * world.size, 8, bias=False, device=world.device))
    with pytest.raises(NotImplementedError, match=r"inside a block of 64.*Shard\(1\)"):
        fully_shard(layer, mesh=world.mesh, shard_placement_fn=lambda _: Shard(1))


def test_a_torch_without_all_gather_input_refuses(world, monkeypatch):
    if fsdp_internals.all_gather_record():
        monkeypatch.setattr(fsdp_internals, "all_gather_record", lambda: None)
    layer = quantize_(nn.Linear(WIDE, 8, bias=False, device=world.device))
    fully_shard(layer, mesh=world.mesh, shard_placement_fn=lambda _: Shard(1))
    with pytest.raises(NotImplementedError, match=r"Shard\(1\).*torch 2\.16"):
        layer(torch.ones(WIDE, device=world.device))
