"""Stock `fully_shard` over NF4 weights, against the same model in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from shardq import NF4Tensor, quantize_, to_nf4
from shardq._compat import lookup, torch_internals
from shardq.tensor import fsdp as hooks
from tests.checks import assert_same_bytes, relative_error
from tests.distributed.toy import build, packed_weights


def shard(model, mesh, **options):
    for block in model[:2]:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


class LateGather:
    """FSDP2's all-gather as a slow rank runs it."""

    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        torch.cuda._sleep(500_000_000)
        dist.all_gather_into_tensor(output_tensor, input_tensor, group)
        self.done = torch.cuda.current_stream().record_event()


def assert_sharded(model, whole, mesh):
    """Each rank holds its rows of each weight, and no more bytes than the longest shard."""
    ranks, rank = mesh.size(mesh.ndim - 1), mesh.get_local_rank(mesh.ndim - 1)
    pairs = zip(packed_weights(model).values(), packed_weights(whole).values(), strict=True)
    for param, expected in pairs:
        assert isinstance(param, DTensor)
        length, local = -(-len(expected) // ranks), param.to_local()
        assert_same_bytes(local, expected[rank * length : (rank + 1) * length])
        assert local.packed.untyped_storage().nbytes() <= expected[:length].packed.numel()


def check_gathers(model, whole):
    """Compare every weight with the unsharded one, each time its module runs."""
    seen = []
    for module, twin in zip(
        *(
            [m for m in root.modules() if hasattr(m, "up") or hasattr(m, "weight")]
            for root in (model, whole)
        ),
        strict=True,
    ):

        def compare(module, args, twin=twin):
            for name, expected in twin.named_parameters(recurse=False):
                if isinstance(expected, NF4Tensor):
                    assert_same_bytes(getattr(module, name), expected)
                    seen.append(name)

        module.register_forward_pre_hook(compare)
    return seen


def train_both(model, whole, world, micro_batches=1, dtype=torch.float32, between=None):
    """Each rank takes its part of a batch that `whole` takes at once."""
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    trained = [[p for p in m.parameters() if p.requires_grad] for m in (model, whole)]
    optimizers = [torch.optim.SGD(params, lr=0.02, foreach=False) for params in trained]
    generator = torch.Generator().manual_seed(1)
    for _ in range(2):
        batch = torch.randn(world.size, micro_batches, 3, 70, generator=generator)
        batch, loss = batch.to(world.device, dtype), torch.zeros((), device=world.device)
        for index, part in enumerate(batch[world.rank]):
            model.set_requires_gradient_sync(index == micro_batches - 1)
            part_loss = model(part).float().square().mean() / micro_batches
            part_loss.backward()
            loss += part_loss.detach() / world.size
        dist.all_reduce(loss)
        expected = whole(batch).float().square().mean()
        expected.backward()
        assert relative_error(loss, expected) < tolerance
        ours = torch.cat([p.grad.to(world.device).full_tensor().flatten() for p in trained[0]])
        assert relative_error(ours, torch.cat([p.grad.flatten() for p in trained[1]])) < tolerance
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if between:
            between()


@pytest.mark.parametrize(
    "options",
    [
        {"reshard_after_forward": True},
        {"reshard_after_forward": False},
        {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
        pytest.param({"offload_policy": CPUOffloadPolicy(pin_memory=True)}, marks=pytest.mark.gpu),
    ],
    ids=["reshard", "keep", "offload", "offload-pinned"],
)
def test_matches_one_process(world, options):
    whole = build(world.device)
    model = shard(copy.deepcopy(whole), world.mesh, **options)
    seen = check_gathers(model, whole)
    train_both(model, whole, world)
    assert len(seen) == 2 * len(packed_weights(whole))
    assert_sharded(model, whole, world.mesh)
    if policy := options.get("offload_policy"):
        for param in packed_weights(model).values():
            packed = param.to_local().packed
            assert packed.is_cpu and (not packed.numel() or packed.is_pinned() == policy.pin_memory)


@pytest.mark.parametrize("renamed", ["registry", "fields"])
def test_gathers_outlive_the_fsdp_internals_that_only_messages_need(world, renamed, monkeypatch):
    whole = build(world.device)
    model = shard(copy.deepcopy(whole), world.mesh)
    assert torch_internals.fsdp_plans(model[0].up.base, NF4Tensor) == [(0, False)]
    # FSDP2 itself still needs them, so they are hidden from shardq alone.
    if renamed == "registry":
        monkeypatch.setattr(torch_internals, "find", lambda path: lookup.find(path + "_renamed"))
    else:
        monkeypatch.setattr(torch_internals, "_fsdp_groups", lambda state: [object()])
    assert torch_internals.fsdp_plans(model[0].up.base, NF4Tensor) == []
    seen = check_gathers(model, whole)
    train_both(model, whole, world)
    assert len(seen) == 2 * len(packed_weights(whole))


def test_float32_scales_and_small_blocks(world):
    whole = build(world.device, block_size=16, double_quant=False)
    model = shard(copy.deepcopy(whole), world.mesh)
    check_gathers(model, whole)
    train_both(model, whole, world)


def test_a_model_quantized_on_the_cpu_moves_and_stays_frozen(world):
    model, whole = shard(build("cpu"), world.mesh), build(world.device)
    assert not any(param.requires_grad for param in packed_weights(model).values())
    train_both(model, whole, world)
    assert_sharded(model, whole, world.mesh)


def test_mixed_precision(world):
    whole = build(world.device)
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    model = shard(copy.deepcopy(whole), world.mesh, mp_policy=policy)
    check_gathers(model, whole)
    train_both(model, whole.bfloat16(), world, dtype=torch.bfloat16)
    assert_sharded(model, whole, world.mesh)


def test_hsdp(world):
    replicas = 2 if world.size == 4 else world.size
    shape, names = (replicas, world.size // replicas), ("replicate", "shard")
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=names)
    whole = build(world.device)
    model = shard(copy.deepcopy(whole), mesh)
    check_gathers(model, whole)
    train_both(model, whole, world)
    assert_sharded(model, whole, mesh)


def test_activation_checkpointing_accumulation_and_prefetching(world):
    whole = build(world.device)
    model = copy.deepcopy(whole)
    model[0], model[1] = checkpoint_wrapper(model[0]), checkpoint_wrapper(model[1])
    shard(model, world.mesh)
    model[0].set_modules_to_forward_prefetch([model[1]])
    model[1].set_modules_to_backward_prefetch([model[0]])
    train_both(model, whole, world, micro_batches=3)
    assert_sharded(model, whole, world.mesh)


def test_compiled_blocks_under_activation_checkpointing(world):
    whole = build(world.device)
    model = copy.deepcopy(whole)
    for index in range(2):
        model[index] = checkpoint_wrapper(model[index])
        backend = "inductor" if world.device.type == "cuda" else "aot_eager"
        model[index] = torch.compile(model[index], fullgraph=True, backend=backend)
    train_both(shard(model, world.mesh), whole, world)
    assert_sharded(model, whole, world.mesh)


@pytest.mark.parametrize("offload", [False, True])
def test_meta_init(world, offload):
    whole = build(world.device)
    options = {"offload_policy": CPUOffloadPolicy(world.device.type == "cuda")} if offload else {}
    model = shard(build("meta"), world.mesh, **options)
    model.to_empty(device="cpu" if offload else world.device)
    with torch.no_grad():
        for param, source in zip(model.parameters(), whole.parameters(), strict=True):
            length = -(-len(source) // world.size)
            param.to_local().copy_(source[world.rank * length : (world.rank + 1) * length])
    check_gathers(model, whole)
    train_both(model, whole, world)
    assert_sharded(model, whole, world.mesh)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_generation_between_steps(world, mode):
    whole = build(world.device)
    model = shard(copy.deepcopy(whole), world.mesh, reshard_after_forward=True)

    def generate():
        ours = theirs = torch.ones(1, 70, device=world.device)
        with mode():
            for _ in range(3):
                ours = torch.cat([ours[:, 12:], model.eval()(ours)], 1)
                theirs = torch.cat([theirs[:, 12:], whole(theirs)], 1)
        assert relative_error(ours, theirs) < 1e-4
        model.train()

    train_both(model, whole, world, between=generate)


def test_the_gathered_weight_is_freed_after_forward(world):
    model, gathered = shard(build(world.device), world.mesh), []
    model[0].up.base.register_forward_pre_hook(lambda m, args: gathered.append(m.weight.packed))
    output = model(torch.ones(2, 70, device=world.device))
    assert gathered[0].untyped_storage().nbytes() == 0
    output.sum().backward()
    assert gathered[0].untyped_storage().nbytes() == 0


class CountingAllGather:
    def __init__(self):
        self.bytes = 0

    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        self.bytes += output_tensor.nbytes
        return dist.all_gather_into_tensor(output_tensor, input_tensor, group, async_op)


def test_gathers_move_packed_bytes(world):
    if world.size == 1:
        pytest.skip("one rank gathers nothing")
    like, moved = {"device": world.device, "dtype": torch.bfloat16}, []
    for convert in (lambda layer: layer, quantize_):
        layer = fully_shard(convert(nn.Linear(4096, 48, bias=False, **like)), mesh=world.mesh)
        layer.set_custom_all_gather(counter := CountingAllGather())
        with torch.no_grad():
            layer(torch.ones(4096, **like))
        moved.append(counter.bytes)
    assert moved[0] == 48 * 4096 * 2
    assert 0.25 < moved[1] / moved[0] <= 0.265


def test_an_integer_reshard_after_forward_is_refused(world):
    if world.size != 4:
        pytest.skip("needs a divisor of the world size")
    model = shard(build(world.device), world.mesh, reshard_after_forward=2)
    with pytest.raises(NotImplementedError, match="integer reshard_after_forward"):
        model(torch.ones(2, 70, device=world.device))


def test_a_1d_parameter_is_refused(world):
    layer = nn.Linear(8, 64 * world.size, device=world.device)
    layer.bias = nn.Parameter(to_nf4(layer.bias), requires_grad=False)
    with pytest.raises(NotImplementedError, match="1-D"):
        fully_shard(layer, mesh=world.mesh)(torch.ones(8, device=world.device))


def test_quantizing_after_sharding_is_refused(world):
    layer = fully_shard(nn.Linear(64, 8, device=world.device), mesh=world.mesh)
    with pytest.raises(ValueError, match=r"weight.*before fully_shard"):
        quantize_(layer)
    quantize_(shard(build(world.device), world.mesh))


def behind_frozen_embeddings(world):
    """Backward prefetches the embeddings, and never reaches them."""
    embeddings = nn.Embedding(9, 70, device=world.device).requires_grad_(False)
    model = nn.Sequential(embeddings, *build(world.device))
    for module in (*model, model):
        fully_shard(module, mesh=world.mesh)
    return model, torch.arange(9, device=world.device)


def test_each_backward_waits_once_for_the_gathers(world, monkeypatch):
    waits = []
    monkeypatch.setattr(hooks, "_wait_for_gathers", lambda device: waits.append(device.type))
    model, tokens = behind_frozen_embeddings(world)
    for count in range(2):
        loss = model(tokens).sum()
        assert len(waits) == count and torch_internals.fsdp_gather_streams()
        loss.backward()
        torch.get_device_module(world.device).synchronize()
    assert waits == [world.device.type] * 2


@pytest.mark.gpu
def test_an_unused_gather_cannot_outlast_the_backward(world):
    if world.size == 1:
        pytest.skip("one rank gathers nothing")
    (model, tokens), gather = behind_frozen_embeddings(world), LateGather()
    model(tokens).sum().backward()  # Compiling would give the gather time to finish.
    model[0].set_custom_all_gather(gather)
    model.set_requires_gradient_sync(False)
    loss = model(tokens).sum()
    used = gather.done
    loss.backward()
    torch.cuda.current_stream().synchronize()
    assert gather.done is not used and gather.done.query()
