"""A config for each of PEFT's methods and each of LoRA's options, for a tiny Llama."""

import peft

_LAYERS = {"target_modules": ["q_proj", "down_proj"]}
_PROMPT = {"num_virtual_tokens": 4}
# What each method needs beyond `_LAYERS` and its defaults.
_TUNERS = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "C3A": {"block_size": 16},
    "FOURIERFT": {"n_frequency": 50},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 8},
    "OSF": {"effective_rank": 8},
    "PSOFT": {"r": 4},
    "PVERA": {"r": 8},
    "RANDLORA": {"r": 8, "randlora_alpha": 8},
    "SHIRA": {"r": 4, "random_seed": 0},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [5, 6]},
    "VBLORA": {"vector_length": 8, "num_vectors": 8},
    "VERA": {"r": 8},
    "WAVEFT": {"n_frequency": 50},
}
_OTHERS = {
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1},
    "CARTRIDGE": _PROMPT,
    "CPT": {"cpt_token_ids": [3, 4, 5]},
    "MULTITASK_PROMPT_TUNING": _PROMPT,
    "PREFIX_TUNING": _PROMPT,
    "PROMPT_TUNING": _PROMPT,
    "P_TUNING": {**_PROMPT, "encoder_hidden_size": 8},
    "SHADOW": {},
}
_LORA_OPTIONS = {
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"q_proj": 2}},
    "bias": {"bias": "all"},
    "own_bias": {"bias": "lora_only"},
    "lora_bias": {"lora_bias": True, "target_modules": ["q_proj"]},
    "lora_bias_alone": {"lora_bias": True},
    "ends": {"target_modules": ["embed_tokens", "lm_head"]},
    "dora_ends": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    "whole": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "tokens": {"trainable_token_indices": [5, 6]},
    "parameters": {"target_modules": [], "target_parameters": ["q_proj.weight"]},
    "some_layers": {"layers_to_transform": [1]},
    "replication": {"layer_replication": [(0, 2), (1, 2)]},
    "alora": {"alora_invocation_tokens": [5, 6]},
    "bdlora": {"use_bdlora": {"target_modules_bd_a": ["down_proj"], "nblocks": 2}},
    "velora": {"velora_config": {"num_groups": 8}},
    "monteclora": {"monteclora_config": {}},
    "kasa": {"kasa_config": {}},
    **{name: {"init_lora_weights": name} for name in ("pissa", "olora", "orthogonal", "mica")},
}
# X-LoRA mixes adapters that are already stored.
NAMES = [kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING if kind.value != "XLORA"]
NAMES += [f"LORA-{option}" for option in _LORA_OPTIONS]


def config(name):
    kind, _, option = name.partition("-")
    fields = _OTHERS.get(kind, _LAYERS | _TUNERS.get(kind, {}) | _LORA_OPTIONS.get(option, {}))
    if option == "bdlora":
        halves = {"target_modules_bd_b": ["q_proj"], **fields["use_bdlora"]}
        fields["use_bdlora"] = peft.BdLoraConfig(**halves)
    return peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](task_type="CAUSAL_LM", **fields)
