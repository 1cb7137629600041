"""`optimize_` on a sharded model, against the stock model in one process."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from peft import get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

import shardq
from benchmarks.models import CountingAllGather
from shardq import _world
from shardq._compat.torch_internals import fsdp_unit_of
from shardq.hf.optimize.api import optimized_parts
from shardq.parallel import shards
from shardq.training import budget
from tests.checks import relative_error, slow_on_cpu
from tests.hf import replaying, tiny
from tests.hf.pairs import batch, stock_twin
from tests.hf.table import CONFIGS

pytestmark = pytest.mark.filterwarnings("error:shardq leaves")
LAYERS = 8


@pytest.fixture
def folder(world, shared_path):
    if world.rank == 0:
        tiny.save(shared_path, num_hidden_layers=LAYERS, head_dim=32)
    _world.gather(None)
    return shared_path


def alone(folder, world, config):
    base = tiny.loaded_whole(folder, world.device)
    return get_peft_model(base, config).train()


def load(folder, world, config, replicate, **settings):
    """The sharded, optimized model, and a stock one with the same values."""
    model = shardq.from_pretrained(folder, peft_config=config, replicate_adapter=replicate)
    expected = alone(folder, world, config)
    values = tiny.contents(tiny.perturb_(model))
    for name, parameter in expected.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(values[name])
    return shardq.optimize_(model, **settings).train(), expected


def inputs(rank, device, micro=0):
    """Ranks differ in their tokens and packing. The last has no targets in its first pass."""
    ids = (tiny.TOKENS + 5 * rank + micro).to(device)
    positions = torch.tensor([[*range(3 + rank), *range(9 - rank)], range(12)], device=device)
    labels = ids if micro or rank != 2 else torch.full_like(ids, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}


def assert_step_alike(model, expected, world, passes=1, switches_late=False):
    for micro in range(passes):
        if not switches_late:
            model.set_requires_gradient_sync(micro == passes - 1)
        output = model(**inputs(world.rank, world.device, micro), num_items_in_batch=10)
        assert output.logits is None
        model.set_requires_gradient_sync(micro == passes - 1)
        output.loss.backward()
        for rank in range(world.size):
            expected(**inputs(rank, world.device, micro), num_items_in_batch=10).loss.backward()
    ours, theirs = (
        torch.cat([shards.whole(p.grad).flatten() for p in m.parameters() if p.requires_grad])
        for m in (model, expected)
    )
    assert relative_error(ours, theirs / world.size) < 1e-4
    for each in (model, expected):
        each.zero_grad()
    if world.size > 1:
        for layer in model.get_base_model().model.layers:
            weight = layer.mlp.up_proj.weight
            assert isinstance(weight, DTensor) and len(weight.to_local()) < len(weight)


@pytest.mark.parametrize(
    ("replicate", "adapter", "settings"),
    [
        (False, {"modules_to_save": ["lm_head"]}, {"activations": "recompute"}),
        slow_on_cpu(True, {"modules_to_save": ["lm_head"]}, {"activations": "offload"}),
        (True, {}, {"activations": "keep", "compute": "int8"}),
    ],
)
def test_gradients_are_those_of_one_process(folder, world, replicate, adapter, settings):
    model, expected = load(folder, world, tiny.lora(**adapter), replicate, **settings)
    if "compute" in settings:  # No stock model rounds as this does.
        shardq.optimize_(expected, **settings)
    for passes in (1, 2):
        assert_step_alike(model, expected, world, passes)


def test_before_fully_shard(folder, world):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(tiny.perturb_(alone(folder, world, tiny.lora())))
    shardq.optimize_(models[0])
    for module in (*models[0].get_base_model().model.layers, models[0]):
        fully_shard(module, mesh=world.mesh)
    assert_step_alike(*models, world)


@pytest.mark.parametrize(
    ("replicate", "activations"), [(False, "keep"), slow_on_cpu(True, "recompute")]
)
def test_graphs_follow_the_gathered_weights(folder, world, monkeypatch, replicate, activations):
    replays = replaying.count_replays(monkeypatch, world.device)
    model, expected = load(folder, world, tiny.lora(), replicate, activations=activations)
    for _ in range(3):  # In the last, kept blocks have graphs of their own.
        assert_step_alike(model, expected, world, passes=2)
    assert len(replays) == 4 * 2 * LAYERS


@pytest.mark.parametrize("units", ["the root alone", slow_on_cpu("compiled blocks")])
def test_graphs_follow_weights_that_other_modules_gather(folder, world, monkeypatch, units):
    replays, models = replaying.count_replays(monkeypatch, world.device), []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(tiny.perturb_(alone(folder, world, tiny.lora())))
    shardq.optimize_(models[0], activations="recompute")
    layers = models[0].get_base_model().model.layers
    for index in range(LAYERS) if units == "compiled blocks" else ():
        layers[index] = fully_shard(torch.compile(layers[index], backend="eager"), mesh=world.mesh)
    fully_shard(models[0], mesh=world.mesh, reshard_after_forward=True)
    for _ in range(6):
        assert_step_alike(*models, world)
    assert replays


@pytest.mark.slow_on_cpu
def test_auto_follows_the_fullest_rank_and_gathers_once_a_step(folder, world, monkeypatch):
    if world.size == 1:
        pytest.skip("one rank gathers nothing")
    readings = iter(range(0, 10**9, 100))  # So a recomputed block seems to save 100 bytes.
    gauge = SimpleNamespace(allocated=lambda: next(readings), peak=lambda: 0, usable=lambda: 0)
    monkeypatch.setattr(budget, "gauge_for", lambda _: gauge)
    model, expected = load(folder, world, tiny.lora(), True, compile=False)
    runner, gathered = optimized_parts(model).runners[0], CountingAllGather(model)
    assert len(set(map(fsdp_unit_of, runner.blocks))) == LAYERS // 2

    def step(room):
        gauge.usable, gathered.bytes = lambda: room, 0
        assert_step_alike(model, expected, world, passes=2)
        return runner.kept, gathered.bytes

    step(-1e9)  # The loss probes the model once.
    kept, recomputing = step(-1e9)
    assert kept == 0 and step(-1e9 if world.rank == 1 else 1e12) == (0, recomputing)
    kept, holding = step(1e12)
    # Each block is gathered once in place of four times, padding aside.
    saved = 3 * runner.gathers.unit_bytes * LAYERS // 2
    assert kept == LAYERS and recomputing - holding == pytest.approx(saved, rel=0.05)
    assert step(-1e9) == (0, recomputing)


@pytest.mark.parametrize("last", ["a forward with no backward", "a switch after the forward"])
def test_auto_leaves_no_stale_weights(folder, world, monkeypatch, last):
    readings = iter(range(0, 10**9, 100))
    gauge = SimpleNamespace(allocated=lambda: next(readings), peak=int, usable=lambda: 1e12)
    monkeypatch.setattr(budget, "gauge_for", lambda _: gauge)
    model, expected = load(folder, world, tiny.lora(), False, compile=False)
    trained = [[p for p in m.parameters() if p.requires_grad] for m in (model, expected)]
    assert_step_alike(model, expected, world)
    if last == "a forward with no backward":
        model(**inputs(world.rank, world.device))
    else:
        assert_step_alike(model, expected, world, passes=2, switches_late=True)
    assert optimized_parts(model).runners[0].kept == LAYERS
    for parameter in (*trained[0], *trained[1]):  # As an optimizer would.
        shards.local(parameter).mul_(2)
    assert_step_alike(model, expected, world)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5_text", {}),
        slow_on_cpu("gemma4_text", {}),
        slow_on_cpu("gpt_oss", {"replicate_adapter": True}),
        slow_on_cpu("gpt_oss", {"expert_parallel": None}),
        slow_on_cpu("llama4_text", {"expert_parallel": None}),
        ("glm4_moe", {"expert_parallel": None}),
    ],
)
def test_ranks_may_differ_in_padding_and_in_their_path(shared_path, world, name, options):
    """The second rank's mask has a gap, so transformers runs its blocks."""
    if world.rank == 0:
        config = AutoConfig.for_model(name, **tiny.FAMILIES["llama"] | CONFIGS[name])
        AutoModelForCausalLM.from_config(config).save_pretrained(shared_path)
    _world.gather(None)
    adapter = tiny.lora(target_modules=["q_proj", "o_proj", "out_proj"])
    options = {key: world.size if value is None else value for key, value in options.items()}
    model = shardq.from_pretrained(shared_path, peft_config=adapter, **options)
    expected = stock_twin(get_peft_model(tiny.loaded_whole(shared_path, world.device), adapter))
    values = tiny.contents(tiny.perturb_(model))
    for key, parameter in expected.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(values[key])
    shardq.optimize_(model, activations="recompute").train()
    if world.rank == 1:
        stock_twin(model)
    kinds = ["right", "gap", "left", "whole"][: world.size]
    with warnings.catch_warnings():
        may_leave = world.rank == 1 or "expert_parallel" in options
        warnings.filterwarnings("ignore" if may_leave else "error", "shardq leaves")
        model(**batch(world.device, kinds[world.rank])).loss.backward()
    for kind in kinds:
        expected.train()(**batch(world.device, kind)).loss.backward()
    ours, theirs = (
        torch.cat([shards.whole(p.grad).flatten() for p in m.parameters() if p.requires_grad])
        for m in (model, expected)
    )
    assert relative_error(ours, theirs / world.size) < 1e-4
