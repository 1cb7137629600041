"""Causal attention within samples that lie end to end, with no mask where the GPU allows."""

from __future__ import annotations

import functools
import inspect

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.varlen import varlen_attn

# Later releases of torch want to be told that there are fewer key heads than query heads.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
# cuDNN's kernel for whole sequences is the fastest, but pauses to plan for each new shape.
_PLANNED_LENGTHS = 256


@functools.cache
def _probe_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Asks about this card and its backward; a build with flash attention may not serve them."""
    if device.type != "cuda" or head_size % 8:
        return False
    with torch.inference_mode(False):
        heads = torch.empty(1, 1, 8, head_size, dtype=dtype, device=device, requires_grad=True)
        return can_use_flash_attention(SDPAParams(heads, heads, heads, None, 0.0, True, False))


@torch.compiler.assume_constant_result
def has_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return _probe_flash(device, dtype, head_size)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    boundaries: Tensor | None,
    *,
    scale: float | None = None,
    window: int | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """All tensors are (batch, length, heads, head size); there may be fewer key heads.

    Args:
        boundaries: int32 offsets of the samples in the flattened batch, and its end. None means
            that each sequence is one sample.
        window: How many tokens a token sees, itself included.
    """
    (batch, length, heads, size), kind = query.shape, query.device.type
    if torch.is_autocast_enabled(kind):
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    reach = window - 1 if window and window < length else -1
    flash = not dropout and has_flash(query.device, query.dtype, size)
    plain = boundaries is None and reach < 0
    if flash and not (plain and length % _PLANNED_LENGTHS == 0):
        if boundaries is None:
            boundaries = torch.arange(batch + 1, dtype=torch.int32, device=query.device) * length
        flat = [x.flatten(0, 1).contiguous() for x in (query, key, value)]
        sizes = (boundaries, boundaries, length, length)
        output = varlen_attn(*flat, *sizes, scale=scale, window_size=(reach, 0), **_GROUPED)  # type: ignore[arg-type]
        return output.view(query.shape)  # type: ignore[union-attr]

    if not flash:  # The other kernels that save memory want as many key heads as query heads.
        key, value = (x.repeat_interleave(heads // x.shape[2], 2) for x in (key, value))
    return F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (query, key, value)),
        attn_mask=None if plain else _mask(batch, length, boundaries, reach, query.device),
        dropout_p=dropout,
        is_causal=plain,
        scale=scale,
        enable_gqa=flash,
    ).transpose(1, 2)


def _mask(
    batch: int, length: int, boundaries: Tensor | None, reach: int, device: torch.device
) -> Tensor:
    place = torch.arange(batch * length, device=device).view(batch, 1, length, 1)
    if boundaries is None:
        earliest = place - place % length
    else:
        earliest = boundaries[torch.bucketize(place, boundaries, right=True) - 1]
    if reach >= 0:
        earliest = torch.maximum(earliest, place - reach)
    return (place.mT <= place) & (place.mT >= earliest)
