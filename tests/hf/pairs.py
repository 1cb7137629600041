"""An optimized model beside a stock twin, and batches to compare them on."""

import pytest
import torch
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import shardq
from shardq._compat import transformers_internals
from tests.checks import relative_error
from tests.hf import families, tiny


def build(device, kind="llama", adapter=None, dtype=torch.float32, **config):
    torch.manual_seed(0)
    sizes = {**tiny.FAMILIES["llama"], "initializer_range": 0.1, **config}
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes), dtype=dtype)
    for parameter in base.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model = get_peft_model(shardq.quantize_(base.to(device)), tiny.lora(**adapter or {}))
    return tiny.perturb_(model).train()


def stock_twin(model):
    """Keep transformers from fla, which would tune its kernels for minutes on each tiny shape."""
    for module in model.modules():
        if type(module).__name__.endswith("GatedDeltaNet"):
            transformers_internals.use_torch_functions(module)
    return model


def pair(device, *args, settings=None, **kwargs):
    ours, stock = build(device, *args, **kwargs), stock_twin(build(device, *args, **kwargs))
    return shardq.optimize_(ours, **{"activations": "recompute", **(settings or {})}), stock


def wrapped_pair(device, folder, name):
    """Of a text model inside a vision wrapper."""

    def load():
        base = families.FAMILIES[name].model_class.from_pretrained(families.save(folder, name))
        torch.manual_seed(0)
        adapter = tiny.lora(target_modules=r".*language_model.*\.(q|o|up)_proj")
        return tiny.perturb_(get_peft_model(shardq.quantize_(base.to(device)), adapter)).train()

    return shardq.optimize_(load(), compile=False), stock_twin(load())


def batch(device, kind="whole"):
    ids = tiny.TOKENS.clone()
    inputs = {"input_ids": ids, "labels": ids.clone()}
    padding = {"right": [9, 10, 11], "left": [0, 1], "gap": [4]}.get(kind.split()[0])
    if padding:
        inputs["attention_mask"] = torch.ones_like(ids)
        inputs["attention_mask"][1, padding] = 0
        if "scored" not in kind:
            inputs["labels"][1, [*padding, (padding[-1] + 1) % 12]] = -100
    if kind == "packed":
        inputs["position_ids"] = torch.tensor([[*range(7), *range(5)], [0, 1, *range(10)]])
    return {"use_cache": False, **{name: value.to(device) for name, value in inputs.items()}}


def run(model, inputs):
    torch.manual_seed(5)
    output = model(**inputs)
    output.loss.backward()
    grads = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return output, grads


def assert_alike(ours, stock, inputs, bound=1e-4):
    (output, grads), (expected, expected_grads) = run(ours, inputs), run(stock, inputs)
    assert output.loss.item() == pytest.approx(expected.loss.item(), rel=bound)
    assert relative_error(grads, expected_grads) < bound
    return output, expected
