"""An RMS norm with a frozen weight, in one pass each way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardq._compat import torch_internals
from shardq.kernels.step import kernels_for


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, frozen: tuple[Tensor, Any]) -> Tensor:
        ctx.save_for_backward(input)
        ctx.frozen = frozen
        return kernels_for(input).norm_forward(input, *frozen)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (input,) = ctx.saved_tensors
        return kernels_for(input).norm_backward(input, *ctx.frozen, grad), None


_apply = torch_internals.direct_apply(_Norm)


def rms_norm(input: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    """Norm the last dimension and multiply by `offset + weight`. Only `input` gets a gradient."""
    if weight.shape != input.shape[-1:]:
        raise ValueError(
            f"A weight of shape {tuple(weight.shape)} cannot norm {tuple(input.shape)}."
        )
    return _apply(input, (weight, (epsilon, offset)))
