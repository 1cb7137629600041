"""Sorting tokens by expert, and summing what comes back."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardq._compat import torch_internals
from shardq.kernels.grouped import kernels_for


class Routes(NamedTuple):
    """A *pair* is a token with one of its choices. Sorted by choice, the pairs are *rows*.

    Backward gets routes as saved tensors. A recomputed block may route a near tie another way,
    and its rows must then not be read in the first order.
    """

    order: Tensor  # For each row, its pair's index among the flattened choices.
    tokens: Tensor  # For each row, its token.
    choices: Tensor  # For each row, its choice.
    places: Tensor  # For each token and choice, its row. A dropped pair's is past the last.
    ends: Tensor  # For each expert, where its rows end.


def routes_for(choices: Tensor, experts: int, pairs: int | None = None) -> Routes:
    """Sort `choices`, of shape (tokens, k), and keep the first `pairs` rows."""
    # A GPU sorts a byte at a time. A choice beyond the experts only has to stay beyond them.
    narrow = torch.int16 if experts < 1 << 15 else torch.int32
    flat = choices.flatten().clamp(max=experts).to(narrow)
    ordered, order = flat.sort(stable=True)
    numbers = torch.arange(max(len(flat), experts), device=flat.device)
    places = torch.empty_like(order).scatter_(0, order, numbers[: len(flat)])
    ends = torch.searchsorted(ordered, numbers[:experts].to(narrow), right=True, out_int32=True)
    order, ordered = order[:pairs], ordered[:pairs]
    return Routes(order, order // choices.shape[1], ordered, places.view(choices.shape), ends)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, routes: Routes) -> Tensor:
        ctx.save_for_backward(*routes)
        return tokens.index_select(0, routes.tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return collect(grad, Routes(*ctx.saved_tensors)), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, routes: Routes) -> Tensor:
        ctx.save_for_backward(*routes)
        return kernels_for(rows).collect(rows, routes.places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return spread(grad, Routes(*ctx.saved_tensors)), None


# `spread(tokens, routes)` copies each token to its rows, and `collect(rows, routes)` sums each
# token's rows. Each is the other's backward, and neither needs atomics, so runs repeat exactly.
spread = torch_internals.direct_apply(_Spread)
collect = torch_internals.direct_apply(_Collect)
