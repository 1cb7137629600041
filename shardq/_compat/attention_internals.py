"""torch's flash attention for samples of different lengths, with its log-sum-exp.

The public `varlen_attn` chooses another backend from release to release, and its backward cannot be
given the output and log-sum-exp that sinks have changed.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardq._compat.torch_internals import operator

_forward = operator("aten._flash_attention_forward")
_backward = operator("aten._flash_attention_backward")
HAS_FLASH = bool(_forward and _backward)


def _options(scale: float, window: int | None) -> dict[str, Any]:
    return {"scale": scale, "window_size_left": (window or 0) - 1, "window_size_right": 0}


def flash_forward(
    heads: tuple[Tensor, ...], cu_seqlens: Tensor, longest: int, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp as (heads, tokens). `heads` are query, key and value."""
    samples = cu_seqlens, cu_seqlens, longest, longest
    return _forward(*heads, *samples, 0.0, not window, False, **_options(scale, window))[:2]


def flash_backward(
    grad: Tensor,
    saved: tuple[Tensor, ...],
    cu_seqlens: Tensor,
    longest: int,
    scale: float,
    window: int | None,
) -> tuple[Tensor, ...]:
    """`saved` are query, key, value, the output and the log-sum-exp."""
    samples = cu_seqlens, cu_seqlens, longest, longest
    no_dropout = grad.new_empty(2, dtype=torch.uint64), grad.new_empty(0)
    options = _options(scale, window)
    return _backward(grad, *saved, *samples, 0.0, not window, *no_dropout, **options)
