"""Every method of PEFT and every option of LoRA, on 4-bit weights and through `export`."""

import copy
import warnings

import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import shardq
from tests.hf import methods, tiny, weight_sync

QUICK = ("VERA", "FROD", "SHIRA", "P_TUNING", "ADAPTION_PROMPT", "POLY", "LORA-replication")
# These subtract their start from the base's weights, which are then quantized again.
CHANGE_THE_BASE = ("LORA-pissa", "LORA-olora", "LORA-kasa")
CANNOT_MERGE = ("ADAPTION_PROMPT", "BEFT", "LILY", "POLY", "SHADOW")
CANNOT_MERGE += ("LORA-alora", "LORA-lora_bias_alone")
CASES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in methods.NAMES
    if name != "PACA"
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("biased"), attention_bias=True)


def adapted(base, name):
    torch.manual_seed(0)
    if name == "ADAMSS":
        pytest.importorskip("sklearn")
    return tiny.perturb_(get_peft_model(base, methods.config(name))).eval()


def logits(model, device, name):
    inputs = {"input_ids": tiny.TOKENS.to(device)}
    if name in ("POLY", "MULTITASK_PROMPT_TUNING") and isinstance(model, PeftModel):
        inputs["task_ids"] = torch.zeros(2, dtype=torch.long, device=device)
    return model(**inputs).logits


@pytest.mark.parametrize("name", [c for c in CASES if c.values[0] not in CHANGE_THE_BASE])
def test_outputs_and_gradients_are_those_on_decoded_weights(name, folder, device):
    results = []
    for base in (shardq.from_pretrained(folder), tiny.decode_(shardq.from_pretrained(folder))):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*requantizes")
            model = adapted(base, name)
            output = logits(model, device, name)
        output.square().sum().backward()
        with torch.no_grad():
            again = logits(model, device, name)
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        assert any(grad.any() for grad in grads)
        results.append((output, again, grads))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_exports_are_complete_or_refused(name, folder, tmp_path, device):
    model = adapted(shardq.from_pretrained(folder), name)
    expected = logits(model, device, name)
    shardq.export(model, tmp_path / "ours")
    # A learned prompt is computed as it is saved, which `export` does on the host.
    twin = copy.deepcopy(model).cpu() if model.active_peft_config.is_prompt_learning else model
    twin.save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    files = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("ours", "peft"))
    torch.testing.assert_close(*files, rtol=0, atol=0)
    again = PeftModel.from_pretrained(shardq.from_pretrained(folder), tmp_path / "ours")
    torch.testing.assert_close(logits(again, device, name), expected, rtol=0, atol=1e-4)

    if name in CANNOT_MERGE or model.active_peft_config.is_prompt_learning:
        with pytest.raises(ValueError, match="Use format='adapter'"):
            shardq.export(model, tmp_path / "merged", "merged")
        assert not list(tmp_path.glob("merged/*"))
        return
    shardq.export(model, tmp_path / "merged", "merged")
    merged, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "merged", output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(logits(merged.to(device), device, name), expected, rtol=0, atol=1e-4)


@pytest.mark.skipif("PACA" not in methods.NAMES, reason="this PEFT has no PaCA")
def test_a_method_that_writes_into_the_base_is_refused(folder):
    with pytest.raises(ValueError, match="PaCA writes into"):
        adapted(shardq.from_pretrained(folder), "PACA")


def test_a_trained_weight_of_the_base_is_not_left_out_in_silence(folder, tmp_path):
    model = adapted(shardq.from_pretrained(folder), "LORA")
    model.get_base_model().model.norm.requires_grad_()
    with pytest.raises(ValueError, match=r"trains .*model\.norm\.weight"):
        shardq.export(model, tmp_path)


def test_both_resized_tables_are_kept_when_one_has_lora(folder, tmp_path, device):
    def resized():
        base = tiny.loaded_whole(folder, device)
        base.resize_token_embeddings(110, mean_resizing=False)
        return base

    model = tiny.perturb_(get_peft_model(resized(), tiny.lora(target_modules=["embed_tokens"])))
    shardq.export(model, tmp_path)
    tiny.assert_same_logits(PeftModel.from_pretrained(resized(), tmp_path), model, device)
    tiny.assert_same_logits(shardq.from_pretrained(folder, adapter=tmp_path), model, device)


@pytest.mark.parametrize(
    ("family", "loader", "options"),
    [
        ("llama", "shardq", {"modules_to_save": ["lm_head"], "trainable_token_indices": [5]}),
        ("mixtral", "shardq", {}),
        ("mixtral", "transformers", {}),
    ],
)
def test_vllm_gets_dense_merged_weights(family, loader, options, saved, device):
    if loader == "shardq":
        base = shardq.from_pretrained(saved(family))
    else:
        base = AutoModelForCausalLM.from_pretrained(
            saved(family), quantization_config=shardq.NF4Config(), device_map=device
        )
    model = tiny.perturb_(get_peft_model(base, tiny.lora(**options)))
    expected = tiny.logits(model, device)
    torch.testing.assert_close(
        weight_sync.logits(model, saved(family), device), expected, rtol=0, atol=1e-4
    )


def test_vllm_is_not_sent_tables_that_are_no_longer_tied(saved, device):
    model = shardq.from_pretrained(
        saved("qwen2"), peft_config=tiny.lora(target_modules=["lm_head"])
    )
    with pytest.raises(ValueError, match="unties the embeddings"):
        weight_sync.weights(model, device)


def test_a_small_sparse_update_is_not_rounded_away(folder, device):
    moves = []
    for base in (tiny.loaded_whole(folder, device), tiny.decode_(shardq.from_pretrained(folder))):
        before, model = tiny.logits(base, device), get_peft_model(base, methods.config("SHIRA"))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.fill_(1e-3)
        moves.append(tiny.logits(model, device) - before)
    assert (moves[0] - moves[1]).norm() < 0.01 * moves[1].norm()
