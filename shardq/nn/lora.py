"""Frozen NF4 layers with LoRA adapters, several of which share one input and one product.

[Note: merged adapters] A product needs its weight decoded anyway, so the decoding kernel adds
`scale * up @ down` to it. The adapter then costs forward nothing, and backward only the thin
products for its own gradients. An update near or below a weight's last bit is rounded with a fixed
dither, so that it still counts in full on average. In INT8 the rounding would swamp the
adapter, so there its term is added as the product is stored. With dropout it has an input of its
own, and the frozen product accumulates onto its term.

[Note: saving before computing] `checkpoint` stops recomputing once the last tensor is saved, but a
Function saves only when its forward returns. So forward returns an empty tensor, which is filled
afterwards, and a block's last product is never recomputed.

[Note: saving the decoded weight] A recomputed block decodes each weight for the second forward,
and again for the backward right after it. Under `saving_decoded`, forward saves the weight instead.
The checkpoint drops it the first time, so it costs memory only within one block's backward.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardq._compat import torch_internals
from shardq.format import ceil_div
from shardq.kernels.step import kernels_for
from shardq.nn import int8
from shardq.nn.precision import autocast_off
from shardq.tensor.nf4 import NF4Tensor

# Tensor cores take ranks in steps of this.
_RANK_STEP = 16
_saves_decoded = ContextVar("saves_decoded", default=False)


@contextmanager
def saving_decoded() -> Iterator[None]:
    """For the inside of a checkpointed function. See [Note: saving the decoded weight]."""
    token = _saves_decoded.set(True)
    try:
        yield
    finally:
        _saves_decoded.reset(token)


class Projection(NamedTuple):
    """`input @ (weight + scale * up @ down).T + bias`, for a plain NF4 matrix."""

    weight: NF4Tensor
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0
    dropout: float = 0.0  # Of the adapter's input.

    @property
    def outputs(self) -> int:
        return self.weight._rows.shape[0]


def project(
    input: Tensor, projections: Sequence[Projection], peaks: Tensor | None = None
) -> Tensor:
    """The projections' outputs side by side, in the input's dtype or autocast's.

    With the weights' `peaks`, from `int8.measure`, the frozen products run in INT8.
    """
    kind = input.device.type
    if torch.is_autocast_enabled(kind):
        with autocast_off(kind):
            return project(input.to(torch.get_autocast_dtype(kind)), projections, peaks)
    if any(p.weight._format.columns != input.shape[-1] for p in projections):
        shapes = [tuple(p.weight.shape) for p in projections]
        raise ValueError(f"An input of shape {tuple(input.shape)} does not fit weights {shapes}.")
    bias = joined_bias(projections, input)
    if any(p.dropout for p in projections):
        frozen = Joined([Projection(p.weight) for p in projections], peaks)
        output = _run(frozen, _matrix(input), _dropped_updates(_matrix(input), projections, bias))
        return output.view(*input.shape[:-1], -1)
    return _run(Joined(projections, peaks), input, bias)


def joined_bias(projections: Sequence[Projection], like: Tensor) -> Tensor | None:
    if all(p.bias is None for p in projections):
        return None
    parts = [like.new_zeros(p.outputs) if p.bias is None else p.bias for p in projections]
    return torch.cat(parts).to(like.dtype)


def _dropped_updates(input: Tensor, projections: Sequence[Projection], bias: Any) -> Tensor:
    """The adapters' terms plus the bias. Each adapter draws a mask of its own."""
    narrow, ups = [], []
    for p in projections:
        if p.down is None or p.up is None:
            ups.append(input.new_empty(p.outputs, 0))
        else:
            narrow.append(F.linear(F.dropout(input, p.dropout), p.down.to(input.dtype)))
            ups.append((p.up * p.scale).to(input.dtype))
    return F.linear(torch.cat(narrow, 1), torch.block_diag(*ups), bias)


def _run(call: Joined, input: Tensor, bias: Tensor | None) -> Tensor:
    """A `bias` with a row for each token becomes the output."""
    factors = [factor for p in call.adapted for factor in (p.down, p.up)]
    narrowed: tuple[Tensor, ...] = ()
    decoded = None
    if call.peaks is not None and factors:  # Forward needs these, so backward gets them too.
        with torch.no_grad():
            narrowed = call.narrow(_matrix(input))
    elif call.peaks is None and _saves_decoded.get():
        with torch.no_grad():
            decoded = call.merged_weight(input)
    output = _apply((call, narrowed, decoded), input, bias, *factors)
    with torch.no_grad():  # See [Note: saving before computing].
        call.forward(_matrix(input), bias, narrowed, decoded, _matrix(output))
    return output


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _is_full(bias: Tensor | None) -> bool:
    return bias is not None and bias.dim() == 2


class Joined:
    """The arithmetic of one call, for projections that are joined into one product.

    It holds the weights itself. As saved tensors, a trainer's activation offloading would copy
    them; and FSDP2 refills the same objects before backward.
    """

    def __init__(self, projections: Sequence[Projection], peaks: Tensor | None) -> None:
        self.projections, self.peaks = projections, peaks
        self.adapted: list[Any] = []
        self.places: list[tuple[slice, slice]] = []  # Of each adapter: its outputs and its ranks.
        self.outputs = rank = 0
        for p in projections:
            first, self.outputs = self.outputs, self.outputs + p.outputs
            if p.down is not None:
                self.adapted.append(p)
                self.places.append((slice(first, self.outputs), slice(rank, rank + len(p.down))))
                rank += len(p.down)
        self.rank = ceil_div(rank, _RANK_STEP) * _RANK_STEP

    def merged_weight(self, like: Tensor) -> Tensor:
        """See [Note: merged adapters]."""
        weight = like.new_empty(self.outputs, self.projections[0].weight._format.columns)
        decode = kernels_for(like).decode_merged
        parts = weight.split_with_sizes([p.outputs for p in self.projections])
        for p, part in zip(self.projections, parts, strict=True):
            decode(p.weight._rows, p.weight._format, p.down, p.up, p.scale, part)
        return weight

    def joined_factors(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """One adapter that stands for all: downs stacked, scaled ups on a block diagonal."""
        if len(self.projections) == 1 and len((p := self.adapted[0]).down) == self.rank:
            return p.down.detach().to(like.dtype), torch.mul(
                p.up, p.scale, out=like.new_empty(p.up.shape)
            )
        columns = self.adapted[0].down.shape[1]
        both = like.new_zeros(self.rank * (columns + self.outputs))
        down = both[: self.rank * columns].view(self.rank, columns)
        up = both[self.rank * columns :].view(self.outputs, self.rank)
        for p, (outputs, ranks) in zip(self.adapted, self.places, strict=True):
            down[ranks] = p.down
            torch.mul(p.up, p.scale, out=up[outputs, ranks])
        return down, up

    def narrow(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The joined factors, and the input through the first."""
        down, up = self.joined_factors(input)
        return down, up, input @ down.T

    def forward(self, input: Tensor, bias: Any, narrowed: Any, decoded: Any, out: Tensor) -> None:
        if self.peaks is not None:
            thin = (narrowed[2], narrowed[1]) if narrowed else None
            bias = bias.clone() if _is_full(bias) else bias
            int8.product(input, [p.weight for p in self.projections], self.peaks, False, thin, out)
            if bias is not None:
                out += bias
            return
        weight = self.merged_weight(input) if decoded is None else decoded
        if bias is None:
            torch.mm(input, weight.T, out=out)
        elif _is_full(bias):
            out.addmm_(input, weight.T)
        else:
            torch.addmm(bias, input, weight.T, out=out)

    def backward(
        self, grad: Tensor, input: Any, narrowed: Any, decoded: Any, needs_input: bool
    ) -> list[Any]:
        """The gradients of the input, then of each factor."""
        factor_grads: list[Tensor] = []
        thin = grad_input = None
        if self.adapted:
            down, up, narrow_input = narrowed or self.narrow(input)
            narrow_grad, grad_up = grad @ up, grad.T @ narrow_input
            grad_down = (narrow_grad.T @ input).to(self.adapted[0].down.dtype)
            for p, (outputs, ranks) in zip(self.adapted, self.places, strict=True):
                own = torch.mul(grad_up[outputs, ranks], p.scale, out=torch.empty_like(p.up))
                factor_grads += grad_down[ranks], own
            thin = narrow_grad, down.T
        if needs_input and self.peaks is not None:
            weights = [p.weight for p in self.projections]
            grad_input = grad.new_empty(len(grad), weights[0]._format.columns)
            int8.product(grad, weights, self.peaks, True, thin, grad_input)
        elif needs_input:
            grad_input = grad @ (self.merged_weight(grad) if decoded is None else decoded)
        return [grad_input, *factor_grads]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepared: Any, input: Tensor, bias: Any, *factors: Tensor) -> Tensor:
        call, narrowed, decoded = prepared
        # The factors are saved only so that autograd notices if they change before backward.
        ctx.save_for_backward(decoded, *((input, *factors, *narrowed) if factors else ()))
        ctx.call, ctx.shape, ctx.in_place = call, input.shape, _is_full(bias)
        if ctx.in_place:
            ctx.mark_dirty(bias)
            return bias
        return input.new_empty(*input.shape[:-1], call.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (decoded, *saved), needs, grad = ctx.saved_tensors, ctx.needs_input_grad, _matrix(grad)
        with autocast_off(grad.device.type):
            input = _matrix(saved[0]) if saved else None
            narrowed = saved[1 + 2 * len(ctx.call.adapted) :]
            grad_input, *factor_grads = ctx.call.backward(grad, input, narrowed, decoded, needs[1])
        grad_input = grad_input.view(ctx.shape) if needs[1] else None
        grad_bias = (grad if ctx.in_place else grad.sum(0)) if needs[2] else None
        return None, grad_input, grad_bias, *factor_grads


_apply = torch_internals.direct_apply(_Project)
