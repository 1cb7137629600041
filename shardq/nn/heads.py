"""Attention heads, normed and rotated, from the output of one joint projection."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardq._compat import torch_internals
from shardq.kernels.step import kernels_for
from shardq.kernels.step.reference import Heads


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, parts: Any, angles: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(joined if any(heads.norm for heads, _ in parts) else None)
        ctx.parts, ctx.angles, ctx.shape = parts, angles, joined.shape
        forward = kernels_for(joined).heads_forward
        return tuple(forward(joined, heads, weight, *angles) for heads, weight in parts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (joined,), result, written = ctx.saved_tensors, grads[0].new_empty(ctx.shape), set()
        backward = kernels_for(result).heads_backward
        for grad, (heads, weight) in zip(grads, ctx.parts, strict=True):
            backward(joined, heads, weight, *ctx.angles, grad, heads.start in written, result)
            written.add(heads.start)
        return result, None, None


_apply = torch_internals.direct_apply(_Split)


def split_heads(
    joined: Tensor,
    parts: Sequence[Heads],
    weights: Sequence[Tensor | None] | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Each part of `joined` as (tokens, heads, size). Only `joined` gets a gradient.

    Args:
        parts: Together they cover every column. Two may cover the same ones.
        weights: Of each part's norm.
        cos, sin: (tokens, half of the rotary width).
    """
    distinct = {heads.start: heads.count * heads.size for heads in parts}
    if sum(distinct.values()) != joined.shape[1] or (cos is not None and len(cos) != len(joined)):
        raise ValueError(
            f"{parts} and angles of shape {None if cos is None else tuple(cos.shape)} do not fit a "
            f"projection of shape {tuple(joined.shape)}."
        )
    return _apply(joined, list(zip(parts, weights or [None] * len(parts), strict=True)), (cos, sin))
