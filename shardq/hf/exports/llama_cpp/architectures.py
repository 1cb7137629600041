"""The families that llama.cpp runs, by the `model_type` of their text model.

An entry says only what a block's spec does not show: how llama.cpp names the family, and what its
code for it takes for granted. Each entry is tested against llama.cpp's logits.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

_BEFORE = ("attn_norm", None, "ffn_norm", None)
_BEFORE_BY_HF_NAME = ("attn_norm", None, "post_attention_norm", None)
_AROUND = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")


@dataclass(frozen=True)
class Architecture:
    name: str
    rotates_pairs: bool = False  # Neighbours rotate into each other, and not a head's two halves.
    norms: tuple[str | None, ...] = _BEFORE  # In the order of `Block.norms`.
    # How it is told which layers have a sliding window. None if it has no windows.
    windows: Literal["period", "each"] | None = None
    head: Literal["optional", "required", "tied"] = "optional"
    has_rope_factors: bool = False  # It reads a tensor that divides each rotary frequency.
    rope_sections: tuple[int, ...] | None = None  # Of multimodal positions, if the config has none.
    no_rope_every: int | None = None
    # With so many layers, scores are scaled by the hidden size per head, and not the head's size.
    layers_of_27b: int | None = None
    no_lora_on: tuple[str, ...] = ()  # It aborts on an adapter for these tensors.
    # Fields of the config for which it has a constant.
    assumes: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})
    # Its own keys, and the fields of the config that they hold.
    keys: Mapping[str, str] = field(default_factory=dict)


def _silu(**more: Any) -> dict[str, Any]:
    return {"hidden_act": "silu", **more}


_LLAMA = Architecture("llama", rotates_pairs=True, has_rope_factors=True)
_QWEN2_VL = Architecture("qwen2vl", rope_sections=(16, 24, 24))
_QWEN3_VL = Architecture("qwen3vl", rope_sections=(24, 20, 20))
_QWEN3_5 = Architecture("qwen35", norms=_BEFORE_BY_HF_NAME, rope_sections=(11, 11, 10))
_GEMMA = Architecture(
    "gemma3",
    norms=_AROUND,
    windows="period",
    assumes={"hidden_activation": "gelu_pytorch_tanh"},
    keys={"final_logit_softcapping": "final_logit_softcapping"},
)
_OLMO = Architecture("olmo2", norms=_AROUND, windows="period", head="required")
_GRANITE = Architecture(
    "granite",
    rotates_pairs=True,
    keys={
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
)
_NORMALIZED = _silu(norm_topk_prob=True)

ARCHITECTURES = {
    "llama": _LLAMA,
    "llama4_text": replace(
        _LLAMA,
        name="llama4",
        no_rope_every=4,
        assumes=_silu(attention_chunk_size=8192, floor_scale=8192, attn_scale=0.1),
        keys={"interleave_moe_layer_step": "interleave_moe_layer_step"},
    ),
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "ministral": _LLAMA,
    "ministral3": replace(_LLAMA, name="mistral3"),
    "qwen2": Architecture("qwen2"),
    "qwen2_moe": Architecture("qwen2moe", head="required", assumes=_silu(norm_topk_prob=False)),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3": Architecture("qwen3"),
    "qwen3_moe": Architecture("qwen3moe", assumes=_NORMALIZED),
    "qwen3_vl_text": _QWEN3_VL,
    "qwen3_vl_moe_text": replace(_QWEN3_VL, name="qwen3vlmoe"),
    "qwen3_next": Architecture("qwen3next", norms=_BEFORE_BY_HF_NAME, assumes=_NORMALIZED),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, name="qwen35moe"),
    "gemma": Architecture("gemma", head="tied", assumes={}),
    "gemma2": replace(
        _GEMMA,
        name="gemma2",
        head="tied",
        layers_of_27b=46,
        keys={**_GEMMA.keys, "attn_logit_softcapping": "attn_logit_softcapping"},
    ),
    "gemma3_text": replace(_GEMMA, layers_of_27b=62),
    "gemma4_text": replace(
        _GEMMA,
        name="gemma4",
        windows="each",
        has_rope_factors=True,
        keys={
            **_GEMMA.keys,
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        },
    ),
    "gpt_oss": Architecture(
        "gpt-oss",
        norms=_BEFORE_BY_HF_NAME,
        windows="period",
        head="required",
        assumes={"swiglu_limit": 7.0},
    ),
    "phi3": Architecture("phi3"),
    "glm4_moe": Architecture(
        "glm4moe",
        norms=_BEFORE_BY_HF_NAME,
        no_lora_on=("attn_output", "ffn_down", "ffn_down_shexp"),
    ),
    "deepseek_v3": Architecture("deepseek2", rotates_pairs=True),
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, name="granitemoe"),
    "smollm3": Architecture("smollm3", rotates_pairs=True, no_rope_every=4),
}


def refusal(reason: str) -> ValueError:
    return ValueError(
        f"Cannot write GGUF: {reason}. Export with format='merged-original' instead, then run "
        "llama.cpp's convert_hf_to_gguf.py on that folder, and llama-quantize on its result."
    )
