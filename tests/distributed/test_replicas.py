"""Adapters that are whole on every rank, against one process that sees every rank's batch."""

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

import shardq
from shardq._compat.torch_internals import plain_name
from shardq.parallel import shards
from shardq.parallel.replicas import release
from tests.distributed.test_hf_sharded import assert_sharded, saved, unsharded  # noqa: F401
from tests.hf import tiny


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


@pytest.fixture
def llama(saved):  # noqa: F811
    return saved()


@pytest.fixture
def qwen(saved):  # noqa: F811
    """Tied embeddings, and biases."""
    return saved("qwen2")


def loss(model, world, rank, step=0):
    tokens = tiny.TOKENS.to(world.device) + 7 * rank + step
    return model(tokens, labels=tokens).loss


def mean_loss(model, world, step=0):
    return sum(loss(model, world, rank, step) for rank in range(world.size)) / world.size


def grads(model):
    named = ((plain_name(n), p.grad) for n, p in model.named_parameters() if p.requires_grad)
    return {name: grad if grad is None else shards.whole(grad).cpu() for name, grad in named}


def assert_same_grads(model, expected):
    assert any(grad is not None and grad.any() for grad in grads(expected).values())
    torch.testing.assert_close(grads(model), grads(expected), rtol=1e-3, atol=1e-5)


def pair(path, world, lora=None, **options):
    config = tiny.lora(**(lora or {}))
    model = shardq.from_pretrained(path, peft_config=config, replicate_adapter=True, **options)
    expected = unsharded(path, world.device, config, options.get("dtype"))
    return tiny.perturb_(model).train(), tiny.perturb_(expected).train()


@pytest.fixture
def all_reduces(monkeypatch):
    calls, all_reduce = [], dist.all_reduce
    monkeypatch.setattr(dist, "all_reduce", lambda *a, **k: calls.append(1) or all_reduce(*a, **k))
    return calls


@pytest.mark.parametrize("reentrant", [True, slow(None), slow(False)])
def test_accumulated_gradients_are_averaged_once(reentrant, llama, world, all_reduces):
    model, expected = pair(llama, world)
    if world.size > 1:
        assert_sharded(model, world.size)
        block = model.get_base_model().model.layers[0]
        assert sum(isinstance(p, DTensor) for p in block.parameters()) == 7
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.set_requires_gradient_sync(False)
    loss(model, world, world.rank).backward()
    assert not all_reduces
    model.set_requires_gradient_sync(True)
    (loss(model, world, world.rank, 1) + loss(model, world, world.rank, 2)).backward()
    assert len(all_reduces) == (world.size > 1)
    loss(model, world, world.rank, 3).backward()
    sum(mean_loss(expected, world, step) for step in range(4)).backward()
    assert_same_grads(model, expected)


def test_parameters_that_some_ranks_or_none_use(llama, world):
    model, expected = pair(llama, world)

    def switch_off(each, rank):
        mlp = each.get_base_model().model.layers[0].mlp
        mlp.up_proj.set_adapter([])
        mlp.down_proj.set_adapter([] if rank else "default")
        for name, parameter in mlp.named_parameters():
            parameter.requires_grad_("lora" in name)
        return each

    loss(switch_off(model, world.rank), world, world.rank).backward()
    for rank in range(world.size):
        (loss(switch_off(expected, rank), world, rank) / world.size).backward()
    assert sum(grad is None for grad in grads(model).values()) == 2
    assert_same_grads(model, expected)


def test_hsdp_with_offload(qwen, world, all_reduces):
    if world.size % 2:
        pytest.skip("needs an even number of ranks")
    names = ("replicate", "shard")
    mesh = init_device_mesh(world.device.type, (2, world.size // 2), mesh_dim_names=names)
    offload = {"offload_policy": CPUOffloadPolicy(pin_memory=world.device.type == "cuda")}
    model, expected = pair(qwen, world, {"use_dora": True}, mesh=mesh, fsdp_options=offload)
    loss(model, world, world.rank).backward()
    assert len(all_reduces) == 1
    mean_loss(expected, world).backward()
    assert_same_grads(model, expected)


@pytest.mark.parametrize("policy", [True, slow(False)])
def test_all_that_trains_is_float32_in_a_bfloat16_model(policy, qwen, world):
    lora = {"bias": "all", "modules_to_save": ["lm_head", "input_layernorm"]}
    options = (
        {"fsdp_options": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}} if policy else {}
    )
    model, expected = pair(qwen, world, lora, dtype=torch.bfloat16, **options)
    trained = [p for p in model.parameters() if p.requires_grad]
    assert {(type(p), p.dtype) for p in trained} == {(torch.nn.Parameter, torch.float32)}
    loss(model, world, world.rank).backward()
    mean_loss(expected, world).backward()
    actual, wanted = (
        torch.cat([grad.flatten().float() for grad in grads(each).values() if grad is not None])
        for each in (model, expected)
    )
    assert (actual - wanted).norm() < 0.03 * wanted.norm()


def test_one_rank_is_not_sharded(llama, world):
    names = ("others", "alone")
    mesh = init_device_mesh(world.device.type, (world.size, 1), mesh_dim_names=names)["alone"]
    model, expected = pair(llama, world, mesh=mesh)
    assert not any(isinstance(module, FSDPModule) for module in model.modules())
    model.set_requires_gradient_sync(True)
    for each in (model, expected):
        loss(each, world, world.rank).backward()
    assert_same_grads(model, expected)


@pytest.mark.parametrize("include_frozen", [False, slow(True)])
@pytest.mark.parametrize("replicated_first", [False, True])
def test_checkpoints_move_between_arrangements(
    replicated_first, include_frozen, qwen, shared_path, world
):
    def start(replicate):
        model = shardq.from_pretrained(qwen, peft_config=tiny.lora(), replicate_adapter=replicate)
        return model, torch.optim.Adam([p for p in model.parameters() if p.requires_grad], eps=1e-4)

    def step(model, optimizer):
        loss(model, world, world.rank).backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second = start(replicated_first), start(not replicated_first)
    step(*first)
    shardq.save_checkpoint(shared_path / "saved", *first, include_frozen=include_frozen)
    shardq.load_checkpoint(shared_path / "saved", *second)
    tiny.assert_same(first[0], second[0])
    step(*first)
    step(*second)
    torch.testing.assert_close(tiny.contents(first[0]), tiny.contents(second[0]))


def test_export(qwen, shared_path, world):
    model, expected = pair(qwen, world)
    for format in ("adapter", "merged"):
        shardq.export(model, shared_path / format, format)
    again = PeftModel.from_pretrained(
        tiny.loaded_whole(qwen, world.device), shared_path / "adapter"
    )
    tiny.assert_same_logits(again, expected, world.device)
    merged = shardq.from_pretrained(shared_path / "merged", filter_fn=lambda *_: False)
    tiny.assert_same_logits(merged, expected, world.device)


@pytest.mark.parametrize("replicate", [False, slow(True)])
def test_an_adapter_added_after_sharding(replicate, qwen, world):
    def adapt(base, seed):
        torch.manual_seed(seed)
        return get_peft_model(base, tiny.lora(init_lora_weights=False))

    base = shardq.from_pretrained(qwen, replicate_adapter=replicate).requires_grad_(False)
    tiny.logits(base, world.device)  # Leaves the root gathered.
    model, expected = adapt(base, world.rank), adapt(unsharded(qwen, world.device), 0)
    loss(model, world, world.rank).backward()
    mean_loss(expected, world).backward()
    assert_same_grads(model, expected)
    tiny.assert_same(model, expected)


def test_ranks_that_add_different_adapters_all_fail(llama, world):
    if world.size == 1:
        pytest.skip("needs several ranks")
    model = get_peft_model(shardq.from_pretrained(llama), tiny.lora(r=2 + world.rank))
    with pytest.raises(RuntimeError, match=r"different parameters.*lora_A"):
        loss(model, world, world.rank)


def test_a_module_that_feeds_the_model_must_be_synchronised(llama, world):
    if world.size == 1:
        pytest.skip("needs several ranks")
    model = shardq.from_pretrained(llama, peft_config=tiny.lora())
    projector = torch.nn.Linear(5, 64, bias=False, device=world.device)
    features = torch.randn(1, 4, 5, device=world.device) + world.rank
    with pytest.raises(RuntimeError, match=r"shape \(64, 5\).*differs between ranks"):
        model(inputs_embeds=projector(features)).logits.sum().backward()
    projector.zero_grad()
    synchronised = torch.nn.parallel.DistributedDataParallel(projector)
    model(inputs_embeds=synchronised(features)).logits.sum().backward()
    assert projector.weight.grad.any()


def test_a_parameter_unfrozen_later_is_averaged(llama, world):
    model, expected = pair(llama, world)
    loss(model, world, world.rank).backward()
    model.zero_grad()
    for each in (model, expected):
        each.get_base_model().model.norm.requires_grad_(True)
    loss(model, world, world.rank).backward()
    mean_loss(expected, world).backward()
    assert_same_grads(model, expected)


def test_an_optimizer_follows_an_adapter_out_of_fsdp(llama, world):
    config = tiny.lora(modules_to_save=["lm_head"])
    model = tiny.perturb_(shardq.from_pretrained(llama, peft_config=config))
    expected = tiny.perturb_(unsharded(llama, world.device, config))
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, expected)]
    for step in range(2):
        loss(model, world, world.rank, step).backward()
        mean_loss(expected, world, step).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step == 0:
            tiny.logits(model, world.device)
            release.replicate_trained_(model)
    assert not any(isinstance(p, DTensor) for p in model.parameters() if p.requires_grad)
    torch.testing.assert_close(tiny.contents(model), tiny.contents(expected))
