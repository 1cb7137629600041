"""compressed-tensors exports, loaded by stock transformers."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import shardq
from shardq._exports import EXACT_TABLES
from shardq.hf import tree
from tests.hf import calibrated, families, published, tiny

FORMAT = "compressed-tensors"


def trained(path, table, dtype=None, **options):
    config = tiny.lora(**options)
    return tiny.perturb_(shardq.from_pretrained(path, peft_config=config, table=table, dtype=dtype))


def stock(path, device, auto_class=AutoModelForCausalLM):
    model, report = auto_class.from_pretrained(path, output_loading_info=True)
    assert not any(report.values())
    tiny.logits(model.to(device), device)  # The first forward decodes the weights.
    return model


def assert_same_weights(loaded, model):
    """compressed-tensors decodes FP4 in bfloat16, whatever the model's dtype."""
    theirs = loaded.state_dict()
    for key, ours in tree.base_state(tree.base_model(model)).items():
        is_fp4 = isinstance(ours, shardq.NF4Tensor) and ours.row_format.table == "fp4"
        ours = ours.dequantize() if isinstance(ours, shardq.NF4Tensor) else ours
        torch.testing.assert_close(theirs[key].to(ours), ours, rtol=2**-7 * is_fp4, atol=0)


@pytest.mark.parametrize("table", EXACT_TABLES[FORMAT])
@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_moe"])
def test_the_base_is_written_exactly(family, table, saved, tmp_path, device):
    model = trained(saved(family), table, torch.bfloat16)
    if table == "nvfp4" and family != "llama":
        with pytest.warns(UserWarning, match="loads NVFP4 experts without their tensor scales"):
            shardq.export(model, tmp_path, FORMAT)
    else:
        shardq.export(model, tmp_path, FORMAT)
        assert_same_weights(stock(tmp_path, device), model)
    packed = {k.removesuffix("_packed") for k in load_file(tmp_path / "model.safetensors")}
    assert load_file(saved(family) / "model.safetensors").keys() <= packed

    again = shardq.from_pretrained(tmp_path)
    assert tiny.packed_names(again) == tiny.packed_names(model)
    ours = tree.base_state(tree.base_model(model))
    for key in tiny.packed_names(again):
        pair = (w.dequantize(torch.float32) for w in (again.get_parameter(key), ours[key]))
        # The file divides by NVFP4's tensor scale.
        torch.testing.assert_close(*pair, rtol=1e-6 * (table == "nvfp4"), atol=0)


def test_a_merge_leaves_one_tensor_scale_to_layers_that_vllm_joins(tmp_path, recwarn):
    folder, prefix = tiny.save(tmp_path / "base"), "model.layers.0.self_attn"
    tiny.edit_weights(folder, lambda stored: stored[f"{prefix}.k_proj.weight"].mul_(16))
    model = trained(folder, "nvfp4")
    shardq.export(model, tmp_path / "out", f"merged-{FORMAT}", calibration=calibrated.batches())
    stored = load_file(tmp_path / "out" / "model.safetensors")
    assert len({float(stored[f"{prefix}.{x}_proj.weight_global_scale"]) for x in "qkvo"}) == 1
    assert not [each for each in recwarn if "tensor scale" in str(each.message)]


def test_layers_that_vllm_joins_share_a_tensor_scale(tmp_path, device):
    folder, prefix = tiny.save(tmp_path / "base", dtype=torch.bfloat16), "model.layers.0.self_attn"
    tiny.edit_weights(folder, lambda stored: stored[f"{prefix}.k_proj.weight"].mul_(16))
    model = shardq.from_pretrained(folder, table="nvfp4")
    before = tiny.contents(model)
    shardq.export(model, tmp_path / "out", FORMAT)
    torch.testing.assert_close(tiny.contents(model), before, rtol=0, atol=0)
    stored = load_file(tmp_path / "out" / "model.safetensors")
    assert len({float(stored[f"{prefix}.{x}_proj.weight_global_scale"]) for x in "qkv"}) == 1
    assert_same_weights(stock(tmp_path / "out", device), model)


def test_base_and_adapter_are_the_trained_model(saved, tmp_path, device):
    model = trained(saved("qwen2"), "int4")
    shardq.export(model, tmp_path / "base", FORMAT)
    shardq.export(model, tmp_path / "adapter")
    served = PeftModel.from_pretrained(stock(tmp_path / "base", device), tmp_path / "adapter")
    tiny.assert_same_logits(served, model, device)


@pytest.mark.filterwarnings("ignore:.*NVFP4")
@pytest.mark.parametrize("name", ["int4-experts", "nvfp4"])
def test_a_published_base_comes_back_with_its_bytes(name, tmp_path):
    folder, _ = published.FOUR_BITS[name](tmp_path / "base")
    shardq.export(shardq.from_pretrained(folder), tmp_path / "out", FORMAT)
    before, after = (load_file(f / "model.safetensors") for f in (folder, tmp_path / "out"))
    keys = [key for key in before if key.endswith(("weight_packed", "weight_scale"))]
    assert keys
    for key in keys:
        assert torch.equal(after[key].float(), before[key].float()), key


@pytest.mark.parametrize("family", ["gemma3", "gpt_oss"])
@pytest.mark.filterwarnings("ignore:.* are written dense")
def test_towers_and_fused_experts_are_dense_and_ignored(family, tmp_path, device):
    model = shardq.from_pretrained(families.save(tmp_path / "base", family), table="int4")
    shardq.export(model, tmp_path / "out", FORMAT)
    auto_class = AutoModelForImageTextToText if family == "gemma3" else AutoModelForCausalLM
    assert_same_weights(stock(tmp_path / "out", device, auto_class), model)
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    whole = "vision_tower" if family == "gemma3" else "mlp"
    assert rf"re:(.*\.)?{whole}(\..*)?$" in config["ignore"]


def test_layers_that_vllm_joins_are_packed_or_dense_together(saved, tmp_path, device):
    model = shardq.from_pretrained(saved(), table="int4", filter_fn=lambda _, n: "k_proj" not in n)
    with pytest.warns(UserWarning, match=r"4 packed weights, such as .*q_proj.* written dense"):
        shardq.export(model, tmp_path, FORMAT)
    stored = load_file(tmp_path / "model.safetensors")
    assert "model.layers.0.self_attn.v_proj.weight" in stored
    assert_same_weights(stock(tmp_path, device), model)


@pytest.mark.filterwarnings("ignore:.* without calibration")
@pytest.mark.parametrize(
    ("family", "table"),
    [("llama", "nf4"), ("mixtral", "nf4"), ("mixtral", "int4"), ("llama", "nvfp4")],
)
def test_merged_is_close_to_the_dense_merge(family, table, saved, tmp_path, device):
    model = trained(saved(family), table)
    shardq.export(model, tmp_path / "dense", "merged-original")
    shardq.export(model, tmp_path / "out", f"merged-{FORMAT}", calibration=calibrated.batches())
    errors = [
        calibrated.logit_error(each, tmp_path / "dense", device)
        for each in (
            shardq.from_pretrained(tmp_path / "out"),
            shardq.from_pretrained(saved(family)),
        )
    ]
    assert errors[0] < errors[1] / 20
    if table != "nvfp4":  # transformers runs FP4 only in bfloat16.
        ours = shardq.from_pretrained(tmp_path / "out")
        assert_same_weights(stock(tmp_path / "out", device), ours)


@pytest.mark.parametrize("start", ["dense files", "4-bit files", "lost files"])
def test_a_served_base_is_merged_from_the_best_weights_at_hand(start, saved, tmp_path, recwarn):
    folder = shutil.copytree(saved(), tmp_path / "base")
    if start == "4-bit files":
        shardq.export(shardq.from_pretrained(folder, table="int4"), tmp_path / "int4", FORMAT)
        folder = tmp_path / "int4"
    lora = tiny.lora(target_modules=["q_proj"])
    model = tiny.perturb_(shardq.from_pretrained(folder, peft_config=lora, table="int4"))
    if start == "lost files":
        shutil.rmtree(folder)
    shardq.export(model, tmp_path / "out", f"merged-{FORMAT}", calibration=calibrated.batches())
    assert any("own codes" in str(each.message) for each in recwarn) == (start != "dense files")
    before, after = (
        tree.base_state(each)
        for each in (tree.base_model(model), shardq.from_pretrained(tmp_path / "out"))
    )
    keys = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qk")
    same = [torch.equal(before[key].dequantize(), after[key].dequantize()) for key in keys]
    assert same == [False, start != "dense files"]


def test_refusals(saved, tmp_path):
    for table in ("nf4", "iq4_nl"):
        with pytest.raises(ValueError, match=f"not {table}. Use format='merged-{FORMAT}'"):
            shardq.export(trained(saved(), table), tmp_path, FORMAT)
    with pytest.raises(ValueError, match="no packed weight that compressed-tensors can hold"):
        shardq.export(shardq.from_pretrained(saved("gpt2"), table="int4"), tmp_path, FORMAT)
    with pytest.raises(ValueError, match="needs calibration"):
        shardq.export(trained(saved(), "int4"), tmp_path, f"merged-{FORMAT}")


def test_a_base_with_zero_points_is_quantized_again(tmp_path):
    folder, _ = published.FOUR_BITS["awq"](tmp_path / "base")
    model = tiny.perturb_(shardq.from_pretrained(folder, peft_config=tiny.lora()))
    with pytest.raises(ValueError, match=f"offsets. Use format='merged-{FORMAT}'"):
        shardq.export(model, tmp_path / "out", FORMAT)
    shardq.export(model, tmp_path / "dense", "merged")
    shardq.export(model, tmp_path / "out", f"merged-{FORMAT}", calibration=calibrated.batches())
    errors = [
        calibrated.logit_error(each.float(), tmp_path / "dense", model.device)
        for each in (shardq.from_pretrained(tmp_path / "out"), shardq.from_pretrained(folder))
    ]
    assert errors[0] < errors[1] / 4


@pytest.mark.filterwarnings("ignore:.*NVFP4")
@pytest.mark.parametrize("name", ["gptq", "modelopt"])
def test_other_published_formats_keep_their_values(name, tmp_path):
    model = shardq.from_pretrained(published.FOUR_BITS[name](tmp_path / "base")[0])
    shardq.export(model, tmp_path / "out", FORMAT)
    again = shardq.from_pretrained(tmp_path / "out")
    assert tiny.packed_names(again) == tiny.packed_names(model)
    for key in tiny.packed_names(model):
        pair = (m.get_parameter(key).dequantize(torch.float32) for m in (again, model))
        torch.testing.assert_close(*pair, rtol=1e-6 * (name == "modelopt"), atol=0)
