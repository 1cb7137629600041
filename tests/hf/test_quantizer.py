from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import shardq
from tests.hf import tiny

FIXTURE = Path(__file__).parent / "saved_v1"


def load(path, device, **options):
    return AutoModelForCausalLM.from_pretrained(path, device_map={"": device}, **options)


def quantized(path, device, dtype="auto", **options):
    return load(path, device, dtype=dtype, quantization_config=shardq.NF4Config(**options))


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "gpt_neox", "mixtral"])
def test_quantizes_as_it_loads_and_round_trips(family, saved, tmp_path, device):
    model = quantized(saved(family), device, torch.bfloat16)
    tiny.assert_same(model, shardq.from_pretrained(saved(family), dtype=torch.bfloat16))
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    for again in (load(tmp_path, device), shardq.from_pretrained(tmp_path)):
        tiny.assert_same(again, model)
        assert torch.equal(tiny.logits(again, device), tiny.logits(model, device))
        assert not any(again.get_parameter(name).requires_grad for name in tiny.packed_names(model))


def test_options_and_skips_are_saved(saved, tmp_path, device):
    options = {"block_size": 32, "double_quant": False, "search": False}
    model = quantized(saved(), device, skip_modules=["layers.0", "self_attn.*_proj"], **options)
    names = {f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    assert tiny.packed_names(model) == names
    assert {model.get_parameter(name).block_size for name in names} == {32}
    model.save_pretrained(tmp_path)
    tiny.assert_same(load(tmp_path, device), model)
    tiny.assert_same(shardq.from_pretrained(tmp_path), model)


def test_a_model_from_shardq_saves_too(saved, tmp_path, device):
    model = shardq.from_pretrained(saved(), filter_fn=lambda _, name: "head" in name)
    model.save_pretrained(tmp_path)
    again = load(tmp_path, device)
    assert tiny.packed_names(again) == {"lm_head.weight"}
    tiny.assert_same(again, model)


def test_generate_and_dequantize(saved, device):
    model = quantized(saved(), device)
    dense = quantized(saved(), device).dequantize()
    tiny.assert_same(dense, tiny.decode_(quantized(saved(), device)))
    tokens = tiny.TOKENS.to(device)
    assert torch.equal(*(m.generate(tokens, max_new_tokens=6) for m in (model, dense)))


def test_version_1_still_opens(device):
    expected = load_file(FIXTURE / "decoded.safetensors")
    for model in (load(FIXTURE, device), shardq.from_pretrained(FIXTURE)):
        assert tiny.packed_names(model) == expected.keys()
        for name, values in expected.items():
            assert torch.equal(model.get_parameter(name).dequantize().cpu(), values), name


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 4}, "version 4.*Upgrade"), ({"block_size": 16}, "Restore the config")],
)
def test_a_config_that_does_not_fit_is_refused(change, message, saved, tmp_path, device):
    quantized(saved(), device, double_quant=False).save_pretrained(tmp_path)
    fields = shardq.NF4Config(double_quant=False).to_dict()
    tiny.edit_config(tmp_path, quantization_config={**fields, **change})
    for open_ in (lambda path: load(path, device), shardq.from_pretrained):
        with pytest.raises(ValueError, match=message):
            open_(tmp_path)


def test_bad_input(saved, tmp_path, device, monkeypatch):
    with pytest.raises(ValueError, match="block_size"):
        shardq.NF4Config(block_size=-1)
    with pytest.raises(TypeError, match="list of names"):
        shardq.NF4Config(skip_modules="q_proj")
    with pytest.raises(ValueError, match="'q_prog'"):
        quantized(saved(), device, skip_modules=["q_prog"])
    tiny.edit_config(tiny.save(tmp_path), intermediate_size=96)
    with pytest.raises(ValueError, match="is stored with shape"):
        quantized(tmp_path, device)
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    with pytest.raises(ValueError, match="cpu_ram_efficient_loading"):
        quantized(saved(), device)
