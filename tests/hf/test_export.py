import resource

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM, Gemma3ImageProcessorPil

import shardq
from shardq.hf.exports import merging, writer
from tests.hf import calibrated, families, tiny

ADAPTERS = [
    ("llama", {}),
    ("llama", {"use_dora": True, "use_rslora": True}),
    ("gpt2", {"use_dora": True, "fan_in_fan_out": True, "bias": "all"}),
    ("qwen2", {"target_modules": ["q_proj", "lm_head"]}),
    ("qwen2", {"target_modules": ["embed_tokens"]}),
    ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True, "modules_to_save": ["lm_head"]}),
    ("mixtral", {}),
]


def trained(path, prepare_block=None, **options):
    config = tiny.lora(**options)
    return tiny.perturb_(
        shardq.from_pretrained(path, peft_config=config, prepare_block=prepare_block)
    )


def stock(path, device):
    model, report = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
    assert not any(report.values())
    return model.to(device)


@pytest.mark.parametrize(("family", "options"), ADAPTERS)
def test_adapter_and_merged_match_the_model(family, options, saved, tmp_path, device):
    model = trained(saved(family), **options)
    before = tiny.contents(model)
    shardq.export(model, tmp_path / "adapter")
    shardq.export(model, tmp_path / "merged", "merged")
    torch.testing.assert_close(tiny.contents(model), before, rtol=0, atol=0)

    base = tiny.decode_(tiny.loaded_whole(saved(family), device))
    assert (tiny.logits(base, device) - tiny.logits(model, device)).abs().max() > 0.01
    tiny.assert_same_logits(PeftModel.from_pretrained(base, tmp_path / "adapter"), model, device)
    tiny.assert_same_logits(stock(tmp_path / "merged", device), model, device)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gpt_neox"])
def test_merged_has_the_keys_of_the_original(family, saved, tmp_path, device):
    model = shardq.from_pretrained(saved(family))
    shardq.export(model, tmp_path, "merged")
    original = load_file(saved(family) / "model.safetensors")
    assert load_file(tmp_path / "model.safetensors").keys() == original.keys()
    tiny.assert_same(stock(tmp_path, device), tiny.decode_(model))


def test_adapter_keeps_resized_embeddings(saved, tmp_path, device):
    def resized():
        base = tiny.loaded_whole(saved("qwen2"), device)
        base.resize_token_embeddings(base.config.vocab_size + 8, mean_resizing=False)
        return base

    model = get_peft_model(resized(), LoraConfig(target_modules=["q_proj"]))
    shardq.export(model, tmp_path)
    tiny.assert_same_logits(PeftModel.from_pretrained(resized(), tmp_path), model, device)


def test_merged_rounds_once_to_the_model_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_DEVICE_MERGE_ELEMENTS", 1000)
    model = trained(tiny.save(tmp_path / "base", dtype=torch.bfloat16), target_modules=["up_proj"])
    shardq.export(model, tmp_path / "out", "merged")
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    mlp = model.get_base_model().model.layers[0].mlp.cpu()
    exact = mlp.up_proj.weight.dequantize(torch.float32) + mlp.up_proj.get_delta_weight("default")
    assert torch.equal(tensors["model.layers.0.mlp.up_proj.weight"], exact.bfloat16())
    assert torch.equal(
        tensors["model.layers.0.mlp.down_proj.weight"], mlp.down_proj.weight.dequantize()
    )


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, torch.compile, torch.nn.Module.compile])
def test_wrapped_blocks_keep_their_keys(wrap, saved, tmp_path):
    options = {"use_dora": True, "modules_to_save": ["input_layernorm"]}
    models = {"plain": trained(saved(), **options), "wrapped": trained(saved(), wrap, **options)}
    for format in ("adapter", "merged", "bitsandbytes"):
        files = []
        for name, model in models.items():
            shardq.export(model, tmp_path / name / format, format)
            files.append(load_file(next((tmp_path / name / format).glob("*.safetensors"))))
        torch.testing.assert_close(*files, rtol=0, atol=0)


def test_other_peft_methods_and_several_adapters(saved, tmp_path, device):
    model = tiny.perturb_(get_peft_model(shardq.from_pretrained(saved()), IA3Config()))
    shardq.export(model, tmp_path / "ia3", "merged")
    tiny.assert_same_logits(stock(tmp_path / "ia3", device), model, device)

    model = trained(saved())
    model.add_adapter("other", tiny.lora(r=4))
    model.set_adapter("other")
    shardq.export(tiny.perturb_(model), tmp_path / "merged", "merged")
    tiny.assert_same_logits(stock(tmp_path / "merged", device), model, device)
    shardq.export(model, tmp_path / "both")
    again = PeftModel.from_pretrained(shardq.from_pretrained(saved()), tmp_path / "both" / "other")
    tiny.assert_same_logits(again, model, device)


def test_a_new_export_replaces_the_old_and_a_failed_one_does_not(
    saved, tmp_path, device, monkeypatch
):
    model = trained(saved())
    (tmp_path / "notes.txt").write_text("kept")
    shardq.export(shardq.from_pretrained(saved()), tmp_path, "merged")
    monkeypatch.setattr(writer, "FILE_BYTES", 100_000)
    shardq.export(model, tmp_path, "merged")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    tiny.assert_same_logits(stock(tmp_path, device), model, device)

    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert before["notes.txt"] == b"kept"
    model.get_base_model().model.layers[1].mlp.up_proj.lora_B.default.weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight has NaN"):
        shardq.export(model, tmp_path, "merged")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("format", ["adapter", "merged", "bitsandbytes"])
def test_a_full_disk_leaves_nothing_behind(format, saved, tmp_path):
    model, limits = trained(saved(), r=64), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="Cannot write"):
            shardq.export(model, tmp_path, format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_refusals(saved, tmp_path):
    model = trained(saved())
    with pytest.raises(ValueError, match="'onnx'"):
        shardq.export(model, tmp_path, "onnx")
    with pytest.raises(ValueError, match="no PEFT adapter"):
        shardq.export(shardq.from_pretrained(saved()), tmp_path)
    with pytest.raises(TypeError, match="needs a transformers model"):
        shardq.export(torch.nn.Linear(2, 2), tmp_path, "merged")
    with pytest.raises(FileExistsError, match="holds the model that was loaded"):
        shardq.export(model, saved(), "merged")
    shardq.export(model, tmp_path)
    with pytest.raises(FileExistsError, match="holds an adapter"):
        shardq.export(model, tmp_path, "merged")


def test_a_merged_vision_model_keeps_its_processor(tmp_path):
    folder = families.save(tmp_path / "base", "gemma3")
    Gemma3ImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(folder)
    shardq.export(shardq.from_pretrained(folder), tmp_path / "merged", "merged")
    assert Gemma3ImageProcessorPil.from_pretrained(tmp_path / "merged").size["height"] == 8


@pytest.mark.filterwarnings("ignore:.* are written dense")
@pytest.mark.parametrize(("family", "options"), ADAPTERS[1:])
def test_merged_in_4_bits_is_close_to_merged(family, options, saved, tmp_path, device):
    model, batches = trained(saved(family), **options), calibrated.batches()
    shardq.export(model, tmp_path / "dense", "merged")
    shardq.export(model, tmp_path / "packed", "merged-bitsandbytes", calibration=batches)
    # Weights that are written dense stay so, as they do in transformers.
    held = load_file(tmp_path / "packed" / "model.safetensors")
    packed = shardq.from_pretrained(
        tmp_path / "packed", filter_fn=lambda _, name: f"{name}.weight.absmax" in held
    )
    errors = [
        calibrated.logit_error(each, tmp_path / "dense", device)
        for each in (packed, shardq.from_pretrained(saved(family)))
    ]
    assert errors[0] < errors[1] / 20


def test_only_a_merged_export_in_4_bits_takes_calibration(saved, tmp_path):
    model = trained(saved())
    with pytest.raises(ValueError, match="needs calibration"):
        shardq.export(model, tmp_path, "merged-bitsandbytes")
    with pytest.raises(ValueError, match="Leave calibration out"):
        shardq.export(model, tmp_path, "merged", calibration=calibrated.batches())


def test_merging_into_4_bits_leaves_out_no_adapter_and_invents_none(saved, tmp_path):
    with pytest.raises(ValueError, match="would be lost"):
        shardq.export(trained(saved()), tmp_path, "merged-bitsandbytes", calibration=[tiny.TOKENS])
    model = shardq.from_pretrained(saved(), peft_config=tiny.lora())
    shardq.export(model, tmp_path / "base", "bitsandbytes")
    shardq.export(model, tmp_path / "same", "merged-bitsandbytes", calibration=calibrated.batches())
    files = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "same"))
    torch.testing.assert_close(*files, rtol=0, atol=0)
