"""`shardq.generate` against each family's own code in transformers."""

import gc
import re
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import shardq
from shardq.format import SERVED
from shardq.generation import budget, runner, scheduler
from shardq.generation.sampler import Sampling
from shardq.hf.generate import engine, forward
from shardq.hf.generate.api import complete
from shardq.kernels import generation
from shardq.kernels.generation import reference
from shardq.kernels.grouped import reference as grouped
from shardq.kernels.twins import twins_of
from tests.checks import slow_on_cpu
from tests.hf import replaying
from tests.hf.generating import PROMPTS, assert_greedy_and_right, assert_right, prompts_of
from tests.hf.pairs import assert_alike, batch, build, pair, wrapped_pair
from tests.hf.table import CONFIGS
from tests.hf.test_fast_path import ALL, WRAPPED, choose_all_experts, family_pair
from tests.test_grouped import needs_variable_loops

pytestmark = pytest.mark.filterwarnings("error:shardq")
REPLAYED = ("llama", "gpt_oss", "qwen3_5_text")
generate = partial(shardq.generate, max_new_tokens=6, stop_tokens=())


@pytest.fixture(scope="module")
def llama(device):
    return pair(device)


@pytest.fixture
def steps(monkeypatch):
    """The tokens and sequences of each forward."""
    sizes, call = [], forward.Forward.__call__

    def counted(own, tokens, step):
        sizes.append((len(tokens), len(step.slots)))
        return call(own, tokens, step)

    monkeypatch.setattr(forward.Forward, "__call__", counted)
    return sizes


@pytest.fixture
def replays(monkeypatch):
    """Graphs, or a tape in their place. Each replay adds to the list."""
    count, real = [], engine.recorder_for

    def tape(device):
        for module, names in (
            (reference, ("attention", "delta_rule")),
            (grouped, ("product", "narrow", "chosen_product")),
        ):
            for name in names:
                whole = partial(replaying.as_one_kernel, getattr(module, name))
                monkeypatch.setattr(module, name, whole)
        return replaying.TapeRecorder(device)

    def recorder_for(like):
        recorder = real(like) or tape(like.device)
        record = recorder.record

        def counted(function):
            replay, results = record(function)
            calls = getattr(replay.__self__, "calls", ())
            names = " ".join(str(call[0]) for call in calls)
            waits = re.findall("_local_scalar|nonzero|lift_fresh|masked_select", names)
            assert not waits, "a graph can neither wait for the device nor copy from the host"
            return lambda: count.append(replay()), results

        return SimpleNamespace(rehearse=recorder.rehearse, record=counted)

    monkeypatch.setattr(engine, "recorder_for", recorder_for)
    return count


@pytest.mark.parametrize("name", ALL)
def test_every_family_gives_the_stock_tokens(device, monkeypatch, name):
    monkeypatch.setattr(scheduler, "PREFILL_TOKENS", 50)
    ours, stock = family_pair(device, name)
    replies = generate(ours, PROMPTS, temperature=0, n=2)
    assert_greedy_and_right(stock, [prompt for prompt in PROMPTS for _ in range(2)], replies)


@pytest.mark.parametrize("name", [n if n in REPLAYED else slow_on_cpu(n) for n in CONFIGS])
def test_replayed_steps_give_the_same(device, replays, name):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    ours, stock = family_pair(device, name, dtype=dtype)
    for module in (*ours.modules(), *stock.modules()) if dtype == torch.bfloat16 else ():
        choose_all_experts(module)
    limits = [12, 7, 12]
    replies = complete(ours, PROMPTS[:3], Sampling(1, stop_tokens=()), limits=limits)
    assert [len(reply.tokens) for reply in replies] == limits
    assert_right(stock, PROMPTS[:3], replies, bound=0.3 if device.type == "cuda" else 1e-4)
    assert len(replays) >= 6


def test_a_shrinking_batch_borrows_a_larger_graph_at_first(device, replays, steps, monkeypatch):
    monkeypatch.setattr(runner, "_BORROWED_STEPS", 3)
    on_gpu = device.type == "cuda"
    ours, stock = pair(device, dtype=torch.bfloat16 if on_gpu else torch.float32)
    replies = complete(ours, PROMPTS, Sampling(1, stop_tokens=()), limits=[14, 5, 7, 7])
    assert_right(stock, PROMPTS, replies, bound=0.3 if on_gpu else 1e-4)
    # Of 13 decoding steps, two run before the first capture, and one before the second.
    assert len(replays) == 10
    assert [rows for rows, _ in steps[-2:]] == [1, 1]


@pytest.mark.parametrize("kind", [k if k == "gemma3" else slow_on_cpu(k) for k in WRAPPED])
def test_text_inside_a_vision_wrapper(device, tmp_path, replays, kind):
    ours, stock = wrapped_pair(device, tmp_path, kind)
    prompts = [[token % 80 + 3 for token in prompt] for prompt in PROMPTS[1:3]]
    assert_greedy_and_right(stock, prompts, generate(ours, prompts, temperature=0))
    assert replays


@pytest.mark.parametrize(
    "adapter",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "norm"], "lora_dropout": 0.5},
        {"trainable_token_indices": [5, 6], "bias": "all"},
        slow_on_cpu(
            {"target_modules": ["k_proj", "embed_tokens", "lm_head"], "rank_pattern": {"k_proj": 3}}
        ),
    ],
)
def test_other_adapters(device, recwarn, steps, adapter):
    ours, stock = pair(device, "llama", adapter, attention_bias=True)
    assert_greedy_and_right(stock, PROMPTS, generate(ours, PROMPTS, temperature=0))
    assert steps and all(module.training for module in ours.modules())


def test_it_uses_the_adapter_as_it_is_now(device):
    ours, stock = build(device), build(device)  # Without `optimize_`.
    before = generate(ours, PROMPTS, temperature=0)
    with ours.disable_adapter(), stock.disable_adapter():
        assert_greedy_and_right(stock, PROMPTS, generate(ours, PROMPTS, temperature=0))
    for parameter in (p for model in (ours, stock) for p in model.parameters() if p.requires_grad):
        parameter.data *= 2
    after = generate(ours, PROMPTS, temperature=0)
    assert_greedy_and_right(stock, PROMPTS, after)
    assert before != after


@pytest.mark.parametrize("copies", ["joined", "none"])
def test_with_no_room_for_decoded_weights(device, monkeypatch, copies):
    monkeypatch.setattr(budget.Budget, "copies_for", lambda *_: copies)
    ours, stock = family_pair(
        device, "llama", {"target_modules": ["k_proj", "up_proj", "down_proj"]}
    )
    assert_greedy_and_right(stock, PROMPTS, generate(ours, PROMPTS, temperature=0))


@pytest.mark.parametrize("table", SERVED)
def test_joined_rows_of_the_servers_tables(device, monkeypatch, table):
    monkeypatch.setattr(budget.Budget, "copies_for", lambda *_: "joined")
    monkeypatch.setattr(shardq, "quantize_", partial(shardq.quantize_, table=table))
    ours, stock = pair(device)
    assert_greedy_and_right(stock, PROMPTS, generate(ours, PROMPTS, temperature=0))


@needs_variable_loops
@pytest.mark.parametrize(
    "name", ["qwen3_5_text", *map(slow_on_cpu, ("gpt_oss", "deepseek_v3", "gemma4_text"))]
)
def test_through_the_triton_kernels(device, monkeypatch, name):
    twins = twins_of(reference, "shardq.kernels.triton.generation", generation.agrees)
    monkeypatch.setattr(generation, "_kernels", lambda *_: twins)
    if device.type == "cuda":  # The interpreter takes minutes for a model's products.
        monkeypatch.setattr(budget.Budget, "copies_for", lambda *_: "joined")
    ours, stock = family_pair(device, name, dtype=torch.float16)
    prompts = prompts_of(3, 1)
    assert_right(stock, prompts, generate(ours, prompts, max_new_tokens=2), bound=0.05)


def tokens_of(replies):
    return [reply.tokens for reply in replies]


def test_draws_follow_from_the_seed_and_the_place(llama, monkeypatch):
    ours, stock = llama
    sample = partial(generate, ours, n=3, temperature=0.7, top_k=20, top_p=0.9)
    replies = sample(PROMPTS)
    assert_right(stock, [prompt for prompt in PROMPTS for _ in range(3)], replies, 0.7)
    assert len(set(map(tuple, tokens_of(replies)))) == len(replies)
    assert tokens_of(sample(PROMPTS[:2])) == tokens_of(replies[:6])
    assert tokens_of(sample(PROMPTS, seed=1)) != tokens_of(replies)
    settings = Sampling(6, 3, 0.7, 20, 0.9, ())
    assert tokens_of(complete(ours, PROMPTS[2:3], settings, places=[2])) == tokens_of(replies[6:9])
    monkeypatch.setattr(budget, "MOST_SEQUENCES", 2)
    assert tokens_of(sample(PROMPTS)) == tokens_of(replies)


def test_a_stop_token_ends_a_reply_and_is_in_it(llama, monkeypatch):
    whole = generate(llama[0], PROMPTS, temperature=0)
    stop = whole[0].tokens[2]
    monkeypatch.setattr(llama[0].get_base_model().generation_config, "eos_token_id", [stop, 0])
    for stops in ([stop, 0], None):
        replies = generate(llama[0], PROMPTS, temperature=0, stop_tokens=stops)
        for reply, tokens in zip(replies, tokens_of(whole), strict=True):
            ends = [place + 1 for place, token in enumerate(tokens) if token in (stop, 0)]
            assert (reply.tokens, reply.stopped) == (tokens[: min([*ends, 6])], bool(ends))
            assert len(reply.log_probs) == len(reply.tokens)


def test_a_prompt_is_prefilled_once_for_all_its_samples(llama, steps):
    generate(llama[0], prompts_of(70, 5) * 2, n=4, max_new_tokens=2)
    assert steps == [(75, 2), (16, 16)]


def test_waiting_samples_take_the_place_of_finished_ones(llama, steps, monkeypatch):
    monkeypatch.setattr(budget, "MOST_SEQUENCES", 2)
    complete(llama[0], prompts_of(3, 4, 5), Sampling(1, stop_tokens=()), limits=[5, 2, 4])
    assert steps == [(7, 2), (2, 2), (5, 1), (2, 2), (2, 2), (2, 2)]


def limit_cache(monkeypatch, pages):
    def cache(own):
        return budget.Cache(own._specs, own._slots, pages, pages, own._like.dtype, own._like.device)

    monkeypatch.setattr(budget.Budget, "cache", cache)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_small_cache_changes_no_reply(device, monkeypatch, steps, name):
    ours, _ = family_pair(device, name)
    sample = partial(generate, ours, prompts_of(60, 3), n=3, max_new_tokens=12)
    expected = sample()
    limit_cache(monkeypatch, 4)
    steps.clear()
    replies = sample()
    assert tokens_of(replies) == tokens_of(expected)
    assert any(tokens > 64 and sequences == 1 for tokens, sequences in steps), "none was preempted"


def test_the_cache_stays_within_the_free_memory(llama, monkeypatch):
    caches, make = [], budget.Budget.cache
    monkeypatch.setattr(budget.Budget, "cache", lambda own: caches.append(make(own)) or caches[-1])
    sample = partial(generate, llama[0], prompts_of(*[70] * 8), n=2)
    expected = sample()
    monkeypatch.setattr(engine, "free_bytes", lambda device: 300_000)
    assert tokens_of(sample()) == tokens_of(expected)
    roomy, tight = (sum(t.nbytes for pool in cache.pools for t in pool) for cache in caches)
    assert tight < 300_000 < roomy
    assert len(generate(llama[0], prompts_of(400, *[2] * 40), max_new_tokens=2)) == 41
    with pytest.raises(MemoryError, match=r"prompts\[1\] has 900 tokens, but .* Shorten it"):
        generate(llama[0], prompts_of(3, 900))


def test_nothing_of_the_cache_outlives_the_call(llama, monkeypatch):
    pools, make = [], budget.Budget.cache

    def noted(own):
        cache = make(own)
        pools.append(weakref.ref(cache.pools[0][0]))
        return cache

    monkeypatch.setattr(budget.Budget, "cache", noted)
    gc.disable()
    try:
        generate(llama[0], PROMPTS)
        assert pools[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([[3], []], {}, ValueError, r"prompts\[1\] is empty"),
        (["Hello"], {}, TypeError, r"prompts\[0\] is 'Hello'; use a list of token ids"),
        ([3, 4], {}, TypeError, r"prompts\[0\] is 3; use a list"),
        ([[3, 101]], {}, ValueError, "holds 101, but the model has 101 tokens"),
        ([[3]], {"stop_tokens": 2}, TypeError, "stop_tokens is 2; use a list"),
        ([[3]], {"max_new_tokens": 0}, ValueError, "max_new_tokens is 0; use a whole number"),
        ([[3]], {"temperature": -1}, ValueError, "temperature is -1"),
        ([[3]], {"top_p": 0}, ValueError, "top_p is 0"),
        ([[3]], {"n": 1.5}, ValueError, "n is 1.5"),
    ],
)
def test_bad_input(llama, prompts, options, error, message):
    with pytest.raises(error, match=message):
        generate(llama[0], prompts, **options)


def test_no_prompts_and_other_kinds_of_lists(llama):
    assert generate(llama[0], []) == []
    ids = torch.tensor(prompts_of(4, 4))
    expected = generate(llama[0], ids.tolist())
    assert generate(llama[0], ids) == generate(llama[0], ids.numpy()) == expected


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_nan_is_an_error_and_leaves_the_model_as_it_was(device, temperature):
    ours, stock = pair(device)
    factor = next(p for p in ours.parameters() if p.requires_grad)
    with torch.no_grad():
        kept, factor[0, 0] = factor[0, 0].item(), torch.nan
        with pytest.raises(
            FloatingPointError, match=r"NaN or infinite at new token 0 of prompts\[0\]"
        ):
            generate(ours, PROMPTS, temperature=temperature, top_p=0.9)
        factor[0, 0] = kept
    assert_alike(ours, stock, batch(device))


def test_training_goes_on_after_inference_mode_and_autocast(device):
    ours, stock = pair(device)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        replies = generate(ours, PROMPTS)
    assert_alike(ours, stock, batch(device))
    assert_right(stock, PROMPTS, replies, bound=0.3)


def test_the_caller_can_end_it_early(llama):
    calls = iter([False, False, False, True])
    replies = complete(llama[0], PROMPTS, Sampling(9, stop_tokens=()), on_step=calls.__next__)
    assert [len(reply.tokens) for reply in replies] == [3] * 4


def other_model(device, kind):
    if kind == "gpt2":
        config = AutoConfig.for_model(kind, vocab_size=101, n_embd=64, n_layer=1, n_head=2)
        return AutoModelForCausalLM.from_config(config).to(device)
    if kind == "virtual tokens":
        config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        return get_peft_model(build(device).unload(), config)
    if kind == "rotary":
        rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 1.0}
        return build(device, rope_parameters=rope, max_position_embeddings=69)
    model = build(device)
    if kind == "early exit":
        model.config.num_hidden_layers = 1
        return model
    model.get_base_model().model.layers[0].register_forward_hook(lambda *call: call[2] * 2)
    return model


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("gpt2", "no entry for gpt2 models"),
        ("hook", "model.layers.0 has a hook"),
        ("early exit", "leaves out some of its blocks"),
        ("virtual tokens", "adds virtual tokens"),
        ("rotary", "angles change past 69 tokens"),
    ],
)
def test_other_models_go_through_transformers_with_one_warning(device, kind, reason):
    model = other_model(device, kind)
    if kind in ("hook", "rotary"):
        shardq.optimize_(model)
    # None of the model's own settings apply.
    model.generation_config.update(
        repetition_penalty=5.0, suppress_tokens=list(range(50)), eos_token_id=list(range(50, 90))
    )
    with pytest.warns(UserWarning, match="shardq leaves generation") as caught:
        greedy = generate(model, PROMPTS, temperature=0)
        sampled = generate(model, PROMPTS, temperature=0.7, top_k=5)
    (said,) = (str(each.message) for each in caught if "generation to" in str(each.message))
    assert reason in said
    assert_greedy_and_right(model, PROMPTS, greedy)
    assert_right(model, PROMPTS, sampled, 0.7)
    assert {len(reply.tokens) for reply in greedy + sampled} == {6}


def test_the_stock_road_draws_the_same_tokens(llama):
    sample = partial(generate, llama[0], PROMPTS, n=2, top_p=0.9, stop_tokens=range(20))
    expected = sample()
    with (
        llama[0].get_base_model().register_forward_hook(lambda *_: None),
        pytest.warns(match="has a hook"),
    ):
        assert tokens_of(sample()) == tokens_of(expected)


def test_longrope_within_its_first_context_is_replayed(device, replays):
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 70}
    ours, stock = pair(
        device,
        "phi3",
        rope_parameters=rope | factors,
        original_max_position_embeddings=70,
        max_position_embeddings=280,
    )
    assert_greedy_and_right(stock, PROMPTS, generate(ours, PROMPTS, temperature=0))
    assert replays


def test_a_failed_capture_warns_and_goes_on(llama, monkeypatch):
    def refuse(function):
        raise RuntimeError("no capture")

    expected = generate(llama[0], PROMPTS)
    monkeypatch.setattr(engine, "recorder_for", lambda like: SimpleNamespace(rehearse=refuse))
    with pytest.warns(match="without CUDA graphs.*no capture"):
        assert tokens_of(generate(llama[0], PROMPTS)) == tokens_of(expected)
