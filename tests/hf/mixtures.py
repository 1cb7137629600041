"""Tiny mixtures of experts, of each kind that their code differs in."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tests.hf import tiny

_COMMON = {
    "vocab_size": 101,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_ROUTED = {**_COMMON, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
_LOCAL = {**_COMMON, "num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3_moe": {**_ROUTED, "num_experts": 6},
    "mixtral": _LOCAL,
    "gpt_oss": _LOCAL,
    "llama4_text": {**_LOCAL, "intermediate_size_mlp": 48},
    "deepseek_v3": {
        **{name: value for name, value in _ROUTED.items() if name != "head_dim"},
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
        **{"q_lora_rank": 32, "kv_lora_rank": 16, "num_key_value_heads": 4},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    },
    "qwen3_5_moe_text": {
        **_ROUTED,
        **{"num_experts": 5, "shared_expert_intermediate_size": 32},
        **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        "layer_types": ["linear_attention", "full_attention"],
    },
    "gemma4_text": {
        **_COMMON,
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
        **{"moe_intermediate_size": 32, "global_head_dim": 16, "hidden_size_per_layer_input": 0},
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def save(path, family="qwen3_moe", **fields):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        config = AutoConfig.for_model(family, **{**FAMILIES[family], **fields})
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(path)
    return path


def lora(**options):
    """Adapters on attention's output and, with another rank, on the experts."""
    defaults = {
        "r": 2,
        "lora_alpha": 4,
        "target_modules": ["o_proj"],
        "target_parameters": STACKS,
        "rank_pattern": dict.fromkeys(STACKS, 3),
        "alpha_pattern": dict.fromkeys(STACKS, 6),
        "task_type": "CAUSAL_LM",
    }
    return LoraConfig(**{**defaults, **options})


def stock(folder, device):
    """transformers' own loop over the experts, on the decoded weights."""
    model = tiny.decode_(tiny.loaded_whole(folder, device))
    model.set_experts_implementation("eager")
    return model


def stock_twin(model, folder, config, device):
    """Stock PEFT around `stock`, with the values that `model` trains."""
    twin, values = get_peft_model(stock(folder, device), config), tiny.contents(model)
    for name, parameter in twin.named_parameters():
        if "lora_" in name:
            parameter.data.copy_(values[name])
    return twin
