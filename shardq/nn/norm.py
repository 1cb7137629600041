"""An RMS norm with a frozen weight, joined with the residual additions on both sides of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardq._compat import torch_internals
from shardq.kernels.step import kernels_for


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, addend: Tensor | None, frozen: Any) -> tuple[Tensor, ...]:
        normed, total = kernels_for(input).norm_forward(input, *frozen, addend)
        ctx.save_for_backward(total)
        ctx.set_materialize_grads(False)
        ctx.frozen = frozen
        return normed, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_normed: Tensor | None, grad: Tensor | None) -> tuple[Any, ...]:
        if grad_normed is not None:
            (total,) = ctx.saved_tensors
            grad = kernels_for(total).norm_backward(total, *ctx.frozen, grad_normed, grad)
        return grad, grad if ctx.needs_input_grad[1] else None, None


_apply = torch_internals.direct_apply(_Norm)


def add_and_norm(
    input: Tensor, addend: Tensor | None, weight: Tensor, epsilon: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The norm of `input + addend` times `offset + weight`, and that sum. `weight` is frozen.

    Carry the residual stream on from the returned sum, and backward adds its gradient in passing.
    """
    if weight.shape != input.shape[-1:]:
        raise ValueError(
            f"A weight of shape {tuple(weight.shape)} cannot norm {tuple(input.shape)}."
        )
    if addend is not None and (addend.shape, addend.dtype) != (input.shape, input.dtype):
        input, addend = input + addend, None
    return _apply(input, addend, (weight, (epsilon, offset)))
