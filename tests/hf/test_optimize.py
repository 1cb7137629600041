"""`optimize_` against the same model left as it is."""

import copy
import functools
import gc
import inspect
import io
import warnings

import pytest
import torch
from peft import CPTConfig, get_peft_model
from transformers import AutoModelForCausalLM

import shardq
from shardq.hf.optimize import loss
from shardq.hf.optimize.api import optimized_parts
from shardq.nn import lora
from shardq.training import blocks, budget
from tests.checks import relative_error, slow_on_cpu
from tests.hf import tiny
from tests.hf.pairs import assert_alike, batch, build, pair, run

pytestmark = pytest.mark.filterwarnings("ignore:shardq leaves .* off its fast path")


@pytest.fixture
def products(monkeypatch):
    """The number of layers in each fused product that runs forward."""
    sizes, forward = [], lora.Joined.forward

    def counted(call, *args):
        sizes.append(len(call.projections))
        forward(call, *args)

    monkeypatch.setattr(lora.Joined, "forward", counted)
    return sizes


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("vaultgemma", {"final_logit_softcapping": 2.0}),
        ("cohere", {"logit_scale": 0.25}),  # It turns other pairs of values.
        ("helium", {}),  # Llama's attention, around another rotation.
        ("phi", {}),  # Its head has a bias.
        ("gpt_neox", {}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 64}),
        ("recurrent_gemma", {"lru_width": 64, "num_hidden_layers": 3}),
    ],
)
def test_other_families(device, kind, config):
    ours, stock = pair(device, kind, **config)
    for name in ("whole", "right"):
        assert assert_alike(ours, stock, batch(device, name))[0].logits is None


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_as_close_to_float32_as_the_stock_model(device, kind, dtype):
    ours, stock = pair(device, kind, dtype=dtype, head_dim=32)
    exact = copy.deepcopy(stock).float()
    for name in ("whole", "packed", "right"):
        grads = [run(model, batch(device, name))[1] for model in (ours, stock, exact)]
        assert relative_error(grads[0], grads[2]) < 1.3 * relative_error(grads[1], grads[2])


@pytest.mark.parametrize("activations", ["keep", "recompute", "offload", "auto"])
def test_dropout_is_replayed(device, activations):
    settings = {"activations": activations, "compile": False}
    # Attention's own dropout is left to transformers, which also sees the padding.
    for rate, names in ((0.0, ("whole", "packed")), (0.1, ("whole", "packed", "right"))):
        models = pair(
            device, "llama", {"lora_dropout": 0.1}, settings=settings, attention_dropout=rate
        )
        for name in names:
            assert_alike(*models, batch(device, name))


@pytest.mark.parametrize(
    ("adapter", "expected"),
    [
        ({}, [3, 1, 2, 1]),
        ({"target_modules": ["q_proj", "up_proj"], "use_rslora": True}, [3, 1, 2, 1]),
        (
            {"rank_pattern": {"k_proj": 5}, "alpha_pattern": {"v_proj": 1}, "bias": "all"},
            [3, 1, 2, 1],
        ),
        ({"modules_to_save": ["lm_head", "input_layernorm", "q_norm"]}, [3, 1, 2, 1]),
        ({"use_dora": True}, []),
        ({"lora_bias": True}, []),
    ],
)
def test_adapters(device, products, adapter, expected):
    settings = {"activations": "keep"}
    ours, stock = pair(device, "qwen3", adapter, settings=settings, attention_bias=True)
    optimized = run(ours, batch(device))
    assert optimized[0].logits is None
    assert products[-len(expected) :] == expected if expected else not products
    assert_alike(ours, stock, batch(device))
    assert list(ours.state_dict()) == list(stock.state_dict())


def test_adapters_switched_added_and_merged_afterwards(device):
    ours, stock = pair(device)
    ids = tiny.TOKENS.to(device)

    def assert_same_logits():
        torch.testing.assert_close(ours(ids).logits, stock(ids).logits, atol=1e-4, rtol=1e-4)

    with ours.disable_adapter(), stock.disable_adapter():
        assert_same_logits()
    for model in (ours, stock):
        torch.manual_seed(3)
        model.add_adapter("other", tiny.lora(init_lora_weights=False))
    for active in (["other"], ["default", "other"]):
        for model in (ours, stock):
            model.base_model.set_adapter(active)
        assert_alike(ours, stock, batch(device))
    with pytest.warns(UserWarning, match="requantizes"):
        ours.merge_adapter(), stock.merge_adapter()
    assert_same_logits()


def test_before_the_adapter_with_a_trained_tied_head_and_stock_checkpointing(
    device, saved, products
):
    def load():
        options = {"quantization_config": shardq.NF4Config(), "device_map": {"": device}}
        return AutoModelForCausalLM.from_pretrained(saved("qwen2"), **options)

    models = []
    for base in (shardq.optimize_(load()), load()):
        torch.manual_seed(0)
        models.append(tiny.perturb_(get_peft_model(base, tiny.lora())).train())
        base.lm_head.requires_grad_()
        base.gradient_checkpointing_enable()
    assert assert_alike(*models, batch(device, "right"))[0].logits is None
    assert (
        products.count(3) == 8
    )  # Two blocks: the loss's two probes, forward, and one recomputation.
    assert inspect.signature(models[0].get_base_model().forward) == inspect.signature(base.forward)


def test_what_trainers_pass_and_read(device):
    ours, stock = pair(device, "mixtral", num_local_experts=3, router_aux_loss_coef=0.5)
    inputs = batch(device, "right")
    output, expected = assert_alike(ours, stock, inputs | {"output_router_logits": True})
    assert output.aux_loss.item() == pytest.approx(expected.aux_loss.item()) and output.aux_loss > 0
    assert_alike(ours, stock, inputs | {"num_items_in_batch": torch.tensor(77)})
    assert_alike(ours, stock, inputs | {"shift_labels": inputs["labels"].roll(-2, 1).clamp(max=9)})
    assert ours(**inputs, return_dict=False)[0] == ours(**inputs).loss
    nothing = inputs | {"labels": torch.full_like(inputs["labels"], -100), "num_items_in_batch": 3}
    assert run(ours, nothing)[0].loss == 0 and not run(ours, nothing)[1].any()

    ids = inputs["input_ids"]
    with torch.no_grad():  # Evaluation may want the logits beside the loss.
        torch.testing.assert_close(ours(ids, labels=ids).logits, stock(ids).logits)
    options = {"input_ids": ids, "attention_mask": ids > 3, "max_new_tokens": 4}
    assert torch.equal(ours.eval().generate(**options), stock.eval().generate(**options))
    with pytest.raises(ValueError, match="labels holds 126, but the model has 101 tokens"):
        ours(ids, labels=ids.where(ids != 26, 126))


@pytest.mark.parametrize("cause", ["rule", "head", "function", "hook", "term"])
def test_a_loss_that_cannot_be_chunked_says_so_once(device, monkeypatch, cause):
    if cause == "rule":  # A cap this high changes small logits by far less than 1%.
        monkeypatch.setattr(loss, "rule_of", lambda _: loss.LogitRule())
    adapter = {"target_modules": ["q_proj", "lm_head"]} if cause == "head" else {}
    models = pair(
        device, "gemma2", adapter, final_logit_softcapping=300.0, tie_word_embeddings=False
    )
    if cause == "term":
        sizes = {
            "mamba_n_heads": 4,
            "mamba_d_state": 4,
            "mamba_chunk_size": 4,
            "attn_layer_indices": [1],
        }
        models = pair(
            device, "bamba", {"target_modules": ["q_proj"]}, z_loss_coefficient=0.01, **sizes
        )
    for model in models if cause == "hook" else ():
        model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits / 2)
    for model in models if cause == "function" else ():
        model.get_base_model().loss_function = lambda logits, *_, **__: logits.square().mean()
    with pytest.warns(UserWarning, match="with whole logits") as caught:
        for _ in range(2):
            assert assert_alike(*models, batch(device))[0].logits is not None
    assert sum("whole logits" in str(warning.message) for warning in caught) == 1


def test_hooks_run_and_other_models_and_copies_are_their_own(device):
    ours, stock = pair(device)
    assert not any("forward" in vars(module) for module in stock.modules())
    twin, file = copy.deepcopy(ours), io.BytesIO()
    torch.save(ours, file)
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_alike(restored, stock, batch(device))
    assert assert_alike(shardq.optimize_(restored), stock, batch(device))[0].logits is None
    copied = {}  # As PEFT does for modules_to_save.
    copy.deepcopy(ours.get_base_model().model.norm, copied)
    assert not any(isinstance(part, torch.nn.Linear) for part in copied.values())
    for model in (ours, stock):
        layer = model.get_base_model().model.layers[0].self_attn.k_proj
        for watched in (layer, model.get_base_model().model.layers[1].mlp.act_fn):
            watched.register_forward_hook(lambda _, __, output: 2 * output)
    assert_alike(ours, stock, batch(device))
    assert_alike(twin, build(device), batch(device))


@pytest.mark.parametrize("adapter", [{}, {"use_dora": True}])
def test_int8_is_close_in_training_and_absent_in_evaluation(device, adapter):
    ours, stock = pair(device, "llama", adapter, settings={"compute": "int8"}, head_dim=32)
    assert 1e-3 < relative_error(*(run(model, batch(device))[1] for model in (ours, stock))) < 0.1
    ids = tiny.TOKENS.to(device)
    with torch.no_grad():
        reference_pass = ours(ids).logits
    torch.testing.assert_close(reference_pass, ours(ids).logits)
    tiny.assert_same_logits(ours, stock, device)

    # Scales measured on the old weights would overflow.
    ours.train(), stock.train()
    state = {k: v.dequantize() * 3 for k, v in stock.state_dict().items() if "v_proj.base" in k}
    for model in (ours, stock):
        model.load_state_dict(state, strict=False)
    assert relative_error(*(run(model, batch(device))[1] for model in (ours, stock))) < 0.1


class FakeGauge:
    """A recomputed pass peaks at 1000 bytes, and recomputing a block leaves 100 allocated."""

    def __init__(self):
        self.room, self.peaks = 0, iter([0])

    def allocated(self):
        return 100 * (inspect.stack(0)[1].function == "__exit__")

    def peak(self):
        return next(self.peaks, 1000)

    def pooled(self):
        return 0

    def usable(self):
        return self.room


def test_auto_keeps_what_fits_and_measures_larger_batches_first(device, monkeypatch, products):
    gauge = FakeGauge()
    monkeypatch.setattr(budget, "gauge_for", lambda _: gauge)
    ours, stock = pair(
        device, settings={"activations": "auto", "compile": False}, num_hidden_layers=4
    )

    def recomputed(room, length=8):
        gauge.room, ids = room, tiny.TOKENS[:, :length].to(device)
        products.clear()
        assert_alike(ours, stock, {"input_ids": ids, "labels": ids})
        return products.count(3) - 4

    optimized_parts(ours).loss.serves = {loss.LogitRule(): True}  # Its probe would be counted.
    assert [recomputed(room) for room in (9000, 900, 1099, 1250, 9000)] == [4, 4, 4, 2, 0]
    assert recomputed(1150, length=4) == 1
    assert [recomputed(9000, length=12) for _ in range(2)] == [4, 0]
    # The memory goes to the first of several forwards.
    products.clear()
    sum(ours(**batch(device)).loss for _ in range(2)).backward()
    assert products.count(3) == 12
    ours.zero_grad()
    # Whole logits need other memory, and a pass that got no backward has measured nothing.
    for _ in range(2):
        ours(**batch(device), skip_logits=False)
        assert recomputed(9000) == 4 and optimized_parts(ours).runners[0].kept == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activations": "all"}, "activations is 'all'; use one of 'auto'"),
        ({"compile": "yes"}, "compile is 'yes'"),
        ({"compute": "fp8"}, "compute is 'fp8'"),
        ({"compute": "int8"}, "Quantize it first"),
    ],
)
def test_bad_settings_change_nothing(saved, settings, message):
    model = AutoModelForCausalLM.from_pretrained(saved())
    with pytest.raises(ValueError, match=message):
        shardq.optimize_(model, **settings)
    assert not any("forward" in vars(module) for module in model.modules())
    with pytest.raises(TypeError, match="not a Linear"):
        shardq.optimize_(model.lm_head)


def test_a_family_with_no_entry_is_named_once(device):
    model = build(device, "phi")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shardq.optimize_(shardq.optimize_(model), activations="keep")
    assert ["no entry for phi models" in str(w.message) for w in caught] == [True]


@pytest.mark.parametrize("activations", ["recompute", slow_on_cpu("auto")])
def test_compiled_blocks_replay_dropout(device, monkeypatch, activations):
    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda f: real_compile(f, backend=backend))
    monkeypatch.setattr(blocks, "_compiled", functools.cache(blocks._compiled.__wrapped__))
    torch.compiler.reset()
    settings = {"activations": activations, "compile": True}
    assert_alike(*pair(device, "helium", {"lora_dropout": 0.1}, settings=settings), batch(device))
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [None, True])
def test_auto_fits_under_any_cap_that_recompute_fits(device, compile):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12}
    sizes |= {"head_dim": 128, "vocab_size": 32000, "initializer_range": 0.02}
    model = build(device, dtype=torch.bfloat16, **sizes)
    total = torch.cuda.mem_get_info()[1]

    def train(cap, **settings):
        """The most blocks that were kept at once."""
        runner = optimized_parts(shardq.optimize_(model, **settings)).runners[0]
        gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(cap / total)
        optimizer, kept = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad]), 0
        for sequences, length in [(2, 1024)] * 4 + [(8, 2048)] * 4 + [(8, 1500), (2, 1024)]:
            ids = torch.randint(32000, (sequences, length), device=device)
            model(ids, labels=ids).loss.backward()
            optimizer.step(), optimizer.zero_grad()
            kept = max(kept, runner.kept * (length == 2048))
        return kept

    try:
        train(total, activations="recompute", compile=False)
        least = torch.cuda.max_memory_reserved()
        caps = (least + (spare << 30) for spare in (0, 4, 12))
        kept = [train(cap, activations="auto", compile=compile) for cap in caps]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert kept[0] < kept[1] < kept[2] == 12


def test_a_cache_is_dropped_only_where_nobody_asked_for_it(device):
    ours, stock = (model.eval() for model in pair(device))
    packed = batch(device, "packed")
    with torch.no_grad():
        expected = stock(**packed).loss
        torch.testing.assert_close(ours(**packed | {"use_cache": None}).loss, expected)
    with pytest.warns(UserWarning, match="keeps the blocks' activations, since .* cache"):
        assert ours(packed["input_ids"], use_cache=True).past_key_values.get_seq_length() == 12


def test_replicated_layers(device):
    models = pair(device, "llama", {"layer_replication": [(0, 2), (1, 2)]})
    assert_alike(*models, batch(device, "packed"))


def test_an_evaluation_loop_carries_its_cache_from_piece_to_piece(device):
    ids, losses = tiny.TOKENS.to(device), []
    for model in pair(device):
        with torch.no_grad():
            cache = model.eval()(ids[:, :6], labels=ids[:, :6]).past_key_values
            assert cache.get_seq_length() == 6
            losses.append(model(ids[:, 6:], labels=ids[:, 6:], past_key_values=cache).loss)
    torch.testing.assert_close(*losses)


def test_the_users_hooks_see_no_hidden_forward(device):
    model, calls = pair(device)[0], []
    base = model.get_base_model().model
    for module in (base.embed_tokens, base.layers[1], base.norm):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    assert model(**batch(device)).logits is None
    assert calls == [base.embed_tokens, base.layers[1], base.norm]


@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"lora_dropout": 0.2}),
        ("helium", {}),
    ],
)
def test_backward_recomputes_what_its_forward_saw(device, kind, adapter):
    """The stock twin keeps its activations, so nothing later can change its gradients."""
    grads = []
    for model in pair(device, kind, adapter, settings={"compile": False}):
        torch.manual_seed(3)
        model.add_adapter("b", tiny.lora(init_lora_weights=False, **adapter))
        # Or the first adapter would get no gradient once it is switched off.
        model.get_input_embeddings().requires_grad_()
        total = model.train()(**batch(device)).loss
        model.set_adapter("b")
        total = total + model(**batch(device, "packed")).loss
        model.get_base_model().model.layers[1].mlp.up_proj.scale_layer(5.0)
        model.eval()
        total.backward()
        grads.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert relative_error(*grads) < 1e-4


def test_merging_between_a_forward_and_its_backward_is_refused(device):
    model = pair(device, "helium")[0]
    total = model(**batch(device)).loss
    with pytest.warns(UserWarning, match="requantizes"):
        model.merge_adapter()
    with pytest.raises(RuntimeError, match="Merge or unmerge after backward"):
        total.backward()


@pytest.mark.parametrize("kind", ["llama", "helium"])
def test_an_adapter_that_starts_at_a_marker_is_recomputed(device, kind):
    """aLoRA's offsets reach its layers through hooks that PEFT removes after the forward."""
    models = pair(device, kind, {"alora_invocation_tokens": [7, 8]})
    assert_alike(*models, batch(device, "right"))


def test_prompt_tuning_that_reads_the_logits_gets_them(device, saved):
    config = CPTConfig(
        cpt_token_ids=[3, 4, 5], cpt_tokens_type_mask=[1, 2, 4], task_type="CAUSAL_LM"
    )
    models = [get_peft_model(tiny.loaded_whole(saved(), device), config) for _ in range(2)]
    assert_alike(shardq.optimize_(models[0]), models[1], batch(device))
