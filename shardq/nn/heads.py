"""Attention heads with rotary positions, from the output of one joint projection."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardq._compat import torch_internals
from shardq.kernels.step import kernels_for
from shardq.kernels.step.reference import HeadNorms


class _Heads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, joined: Tensor, angles: tuple[Tensor, Tensor], counts: Any, norms: Any
    ) -> tuple[Tensor, ...]:
        if norms is not None:
            ctx.save_for_backward(joined)
        ctx.angles, ctx.norms = angles, norms
        return kernels_for(joined).heads_forward(joined, *angles, counts, norms)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        joined = None if ctx.norms is None else ctx.saved_tensors[0]
        grad = kernels_for(grads[0]).heads_backward(grads, *ctx.angles, joined, ctx.norms)
        return grad, None, None, None


_apply = torch_internals.direct_apply(_Heads)


def split_heads(
    joined: Tensor,
    cos: Tensor,
    sin: Tensor,
    counts: tuple[int, int],
    norms: HeadNorms | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value as (batch, length, heads, head size). Only `joined` gets a gradient.

    Args:
        joined: (batch, length, features), with queries, keys and values side by side.
        cos, sin: (batch or 1, length, head size). A head's two halves turn into each other.
        counts: The numbers of query heads and of key heads.
    """
    (batch, length, features), size = joined.shape, cos.shape[-1]
    if (
        features != (counts[0] + 2 * counts[1]) * size
        or cos.shape != sin.shape
        or cos.shape[:-1] not in ((1, length), (batch, length))
    ):
        raise ValueError(
            f"{counts} heads and angles of shape {tuple(cos.shape)} do not fit a projection of "
            f"shape {tuple(joined.shape)}. Give one position id for each token."
        )
    return _apply(joined, (cos, sin), counts, norms)
