"""The middle of a gated feed-forward layer, on the output of one joint projection."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardq._compat import torch_internals
from shardq.kernels.step import kernels_for

Activation = Literal["silu", "gelu_tanh"]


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


_apply = torch_internals.direct_apply(_Gate)


def gated(joined: Tensor, activation: Activation) -> Tensor:
    """`activation(gate) * up`, where `joined` holds gate and up side by side."""
    return _apply(joined, activation)
