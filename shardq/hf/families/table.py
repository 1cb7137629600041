"""The families whose blocks shardq runs itself, by the `model_type` of their text model.

An entry says only what a layer's modules do not show. It names no class, and `optimize/probe.py`
checks it against the installed transformers, so a change there costs one family its fast path.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from shardq.nn.block.spec import Rotary

_BEFORE = ("input_layernorm", None, "post_attention_layernorm", None)
_AFTER = (None, "post_attention_layernorm", None, "post_feedforward_layernorm")
_AROUND = ("input_layernorm", _AFTER[1], "pre_feedforward_layernorm", _AFTER[3])


@dataclass(frozen=True)
class Family:
    norms: tuple[str | None, ...] = _BEFORE  # In the order of `Block.norms`.
    norm_offset: float = 0.0
    # Which layers have the config's window or chunks: all, or those that `layer_types` names.
    windows: Literal["all", "by type"] | None = None
    rotary: Rotary = "halves"
    # How the model hands over its rotary angles: each twice, each once, or as complex numbers.
    angles: Literal["twice", "once", "complex"] = "twice"
    norms_span_heads: bool = False
    gated_attention: bool = False
    caps_scores: bool = False
    has_sinks: bool = False
    # Queries grow with the logarithm of a token's place in its row, or of its position id.
    query_growth: Literal["by place", "by position"] | None = None
    feed_forward: str = "mlp"
    scoring: Any = "softmax"  # A `Router`'s.
    experts_weigh_input: bool = False
    wrapper_builds_masks: bool = False  # Its vision wrapper does, and not the text model.


_LLAMA = Family()
_MISTRAL = Family(windows="all")
_QWEN = Family(windows="by type")
_QWEN_HYBRID = Family(norm_offset=1.0, gated_attention=True)
_GEMMA = Family(_AROUND, norm_offset=1.0, windows="by type")
_OLMO = Family(_AFTER, norms_span_heads=True)
_DEEPSEEK = Family(scoring="sigmoid")

FAMILIES = {
    "llama": _LLAMA,
    "llama4_text": Family(
        windows="by type",
        rotary="pairs",
        angles="complex",
        query_growth="by place",
        feed_forward="feed_forward",
        scoring="sigmoid of chosen",
        experts_weigh_input=True,
    ),
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL,
    "ministral": _QWEN,
    "ministral3": replace(_MISTRAL, query_growth="by position"),
    "qwen2": _QWEN,
    "qwen2_moe": _QWEN,
    "qwen2_vl_text": _QWEN,
    "qwen2_5_vl_text": _QWEN,
    "qwen3": _QWEN,
    "qwen3_moe": _MISTRAL,
    "qwen3_vl_text": _LLAMA,
    "qwen3_vl_moe_text": _LLAMA,
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_5_text": _QWEN_HYBRID,
    "qwen3_5_moe_text": _QWEN_HYBRID,
    "gemma": Family(norm_offset=1.0),
    "gemma2": replace(_GEMMA, caps_scores=True),
    "gemma3_text": replace(_GEMMA, wrapper_builds_masks=True),
    "gemma4_text": replace(_GEMMA, norm_offset=0.0, wrapper_builds_masks=True),
    "gpt_oss": Family(
        windows="by type", angles="once", has_sinks=True, scoring="softmax of chosen"
    ),
    "phi3": _MISTRAL,
    "glm4_moe": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "olmo2": _OLMO,
    "olmo3": replace(_OLMO, windows="by type"),
    "granite": _LLAMA,
    "granitemoe": Family(feed_forward="block_sparse_moe", scoring="softmax of chosen"),
    "smollm3": _QWEN,
}


def family_of(module: Any) -> Family | None:
    """The entry for `module`, if it is the text model that runs a family's layers."""
    kind = getattr(getattr(module, "config", None), "model_type", None)
    return FAMILIES.get(kind) if hasattr(module, "layers") else None  # type: ignore[arg-type]
