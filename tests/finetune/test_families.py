"""The command with its default flags, on each family that writes text and on published formats."""

import shutil

import pytest
from safetensors.torch import load_file

from shardq.finetune import main
from tests.finetune import tiny
from tests.hf import families, published
from tests.hf.tiny import edit_config

QUICK = ("gemma4", "mamba")
NAMES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name, family in families.FAMILIES.items()
    if family.task == "CAUSAL_LM"
]
WORDS = {"vocab_size": 512}


def plan_and_train(flags, folder, out, capsys):
    tiny.make_tokenizer().save_pretrained(folder)
    flags = [*flags, "--model", str(folder), "--out", str(out), "--steps", "2"]
    assert main([*flags, "--plan", "2"]) == 0
    assert main([*flags, "--export", "merged"]) == 0, capsys.readouterr().err
    held_out = tiny.metrics(out, "eval_loss")
    assert held_out[2] < held_out[0]
    adapter = load_file(out / "adapter/adapter_model.safetensors")
    assert all(tensor.any() for tensor in adapter.values())
    return adapter


@pytest.mark.parametrize("name", NAMES)
def test_family(flags, tmp_path, capsys, name):
    config, changes = families.FAMILIES[name].config, WORDS
    if "text_config" in config:
        words = {key: 512 for key in config["text_config"] if key.startswith("vocab_size")}
        changes = {"text_config": config["text_config"] | words}
    folder = families.save(tmp_path / "base", name, **changes)
    adapter = plan_and_train(flags, folder, tmp_path / "out", capsys)
    stored, merged = (load_file(p / "model.safetensors") for p in (folder, tmp_path / "out/merged"))
    assert merged.keys() == stored.keys()
    has_experts = any("experts." in key or "block_sparse_moe." in key for key in stored)
    assert any("experts." in key for key in adapter) == has_experts
    assert bool(tiny.metrics(tmp_path / "out", "expert_load_max")) == has_experts


@pytest.mark.parametrize("kind", ["mxfp4", "block", "nvfp4"])
def test_published_formats(flags, tmp_path, capsys, monkeypatch, kind):
    for family, sizes in published.FAMILIES.items():
        monkeypatch.setitem(published.FAMILIES, family, sizes | WORDS)
    folder, _ = (published.FOUR_BITS | published.EIGHT_BITS)[kind](tmp_path / "base")
    assert any("experts." in key for key in plan_and_train(flags, folder, tmp_path / "out", capsys))


@pytest.mark.parametrize("flag", ["--plan=2", "--dry-run"])
def test_a_format_that_is_not_read_is_refused_before_a_run(flags, llama, tmp_path, capsys, flag):
    folder = shutil.copytree(llama, tmp_path / "base")
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 3})
    assert main([*flags, "--model", str(folder), flag]) == 1
    assert "quantized as GPTQ" in capsys.readouterr().err
