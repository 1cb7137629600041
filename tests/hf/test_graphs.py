"""Blocks replayed from graphs against the same blocks run one kernel at a time."""

import copy
import gc
from types import SimpleNamespace

import pytest
import torch

import shardq
from shardq.hf.optimize.api import optimized_parts
from shardq.hf.optimize.experts import expert_layers, watch_choices
from shardq.training import budget, capture, pace, recording
from tests.checks import relative_error, slow_on_cpu
from tests.hf import replaying, tiny
from tests.hf.pairs import assert_alike, batch, build
from tests.hf.table import CONFIGS

pytestmark = pytest.mark.filterwarnings("error:shardq runs blocks without")


@pytest.fixture
def replays(monkeypatch, device):
    return replaying.count_replays(monkeypatch, device)


def warmed(device, kind="llama", adapter=None, config=None, **settings):
    """A model that is about to replay, and its twin that never does."""
    is_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if is_gpu else torch.float32
    sizes = {"num_hidden_layers": 3, "head_dim": 32, "dtype": dtype, **(config or {})}
    settings = {"activations": "recompute", **settings}
    models = [shardq.optimize_(build(device, kind, adapter, **sizes), **settings) for _ in range(2)]
    # Unlike compile=False, this leaves the rounding of token counts, and so the same kernels.
    optimized_parts(models[1]).runners[0].graphs._failed = True
    # Two passes show that the host is the slower. A GPU rounds both counts of tokens alike.
    for name in ("right", "right", "left", "left", "whole", "whole")[-2 if is_gpu else 0 :]:
        assert_same(*models, batch(device, name))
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
        slow_on_cpu("mistral", {}, {}, {"activations": "offload"}),
        slow_on_cpu("qwen3_moe", {"target_modules": ["v_proj"]}, EXPERTS, {"activations": "keep"}),
    ],
)
def test_replays_follow_the_data_and_the_training(device, replays, kind, adapter, config, settings):
    models = warmed(device, kind, adapter, config, **settings)
    assert not replays
    for name in ("whole", "packed", "right", "left", "whole", "packed"):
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


@pytest.mark.parametrize("activations", ["recompute", slow_on_cpu("keep")])
@pytest.mark.parametrize("name", [*list(CONFIGS)[1:4], *map(slow_on_cpu, list(CONFIGS)[4:])])
def test_every_family_is_replayed(device, replays, name, activations):
    """With adapters on routers too, where "all-linear" puts them."""
    adapter = {"target_modules": ["q_proj", "up_proj"]} if name == "llama4_text" else None
    config = {"num_hidden_layers": 2, "head_dim": 16, **CONFIGS[name]}
    models = warmed(device, name.split()[0], adapter, config, activations=activations)
    for kind in ("left", "packed"):
        assert_same(*models, batch(device, kind) | {"output_router_logits": "oss" in name})
    assert len(replays) == 2 * 2 * config["num_hidden_layers"]


@pytest.mark.parametrize("activations", ["recompute", slow_on_cpu("keep")])
def test_dropout_draws_new_masks_in_each_replay_and_the_same_for_backward(
    device, replays, activations
):
    model = build(device, adapter={"lora_dropout": 0.3})
    ids = torch.randint(3, 100, (1, 128), device=device)  # A count that is not rounded.
    inputs = {"input_ids": ids, "labels": ids}
    eager = shardq.optimize_(copy.deepcopy(model), activations="keep", compile=False)
    shardq.optimize_(model, activations=activations, compile=True)
    for _ in range(5):
        assert_alike(model, eager, inputs)
    assert len(replays) == 4 * 2 * 2 and model(**inputs).loss != model(**inputs).loss


def test_a_full_card_runs_without_graphs(device, replays, monkeypatch):
    models = warmed(device)
    gauge = budget.gauge_for(device)
    gauge.usable = gauge.peak
    monkeypatch.setattr(budget, "gauge_for", lambda _: gauge)
    with pytest.warns(match="without CUDA graphs.*too full"):
        assert_same(*models, batch(device))
    assert not replays and optimized_parts(models[0]).runners[0].graphs is not None


@pytest.mark.parametrize("together", [False, True], ids=["in turn", "one backward"])
@pytest.mark.parametrize("gib", [1000, 16])
def test_graphs_make_way_for_a_larger_batch(device, replays, monkeypatch, gib, together):
    gauge = SimpleNamespace(usable=lambda: gib << 30, allocated=int, peak=lambda: 4 << 30)
    gauge.pooled = int
    monkeypatch.setattr(budget, "gauge_for", lambda _: gauge)
    models = warmed(device)
    graphs = optimized_parts(models[0]).runners[0].graphs
    gauge.pooled = lambda: len(graphs._pools) << 20
    gauge.allocated = lambda: 5 << 30  # The optimizer's state came after the measured peak.
    ids, grads = tiny.TOKENS.repeat(32, 1).to(device), []
    for model in reversed(models):
        model(**batch(device)).loss.backward()
        loss = model(**batch(device)).loss  # It stays bound, as in a loop.
        if not together:
            loss.backward()
        assert bool(graphs._pools) == (model is models[0])
        larger = model(ids, labels=ids).loss
        is_held = bool(graphs._pools)
        (loss + larger if together else larger).backward()
        grads.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
        model.zero_grad()
    assert relative_error(*grads) < 5e-3
    assert is_held == (gib > 16 or together)
    assert bool(graphs.pooled_bytes(device)) == (gib > 16)
    replays.clear()
    assert_same(*models, batch(device))
    assert replays


def test_graphs_wait_for_a_gpu_that_has_caught_up_twice_in_a_row():
    watched, slower = pace.Pace(), []
    for has_caught_up in (True, False, True, True, False):
        watched._mark = SimpleNamespace(query=lambda answer=has_caught_up: answer)
        watched.end_pass(128)
        slower.append(watched.host_is_slower(128))
    assert slower == [False, False, False, True, True] and not watched.host_is_slower(256)


def steady(device, *args, **settings):
    """After enough passes of one size for each block to have graphs of its own."""
    models = warmed(device, *args, **settings)
    for _ in range(3):
        assert_same(*models, batch(device))
    return models, optimized_parts(models[0]).runners[0].graphs


@pytest.mark.parametrize("activations", ["keep", "recompute"])
def test_steady_passes_copy_neither_weights_nor_activations(device, replays, activations):
    models, own = steady(device, activations=activations)
    assert len(own._own) == 3
    for each in own._own.values():
        assert len(each.targets) == each.input_count and each.resident == (activations == "keep")
    for _ in range(4):  # Weights that keep moving are copied, and no longer recorded anew.
        for parameter in (p for model in models for p in model.parameters() if p.requires_grad):
            replays.append(parameter.data)  # So that its address is not used again.
            parameter.data = 1.1 * parameter.data
        assert_same(*models, batch(device))
    assert len(own._own) == 9
    ids = torch.randint(3, 100, (1, 200), device=device)
    assert_same(*models, {"input_ids": ids, "labels": ids})
    assert not own._own


@pytest.mark.parametrize("name", ["llama", slow_on_cpu("gemma4_text"), slow_on_cpu("gpt_oss")])
def test_resident_activations_that_were_overwritten_are_computed_again(device, replays, name):
    config = {"num_hidden_layers": 2, "head_dim": 16, **CONFIGS[name]}
    (models, own), grads = steady(device, name, None, config, activations="keep"), []
    assert own._own
    for model in models:
        first = model(**batch(device)).loss
        first.backward(retain_graph=True)
        second = model(**batch(device) | {"input_ids": batch(device)["input_ids"] + 1}).loss
        first.backward()
        second.backward()
        grads.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert own._own and relative_error(*grads) < (5e-3 if device.type == "cuda" else 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [lambda x: x.sum().item(), lambda x: x.view(7, 7)])
def test_a_failed_capture_leaves_cuda_as_it_was(device, replays, monkeypatch, fault):
    earlier, models, run = warmed(device), warmed(device), recording.run
    assert_same(*earlier, batch(device))

    def failing(spec, weights, hidden, context):
        if torch.cuda.is_current_stream_capturing():
            fault(hidden)
        return run(spec, weights, hidden, context)

    monkeypatch.setattr(recording, "run", failing)
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert_same(*models, batch(device))
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and gc.isenabled()
    assert not torch.equal(*(torch.rand(8, device=device) for _ in range(2)))
    reserved = torch.cuda.memory_reserved()
    torch.empty(1 << 28, device=device)  # Freed at once, unless a capture's pool still takes it.
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved
    monkeypatch.setattr(recording, "run", run)
    assert_same(*earlier, batch(device, "packed"))


@pytest.mark.gpu
def test_dropped_models_give_their_streams_back(device):
    gc.disable()
    try:
        for _ in range(40):
            recorder = capture.CudaRecorder(device)
            recorder.cycle = recorder
    finally:
        gc.enable()
    assert len(capture.CudaRecorder._alive) < 32


@pytest.mark.gpu
def test_a_models_graphs_outlive_anothers(device, replays):
    first, second = warmed(device), warmed(device)
    for models in (first, second):
        assert_same(*models, batch(device))
    assert len({recorder._stream for recorder in capture.CudaRecorder._alive}) >= 2
    del first, models
    gc.collect(), torch.cuda.empty_cache()
    poison = torch.full((1 << 25,), 7.0, device=device)
    assert_same(*second, batch(device))
    assert (poison == 7).all()
