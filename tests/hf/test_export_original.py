"""What an export takes from the base's own files: weights, config and tokenizer."""

import json
import shutil

import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardq
from tests.hf import llama_cpp, tiny
from tests.hf.test_export import ADAPTERS, stock, trained


@pytest.mark.parametrize(("family", "options"), ADAPTERS)
def test_merged_original_is_the_adapter_on_the_dense_model(
    family, options, saved, tmp_path, device
):
    model = trained(saved(family), **options)
    shardq.export(model, tmp_path / "adapter")
    shardq.export(model, tmp_path / "merged", "merged-original")
    expected = PeftModel.from_pretrained(stock(saved(family), device), tmp_path / "adapter")
    tiny.assert_same_logits(stock(tmp_path / "merged", device), expected, device)


def test_weights_without_an_adapter_keep_their_bytes(tmp_path):
    folder = tiny.save(tmp_path / "base", dtype=torch.bfloat16)
    options = {"quantize_embeddings": True, "vocab_size": 110}
    model = shardq.from_pretrained(
        folder, peft_config=tiny.lora(target_modules=["q_proj"]), **options
    )
    shardq.export(tiny.perturb_(model), tmp_path / "out", "merged-original")
    before, after = (load_file(f / "model.safetensors") for f in (folder, tmp_path / "out"))
    for key, tensor in before.items():
        assert torch.equal(after[key][: len(tensor)], tensor) != ("q_proj" in key), key
    assert len(after["model.embed_tokens.weight"]) == 110


def test_a_packed_head_that_is_untied_starts_from_the_original(saved, tmp_path, device):
    lora = tiny.lora(target_modules=["lm_head"])
    model = shardq.from_pretrained(saved("qwen2"), peft_config=lora, quantize_embeddings=True)
    shardq.export(tiny.perturb_(model), tmp_path / "adapter")
    shardq.export(model, tmp_path / "merged", "merged-original")
    expected = PeftModel.from_pretrained(stock(saved("qwen2"), device), tmp_path / "adapter")
    tiny.assert_same_logits(stock(tmp_path / "merged", device), expected, device)


@pytest.mark.parametrize("calls", [["merge_and_unload"], ["merge_adapter", "unload"]], ids="+".join)
def test_an_earlier_merge_is_never_left_out(calls, saved, tmp_path, recwarn):
    first = trained(saved())
    for call in calls:
        base = getattr(first, call)()
    second = get_peft_model(base, tiny.lora())
    with pytest.raises(ValueError, match="earlier adapter merged"):
        shardq.export(second, tmp_path, "merged-original")
    with pytest.raises(ValueError, match="earlier adapter merged"):
        shardq.export(second, tmp_path, "merged-compressed-tensors", calibration=[tiny.TOKENS])


def test_an_adapter_that_was_only_unloaded_leaves_the_original_of_use(saved, tmp_path):
    second = get_peft_model(trained(saved()).unload(), tiny.lora())
    shardq.export(second, tmp_path, "merged-original")
    before, after = (load_file(f / "model.safetensors") for f in (saved(), tmp_path))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_the_original_must_be_what_was_trained_on(tmp_path):
    folder, out = tiny.save(tmp_path / "base"), tmp_path / "out"
    with pytest.raises(ValueError, match="has no adapter"):
        shardq.export(shardq.from_pretrained(folder), out, "merged-original")
    model, merged = trained(folder), trained(folder)
    with pytest.warns(UserWarning, match="requantizes"):
        merged.merge_adapter()
    with pytest.raises(ValueError, match="merged into the packed weights"):
        shardq.export(merged, out, "merged-original")
    tiny.edit_weights(folder, lambda stored: stored["model.layers.1.mlp.up_proj.weight"].normal_())
    with pytest.raises(
        ValueError, match=r"layers\.1\.mlp\.up_proj\.weight in .* is not the weight"
    ):
        shardq.export(model, out, "merged-original")
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match="Use format='merged'"):
        shardq.export(model, out, "merged-original")


def read(file):
    return json.loads(file.read_text())


@pytest.fixture
def older(tmp_path):
    """A base as transformers 4 saved it."""
    folder = llama_cpp.save(tmp_path / "base", "llama tied")
    config = read(folder / "config.json")
    del config["rope_parameters"]
    config |= {"rope_theta": 1e5, "torch_dtype": config.pop("dtype")}
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    fields = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "{{ 1 }}", **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(fields))
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    return folder


@pytest.mark.parametrize("saves_tokenizer", [False, True])
def test_unchanged_files_are_copied(saves_tokenizer, older, tmp_path):
    add_files = AutoTokenizer.from_pretrained(older).save_pretrained if saves_tokenizer else None
    shardq.export(trained(older), tmp_path / "out", "merged", add_files=add_files)
    for name in ("config", "tokenizer_config", "tokenizer", "special_tokens_map"):
        file = f"{name}.json"
        assert (tmp_path / "out" / file).read_bytes() == (older / file).read_bytes()


def test_changed_files_differ_only_in_the_change(older, tmp_path, device):
    tiny.edit_config(older, auto_map={"AutoModel": "modeling.Model"})
    tokenizer, out = AutoTokenizer.from_pretrained(older), tmp_path / "out"
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = "{{ 2 }}"
    lora = tiny.lora(target_modules=["lm_head"])
    model = shardq.from_pretrained(older, peft_config=lora, vocab_size=272, dtype=torch.bfloat16)
    shardq.export(model, out, "merged", add_files=tokenizer.save_pretrained)

    expected = read(older / "config.json")
    del expected["auto_map"]
    changes = {"vocab_size": 272, "tie_word_embeddings": False, "torch_dtype": "bfloat16"}
    assert read(out / "config.json") == expected | changes
    assert read(out / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    again = AutoTokenizer.from_pretrained(out)
    assert (again.eos_token, again.chat_template) == ("<done>", "{{ 2 }}")
    assert again.encode("ox<done>") == tokenizer.encode("ox<done>")
    assert stock(out, device).dtype == torch.bfloat16


def test_a_changed_rope_wins_over_the_old_keys(older, tmp_path):
    model = shardq.quantize_(AutoModelForCausalLM.from_pretrained(older))
    model.config.rope_parameters["rope_theta"] = 7.0
    shardq.export(model, tmp_path / "out", "merged")
    assert AutoConfig.from_pretrained(tmp_path / "out").rope_parameters["rope_theta"] == 7.0
    assert read(tmp_path / "out" / "config.json")["rope_theta"] == 7.0


def test_a_tokenizer_that_is_there_already_stays(older, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(older)
    tokenizer.chat_template = "{{ 2 }}"
    tokenizer.save_pretrained(tmp_path / "out")
    before = (tmp_path / "out" / "tokenizer_config.json").read_bytes()
    shardq.export(trained(older), tmp_path / "out", "merged")
    assert (tmp_path / "out" / "tokenizer_config.json").read_bytes() == before


def test_the_card_of_an_adapter_names_no_folder(saved, tmp_path):
    shardq.export(trained(saved()), tmp_path)
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert "library_name: peft" in card and str(saved()) not in card
