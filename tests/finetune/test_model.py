"""The command's model against stock transformers, in a world of one rank."""

import functools
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AttentionInterface, AutoConfig

from shardq import _world, from_pretrained, generate
from shardq.data.batches import collate, count_targets
from shardq.finetune.run import step
from shardq.finetune.run.step import Stepper, learning_rate
from shardq.finetune.settings.options import fit_hardware, parse
from shardq.finetune.setup.model import Model
from shardq.finetune.setup.parallelism import build_options
from shardq.hf.optimize import loss as model_loss
from shardq.nn import loss
from shardq.nn.attention import Scores, attend
from shardq.nn.samples import samples_of
from shardq.parallel import shards
from shardq.training import blocks
from tests.finetune import tiny

KINDS = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 4.0, "tie_word_embeddings": True},
    "phi": {},  # Its head has a bias.
    "mixtral": {"num_local_experts": 3},
}


@pytest.fixture(scope="module", autouse=True)
def _group():
    _world.join()
    yield
    dist.destroy_process_group()


def load(folder, device, *flags):
    options = parse(["--model", str(folder), "--dtype", "fp32", "--seq-len", "32", *flags])
    options = fit_hardware(options, 1, gpu=True)
    keywords = build_options(options, AutoConfig.from_pretrained(folder), device)
    module = from_pretrained(folder, device=device, **keywords)
    generator = torch.Generator().manual_seed(1)
    for name, parameter in module.named_parameters():
        if "lora_B" in name:
            shards.local(parameter).copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return Model(module, options, device), options


def greedy(model, prompts, count):
    return [r.tokens for r in generate(model.module, prompts, max_new_tokens=count, temperature=0)]


def make_sequences(*lengths):
    random = np.random.default_rng(0)
    return [
        [(random.integers(4, 500, n), np.arange(n) >= n // 3) for n in sequence]
        for sequence in lengths
    ]


def gradients(model):
    parts = [shards.local(p.grad).flatten() for p in model.module.parameters() if p.requires_grad]
    model.module.zero_grad()
    return torch.cat(parts).cpu()


def ours(model, sequences, shape=None):
    total = -model.per_token(collate(sequences, shape).to(model.device)).sum()
    total.backward()
    return total.item(), gradients(model)


def one_by_one(model, sequences):
    """The model's own loss on each sample alone, summed."""
    total = 0
    for ids, targets in (sample for sequence in sequences for sample in sequence):
        ids = torch.tensor(ids[None], device=model.device)
        labels = ids.where(torch.tensor(targets, device=model.device), -100)
        summed = (
            model.module(input_ids=ids, labels=labels, use_cache=False, skip_logits=False).loss
            * targets[1:].sum()
        )
        summed.backward()
        total += summed.item()
    return total, gradients(model)


def assert_same(actual, expected, tolerance=1e-4):
    assert actual[0] == pytest.approx(expected[0], rel=tolerance)
    assert (actual[1] - expected[1]).norm() < tolerance * expected[1].norm()


SEQUENCES = make_sequences([9, 12, 5], [20], [3, 29])


@pytest.mark.parametrize("kind", KINDS)
def test_packed_chunked_loss_is_the_models_own(tmp_path, device, monkeypatch, kind):
    monkeypatch.setattr(loss, "_CHUNK_TOKENS", 16)
    model, _ = load(tiny.make_model(tmp_path, kind, **KINDS[kind]), device)
    assert model.chunked and model.packs
    assert_same(ours(model, SEQUENCES), one_by_one(model, SEQUENCES))


DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("qwen3_5_text", DELTA), pytest.param("qwen3_next", DELTA | EXPERTS, marks=pytest.mark.slow)],
)
def test_gated_delta_layers_keep_samples_apart(tmp_path, device, kind, sizes):
    model, _ = load(tiny.make_model(tmp_path, kind, **sizes), device, "--activations", "recompute")
    assert model.packs
    assert_same(ours(model, SEQUENCES, (4, 32)), one_by_one(model, SEQUENCES))
    prompts = [[5, 6, 7, 8, 9, 10, 11], [12, 13]]
    assert greedy(model, prompts, 3) == [greedy(model, [p], 3)[0] for p in prompts]


def test_unknown_logit_rule_falls_back_to_the_models_logits(tmp_path, device, monkeypatch):
    monkeypatch.setattr(model_loss, "rule_of", lambda config: loss.LogitRule())
    model, _ = load(tiny.make_model(tmp_path, "cohere"), device)
    assert not model.chunked
    assert_same(ours(model, SEQUENCES), one_by_one(model, SEQUENCES))


def test_model_that_cannot_keep_samples_apart_does_not_pack(tmp_path, device):
    folder = tiny.make_model(tmp_path, "bloom")  # It ignores position ids.
    model, options = load(folder, device)
    assert not model.packs
    with pytest.raises(ValueError, match="trained with packing"):
        Stepper(model, options).restore({"loss_scale": None, "packs": True})
    sequences = make_sequences([9], [20])
    assert_same(ours(model, sequences), one_by_one(model, sequences))


@pytest.mark.parametrize("flags", ["--activations keep", "--activations offload", "--cpu-offload"])
def test_memory_options_change_nothing(llama, device, flags):
    expected = ours(load(llama, device)[0], SEQUENCES)
    assert_same(ours(load(llama, device, *flags.split())[0], SEQUENCES, (4, 32)), expected)


def test_offloading_frees_the_blocks_inputs(llama, device):
    def alive(*flags):
        model, _ = load(llama, device, "--no-compile", *flags)  # Graphs take a rounded-up copy.
        storages = []
        model.module.get_base_model().model.layers[0].register_forward_pre_hook(
            lambda _, args: storages.append(weakref.ref(args[0].untyped_storage()))
        )
        total = model.per_token(collate(SEQUENCES).to(device)).sum()
        kept = storages[0]() is not None
        total.backward()
        return kept

    assert alive("--activations", "recompute")
    assert not alive("--activations", "offload")


@pytest.mark.slow_on_cpu
def test_one_compilation_serves_every_block_and_batch(tmp_path, device, monkeypatch):
    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(
        torch, "compile", lambda f: real_compile(f, backend=backend, fullgraph=True)
    )
    monkeypatch.setattr(blocks, "_compiled", functools.cache(blocks._compiled.__wrapped__))
    torch.compiler.reset()
    folder = tiny.make_model(tmp_path, "cohere", num_hidden_layers=3)
    eager, compiled = (
        load(folder, device)[0],
        load(folder, device, "--compile", "--activations", "offload")[0],
    )
    for sequences in (SEQUENCES, make_sequences([4, 4, 4, 4])):
        assert_same(ours(compiled, sequences, (3, 32)), ours(eager, sequences))
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "flags"), [("llama", []), ("mistral", []), ("llama", ["--compile"])]
)
def test_maskless_attention_matches_masked(tmp_path, device, kind, flags):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs flash attention")
    folder = tiny.make_model(tmp_path, kind, **KINDS[kind])
    masked, maskless = (load(folder, device, "--dtype", "bf16", *flags)[0] for _ in range(2))
    masked.module.get_base_model().model._shardq_stack.fast_path = None
    assert maskless.fast_path == "all 2 blocks"
    whole_rows = [make_sequences([20], [32])]
    for sequences in (SEQUENCES, make_sequences([7, 7], [32]), *whole_rows):
        assert_same(ours(maskless, sequences, (3, 32)), ours(masked, sequences), tolerance=0.06)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_experts_get_an_adapter_and_routers_none(kind, tmp_path, device):
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    folder = tiny.make_model(tmp_path, kind, num_experts=4, num_experts_per_tok=2, **sizes)
    trained = [n for n, p in load(folder, device)[0].module.named_parameters() if p.requires_grad]
    assert sum("self_attn" in name for name in trained) == 16
    assert sum(".experts." in name for name in trained) == 8
    assert not [name for name in trained if ".gate." in name]
    without = load(folder, device, "--expert-rank", "0")[0].module.named_parameters()
    assert not [name for name, p in without if p.requires_grad and ".experts." in name]


@pytest.mark.parametrize("micro", ["1", "2"])
def test_step_is_clipped_adamw_on_the_token_mean(llama, device, micro):
    model, options = load(llama, device, "--micro-batch-size", micro, "--max-grad-norm", "0.01")
    total, summed = one_by_one(model, SEQUENCES)
    mean = summed / count_targets(SEQUENCES)
    stepper = Stepper(model, options)
    assert stepper.train(SEQUENCES, 1e-3, 1) == pytest.approx(
        {"loss": total / count_targets(SEQUENCES), "grad_norm": mean.norm().item()}, 1e-4
    )
    moments = [
        shards.local(state["exp_avg"]).flatten() for state in stepper.optimizer.state.values()
    ]
    torch.testing.assert_close(
        torch.cat(moments).cpu(), 0.1 * 0.01 * mean / mean.norm(), atol=1e-8, rtol=1e-3
    )


def test_fp16_overflow_repeats_the_step(llama, device):
    expected = Stepper(*load(llama, device)).train(SEQUENCES, 1e-3, 1)
    stepper = Stepper(*load(llama, device, "--dtype", "fp16"))
    stepper.loss_scale = 2.0**26
    logged = stepper.train(SEQUENCES, 1e-3, 1)
    assert 1 < logged.pop("loss_scale") == stepper.loss_scale < 2**26
    assert logged == pytest.approx(expected, rel=0.03)


def test_fp16_loss_scale_rises_again_across_a_resume(llama, device, monkeypatch):
    monkeypatch.setattr(step, "_CALM_STEPS", 2)
    loaded, scales = load(llama, device, "--dtype", "fp16"), []
    state = {"step": 7, "loss_scale": 8.0}  # As the last release stored it.
    for number in range(5):
        stepper = Stepper(*loaded)
        stepper.restore(state)
        scales.append(stepper.train(make_sequences([9]), 0.0, number)["loss_scale"])
        state = stepper.state()
    assert scales == [8, 8, 16, 16, 32]


def test_schedule():
    options = parse(["--lr", "1", "--warmup", "0.04"])
    rates = [learning_rate(options, step, 100) for step in range(1, 101)]
    assert rates[:5] == [0.25, 0.5, 0.75, 1, 1]
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert rates[-1] == pytest.approx(0.1, abs=1e-3)


def test_generation_is_the_same_with_weights_on_the_host(llama, device):
    resident, offloaded = (load(llama, device, *flags)[0] for flags in ([], ["--cpu-offload"]))
    reply = greedy(resident, [[5, 6, 7]], 6)
    assert len(reply[0]) == 6
    assert greedy(offloaded, [[5, 6, 7]], 6) == reply


def test_flash_attention_gets_a_batch_of_one(llama, device):
    """transformers' flash path sees restarting positions only at batch size 1."""

    def like_flash(module, query, key, value, mask, position_ids, scaling, **_):
        heads = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        starts = position_ids == 0 if len(query) == 1 else torch.arange(query.shape[2]) == 0
        samples = samples_of(starts.cpu().expand(len(query), -1).flatten(), device)
        return attend(*heads, samples, Scores(scaling)).unflatten(0, (len(query), -1)), None

    expected = ours(load(llama, device)[0], SEQUENCES)
    AttentionInterface.register("like_flash", like_flash)
    model, _ = load(llama, device, "--attention", "sdpa")
    model.module.config._attn_implementation_internal = "like_flash"
    model.is_fast = False  # As for a family that transformers runs.
    assert model._leaks()
    model.attention = "flash_attention_2"
    assert not model._leaks()
    assert_same(ours(model, SEQUENCES), expected)
