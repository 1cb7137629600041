"""A tiny config for each entry of the table of families, with all that the family can do."""

WINDOW = {"sliding_window": 5}
BY_TYPE = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN = {**BY_TYPE, "use_sliding_window": True}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERTS = {**_ROUTED, "num_experts": 5}
_SHARED = {**EXPERTS, "shared_expert_intermediate_size": 64}
_LOCAL = {"num_local_experts": 3, "num_experts_per_tok": 2}
_GROUPS = {**_ROUTED, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}
_GROUPS |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 32},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 64, "v_head_dim": 16}
_LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
_GEMMA4 = {**BY_TYPE, "global_head_dim": 32, "vocab_size_per_layer_input": 101}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "llama_4_scaling_beta": 0.5}


def _rope(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **settings}}


_PARTIAL = _rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1])
# What follows a space names a variant.
CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "gpt_oss": {**BY_TYPE, **_LOCAL, "swiglu_limit": 1.0},
    "qwen3_5_text": {**_DELTA, **_PARTIAL},
    "gemma4_text": {
        **_GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": BY_TYPE["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 64,
    },
    "gemma4_text mixture": {
        **_GEMMA4,
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 512},
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
        **{"moe_intermediate_size": 64, "hidden_size_per_layer_input": 0},
    },
    "deepseek_v3": {**_GROUPS, **_LATENT, "q_lora_rank": 64},
    "deepseek_v3 plain": {**_GROUPS, **_LATENT, "q_lora_rank": None, "rope_interleave": False},
    "llama4_text": {
        **_LOCAL,
        **{"no_rope_layers": [1, 0], "attention_chunk_size": 8, "floor_scale": 4},
        **{"interleave_moe_layer_step": 2, "intermediate_size_mlp": 64},
    },
    "mistral": WINDOW,
    "mixtral": {**WINDOW, **_LOCAL},
    "ministral": BY_TYPE,
    "ministral3": {
        "max_position_embeddings": 16,
        "rope_parameters": {**_YARN, "original_max_position_embeddings": 4},
    },
    "qwen2": _QWEN,
    "qwen2_moe": {**_QWEN, **_SHARED},
    "qwen3": _QWEN,
    "qwen3_moe": {**WINDOW, "use_sliding_window": True, **EXPERTS, "norm_topk_prob": True},
    "qwen3_next": {**_DELTA, **_SHARED},
    "qwen3_5_moe_text": {**_DELTA, **_SHARED, **_PARTIAL},
    "gemma": {},
    "gemma2": {**BY_TYPE, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma2 default": {**BY_TYPE, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": BY_TYPE,
    "phi3": {**WINDOW, **_rope(partial_rotary_factor=0.75)},
    "glm4_moe": {**_GROUPS, "use_qk_norm": True},
    "olmo2": {},
    "olmo3": BY_TYPE,
    "granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.5, "logits_scaling": 3.0},
    "granitemoe": {**_LOCAL, "residual_multiplier": 0.3},
    "smollm3": {**_QWEN, "no_rope_layers": [1, 0]},
}
