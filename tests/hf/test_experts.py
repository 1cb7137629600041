"""Grouped experts and their adapters, against stock transformers and PEFT in float32."""

import copy
import re
from functools import cache

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

import shardq
from shardq.hf.adapters.targets import completed
from shardq.hf.optimize.experts import expert_layers
from tests.hf import mixtures, tiny


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family="qwen3_moe": mixtures.save(tmp_path_factory.mktemp(family), family))


def adapted(folder, device, config=None):
    config = config or mixtures.lora()
    model = tiny.perturb_(shardq.from_pretrained(folder, peft_config=config, device=device))
    return model, mixtures.stock_twin(model, folder, config, device)


def assert_same_step(model, expected, device):
    actual, wanted = tiny.gradients(model, device), tiny.gradients(expected, device)
    assert all(grad.any() for grad in wanted[1].values())
    torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-5)


class Stacks(TorchDispatchMode):
    """Counts the dense tensors that have the shape of one of the model's stacks."""

    def __init__(self, model):
        super().__init__()
        layers = [layer.experts for layer in expert_layers(model)]
        shapes = {p.shape for m in layers for p in m.parameters() if p.dim() == 3}
        self.shapes = {
            form for e, a, b in shapes for form in ((e, a, b), (e, b, a), (e * a, b), (e * b, a))
        }
        self.made = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and result.is_floating_point():
            self.made += result.shape in self.shapes
        return result


def stacks_made(model, device):
    tokens = tiny.TOKENS[:1, :7].to(device)
    with Stacks(model) as stacks:
        model(tokens, labels=tokens).loss.backward()
    return stacks.made


@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_family_trains_and_decodes_like_stock_peft(saved, device, tmp_path, family):
    model, expected = adapted(saved(family), device)
    assert_same_step(model, expected, device)
    assert stacks_made(model, device) == 0 < stacks_made(expected, device)
    one = tiny.TOKENS[:1, :1].to(device)
    with torch.no_grad():
        torch.testing.assert_close(model(one).logits, expected(one).logits, rtol=1e-4, atol=1e-4)
    with model.disable_adapter(), expected.disable_adapter():
        tiny.assert_same_logits(model, expected, device)
    shardq.export(model, tmp_path)
    loaded = PeftModel.from_pretrained(mixtures.stock(saved(family), device), tmp_path)
    tiny.assert_same_logits(model, loaded, device)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("activations", [pytest.param("keep", marks=pytest.mark.slow), "recompute"])
@pytest.mark.filterwarnings("ignore:shardq leaves")
def test_optimized(saved, device, family, activations):
    model, expected = adapted(saved(family), device)
    assert_same_step(shardq.optimize_(model, activations=activations).train(), expected, device)


WAYS = {
    "from_pretrained": lambda folder, device: shardq.from_pretrained(folder, device=device),
    "transformers": lambda folder, device: AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=shardq.NF4Config()
    ).to(device),
    "load_weights_": lambda folder, device: shardq.load_weights_(
        tiny.loaded_whole(folder, device), folder
    ),
    "optimize_": lambda folder, device: shardq.optimize_(tiny.loaded_whole(folder, device)),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_adapter_added_after_loading_forms_no_stack(saved, device, way):
    model = tiny.perturb_(get_peft_model(WAYS[way](saved(), device), mixtures.lora()))
    assert_same_step(model, mixtures.stock_twin(model, saved(), mixtures.lora(), device), device)
    assert stacks_made(model, device) == 0


def test_several_adapters_add_up(saved, device):
    model, _ = adapted(saved(), device)
    expected = mixtures.stock_twin(model, saved(), mixtures.lora(), device)
    for each in (model, expected):
        each.add_adapter("other", mixtures.lora(rank_pattern={}, use_rslora=True))
        each.base_model.set_adapter(["default", "other"])
    values = tiny.contents(tiny.perturb_(model))
    expected.load_state_dict({k: v for k, v in values.items() if "lora_" in k}, strict=False)
    assert_same_step(model, expected, device)


@pytest.mark.parametrize("targets", [["experts.down_proj"], ["experts.gate_up_proj"]])
def test_an_adapter_on_one_stack(saved, device, targets):
    config = mixtures.lora(target_parameters=targets, rank_pattern={}, alpha_pattern={})
    assert_same_step(*adapted(saved(), device, config), device)


def test_trained_biases_of_experts(saved, device):
    model, expected = adapted(saved("gpt_oss"), device)
    for each in (model, expected):
        for layer in expert_layers(each):
            layer.experts.gate_up_proj_bias.requires_grad_()
            layer.experts.down_proj_bias.requires_grad_()
    assert_same_step(model, expected, device)


@pytest.mark.parametrize("name", ["eager", "grouped_mm", "batched_mm"])
def test_transformers_own_implementations_can_still_be_chosen(saved, device, name):
    model, expected = adapted(saved(), device)
    model.set_experts_implementation(name)
    assert_same_step(model, expected, device)
    assert stacks_made(model, device) > 0


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_a_copy_uses_its_own_adapter(saved, device, family):
    model, expected = adapted(saved(family), device)
    twin = copy.deepcopy(model)
    tiny.perturb_(model)
    tiny.assert_same_logits(twin, expected, device)


def test_autocast_is_close_to_float32(saved, device):
    model, expected = adapted(saved("gpt_oss"), device)
    tokens = tiny.TOKENS.to(device)
    with torch.autocast(device.type, torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    assert loss.item() == pytest.approx(tiny.gradients(expected, device)[0], rel=0.01)
    assert all(p.grad.dtype == torch.float32 for p in model.parameters() if p.requires_grad)


@pytest.mark.slow
def test_a_model_with_no_adapter_compiles_whole(saved, device):
    model = shardq.from_pretrained(saved(), device=device, dtype=torch.bfloat16)
    layer, tokens = next(expert_layers(model)).parent, torch.randn(2, 5, 64, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(f(tokens.bfloat16()) for f in (compiled, layer)), atol=0.01, rtol=0
    )


@pytest.mark.parametrize(("family", "count", "inner"), [("qwen3_moe", 6, 32), ("gpt_oss", 4, 48)])
def test_the_inner_wrapper_is_gate_and_up_as_servers_expect(saved, tmp_path, family, count, inner):
    config = mixtures.lora(target_parameters=mixtures.STACKS[::-1])
    shardq.export(shardq.from_pretrained(saved(family), peft_config=config), tmp_path)
    stored = load_file(tmp_path / "adapter_model.safetensors")
    shapes = {key.partition("0.mlp.experts.")[2]: tuple(t.shape) for key, t in stored.items()}
    del shapes[""]
    assert shapes == {
        "base_layer.lora_A.weight": (3 * count, 64),
        "base_layer.lora_B.weight": (2 * inner, 3 * count),
        "lora_A.weight": (3 * count, inner),
        "lora_B.weight": (64, 3 * count),
    }


@pytest.mark.filterwarnings("error:The experts stay frozen")
def test_names_that_peft_does_not_take_for_experts_are_warned_of():
    def complete(family, **fields):
        config = AutoConfig.for_model(family, **mixtures.FAMILIES[family])
        names = ["q_proj", "gate_proj", "up_proj", "down_proj"]
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        return completed(model, LoraConfig(target_modules=names, **fields))

    stacks = ["experts.down_proj", "experts.gate_up_proj"]
    with pytest.warns(UserWarning, match=re.escape(f"target_parameters={stacks}")):
        complete("gpt_oss")
    assert complete("gpt_oss", target_parameters=stacks).target_parameters == stacks
    assert not complete("gpt_oss", target_parameters=[]).target_parameters
    complete("qwen3_moe")
