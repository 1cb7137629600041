"""Calibrating transformers models, in memory and as they load."""

import warnings

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from shardq import quantize_
from shardq.hf import export, from_pretrained
from tests.hf import mixtures, tiny
from tests.hf.calibrated import batches, logit_error, share_of_equal_bytes

pytestmark = pytest.mark.filterwarnings("error:.*without calibration")


@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "gpt2", "mixtral", "gpt_oss", "llama4_text"]
)
def test_loading_gives_what_quantize_gives_and_less_error(family, saved, tmp_path, device):
    path = saved(family) if family in tiny.FAMILIES else mixtures.save(tmp_path, family)
    with warnings.catch_warnings():
        if family in ("gpt_oss", "llama4_text"):  # These tokens leave an expert unused.
            warnings.simplefilter("ignore")
        loaded = from_pretrained(path, calibration=batches(), device=device)
        whole = tiny.loaded_whole(path, device, calibration=batches())
    assert share_of_equal_bytes(tiny.contents(loaded), tiny.contents(whole)) > 0.95
    plain = from_pretrained(path, device=device)
    assert logit_error(loaded, path, device) < 0.5 * logit_error(plain, path, device)


def test_experts_get_the_same_moments_however_they_run(saved, device):
    models = [
        AutoModelForCausalLM.from_pretrained(saved("mixtral"), experts_implementation=kind)
        for kind in ("eager", "grouped_mm")
    ]
    found = [tiny.contents(quantize_(m.to(device), calibration=batches())) for m in models]
    assert share_of_equal_bytes(*found) > 0.95


def test_an_expert_with_too_few_tokens_keeps_the_plain_bytes(saved, device):
    path, name = saved("qwen3_moe"), "model.layers.0.mlp.experts.down_proj"
    ids = torch.cat([torch.full((1, 40), 5), torch.arange(9, 29)[None]], 1)
    dense, chosen = AutoModelForCausalLM.from_pretrained(path), []
    dense.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, a: chosen.append(a[1]))
    dense(ids)
    counts = chosen[0].flatten().bincount(minlength=11)
    with pytest.warns(UserWarning, match="fewer than 32 tokens"):
        ours = tiny.contents(from_pretrained(path, calibration=[ids], device=device))[name]
    plain = tiny.contents(from_pretrained(path, device=device))[name]
    assert torch.equal((ours != plain).view(11, -1).any(1), counts >= 32)
    assert (counts >= 32).any() and ((counts > 0) & (counts < 32)).any()


def test_padding_does_not_reach_the_experts(saved, device):
    def padded(token):
        mask = (torch.arange(60) < 48).long().expand(2, -1)
        ids = (torch.nn.functional.pad(ids, (0, 12), value=token) for ids in batches())
        given = [{"input_ids": each, "attention_mask": mask} for each in ids]
        return tiny.contents(from_pretrained(saved("mixtral"), calibration=given, device=device))

    assert share_of_equal_bytes(padded(0), padded(77)) > 0.99


def test_an_encoder_and_its_decoder():
    config = AutoConfig.for_model(
        "t5", vocab_size=20, d_model=64, d_ff=64, d_kv=16, num_layers=2, num_heads=4
    )
    config.decoder_start_token_id = 0
    dense = AutoModelForSeq2SeqLM.from_config(config).eval()
    given = [{"input_ids": ids, "labels": ids[:, :20].clone()} for ids in batches(count=6)]
    errors = []
    for calibration in (given[1:], None):
        model = AutoModelForSeq2SeqLM.from_config(config).eval()
        model.load_state_dict(dense.state_dict())
        quantize_(model, calibration=calibration)
        errors.append((model(**given[0]).logits - dense(**given[0]).logits).square().mean())
    assert errors[0] < 0.5 * errors[1]


def test_dora_starts_from_the_calibrated_base(saved, device):
    keywords = {"calibration": batches(), "device": device}
    adapted = from_pretrained(saved(), peft_config=tiny.lora(use_dora=True), **keywords)
    tiny.assert_same_logits(adapted, from_pretrained(saved(), **keywords), device)


def test_the_bitsandbytes_export_holds_the_calibrated_values(saved, device, tmp_path):
    from bitsandbytes.functional import dequantize_4bit

    model = from_pretrained(saved(), calibration=batches(), device=device)
    export(model, tmp_path, "bitsandbytes")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device)
    for name in tiny.packed_names(model):
        weight = stock.get_parameter(name)
        decoded = dequantize_4bit(weight.data, weight.quant_state)
        assert torch.equal(decoded, model.get_parameter(name).dequantize())

    with pytest.warns(UserWarning, match="changes nothing"):
        again = from_pretrained(tmp_path, calibration=batches(seed=2), device=device)
    tiny.assert_same(tiny.decode_(again), tiny.decode_(model))


def test_a_token_out_of_range_is_refused(saved):
    with pytest.raises(ValueError, match="batch 1 holds the token id 101"):
        from_pretrained(saved(), calibration=[torch.tensor([3]), torch.tensor([101])])
