"""Configs that point to code in the model's repository."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

import shardq
from tests.hf import families, tiny

AUTO_MAP = {
    name: "remote.Thing" for name in ("AutoConfig", "AutoModelForCausalLM", "AutoModelForMaskedLM")
}


@pytest.fixture(autouse=True)
def _nothing_prompts(monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("It asked to run remote code."))


def test_kimi_k2_loads_and_exports_as_deepseek_v3(tmp_path, device):
    folder = families.save(tmp_path / "model", "deepseek_v3")
    options = {"peft_config": tiny.lora(), "vocab_size": 103}
    expected = shardq.from_pretrained(folder, **options)
    tiny.edit_config(folder, model_type="kimi_k2", auto_map=AUTO_MAP)
    model = shardq.from_pretrained(folder, **options)
    tiny.assert_same(model, expected)

    shardq.export(tiny.perturb_(model), tmp_path / "adapter")
    again = shardq.from_pretrained(folder, adapter=tmp_path / "adapter")
    tiny.assert_same_logits(again, model, device)
    shardq.export(model, tmp_path / "merged", "merged")
    assert "auto_map" not in json.loads((tmp_path / "merged" / "config.json").read_text())
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(device)
    tiny.assert_same_logits(merged, model, device)


def test_what_only_remote_code_could_build_is_refused(tmp_path):
    tiny.edit_config(folder := tiny.save(tmp_path), auto_map=AUTO_MAP)
    with pytest.raises(ValueError, match="AutoModelForMaskedLM"):
        shardq.from_pretrained(folder, auto_class=AutoModelForMaskedLM)
    tiny.edit_config(folder, model_type="novel")
    with pytest.raises(ValueError, match=r"'novel' model.* does not run code"):
        shardq.from_pretrained(folder)
