"""Sending tokens to the ranks that hold their experts, and bringing the results back.

A token goes to a rank once, however many of its experts are there, and that rank returns one sum.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardq.format import ceil_div
from shardq.kernels.grouped import kernels_for
from shardq.parallel.experts import own_experts

# `mix(tokens, choices, weights, pairs)`, where only `pairs` choices name one of the rank's experts.
Mix = Callable[[Tensor, Tensor, Tensor, int], Tensor]


class _Trip(NamedTuple):
    group: Any
    tokens: Tensor  # For each row that is sent, its token.
    places: Tensor  # For each token and rank, its row. Past the last if it does not go there.
    sent: list[int]  # Rows for each rank.
    received: list[int]

    def out(self, tokens: Tensor) -> Tensor:
        return self._exchange(tokens.index_select(0, self.tokens), self.sent, self.received)

    def back(self, rows: Tensor) -> Tensor:
        rows = self._exchange(rows.contiguous(), self.received, self.sent)
        return kernels_for(rows).collect(rows, self.places)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows, received, sent, self.group)
        return arrived


class Travel(torch.autograd.Function):
    """It saves no tensor, so a block that ends with the way back does not repeat it in backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: Any, back: Any) -> Tensor:
        ctx.back = back
        return there(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


def visit(
    mix: Mix, experts: int, group: Any, tokens: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    """Run `tokens` through their `choices` among all the `experts`. A collective."""
    trip, pairs = _plan(choices // ceil_div(experts, group.size()), group)
    # One message for both. Float32 holds an expert's number exactly.
    exact = torch.promote_types(weights.dtype, torch.float32)
    labels = torch.cat([weights.to(exact), choices.to(exact)], 1)
    weights, choices = Travel.apply(labels, trip.out, trip.back).chunk(2, 1)
    tokens = Travel.apply(tokens, trip.out, trip.back)
    own = own_experts(experts, group.size(), group.rank())
    choices = choices.detach().long() - own.start
    results = mix(tokens, choices.masked_fill(choices < 0, experts), weights, pairs)
    return Travel.apply(results, trip.back, trip.out)


def _plan(homes: Tensor, group: Any) -> tuple[_Trip, int]:
    """From the rank of each choice. Also returns how many choices will name this rank."""
    pairs = homes.new_zeros(len(homes), group.size()).scatter_add_(1, homes, torch.ones_like(homes))
    goes = pairs.T > 0
    counts = homes.new_empty(2, group.size(), 2)
    counts[0] = torch.stack([goes.sum(1), pairs.sum(0)], 1)
    dist.all_to_all_single(counts[1], counts[0], group=group)
    # All-to-all takes its sizes on the host, so here the host has to wait.
    (sent, _), (received, arriving) = counts.mT.tolist()
    places = goes.flatten().cumsum(0).view(goes.shape).sub_(1).masked_fill_(~goes, goes.numel())
    trip = _Trip(group, goes.nonzero()[:, 1], places.T.contiguous(), sent, received)
    return trip, sum(arriving)
