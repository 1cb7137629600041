"""A tiny random model of each family that docs/families.md lists, and a batch for it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from transformers import AutoConfig

from tests.hf.tiny import TOKENS

IMAGE = 100  # The token that stands for a patch.
_IDS = {"vocab_size": 101, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_STACK = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_ENCODER = {**_STACK, "intermediate_size": 64}
_TEXT = {**_IDS, **_ENCODER, "num_key_value_heads": 2, "head_dim": 16}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_MOE = {**_TEXT, **_ROUTED, "num_experts": 4}
_LOCAL_MOE = {**_TEXT, "num_local_experts": 4, "num_experts_per_tok": 2}
_SHARED_MOE = {**_TEXT, **_ROUTED, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{part}_head_dim": 16 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 4 for part in ("key", "value")},
}
_DELTA_MOE = {**_MOE, **_DELTA, "shared_expert_intermediate_size": 64}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_PATCHES = {**_ENCODER, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
_GEMMA4 = {
    **_TEXT,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 101,
    "hidden_size_per_layer_input": 64,
}
_GEMMA4_EYES = {**_ENCODER, "num_hidden_layers": 1, "num_key_value_heads": 4, "head_dim": 16}
_GEMMA4_EYES |= {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 4}
_QWEN_EYES = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 4}
_QWEN_EYES |= {"out_hidden_size": 64, "patch_size": 2, "temporal_patch_size": 1}
_QWEN3_EYES = {**_QWEN_EYES, "num_position_embeddings": 16}


def _qwen_vl(text, eyes, sections=(2, 3, 3), **rope):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **rope}
    tokens = {"image_token_id": IMAGE, "video_token_id": 99, "vision_start_token_id": 98}
    return {"text_config": {**text, "rope_parameters": rope}, "vision_config": eyes, **tokens}


def text():
    return {"input_ids": TOKENS, "labels": TOKENS}


def _pixels(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3))


def _images(patches, **inputs):
    ids = TOKENS.clone()
    ids[:, 1 : 1 + patches] = IMAGE
    return {"input_ids": ids, "labels": ids.masked_fill(ids == IMAGE, -100), **inputs}


def _square_images():
    return _images(4, pixel_values=_pixels(2, 3, 8, 8))


def _gemma3_images():
    batch = _square_images()
    return {**batch, "token_type_ids": (batch["input_ids"] == IMAGE).long()}


def _gemma4_images():
    places = torch.tensor([[[x, y] for y in range(4) for x in range(4)]] * 2)
    batch = _images(4, pixel_values=_pixels(2, 16, 48), image_position_ids=places)
    return {**batch, "mm_token_type_ids": (batch["input_ids"] == IMAGE).long()}


def _qwen_images():
    batch = _images(4, pixel_values=_pixels(32, 12), image_grid_thw=torch.tensor([[1, 4, 4]] * 2))
    return {**batch, "mm_token_type_ids": (batch["input_ids"] == IMAGE).int()}


def _mistral_images():
    return _images(1, pixel_values=_pixels(2, 3, 8, 8), image_sizes=torch.tensor([[8, 8]] * 2))


def _llama4_images():
    return _images(1, pixel_values=_pixels(2, 3, 8, 8))


def _speech():
    return {"input_features": _pixels(2, 8, 16), "labels": TOKENS}


def _scores():
    return {"input_ids": TOKENS, "labels": torch.tensor([0.5, -1.0])}


@dataclass(frozen=True)
class Family:
    title: str
    kind: str  # The class that its checkpoints name.
    config: dict
    batch: Callable[[], dict] = text
    task: str | None = "CAUSAL_LM"

    @property
    def model_class(self):
        return getattr(transformers, self.kind)


FAMILIES = {
    "llama": Family("Llama", "LlamaForCausalLM", _TEXT),
    "mistral": Family("Mistral", "MistralForCausalLM", _TEXT),
    "qwen2": Family("Qwen2", "Qwen2ForCausalLM", {**_TEXT, "tie_word_embeddings": True}),
    "qwen3": Family("Qwen3", "Qwen3ForCausalLM", _TEXT),
    "gemma2": Family("Gemma 2", "Gemma2ForCausalLM", _TEXT),
    "phi3": Family("Phi-3", "Phi3ForCausalLM", _TEXT),
    "olmo2": Family("OLMo 2", "Olmo2ForCausalLM", _TEXT),
    "gpt2": Family("GPT-2", "GPT2LMHeadModel", {**_IDS, **_STACK}),
    "gpt_neox": Family("GPT-NeoX", "GPTNeoXForCausalLM", {**_IDS, **_ENCODER}),
    "mixtral": Family("Mixtral", "MixtralForCausalLM", _LOCAL_MOE),
    "qwen3_moe": Family("Qwen3-MoE", "Qwen3MoeForCausalLM", _MOE),
    "qwen3_next": Family("Qwen3-Next", "Qwen3NextForCausalLM", _DELTA_MOE),
    "gpt_oss": Family("gpt-oss", "GptOssForCausalLM", _LOCAL_MOE),
    "deepseek_v3": Family(
        "DeepSeek-V3",
        "DeepseekV3ForCausalLM",
        {**_SHARED_MOE, "first_k_dense_replace": 1, "num_key_value_heads": 4, "v_head_dim": 16}
        | {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
    ),
    "glm4_moe": Family(
        "GLM-4.5", "Glm4MoeForCausalLM", {**_SHARED_MOE, "first_k_dense_replace": 1}
    ),
    "granitemoe": Family("Granite MoE", "GraniteMoeForCausalLM", _LOCAL_MOE),
    "mamba": Family("Mamba", "MambaForCausalLM", {**_IDS, **_STACK, "state_size": 8}),
    "mamba2": Family(
        "Mamba-2",
        "Mamba2ForCausalLM",
        {**_IDS, **_STACK, "state_size": 8, "num_heads": 8, "head_dim": 16}
        | {"n_groups": 1, "chunk_size": 8},
    ),
    "falcon_h1": Family(
        "Falcon-H1", "FalconH1ForCausalLM", {**_TEXT, **_MAMBA2, "mamba_d_ssm": 128}
    ),
    "jamba": Family(
        "Jamba",
        "JambaForCausalLM",
        {**_MOE, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    ),
    "rwkv": Family("RWKV", "RwkvForCausalLM", {**_IDS, **_ENCODER, "rescale_every": 1}),
    "gemma3": Family(
        "Gemma 3",
        "Gemma3ForConditionalGeneration",
        {"text_config": _TEXT, "vision_config": {**_PATCHES, "vision_use_head": False}}
        | {"mm_tokens_per_image": 4, "image_token_index": IMAGE},
        _gemma3_images,
    ),
    "gemma4": Family(
        "Gemma 4",
        "Gemma4ForConditionalGeneration",
        {
            "text_config": {**_GEMMA4, "enable_moe_block": True, "num_experts": 4}
            | {"top_k_experts": 2, "moe_intermediate_size": 64},
            "vision_config": _GEMMA4_EYES,
            "image_token_id": IMAGE,
        },
        _gemma4_images,
    ),
    "mistral3": Family(
        "Mistral 3",
        "Mistral3ForConditionalGeneration",
        {
            "text_config": {**_TEXT, "model_type": "mistral"},
            "vision_config": {**_PATCHES, "model_type": "pixtral", "head_dim": 16},
            "image_token_index": IMAGE,
            "tie_word_embeddings": False,
        },
        _mistral_images,
    ),
    "llama4": Family(
        "Llama 4",
        "Llama4ForConditionalGeneration",
        {
            "text_config": {**_LOCAL_MOE, "intermediate_size_mlp": 64, "num_experts_per_tok": 1},
            "vision_config": {**_PATCHES, "intermediate_size": 256, "vision_output_dim": 64}
            | {"projector_input_dim": 64, "projector_output_dim": 64},
            "image_token_index": IMAGE,
        },
        _llama4_images,
    ),
    "llava": Family(
        "LLaVA",
        "LlavaForConditionalGeneration",
        {"text_config": {**_TEXT, "model_type": "llama"}, "image_token_index": IMAGE}
        | {"vision_config": {**_PATCHES, "model_type": "clip_vision_model"}}
        | {"vision_feature_layer": -1},
        _square_images,
    ),
    "qwen2_5_vl": Family(
        "Qwen2.5-VL",
        "Qwen2_5_VLForConditionalGeneration",
        _qwen_vl(_TEXT, {**_QWEN_EYES, "window_size": 8, "fullatt_block_indexes": [0]}),
        _qwen_images,
    ),
    "qwen3_vl": Family(
        "Qwen3-VL",
        "Qwen3VLForConditionalGeneration",
        _qwen_vl(_TEXT, {**_QWEN3_EYES, "deepstack_visual_indexes": [0]}),
        _qwen_images,
    ),
    "qwen3_vl_moe": Family(
        "Qwen3-VL-MoE",
        "Qwen3VLMoeForConditionalGeneration",
        _qwen_vl(_MOE, {**_QWEN3_EYES, "deepstack_visual_indexes": [0]}),
        _qwen_images,
    ),
    "qwen3_5": Family(
        "Qwen3.5",
        "Qwen3_5ForConditionalGeneration",
        _qwen_vl({**_TEXT, **_DELTA}, _QWEN3_EYES, (2, 1, 1), partial_rotary_factor=0.5),
        _qwen_images,
    ),
    "qwen3_5_moe": Family(
        "Qwen3.5-MoE",
        "Qwen3_5MoeForConditionalGeneration",
        _qwen_vl(_DELTA_MOE, _QWEN3_EYES, (2, 1, 1), partial_rotary_factor=0.5),
        _qwen_images,
    ),
    "t5": Family(
        "T5",
        "T5ForConditionalGeneration",
        {**_IDS, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0},
        task="SEQ_2_SEQ_LM",
    ),
    "whisper": Family(
        "Whisper",
        "WhisperForConditionalGeneration",
        {**_IDS, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 8}
        | {f"{side}_layers": 2 for side in ("encoder", "decoder")}
        | {f"{side}_attention_heads": 4 for side in ("encoder", "decoder")}
        | {f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")}
        | {"decoder_start_token_id": 1, "max_target_positions": 32, "begin_suppress_tokens": None},
        _speech,
        task=None,
    ),
    "reward": Family(
        "Reward models",
        "LlamaForSequenceClassification",
        {**_TEXT, "num_labels": 1},
        _scores,
        "SEQ_CLS",
    ),
    "bert": Family("BERT", "BertForMaskedLM", {**_IDS, **_ENCODER}, task=None),
}


def config_of(name, **changes):
    family = FAMILIES[name]
    fields = {**copy.deepcopy(family.config), "architectures": [family.kind], **changes}
    return AutoConfig.for_model(family.model_class.config_class.model_type, **fields)


def save(path, name, **changes):
    """Write the family's model to `path`, the same on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = FAMILIES[name].model_class(config_of(name, **changes))
        for parameter in model.parameters():
            # Norms and biases start as constants, which would hide rows loaded out of place.
            parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(path)
    return path


def batch_of(name, device):
    return {key: value.to(device) for key, value in FAMILIES[name].batch().items()}


def table():
    """The table in docs/families.md."""
    inputs = {text: "Text", _scores: "Text, with a score", _speech: "Speech"}
    lines = ["| Family | Class | Tested on |", "|---|---|---|"]
    for family in FAMILIES.values():
        given = inputs.get(family.batch, "Text and images")
        lines.append(f"| {family.title} | `{family.kind}` | {given} |")
    return "\n".join(lines) + "\n"
