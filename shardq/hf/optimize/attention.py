"""Attention that is told where samples start, in place of a mask for packing or padding.

transformers hands a four-dimensional mask to the attention function as it is. So an *empty* one
stands for "use the boundaries", and any other call gets transformers' own mask and SDPA.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from shardq._compat import torch_internals
from shardq._compat.transformers_internals import attention_name
from shardq.nn.attention import packed_attention

PACKED = "shardq_packed"
_FEWEST_BOUNDARIES = 16
# Models that pass their window to the attention function. Others keep it, or more, in the mask.
MASKLESS_MODELS = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma3_text"),
    *("phi3", "olmo2", "granite", "smollm3"),
)


def suits_config(config: Any) -> bool:
    """Whether plain causal attention, with or without a window, is all that the model uses."""
    kinds = set(getattr(config, "layer_types", None) or ())
    unusual = ("attn_logit_softcapping", "use_bidirectional_attention")
    return (
        config.model_type in MASKLESS_MODELS
        and kinds <= {"full_attention", "sliding_attention"}
        and not any(getattr(config, name, None) for name in unusual)
        and getattr(config, "is_causal", True)
    )


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is None or attention_mask.numel():
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return packed_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        options.get("cu_seq_lens_q"),
        scale=options.get("scaling"),
        window=options.get("sliding_window"),
        dropout=options.get("dropout", 0.0),
    ), None


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, sdpa_mask)


def _sample_starts(
    shape: torch.Size, mask: Any, positions: Any, reads_padding: bool
) -> Tensor | None:
    """On the host, whether each token starts a sample. None if boundaries cannot say the same."""
    starts = torch.ones(shape, dtype=torch.bool, device="cpu")
    if mask is not None:  # As in transformers, a mask overrules restarting positions.
        if not isinstance(mask, Tensor) or mask.shape != shape:
            return None
        real = mask.bool().cpu()
        if reads_padding and not real.all():
            return None
        starts[:, 1:] = real[:, 1:] != real[:, :-1]
        # Padding becomes a sample of its own, which would cut a sequence with a gap in two.
        return None if ((starts & real).sum(1) > 1).any() else starts
    if positions is not None and positions.dim() != 2:
        return None
    starts[:, 1:] = False if positions is None else positions.cpu().diff() != 1
    return starts


def replace_mask(config: Any, kwargs: dict[str, Any], reads_padding: bool, compiled: bool) -> bool:
    """Change the keywords of a call with no cache to a decoder, if boundaries can serve it.

    They change what padded positions compute, so not if the caller `reads_padding`, or might.
    """
    tokens = kwargs.get("input_ids")
    tokens = kwargs.get("inputs_embeds") if tokens is None else tokens
    if tokens is None or attention_name(config) != PACKED or not getattr(config, "is_causal", True):
        return False
    shape, device = tokens.shape[:2], tokens.device
    starts = _sample_starts(
        shape, kwargs.get("attention_mask"), kwargs.get("position_ids"), reads_padding
    )
    if starts is None or not kwargs.get("is_causal", True):
        return False
    boundaries = None
    if starts[:, 1:].any():
        offsets = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten()
        # Empty samples fill it up to one of a few sizes, since each size has its own CUDA graph.
        size = max(1 << (len(offsets) - 1).bit_length(), _FEWEST_BOUNDARIES)
        offsets = F.pad(offsets, (0, size - len(offsets)), value=starts.numel())
        boundaries = offsets.int().to(device, non_blocking=True)
        if compiled:
            torch_internals.vary_length(boundaries)
    kwargs["attention_mask"] = torch.empty(0, 0, 0, 0, dtype=torch.bool, device=device)
    kwargs["cu_seq_lens_q"] = boundaries
    return True


def use_packed_attention_(model: Any) -> bool:
    """Switch from SDPA, but from no other implementation: that was the user's choice."""
    # Layers that PEFT has replicated hold copies of the config, which would not switch.
    shared = all(vars(m).get("config", model.config) is model.config for m in model.modules())
    if attention_name(model.config) == "sdpa" and suits_config(model.config) and shared:
        model.set_attn_implementation(PACKED)
    return attention_name(model.config) == PACKED
