"""Blocks replayed from graphs against the same blocks run one kernel at a time."""

import pytest
import torch

import shardq
from shardq.hf.optimize.api import optimized_parts
from shardq.hf.optimize.experts import expert_layers, watch_choices
from shardq.training import budget
from tests.checks import relative_error, slow_on_cpu
from tests.hf import replaying, tiny
from tests.hf.pairs import assert_alike, batch, build

pytestmark = pytest.mark.filterwarnings("error:shardq runs blocks without")


@pytest.fixture
def replays(monkeypatch, device):
    return replaying.count_replays(monkeypatch, device)


def warmed(device, kind="llama", adapter=None, config=None, **settings):
    """A model that is about to replay, and its twin that never does."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    sizes = {"num_hidden_layers": 3, "head_dim": 32, "dtype": dtype, **(config or {})}
    settings = {"activations": "recompute", **settings}
    models = [
        shardq.optimize_(build(device, kind, adapter, **sizes), compile=compile, **settings)
        for compile in (None, False)
    ]
    for _ in range(2):
        assert_same(*models, batch(device))
    return models


def assert_same(ours, eager, inputs):
    # Flash attention's backward adds in no fixed order.
    assert_alike(ours, eager, inputs, 5e-3 if ours.dtype == torch.bfloat16 else 1e-6)


WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}

EXPERTS = {"moe_intermediate_size": 32, "num_experts": 5, "num_experts_per_tok": 2}
ON_EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}


@pytest.mark.parametrize(
    ("kind", "adapter", "config", "settings"),
    [
        ("llama", {"alpha_pattern": {"layers.1.mlp.up_proj": 9}}, {}, {}),
        slow_on_cpu("qwen2", {"bias": "all"}, {}, {"activations": "keep"}),
        ("qwen3", {}, {}, {"activations": "keep", "compute": "int8"}),
        slow_on_cpu(
            "mistral", {"target_modules": ["k_proj"]}, {"sliding_window": 4}, {"compute": "int8"}
        ),
        slow_on_cpu("gemma3_text", {}, WINDOWS, {}),
        ("qwen3_moe", ON_EXPERTS, EXPERTS, {}),
        slow_on_cpu("qwen3_moe", {"target_modules": ["v_proj"]}, EXPERTS, {"activations": "keep"}),
    ],
)
def test_replays_follow_the_data_and_the_training(device, replays, kind, adapter, config, settings):
    models = warmed(device, kind, adapter, config, **settings)
    assert not replays
    for name in ("whole", "packed", "right", "gap", "whole", "packed"):
        assert_same(*map(tiny.perturb_, models), batch(device, name))
    assert len(replays) == 6 * 3 * 2


@pytest.mark.parametrize("activations", ["keep", "recompute"])
def test_forwards_and_backwards_in_any_order_accumulate(device, replays, activations):
    grads = []
    for model in warmed(device, activations=activations):
        with torch.autocast(device.type, torch.bfloat16):
            losses = [model(**batch(device, name)).loss for name in ("packed", "right", "left")]
        losses[1].backward(retain_graph=True)
        sum(losses).backward()
        grads.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert len(replays) == 3 * 7 and relative_error(*grads) < 5e-3


def test_changes_to_the_model_are_noticed(device, replays):
    models = warmed(device, compute="int8")
    assert_same(*models, batch(device))
    for change in (
        lambda layer: layer.self_attn.q_proj.scale_layer(3.0),
        lambda layer: layer.mlp.up_proj.enable_adapters(False),
        lambda layer: layer.mlp.gate_proj.weight.copy_(4 * layer.mlp.up_proj.weight.dequantize()),
        lambda layer: layer.input_layernorm.weight.requires_grad_(),
        lambda layer: layer.self_attn.v_proj.register_forward_hook(lambda _, __, out: 2 * out),
    ):
        for model in models:
            change(model.get_base_model().model.layers[1])
        for _ in range(2):
            replays.clear()
            assert_same(*models, batch(device))
        assert len(replays) >= 4


def test_a_replayed_mixture_tells_its_choices_and_notices_changes(device, replays):
    models = warmed(device, "qwen3_moe", ON_EXPERTS, EXPERTS)
    notes = [[watch_choices(layer.outermost) for layer in expert_layers(m)] for m in models]
    for change in (
        lambda mlp: None,
        lambda mlp: mlp.experts.scale_layer(3.0),
        lambda mlp: mlp.experts.base_layer.enable_adapters(False),
        lambda mlp: setattr(mlp.gate, "top_k", 1),
        lambda mlp: mlp.experts.register_forward_hook(lambda _, __, out: 2 * out),
    ):
        for model in models:
            change(model.get_base_model().model.layers[1].mlp)
        replays.clear()
        assert_same(*models, batch(device, "packed"))
        assert len(replays) >= 4
        assert all(notes[0])
        torch.testing.assert_close(*notes)


@pytest.mark.parametrize("activations", ["keep", "recompute"])
def test_a_float32_router_trains_under_autocast(device, replays, activations):
    models = warmed(device, "qwen3_moe", ON_EXPERTS, EXPERTS, activations=activations)
    for model in models:
        for layer in model.get_base_model().model.layers:
            layer.mlp.gate.float().requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        assert_same(*models, batch(device))
    assert len(replays) == 3 * 2


def test_dropout_and_a_full_card_run_without_graphs(device, replays, monkeypatch):
    assert_same(*warmed(device, adapter={"lora_dropout": 0.1}), batch(device))
    models = warmed(device)
    gauge = budget.gauge_for(device)
    gauge.usable = gauge.peak
    monkeypatch.setattr(budget, "gauge_for", lambda _: gauge)
    assert_same(*models, batch(device))
    assert not replays and optimized_parts(models[0]).runners[0].graphs is not None
