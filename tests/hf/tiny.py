"""Tiny random models, and comparisons between the ways of loading them."""

import json

import torch
import transformers
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from shardq import NF4Tensor, quantize_
from shardq._compat import torch_internals
from shardq.hf import tree
from shardq.parallel import shards

transformers.utils.logging.disable_progress_bar()

_COMMON = {
    "vocab_size": 101,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_DECODER = {**_COMMON, "intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "llama": _DECODER,
    "qwen2": {**_DECODER, "intermediate_size": 88, "tie_word_embeddings": True},
    "qwen3": _DECODER,
    "mistral": _DECODER,
    "gemma2": _DECODER,
    "gemma3_text": _DECODER,
    "gpt2": _COMMON,
    "gpt_neox": {**_COMMON, "intermediate_size": 128},
    "mixtral": {**_DECODER, "num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_moe": {
        **_DECODER,
        "moe_intermediate_size": 32,
        "num_experts": 11,
        "num_experts_per_tok": 2,
    },
}
TOKENS = torch.arange(3, 27).view(2, 12)


def save(path, family="llama", dtype=torch.float32, save_options=None, **config):
    """Write a random model to `path`, the same on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        config = AutoConfig.for_model(family, **{**FAMILIES[family], **config})
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        for parameter in model.parameters():
            # Norms and biases start as constants, which would hide rows loaded out of place.
            parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(path, **(save_options or {}))
    return path


def edit_weights(path, edit):
    tensors = {k: v.clone() for k, v in load_file(path / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, path / "model.safetensors", {"format": "pt"})


def edit_config(path, **fields):
    file = path / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **fields}))


def lora(**options):
    defaults = {"r": 2, "lora_alpha": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return LoraConfig(**{**defaults, **options})


def loaded_whole(path, device, dtype="auto", **options):
    model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype).to(device)
    return quantize_(model, **options)


def decode_(model):
    """Replace each NF4 weight with its dense values."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, NF4Tensor):
                setattr(module, name, nn.Parameter(weight.dequantize(), requires_grad=False))
    return model


def packed_names(model):
    state = tree.base_state(tree.base_model(model))
    return {name for name, t in state.items() if isinstance(shards.local(t), NF4Tensor)}


def contents(model):
    """Every parameter and buffer, gathered, on the CPU; NF4 weights as their bytes."""
    shards.reshard(model)
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    wholes = {torch_internals.plain_name(name): shards.whole(tensor) for name, tensor in named}
    return {
        name: (t.packed if isinstance(t, NF4Tensor) else t).to("cpu", copy=True)
        for name, t in wholes.items()
    }


def assert_same(model, expected):
    torch.testing.assert_close(contents(model), contents(expected), rtol=0, atol=0)


def logits(model, device):
    with torch.no_grad():
        # The stored checkpoints have the smallest vocabulary, to keep their files small.
        return model.eval()(TOKENS.to(device) % model.config.get_text_config().vocab_size).logits


def assert_same_logits(model, expected, device):
    torch.testing.assert_close(
        logits(model, device), logits(expected, device), rtol=1e-4, atol=1e-4
    )


def perturb_(model):
    """Move what the model trains away from its starting values, the same way on any mesh."""
    shards.reshard(model)
    generator = torch.Generator().manual_seed(2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            noise = 0.05 * torch.randn(parameter.shape, generator=generator)
            shard, first = shards.local(parameter), shards.first_index(parameter)
            if shard.numel():
                shard += noise[first : first + len(shard)].to(shard)
    return model


def gradients(model, device):
    """The loss on TOKENS, and the whole gradient of each trained parameter."""
    tokens = TOKENS.to(device)
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return loss.item(), {
        torch_internals.plain_name(name): shards.whole(p.grad).cpu() for name, p in trained
    }
