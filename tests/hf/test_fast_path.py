"""The one block against each family's own code in transformers."""

import copy
import inspect
import re
import warnings
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import shardq
from shardq.hf.families import table
from shardq.hf.optimize.api import optimized_parts
from shardq.nn import lora
from shardq.training import blocks
from tests.checks import relative_error, slow_on_cpu
from tests.hf import families, tiny
from tests.hf.pairs import assert_alike, batch, build, pair, run, stock_twin, wrapped_pair
from tests.hf.table import BY_TYPE, CONFIGS

pytestmark = pytest.mark.filterwarnings("error:shardq leaves")

QUICK = list(CONFIGS)[:8]
ALL = [name if name in QUICK else slow_on_cpu(name) for name in CONFIGS]
WRAPPED = ("gemma3", "gemma4", "qwen3_5", "qwen3_vl", "qwen2_5_vl", "llama4", "mistral3", "llava")


@pytest.fixture
def tokens(monkeypatch):
    """How many tokens each described block is given."""
    counts, run_described = [], blocks.BlockRunner.run_described

    def counted(runner, index, arguments, *others):
        if torch.is_grad_enabled():  # The loss probes the model with two tokens, once.
            counts.append(len(arguments[2]))
        return run_described(runner, index, arguments, *others)

    monkeypatch.setattr(blocks.BlockRunner, "run_described", counted)
    return counts


def family_pair(device, name, adapter=None, dtype=torch.float32, **settings):
    settings = {"compile": False, **settings}
    if name == "llama4_text":  # PEFT's "all-linear" would wrap its router, and then fail.
        adapter = {"target_modules": r".*\.(q|k|v|o|up)_proj", **(adapter or {})}
    return pair(device, name.split()[0], adapter, dtype, settings=settings, **CONFIGS[name])


def unpacked(inputs):
    """A row for each sample: some stock models let packed ones see each other."""
    positions = inputs["position_ids"].flatten()
    cuts = (positions == 0).nonzero().flatten()[1:].tolist()
    inputs["labels"] = inputs["labels"].masked_fill(inputs["position_ids"] == 0, -100)
    ids, labels = (
        pad_sequence(inputs[name].flatten().tensor_split(cuts), True, padding)
        for name, padding in (("input_ids", 0), ("labels", -100))
    )
    return {"input_ids": ids, "labels": labels, "attention_mask": ids > 0, "use_cache": False}


def test_every_entry_of_the_table_is_tested():
    wrapped = {"qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"}
    assert {name.split()[0] for name in CONFIGS} | wrapped == set(table.FAMILIES)


@pytest.mark.parametrize("name", ALL)
def test_loss_and_gradients_are_the_stock_ones(device, tokens, name):
    ours, stock = family_pair(device, name)
    assert optimized_parts(ours).fast_path == f"all {ours.config.num_hidden_layers} blocks"
    real = {"whole": 24, "right": 21, "left": 22, "left scored": 24}
    if (
        stock.config._attn_implementation == "eager" and name != "gpt_oss"
    ):  # It spreads over padding.
        del real["left scored"]
    for kind, count in real.items():
        tokens.clear()
        assert assert_alike(ours, stock, batch(device, kind))[0].logits is None
        assert tokens == [count] * ours.config.num_hidden_layers
    packed = batch(device, "packed")
    if name == "llama4_text":  # Its queries grow with the place in the row, packed or not.
        for model in (ours, stock):
            model.get_base_model().model.layers[1].self_attn.attn_temperature_tuning = False
    apart = unpacked(packed)
    (output, grads), (expected, expected_grads) = run(ours, packed), run(stock, apart)
    assert output.loss.item() == pytest.approx(expected.loss.item(), rel=1e-4)
    assert relative_error(grads, expected_grads) < 1e-4


@pytest.mark.parametrize("name", ALL)
def test_everything_that_is_not_packed_can_be_trained(device, name):
    """Norms, biases, sinks, routers, the convolution."""
    models = family_pair(device, name)
    for model in models:
        for parameter in model.parameters():
            parameter.requires_grad_(not isinstance(parameter, shardq.NF4Tensor))
    assert_alike(*models, batch(device, "right"))


def choose_all_experts(router):
    """Rounding tips a near tie either way, which would hide any other error."""
    if hasattr(router, "per_expert_scale"):
        router.config.top_k_experts = len(router.per_expert_scale)
    elif {"top_k", "num_experts"} <= vars(router).keys():
        router.top_k = router.num_experts
        vars(router).update(
            {"topk_group": router.num_group} if hasattr(router, "num_group") else {}
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow_on_cpu(torch.float16)])
@pytest.mark.parametrize("name", [*QUICK[:4], *map(slow_on_cpu, list(CONFIGS)[4:])])
def test_16_bits_are_as_close_to_float32_as_the_stock_model(device, monkeypatch, name, dtype):
    # A value that rounding tips over a clamp loses its whole gradient, as a tipped router would.
    unclamped = {"swiglu_limit": 1e3} if name == "gpt_oss" else {}
    monkeypatch.setitem(CONFIGS, name, CONFIGS[name] | unclamped)
    ours, stock = family_pair(device, name, dtype=dtype)
    for module in (*ours.modules(), *stock.modules()):
        choose_all_experts(module)
    exact = stock_twin(copy.deepcopy(stock).float())
    # These tiny models amplify rounding by a factor that varies severalfold from batch to batch.
    errors = torch.zeros(2)
    for shift, kind in enumerate(("whole", "right", "left") * 4):
        inputs = batch(device, kind)
        inputs["input_ids"] = inputs["input_ids"] + 6 * shift
        grads = [run(model, inputs)[1] for model in (ours, stock, exact)]
        errors += torch.tensor([relative_error(own, grads[2]) for own in grads[:2]]).log() / 12
    assert (errors[0] - errors[1]).exp() < 1.3


@pytest.mark.parametrize("name", ALL)
def test_int8_reaches_every_family(device, name):
    ours, stock = family_pair(device, name, compute="int8")
    ours, stock = (model(**batch(device)).loss.item() for model in (ours, stock))
    assert ours != pytest.approx(stock, rel=1e-6) and ours == pytest.approx(stock, rel=0.02)


@pytest.mark.parametrize("name", [*WRAPPED[:3], *map(slow_on_cpu, (*WRAPPED[3:], "qwen3_vl_moe"))])
def test_inside_a_vision_wrapper(device, tmp_path, tokens, name):
    ours, stock = wrapped_pair(device, tmp_path, name)
    assert_alike(ours, stock, batch(device, "right"))
    assert tokens == [21, 21]
    images = {**families.batch_of(name, device), "use_cache": False}
    images["attention_mask"] = torch.arange(12, device=device) < images["labels"].new_tensor(
        [[12], [9]]
    )
    images["labels"] = images["labels"].masked_fill(~images["attention_mask"], -100)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_alike(ours, stock, images)
    says_so = any("mask of its own making" in str(warning.message) for warning in caught)
    assert says_so == name.startswith("gemma") == (len(tokens) == 2)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_callers_own_loss_sees_the_stock_shapes_and_real_positions(device, tokens, side):
    inputs = {key: value for key, value in batch(device, side).items() if key != "labels"}
    # Shifted by one, a loss also reads the position before the first token.
    read = (
        inputs["attention_mask"] | inputs["attention_mask"].roll(-1, 1) * (side == "left")
    ).bool()
    ours, stock = (m(**inputs, output_hidden_states=True) for m in family_pair(device, "llama"))
    assert tokens == [int(read.sum())] * 2
    for own, expected in zip(*((o.logits, *o.hidden_states) for o in (ours, stock)), strict=True):
        assert own.shape == expected.shape
        torch.testing.assert_close(own[read], expected[read], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text", slow_on_cpu("qwen3_5_moe_text")])
def test_routers_report_their_logits_for_the_auxiliary_loss(device, name):
    inputs = batch(device, "right") | {"output_router_logits": True}
    ours, stock = (model(**inputs) for model in family_pair(device, name))
    real = inputs["attention_mask"].flatten().bool()
    assert ours.loss.item() == pytest.approx(stock.loss.item(), rel=1e-4)
    for own, expected in zip(
        *(getattr(o, "router_logits", None) or () for o in (ours, stock)), strict=True
    ):
        torch.testing.assert_close(own[real], expected[real], atol=1e-4, rtol=1e-4)
    assert name == "llama4_text" or ours.aux_loss > 0


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("gap", "a gap inside a row"), ("right scored", "the loss reads padded positions")],
)
def test_a_batch_that_needs_its_mask_says_so_once(device, tokens, kind, reason):
    models = family_pair(device, "llama")
    with pytest.warns(UserWarning, match=f"off its fast path: .*{reason}") as caught:
        for _ in range(2):
            assert_alike(*models, batch(device, kind))
    assert len(caught) == 1 and not tokens


def double(module, args, output):
    return 2 * output if torch.is_tensor(output) else (2 * output[0], *output[1:])


@pytest.mark.parametrize("name", [*QUICK[1:5], *map(slow_on_cpu, QUICK[5:])])
def test_a_hook_anywhere_in_a_block_runs(device, monkeypatch, name):
    models = family_pair(device, name)
    # A hooked block is transformers' own, and must keep from fla as the stock twin does.
    code = inspect.getmodule(models[0].get_base_model())
    for key, function in inspect.getmembers(code, inspect.isfunction):
        monkeypatch.setattr(code, key, inspect.unwrap(function))
    layers = [model.get_base_model().model.layers[0] for model in models]
    paths = [path for path, module in layers[0].named_modules() if "lora" not in path]
    with pytest.warns(UserWarning, match="off its fast path: .*it has a hook"):
        for path in paths:
            hooks = [layer.get_submodule(path).register_forward_hook(double) for layer in layers]
            with hooks[0], hooks[1]:
                assert_alike(*models, batch(device, "right"), 3e-4)


def test_what_the_probe_cannot_confirm_runs_as_it_is(device, monkeypatch):
    """As if transformers had changed the family's code."""
    monkeypatch.setitem(table.FAMILIES, "llama", table.Family(rotary="pairs"))
    monkeypatch.setitem(table.FAMILIES, "qwen3", table.Family(feed_forward="renamed"))
    for kind, reason in (("llama", "compute something else"), ("qwen3", "KeyError: 'renamed'")):
        with pytest.warns(UserWarning, match=f"off its fast path: .*{reason}") as caught:
            ours, stock = pair(device, kind)
            assert_alike(shardq.optimize_(ours), stock, batch(device, "packed"))
        assert len(caught) == 1 and optimized_parts(ours).fast_path.startswith("off: its layers")
    assert optimized_parts(family_pair(device, "mistral")[0]).fast_path == "all 2 blocks"


def test_settings_that_change_after_loading_are_followed(device):
    models = pair(device, "gemma3_text", **BY_TYPE)
    assert_alike(*models, batch(device))
    for change in (
        lambda base: setattr(base.config, "sliding_window", 2),
        lambda base: setattr(base.model.layers[0].input_layernorm, "eps", 0.5),
        lambda base: setattr(base.model.layers[1].self_attn.q_norm, "eps", 0.5),
        lambda base: setattr(base.config, "final_logit_softcapping", 0.7),
        lambda base: setattr(base.model.layers[1].self_attn, "scaling", 1.0),
    ):
        before = run(models[1], batch(device))[0].loss
        for model in models:
            change(model.get_base_model())
        output, expected = assert_alike(*models, batch(device))
        assert output.logits is None and expected.loss != before


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_models_that_share_a_config_are_left_alone(device, name):
    ours = build(device, name, **CONFIGS[name])
    other = AutoModelForCausalLM.from_config(ours.config)
    before = copy.deepcopy(vars(other.config))
    assert other.config is ours.config
    shardq.optimize_(ours)
    assert vars(other.config) == before
    assert ours.get_base_model().model.layers[0].self_attn.config is ours.config


@pytest.mark.parametrize("size", [1e-6, 5e-6, 2e-5, 1e-4, 1e-3, 1e-2])
def test_a_small_adapter_is_not_rounded_away(device, size):
    weight = shardq.to_nf4((0.1 * torch.randn(1536, 1536, device=device)).bfloat16())
    down = torch.empty(16, 1536, device=device).uniform_(-(1536**-0.5), 1536**-0.5)
    up = size * torch.randn(1536, 16, device=device).sign()
    call = lora.Joined([lora.Projection(weight, None, down, up, 2.0)], None)
    seen = call.merged_weight(down.bfloat16()).float() - weight.dequantize().float()
    true = 2.0 * up @ down
    assert ((seen * true).sum() / true.square().sum()).item() == pytest.approx(1, abs=0.1)


def test_the_docs_list_the_table():
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    listed = page.partition("| Maker |")[2].partition("\n\n")[0]
    assert set(re.findall("`(.*?)`", listed)) == set(table.FAMILIES)


@pytest.mark.parametrize(
    ("task", "given", "is_fast"),
    [
        ("SequenceClassification", "ids", True),
        ("SequenceClassification", "other padding", False),
        ("SequenceClassification", "embeddings", False),
        ("QuestionAnswering", "ids", False),
    ],
)
def test_other_heads_get_the_positions_that_they_read(device, tokens, task, given, is_fast):
    inputs = batch(device, "right")
    if given == "ids":
        inputs["input_ids"] *= inputs["attention_mask"]
    answers = inputs.pop("labels").new_tensor([1, 0])
    names = ["labels"] if task.startswith("Seq") else ["start_positions", "end_positions"]
    inputs |= dict.fromkeys(names, answers)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**tiny.FAMILIES["llama"])
    stock = shardq.quantize_(getattr(transformers, f"LlamaFor{task}")(config).to(device))
    if given == "embeddings":
        inputs["inputs_embeds"] = stock.get_input_embeddings()(inputs.pop("input_ids")).detach()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*the loss reads padded positions")
        assert_alike(shardq.optimize_(copy.deepcopy(stock), compile=False), stock, inputs)
    assert tokens == ([21, 21] if is_fast else [])


def test_a_callers_loss_that_reads_padding_is_told_and_then_served(device):
    inputs = {key: value for key, value in batch(device, "right").items() if key != "labels"}
    ours, stock = family_pair(device, "llama")
    with pytest.warns(
        UserWarning, match="reads padded positions, for which shardq computed nothing"
    ):
        ours(**inputs).logits.logsumexp(2)[1, -1].backward()
    with pytest.warns(UserWarning, match="off its fast path"):
        torch.testing.assert_close(
            ours(**inputs).logits, stock(**inputs).logits, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("way", ["block's hook", "model's forward", "global hook"])
def test_code_that_replaces_the_mask_or_watches_all_modules_is_followed(device, way):
    models, everything = family_pair(device, "llama"), torch.ones(1, 1, 1, 1, device=device) > 0

    def unmask(_, args, kwargs):
        length = (args[0] if args else kwargs["input_ids"]).shape[1]
        return args, kwargs | {"attention_mask": everything.repeat(1, 1, length, length)}

    def halve(module, _, output):
        return output / 2 if type(module).__name__ == "LlamaMLP" else None

    with ExitStack() as undo, pytest.warns(UserWarning, match="off its fast path"):
        for text in (model.get_base_model().model for model in models):
            if way == "block's hook":
                text.layers[1].register_forward_pre_hook(unmask, with_kwargs=True)
            elif way == "model's forward":
                text.forward = lambda own=text.forward, **kwargs: own(**unmask(None, (), kwargs)[1])
        if way == "global hook":
            undo.enter_context(torch.nn.modules.module.register_module_forward_hook(halve))
        assert_alike(*models, batch(device, "right"))


def test_compiled_blocks_stay_on_it_and_a_compiled_model_says_that_it_does_not(device, tokens):
    torch.compiler.reset()
    ours, stock = family_pair(device, "llama")
    for block in ours.get_base_model().model.layers:
        block.compile(backend="eager")
    assert_alike(ours, stock, batch(device, "right"))
    assert tokens == [21, 21]
    whole = torch.compile(family_pair(device, "llama")[0], backend="eager")
    with pytest.warns(UserWarning, match="under torch.compile"):
        assert_alike(whole, stock, batch(device))


def test_gemma_4_keeps_the_logits_that_are_asked_for(device):
    for kept in (2, torch.tensor([3, 5], device=device)):
        inputs = {"input_ids": tiny.TOKENS.to(device), "logits_to_keep": kept}
        logits = (model(**inputs).logits for model in family_pair(device, "gemma4_text"))
        torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
