"""A layer of frozen NF4 experts with LoRA adapters, computed on the routed tokens alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardq._compat import torch_internals
from shardq.kernels.grouped import kernels_for
from shardq.nn.gate import Activation, gated
from shardq.nn.precision import autocast_off
from shardq.nn.routes import Routes, collect, routes_for, spread
from shardq.tensor.nf4 import NF4Tensor

# In inference, up to this many pairs seldom share an expert, and sorting would cost more launches.
_MOST_UNSORTED_PAIRS = 32


class Stack(NamedTuple):
    """For each expert, `input @ (weight.T + down.T @ up) + bias`.

    `weight` is (experts, outputs, inputs), or (experts, inputs, outputs) if `inputs_first`.
    `down` is (experts, rank, inputs), and `up` is (experts, rank, outputs), already scaled.
    """

    weight: NF4Tensor
    inputs_first: bool = False
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None

    @property
    def transposed(self) -> bool:
        """Whether the packed rows run along the outputs."""
        return self.inputs_first != (self.weight._form == "transposed")

    @property
    def sizes(self) -> tuple[int, int]:
        """Its inputs and outputs."""
        rows, columns = self.weight._rows.shape[1], self.weight._format.columns
        return (rows, columns) if self.transposed else (columns, rows)


class Experts(NamedTuple):
    """`last(activate(first(token)))` for each of a token's experts, weighted and summed."""

    first: Stack
    activate: Activation | Callable[[Tensor], Tensor]  # A fused gate, or any function.
    last: Stack
    # What a routing weight multiplies. "middle" equals "output" unless there is `normalize`, and
    # spares backward the widest activation.
    weighted: Literal["input", "middle", "output"]
    # Takes the rows of `last` and their experts, before they are weighted.
    normalize: Callable[[Tensor, Tensor], Tensor] | None = None


def mix(
    experts: Experts, tokens: Tensor, choices: Tensor, weights: Tensor, pairs: int | None = None
) -> Tensor:
    """Run `tokens` through their `choices` of experts, which have the shape (tokens, k).

    With `pairs`, only that many choices name an expert here. The others are larger, and dropped.
    """
    first, activate, last, weighted, normalize = experts
    count = len(first.weight._rows)
    if tokens.dim() != 2 or tokens.shape[1] != first.sizes[0] or len(choices) != len(tokens):
        raise ValueError(
            f"Tokens of shape {tuple(tokens.shape)} with choices of shape {tuple(choices.shape)} "
            f"do not fit experts of {first.sizes[0]} inputs."
        )
    few = 0 < choices.numel() <= min(count, _MOST_UNSORTED_PAIRS)
    if few and pairs is None and not torch.is_grad_enabled():
        return _mix_few(experts, tokens, choices, weights)
    routes = routes_for(choices, count, pairs)
    shares = weights.reshape(-1, 1).index_select(0, routes.order).to(tokens.dtype)
    if weighted == "input":
        rows = multiply(spread(tokens, routes) * shares, first, routes)
    else:
        rows = multiply(tokens, first, routes, spreads=True)
    rows = _activated(rows, activate, shares if weighted == "middle" else None)
    if weighted == "middle" and last.bias is not None:  # The bias is weighted too.
        by_expert = tokens.new_zeros(len(tokens), count + 1)
        by_expert = by_expert.scatter_add(1, choices.clamp(max=count), weights.to(tokens.dtype))
        biases = by_expert[:, :count] @ last.bias
        return multiply(rows, last._replace(bias=None), routes, collects=True) + biases
    if weighted != "output" and normalize is None:
        return multiply(rows, last, routes, collects=True)
    rows = multiply(rows, last, routes)
    if normalize is not None:
        rows = normalize(rows, routes.choices.long()).to(tokens.dtype)
    return collect(rows * shares if weighted == "output" else rows, routes)


def _activated(rows: Tensor, activate: Any, shares: Tensor | None = None) -> Tensor:
    if not callable(activate):
        return gated(rows, activate, shares)
    return activate(rows) if shares is None else activate(rows) * shares


def _mix_few(experts: Experts, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Decoding one token: the host's time is all that counts, so this launches few kernels."""
    flat, weights = choices.flatten(), weights.to(tokens.dtype)
    if experts.weighted == "input":
        tokens = (tokens.unsqueeze(1) * weights.unsqueeze(2)).flatten(0, 1)
    rows = _activated(_multiply_few(tokens, experts.first, flat), experts.activate)
    rows = _multiply_few(rows, experts.last, flat)
    if experts.normalize is not None:
        rows = experts.normalize(rows, flat).to(tokens.dtype)
    rows = rows.view(*choices.shape, -1)
    if experts.weighted == "input":
        return rows.sum(1)
    return torch.bmm(weights.unsqueeze(1), rows).squeeze(1)


def _multiply_few(input: Tensor, stack: Stack, choices: Tensor) -> Tensor:
    weight, _, bias, down, up = stack
    multiply = kernels_for(input).chosen_product
    out = multiply(input, weight._rows, weight._format, stack.transposed, choices)
    if down is not None and up is not None:
        downs = down.index_select(0, choices).view(len(input), -1, input.shape[1])
        narrow = torch.bmm(downs, input.unsqueeze(2)).view(len(choices), 1, -1)
        out.unsqueeze(1).baddbmm_(narrow, up.index_select(0, choices))
    return out if bias is None else out.add_(bias.index_select(0, choices))


def multiply(
    input: Tensor, stack: Stack, routes: Routes, *, spreads: bool = False, collects: bool = False
) -> Tensor:
    """Each row through its expert, with `spread` before it or `collect` after it.

    As one step, the k copies of a token or of its gradient are never made.
    """
    weight, _, bias, down, up = stack
    kernels, thin = kernels_for(input), None
    rows = input, routes.tokens if spreads else None
    if down is not None and up is not None:
        with torch.no_grad():
            thin = kernels.narrow(*rows, down, routes.ends), up
    out = _apply((stack, routes, spreads, collects, thin and thin[0]), input, bias, down, up)
    with torch.no_grad():  # See [Note: saving before computing].
        result = out.new_empty(len(routes.order), out.shape[1]) if collects else out.detach()
        packed = weight._rows, weight._format, stack.transposed
        kernels.product(*rows, *packed, routes.ends, thin, bias, result)
        if collects:
            out.detach().copy_(kernels.collect(result, routes.places))
    return out


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, input: Tensor, bias: Any, down: Any, up: Any) -> Tensor:
        stack, routes, ctx.spreads, ctx.collects, narrow = call
        # Not as a saved tensor, which a trainer's activation offloading would copy. FSDP2 refills
        # the same object before backward.
        ctx.stack = Stack(stack.weight, stack.inputs_first)
        adapter = () if down is None else (input, narrow, down, up)
        ctx.save_for_backward(routes.tokens, routes.places, routes.ends, *adapter)
        return input.new_empty(len(routes.places if ctx.collects else routes.order), stack.sizes[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, needs_input, needs_bias, needs_down, needs_up = ctx.needs_input_grad
        tokens, places, ends, *adapter = ctx.saved_tensors
        kernels, stack = kernels_for(grad), ctx.stack
        grads = grad.contiguous(), tokens if ctx.collects else None
        grad_input = grad_bias = grad_down = grad_up = thin = None
        with autocast_off(grad.device.type):
            if adapter:
                input, narrow, down, up = adapter
                thin = kernels.narrow(*grads, up, ends), down
                if needs_up:
                    grad_up = kernels.outer(narrow, *grads, ends)
                if needs_down:
                    grad_down = kernels.outer(thin[0], input, tokens if ctx.spreads else None, ends)
            if needs_bias:
                grad_bias = kernels.outer(grad.new_ones(len(tokens), 1), *grads, ends).squeeze(1)
            if needs_input:
                grad_input = grad.new_empty(len(tokens), stack.sizes[0])
                packed = stack.weight._rows, stack.weight._format, not stack.transposed
                kernels.product(*grads, *packed, ends, thin, None, grad_input)
                if ctx.spreads:
                    grad_input = kernels.collect(grad_input, places)
        return None, grad_input, grad_bias, grad_down, grad_up


_apply = torch_internals.direct_apply(_Multiply)
