import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import shardq
from shardq.format import NF4_VALUES
from shardq.hf.load import stream
from tests.hf import tiny

bitsandbytes = pytest.importorskip("bitsandbytes")


def quantized_by_bnb(source, path, device, nested=False, storage=torch.uint8):
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
    )
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, device_map={"": device}
    )
    model.save_pretrained(path)
    return bnb_values(model)


def bnb_values(model):
    """Each 4-bit weight as bitsandbytes decodes it."""
    values = {}
    for name, weight in model.named_parameters():
        if isinstance(weight, bitsandbytes.nn.Params4bit):
            state = weight.quant_state
            shape = state.shape
            # As one row: its CPU decoder is wrong for some widths.
            state.shape = torch.Size((1, shape.numel()))
            values[name] = bitsandbytes.functional.dequantize_4bit(weight.data, state).view(shape)
            state.shape = shape
    return values


@pytest.mark.parametrize(
    ("nested", "storage"), [(False, torch.uint8), (True, torch.uint8), (True, torch.bfloat16)]
)
@pytest.mark.filterwarnings("error:Quantizing", "error:The model has no place")
def test_import_is_exact(nested, storage, tmp_path, device, monkeypatch):
    # Wide enough for several groups of nested scales, with pieces that end inside one.
    source = tiny.save(tmp_path / "dense", intermediate_size=640, num_hidden_layers=1)
    expected = quantized_by_bnb(source, tmp_path / "bnb", device, nested, storage)
    monkeypatch.setattr(stream, "PIECE_ELEMENTS", 7000)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    model = shardq.from_pretrained(tmp_path / "bnb")
    assert tiny.packed_names(model) == expected.keys()
    for name, values in expected.items():
        assert torch.equal(model.get_parameter(name).dequantize(), values), name


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_blocks_that_cross_rows_are_requantized(family, saved, tmp_path, device, monkeypatch):
    expected = quantized_by_bnb(saved(family), tmp_path, device, nested=True)
    monkeypatch.setattr(stream, "PIECE_ELEMENTS", 2000)
    with pytest.warns(UserWarning, match="a second time") as caught:
        model = shardq.from_pretrained(tmp_path)
    assert sum("a second time" in str(warning.message) for warning in caught) == 1
    for name, values in expected.items():
        if family == "gpt2" or "down_proj" in name:
            values = values.t().contiguous() if family == "gpt2" else values
            values = shardq.to_nf4(values, double_quant=False).dequantize()
        assert torch.equal(model.get_parameter(name).dequantize(), values), name


def test_experts_left_dense_are_quantized(saved, tmp_path, device):
    quantized_by_bnb(saved("mixtral"), tmp_path, device)
    assert "model.layers.0.mlp.experts.down_proj" in tiny.packed_names(
        shardq.from_pretrained(tmp_path)
    )


def test_damaged_scales(saved, tmp_path, device):
    key = "model.layers.0.mlp.up_proj.weight.absmax"
    quantized_by_bnb(saved(), tmp_path, device)
    tiny.edit_weights(tmp_path, lambda tensors: tensors.update({key: tensors[key][:-1].clone()}))
    with pytest.raises(ValueError, match=f"{key} has 508 bytes"):
        shardq.from_pretrained(tmp_path)
    tiny.edit_weights(tmp_path, lambda tensors: tensors.pop(key))
    with pytest.raises(ValueError, match="is incomplete"):
        shardq.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "fp4"}, "FP4"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "8-bit"),
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "awq", "bits": 4}, "AWQ"),
    ],
)
def test_other_formats_are_refused(config, kind, tmp_path):
    model = shardq.from_pretrained(tiny.save(tmp_path))
    tiny.edit_config(tmp_path, quantization_config=config)
    for load in (shardq.from_pretrained, lambda path: shardq.load_weights_(model, path)):
        with pytest.raises(ValueError, match=f"quantized as {kind}.*16-bit"):
            load(tmp_path)


@pytest.mark.filterwarnings("error:.*written dense")
def test_export_is_exact_both_ways(saved, tmp_path, device):
    model = shardq.from_pretrained(saved(), peft_config=tiny.lora())
    shardq.export(tiny.perturb_(model), tmp_path, "bitsandbytes")
    base = shardq.from_pretrained(saved())
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": device})
    values = bnb_values(stock)
    assert values.keys() == tiny.packed_names(base)
    for name, value in values.items():
        assert torch.equal(value, base.get_parameter(name).dequantize()), name
        assert stock.get_parameter(name).quant_state.code.tolist() == list(NF4_VALUES)
    tiny.assert_same(tiny.decode_(shardq.from_pretrained(tmp_path)), tiny.decode_(base))


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "mixtral"])
def test_export_writes_dense_what_it_cannot_pack(family, saved, tmp_path, device):
    model = shardq.from_pretrained(saved(family))
    with pytest.warns(UserWarning, match="written dense"):
        shardq.export(model, tmp_path, "bitsandbytes")
    stock, report = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map={"": device}, output_loading_info=True
    )
    assert not any(report.values())
    values = {**dict(stock.named_parameters()), **bnb_values(stock)}
    for name, expected in tiny.decode_(model).named_parameters():
        assert torch.equal(values[name], expected), name
    for module in stock.modules():
        # In eval mode its CPU layers repack their weights, which fails for these shapes.
        module.training = isinstance(module, bitsandbytes.nn.Linear4bit)
    logits = stock(tiny.TOKENS.to(device)).logits
    torch.testing.assert_close(logits, tiny.logits(model, device), rtol=0, atol=2e-3)


@pytest.mark.filterwarnings("ignore:.* are written dense")
def test_layers_that_vllm_joins_are_skipped_together_and_by_their_joint_name(
    saved, tmp_path, device
):
    dense = ("0.mlp.gate_proj", "0.mlp.up_proj", "1.self_attn.k_proj", "lm_head")
    model = shardq.from_pretrained(saved(), filter_fn=lambda _, name: not name.endswith(dense))
    shardq.export(model, tmp_path, "bitsandbytes")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": device})
    # vLLM looks for the name of its own layer among these.
    skipped = set(loaded.config.quantization_config.llm_int8_skip_modules)
    assert {name for name in skipped if name.endswith(("qkv_proj", "gate_up_proj"))} == {
        "model.layers.0.mlp.gate_up_proj",
        "model.layers.1.self_attn.qkv_proj",
    }
    assert type(loaded.model.layers[1].self_attn.q_proj) is torch.nn.Linear
    assert type(loaded.model.layers[0].self_attn.q_proj) is bitsandbytes.nn.Linear4bit
    tiny.assert_same_logits(shardq.from_pretrained(tmp_path), model, device)
