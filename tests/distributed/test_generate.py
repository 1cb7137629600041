"""Generation from sharded weights, against one process with stock transformers and PEFT."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

import shardq
from shardq import _world
from shardq._compat.collective_count import collectives_entered
from shardq.generation.budget import Budget
from shardq.generation.sampler import Sampling
from shardq.hf.generate.api import complete
from tests.distributed.test_experts import assert_step_is_that_of_one_process, load, saved
from tests.hf import mixtures, tiny
from tests.hf.generating import assert_greedy_and_right, assert_right, prompts_of

pytestmark = pytest.mark.filterwarnings("error:shardq")
greedy = partial(shardq.generate, max_new_tokens=5, temperature=0, stop_tokens=())


@pytest.fixture
def folder(world, shared_path):
    return saved(world, shared_path, num_experts=5, num_hidden_layers=3)


def models(folder, world, **keywords):
    model = shardq.optimize_(tiny.perturb_(load(folder, **keywords))).train()
    return model, mixtures.stock_twin(model, folder, mixtures.lora(), world.device)


def own_prompts(world):
    """Of several ranks, the last has none."""
    is_idle = 0 < world.rank == world.size - 1
    return [] if is_idle else prompts_of(*range(3 + world.rank, 5 + 2 * world.rank))


def sharded_names(model):
    return [name for name, p in model.named_parameters() if isinstance(p, DTensor)]


def counted(function):
    first = collectives_entered()
    dist.barrier()  # It counts once for each kind of device that the group serves.
    before = collectives_entered()
    return function(), (collectives_entered() - before) / (before - first)


@pytest.mark.parametrize("replicate", [False, True])
def test_weights_are_gathered_once_and_training_goes_on(world, folder, replicate):
    model, stock = models(folder, world, replicate_adapter=replicate)
    prompts, names = own_prompts(world), sharded_names(model)
    assert any("experts" in name for name in names) or (replicate and world.size == 1)
    for _ in range(2):  # Before any forward, and after a step.
        assert_greedy_and_right(stock, prompts, greedy(model, prompts))
        assert sharded_names(model) == names
        assert_step_is_that_of_one_process(model, folder, world)
        model.zero_grad()
    _, few = counted(lambda: greedy(model, prompts, max_new_tokens=2))
    _, many = counted(lambda: greedy(model, prompts, max_new_tokens=9 + world.rank))
    assert few == many <= 5 + 11  # One for each of FSDP2's groups, and the ranks' agreements.

    for parameter in (p for each in (model, stock) for p in each.parameters() if p.requires_grad):
        parameter.detach().mul_(2)
    assert_greedy_and_right(stock, prompts, greedy(model, prompts))


@pytest.mark.parametrize("units", [0, 2])
def test_blocks_that_do_not_fit_are_gathered_in_step(world, folder, monkeypatch, units):
    model, stock = models(folder, world)
    monkeypatch.setattr(Budget, "units_that_fit", lambda _, s: len(s) if world.rank else units)
    prompts = own_prompts(world)
    with pytest.warns(match="gathers some blocks again"):
        greedy(model, prompts)
        replies, many = counted(lambda: greedy(model, prompts, max_new_tokens=5))
        _, few = counted(lambda: greedy(model, prompts, max_new_tokens=4))
    assert_greedy_and_right(stock, prompts, replies)
    assert many - few == (3 - units + 1) * (world.size > 1)  # With one to see who is still busy.
    assert_step_is_that_of_one_process(model, folder, world)


def test_expert_parallel_tokens_travel(world, folder):
    model, stock = models(folder, world, expert_parallel=world.size)
    prompts = own_prompts(world)
    assert_greedy_and_right(stock, prompts, greedy(model, prompts, max_new_tokens=3 + world.rank))
    assert_step_is_that_of_one_process(model, folder, world)


@pytest.mark.parametrize("expert_parallel", [1, 2])
def test_hsdp(world, folder, expert_parallel):
    if world.size != 4:
        pytest.skip("needs 4 ranks")
    mesh = init_device_mesh(world.device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    model, stock = models(folder, world, mesh=mesh, expert_parallel=expert_parallel)
    prompts = own_prompts(world) if world.rank < 2 else []
    assert_greedy_and_right(stock, prompts, greedy(model, prompts))
    assert_step_is_that_of_one_process(model, folder, world)


def test_replicas_that_have_no_prompts_or_need_the_stock_code(world, folder, recwarn):
    if world.size == 1:
        pytest.skip("needs a second replica")
    mesh = init_device_mesh(
        world.device.type, (world.size, 1), mesh_dim_names=("replicate", "shard")
    )
    model, stock = models(folder, world, mesh=mesh, replicate_adapter=True)
    prompts = own_prompts(world)
    assert_greedy_and_right(stock, prompts, greedy(model, prompts))
    ids = torch.tensor(prompts_of(4), device=world.device)
    options = {"max_new_tokens": 3, "repetition_penalty": 1.0 + world.rank}
    assert torch.equal(
        model.generate(ids, **options), stock.generate(ids, **options, synced_gpus=False)
    )


def test_offloaded_and_in_mixed_precision(world, folder):
    policies = {"offload_policy": CPUOffloadPolicy(pin_memory=False)}
    policies["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, stock = models(folder, world, fsdp_options=policies)
    prompts = own_prompts(world)
    assert_right(stock, prompts, greedy(model, prompts), bound=0.2)


@pytest.mark.parametrize("beams", [1, 2])
def test_the_models_own_method(world, folder, recwarn, beams):
    """If one rank needs the stock code, all of them run it."""
    model, stock = models(folder, world)
    ids = torch.tensor(prompts_of(4 + world.rank), device=world.device)
    options = {"max_new_tokens": 3 + world.rank, "num_beams": 1 if world.rank else beams}
    for _ in range(2):
        expected = stock.generate(ids, **options, synced_gpus=False)
        assert torch.equal(model.generate(ids, **options), expected)
        assert_step_is_that_of_one_process(model, folder, world)
        model.zero_grad()
    assert sum("generation to" in str(each.message) for each in recwarn) == beams - 1


def test_the_stock_road_with_uneven_ranks(world, folder):
    model, stock = models(folder, world)
    prompts = own_prompts(world)
    with model.get_base_model().register_forward_hook(lambda *_: None), pytest.warns(match="hook"):
        replies = greedy(model, prompts, max_new_tokens=3 + world.rank)
    assert_greedy_and_right(stock, prompts, replies)
    assert_step_is_that_of_one_process(model, folder, world)


@pytest.mark.parametrize("way", ["alone", "in step", "stock"])
def test_one_ranks_error_is_raised_on_all(world, folder, way):
    model, _ = models(folder, world, expert_parallel=world.size if way == "in step" else 1)
    with pytest.raises(ValueError, match=r"prompts\[0\] is empty"):
        greedy(model, [[3] if world.rank else []])
    steps = []

    def fail_later():
        steps.append(None)
        if world.rank == 0 and len(steps) == 3:
            raise KeyError("from the caller")

    base = model.get_base_model()
    hook = base.register_forward_hook(lambda *_: None)
    if way != "stock":
        hook.remove()
    with pytest.raises(KeyError, match="from the caller"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        complete(model, [[3], [4, 5]], Sampling(6, stop_tokens=()), on_step=fail_later)
    hook.remove()
    assert_step_is_that_of_one_process(model, folder, world)


@pytest.mark.parametrize("kind", [MemoryError, FloatingPointError])
def test_the_engines_errors_keep_their_class_on_other_ranks(world, folder, kind):
    def fail():
        if world.rank == 0:
            raise kind("from rank 0")

    with pytest.raises(kind, match="from rank 0"):
        complete(load(folder), [[3]], Sampling(2), on_step=fail)


def test_an_adapter_added_after_sharding_is_rank_0s(world, folder):
    base = shardq.from_pretrained(folder)
    torch.manual_seed(world.rank)
    model = get_peft_model(base, tiny.lora(init_lora_weights=False, target_modules=["q_proj"]))
    replies = greedy(model, prompts_of(5))
    assert all(theirs == replies for theirs in _world.gather(replies))
    assert_greedy_and_right(model, prompts_of(5), replies)
