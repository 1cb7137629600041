"""The middle of a gated feed-forward layer, on the output of one joint projection."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardq._compat import torch_internals
from shardq.kernels.step import kernels_for
from shardq.kernels.step.reference import ClampedSwiglu

Activation = Literal["silu", "gelu_tanh"] | ClampedSwiglu


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(joined)
        ctx.activation = activation
        return kernels_for(joined).gate_forward(joined, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (joined,) = ctx.saved_tensors
        return kernels_for(joined).gate_backward(joined, grad, ctx.activation), None


class _WeightedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, shares: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(joined, shares)
        ctx.activation = activation
        return kernels_for(joined).weighted_gate_forward(joined, shares, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backward = kernels_for(grad).weighted_gate_backward
        return *backward(*ctx.saved_tensors, grad, ctx.activation), None


_apply, _apply_weighted = map(torch_internals.direct_apply, (_Gate, _WeightedGate))


def gated(joined: Tensor, activation: Activation, shares: Tensor | None = None) -> Tensor:
    """`activation(gate) * up * shares`, where `joined` holds gate and up side by side.

    With `shares`, which is a column, `joined` must be a matrix.
    """
    if shares is None:
        return _apply(joined, activation)
    return _apply_weighted(joined, shares, activation)
