from peft import PeftModel
from transformers import AutoModelForCausalLM

import shardq
from tests.hf import calibrated, families, tiny
from tests.test_docs import ROOT, run_snippets


def test_the_snippets_run(saved, tmp_path, device):
    names = run_snippets("docs/huggingface.md", name=str(saved("qwen2")), out=tmp_path)
    assert isinstance(names["model"], PeftModel)
    assert tiny.packed_names(names["backbone"]) and tiny.packed_names(names["base"])
    run_snippets("docs/export.md", **names)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(device)
    tiny.assert_same_logits(merged, names["model"], device)


def test_the_table_of_families_is_the_one_that_is_tested():
    assert families.table() in (ROOT / "docs/families.md").read_text(encoding="utf-8")


def test_experts_page(saved):
    model = run_snippets("docs/experts.md", name=str(saved("qwen3_moe")))["model"]
    assert any("experts.lora_A" in name for name, _ in model.named_parameters())


def test_calibration_page(saved, tmp_path):
    names = {"name": str(saved()), "out": tmp_path, "batches": calibrated.batches()}
    model = run_snippets("docs/calibration.md", **names)["model"]
    assert tiny.packed_names(shardq.from_pretrained(tmp_path)) == tiny.packed_names(model)
