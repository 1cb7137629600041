"""The default config of any of transformers' architectures, shrunk to that of a tiny model."""

import copy

from transformers import AutoConfig

_LAYERS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"
# Settings by the value that they get, where the default config has a larger one.
_LIMITS = {
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers "
    "n_shared_experts attn_layer_offset expert_layer_offset num_expert_group H_cycles L_cycles",
    2: f"{_LAYERS} num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token "
    "attn_layer_period expert_layer_period full_attention_interval zero_expert_num "
    "num_layers_per_stack num_blocks",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_kv_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads "
    "linear_num_heads index_n_heads swa_num_attention_heads swa_num_key_value_heads",
    5: "sliding_window sliding_window_size attention_window_size window_size",
    8: "mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size mamba_chunk_size "
    "chunk_size rotary_dim",
    16: "head_dim d_head kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim swa_head_dim "
    "global_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head "
    "mamba_head_dim",
    32: "qk_head_dim index_head_dim",
    64: "hidden_size d_model n_embd n_embed emb_dim embed_dim embedding_size embedding_dim "
    "word_embed_proj_dim intermediate_size intermediate_size_mlp moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size "
    "dense_intermediate_size ffn_dim ffn_hidden_size expert_ffn_hidden_size decoder_ffn_dim "
    "encoder_ffn_dim n_inner d_inner dff dim_ff q_lora_rank kv_lora_rank o_lora_rank lru_width "
    "attention_hidden_size hidden_size_per_layer_input out_hidden_size output_embedding_size "
    "input_embedding_size",
    128: "vocab_size decoder_vocab_size vocab_size_per_layer_input mamba_d_ssm",
    512: "max_position_embeddings n_positions",
}
LIMITS = {name: most for most, names in _LIMITS.items() for name in names.split()}
_HEADS = {"head_dim": 16, "num_key_value_heads": 2}
_GEMMA4 = {"per_layer_config": {"1": {"head_dim": 32}}}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_HYBRID = {"attention_hidden_size": 128, "attention_head_dim": 32}
# For the text model: what the default config leaves unset, or the limits do not get right.
SPECIAL = {
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral", "nemotron"), _HEADS),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), _GEMMA4),
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _INDEXER),
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "mlp"] * 3}
    | dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 2),
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 64},
    "hrm_text": {"num_hidden_layers": 8},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"expand": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "xmod": {"default_language": "en_XX"},
    "zamba": {**_HYBRID, "num_hidden_layers": 3}
    | {"layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zamba2": {**_HYBRID, "mamba_headdim": 16, "hybrid_layer_ids": [1]},
}


def _shrunk(fields):
    layers = next((fields[name] for name in _LAYERS.split() if fields.get(name)), None)
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("config"):
            value = _shrunk(value)
        elif type(value) is int and name in LIMITS:
            value = min(value, LIMITS[name])
        elif type(value) is int and name.endswith(("token_id", "token_index")):
            value = value if value < 3 else 100 + value % 28
        elif type(value) is float and ("drop" in name or "jitter" in name):
            value = 0.0
        elif isinstance(value, list) and len(value) == layers and layers > 2:
            # One layer of each of two kinds, if there are two.
            value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        small[name] = value
    return small


def tiny_config(kind):
    default = AutoConfig.for_model(kind)
    fields = _shrunk(default.to_dict())
    text = fields.get("text_config") or fields
    text |= copy.deepcopy(SPECIAL.get(kind, {}))
    if "is_decoder" in text:  # BERT and its kin.
        text["is_decoder"] = True
    return type(default).from_dict(fields)
