"""Going on from an adapter's files, with `from_pretrained(adapter=...)`."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardq
from tests.hf import tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_trainable_tokens_as_release_0_1_0_stored_them(device):
    folder = FIXTURES / "adapter-v2-tokens"
    model = shardq.from_pretrained(FIXTURES / "run-v1" / "model", adapter=folder / "adapter")
    expected = load_file(folder / "expected.safetensors")
    logits = model(expected["input_ids"].to(device)).logits.cpu()
    torch.testing.assert_close(logits, expected["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_new_tokens_come_back(family, saved, tmp_path):
    config = tiny.lora(trainable_token_indices=[5, 101, 102])
    model = tiny.perturb_(shardq.from_pretrained(saved(family), vocab_size=103, peft_config=config))
    shardq.export(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "peft")
    for writer in ("ours", "peft"):
        tiny.assert_same(shardq.from_pretrained(saved(family), adapter=tmp_path / writer), model)


@pytest.mark.parametrize(
    ("family", "target", "indices"),
    [
        ("llama", "embed_tokens", [5]),
        ("llama", "lm_head", {"embed_tokens": [5], "lm_head": [5]}),
        ("qwen2", "lm_head", [5]),
    ],
)
def test_lora_on_a_table_with_trained_tokens_is_refused(family, target, indices, saved):
    config = tiny.lora(target_modules=["q_proj", target], trainable_token_indices=indices)
    with pytest.raises(ValueError, match=f"LoRA on .*{target} and train its rows"):
        shardq.from_pretrained(saved(family), peft_config=config)


def test_lora_on_an_untied_head_goes_with_trained_embeddings(saved, device):
    config = tiny.lora(target_modules=["lm_head"], trainable_token_indices=[5])
    model = tiny.perturb_(shardq.from_pretrained(saved(), peft_config=config))
    gradients = tiny.gradients(model, device)[1]
    assert len(gradients) == 3 and all(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize(
    ("key", "value"),
    [("layers.1.mlp.up_proj.lora_B.weight", torch.nan), ("lm_head.weight", -torch.inf)],
)
def test_a_value_that_is_not_finite_is_named(key, value, saved, tmp_path):
    shardq.export(
        shardq.from_pretrained(saved(), vocab_size=103, peft_config=tiny.lora()), tmp_path
    )
    file = tmp_path / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    next(tensor for name, tensor in tensors.items() if name.endswith(key))[-1, -1] = value
    save_file(tensors, file)
    with pytest.raises(ValueError, match=f"{tmp_path} has NaN or infinite values in .*{key}"):
        shardq.from_pretrained(saved(), adapter=tmp_path)
