"""Long batches, in tiles of tokens and groups of heads. The limits are lowered to fit tiny ones."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardq
from benchmarks.live_bytes import LiveBytes
from shardq.hf.families.blocks import specs_of
from shardq.hf.optimize.api import optimized_parts
from shardq.nn import lora
from shardq.nn.block import mixers, sizes
from shardq.training import blocks, budget
from tests.checks import relative_error, slow_on_cpu
from tests.hf.pairs import assert_alike, batch, pair, run
from tests.hf.table import CONFIGS
from tests.hf.test_fast_path import family_pair
from tests.hf.test_optimize import FakeGauge

pytestmark = pytest.mark.filterwarnings("error:shardq (leaves this|takes)")

QUICK = ("llama", "gpt_oss", "qwen3_5_text", "gemma4_text")


def lower_limits(monkeypatch, long=10, tile=7, group=1):
    for name, value in (("LONG_TOKENS", long), ("TILE_TOKENS", tile), ("GROUP_VALUES", group)):
        monkeypatch.setattr(sizes, name, value)


@pytest.fixture
def products(monkeypatch):
    """How often each fused product is computed, by its number of tokens, inputs and outputs."""
    counts, forward = Counter(), lora.Joined.forward

    def counted(call, input, *others):
        counts[(*input.shape, call.outputs)] += 1
        forward(call, input, *others)

    monkeypatch.setattr(lora.Joined, "forward", counted)
    return counts


@given(st.integers(1, 1 << 23), st.integers(1, 16), st.integers(1, 16), st.sampled_from([64, 256]))
def test_a_group_never_cuts_across_key_heads(tokens, key_heads, sharing, size):
    heads = key_heads * sharing
    step = sizes.heads_at_once(tokens, heads, key_heads, size)
    assert 1 <= step <= heads and (step % sharing == 0 or sharing % step == 0)
    if tokens <= sizes.LONG_TOKENS:
        assert step == heads and sizes.tiles_for(tokens) == 1
    else:
        assert step == 1 or tokens * step * size <= sizes.GROUP_VALUES
        assert sizes.tiles_for(tokens) * sizes.TILE_TOKENS >= tokens


@pytest.mark.parametrize("name", [n if n in QUICK else slow_on_cpu(n) for n in CONFIGS])
def test_each_family_equals_transformers(name, device, monkeypatch):
    ours, stock = family_pair(device, name, activations="offload")
    heads, attend = set(), mixers.attend
    monkeypatch.setattr(
        mixers, "attend", lambda q, *rest: heads.add(q.shape[1]) or attend(q, *rest)
    )
    run(ours, batch(device))
    heads.clear()
    reports = "Moe" in str(stock) and "router_logits" in stock.can_record_outputs
    for group, kind in ((1, "left"), (24 * 32, "whole")):
        lower_limits(monkeypatch, group=group)
        inputs = batch(device, kind) | ({"output_router_logits": True} if reports else {})
        assert_alike(ours, stock, inputs)
    with torch.no_grad():
        assert relative_error(ours(**inputs).logits, stock(**inputs).logits) < 1e-4
    assert 1 in heads and max(heads) <= 2


@pytest.mark.parametrize("activations", ["recompute", "offload"])
def test_tiles_compute_no_product_more_often(activations, device, monkeypatch, products):
    settings = {"activations": activations, "compile": False}  # Graphs would round the count up.
    ours, _ = pair(device, settings=settings, intermediate_size=192)
    run(ours, batch(device))
    products.clear()
    run(ours, batch(device))
    whole = products.copy()
    assert whole == {(24, 64, 128): 4, (24, 64, 64): 4, (24, 64, 384): 4, (24, 192, 64): 2}
    lower_limits(monkeypatch, long=24)
    products.clear()
    run(ours, batch(device))
    assert products == whole
    lower_limits(monkeypatch, long=23)
    products.clear()
    run(ours, batch(device))
    assert products == {(24, 64, 128): 4, (6, 64, 64): 16, (6, 64, 384): 16, (6, 192, 64): 8}


@pytest.mark.parametrize(
    ("name", "compute"),
    [("llama", None), ("llama", "int8"), *(slow_on_cpu(name, None) for name in QUICK[1:])],
)
def test_in_16_bits_only_the_rounding_changes(name, compute, device, monkeypatch):
    ours, _ = family_pair(device, name, dtype=torch.bfloat16, compute=compute)
    inputs = batch(device, "packed")
    with torch.autocast(device.type, torch.bfloat16):
        expected, grads = run(ours, inputs)
        lower_limits(monkeypatch)
        output, tiled = run(ours, inputs)
    assert output.loss.item() == pytest.approx(expected.loss.item(), rel=5e-3)
    assert 0 < relative_error(tiled, grads) < 0.03


def test_a_tile_repeats_its_dropout_and_its_adapter(device, monkeypatch):
    lower_limits(monkeypatch)
    ours, _ = pair(device, adapter={"lora_dropout": 0.3})
    run(ours, batch(device))
    torch.manual_seed(5)
    loss = ours(**batch(device)).loss
    with ours.disable_adapter():
        ours(**batch(device))
    for _ in range(2):
        loss.backward(retain_graph=True)
    twice = torch.cat([p.grad.flatten() for p in ours.parameters() if p.grad is not None])
    ours.zero_grad()
    monkeypatch.setattr(blocks.BlockRunner, "_checkpoint", lambda _, f, args, **__: f(*args))
    assert relative_error(twice / 2, run(ours, batch(device))[1]) < 1e-5


def test_a_first_block_with_nothing_trained_before_its_mlp(device, monkeypatch):
    lower_limits(monkeypatch)
    assert_alike(*pair(device, adapter={"target_modules": ["down_proj"]}), batch(device))


def test_a_block_that_takes_no_tiles_says_so(device, monkeypatch):
    lower_limits(monkeypatch)
    with pytest.warns(UserWarning, match="without tiles.*q_proj runs its own code"):
        assert_alike(*pair(device, adapter={"use_dora": True}), batch(device))


def test_auto_keeps_whole_blocks_by_their_size_without_tiles(device, monkeypatch):
    lower_limits(monkeypatch)
    gauge = FakeGauge()
    monkeypatch.setattr(budget, "gauge_for", lambda _: gauge)
    ours, stock = pair(device, settings={"activations": "auto", "compile": False})
    block = sizes.sizes_of(specs_of(ours.get_base_model())[0])
    one = 1000 + 24 * 4 * block.working
    for gauge.room, kept in ((10**9, 0), (one - 1, 0), (one, 1), (10**9, 2)):
        assert_alike(ours, stock, batch(device))
        assert optimized_parts(ours).runners[0].kept == kept


def test_live_memory_falls_to_what_the_plan_counts(monkeypatch):
    shape = {"num_key_value_heads": 4, "intermediate_size": 256, "num_hidden_layers": 3}
    ours, _ = pair(torch.device("cpu"), settings={"activations": "offload"}, **shape)
    ids, spec = torch.ones(128, 32, dtype=torch.long), specs_of(ours.get_base_model())[0]

    def peak():
        with LiveBytes() as live:
            ours(ids, labels=ids).loss.backward()
        # Offloading keeps two blocks' inputs on the device.
        planned = sizes.working_values(spec, ids.numel()) + 2 * ids.numel() * 64
        assert live.peak == pytest.approx(4 * planned, rel=0.1)
        return live.peak

    whole = peak()
    lower_limits(monkeypatch, tile=128, group=1 << 16)
    assert peak() < whole / 2


@pytest.mark.parametrize("trained", [None, ["model.norm"]])
def test_the_last_norm_needs_less_memory_than_a_block(trained, monkeypatch):
    lower_limits(monkeypatch, tile=128, group=1 << 14)
    cpu, ids = torch.device("cpu"), torch.randint(3, 101, (32, 32))
    adapter = {"modules_to_save": trained}
    ours, stock = pair(cpu, adapter=adapter, dtype=torch.bfloat16, num_hidden_layers=1)
    peaks = []

    def note_its_peak(norm, args):
        live.peak = live.now
        args[0].register_hook(lambda _: peaks.append(live.peak))

    ours.get_base_model().model.norm.register_forward_pre_hook(note_its_peak)
    with LiveBytes() as live:
        hidden = ours.get_base_model().model(ids).last_hidden_state
        hidden.sum().backward()
    assert peaks[0] < 0.9 * live.peak
    ours.zero_grad()
    assert_alike(ours.float(), stock.float(), batch(cpu))


def test_the_last_norm_keeps_its_keyword_and_may_be_a_function(device):
    ours, stock = pair(device)
    bodies, hidden = [m.get_base_model().model for m in (ours, stock)], torch.randn(3, 64)
    assert torch.equal(*(body.norm(hidden_states=hidden.to(device)) for body in bodies))
    for body in bodies:
        del body.norm
        body.norm = torch.tanh
    assert_alike(shardq.optimize_(ours), stock, batch(device))


def test_the_real_limit_is_where_tiles_begin(device, products):
    ours, stock = pair(device, settings={"compile": False}, num_hidden_layers=1)
    ids = torch.randint(3, 101, (sizes.LONG_TOKENS // 32 + 1, 32), device=device)
    assert_alike(ours, stock, {"input_ids": ids, "labels": ids})
    assert {10933, 10934} < {tokens for tokens, *_ in products}
    products.clear()
    run(ours, {"input_ids": ids[1:], "labels": ids[1:]})
    assert {tokens for tokens, *_ in products} == {32768}


def test_graphs_leave_a_long_batch_to_its_tiles(device, monkeypatch, products):
    lower_limits(monkeypatch)
    ours, stock = pair(device, settings={"activations": "recompute", "compile": True})
    asked = []
    monkeypatch.setattr(optimized_parts(ours).runners[0].graphs, "run", lambda *a: asked.append(a))
    assert_alike(ours, stock, batch(device))
    assert not asked and min(tokens for tokens, *_ in products) <= sizes.TILE_TOKENS
