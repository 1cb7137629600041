"""Context parallelism's mesh, and the all-to-alls between a split by tokens and one by heads.

[Note: no factor for the split] Each exchange's backward is its exact adjoint: what went to several
ranks comes back as their sum. So the ranks' gradients add up to what they would if each had run the
whole batch, and the usual mean over all ranks is right, whatever loss follows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardq.format import ceil_div
from shardq.parallel.tokens import Travel


def check_sizes(ranks: int, degree: int, expert_parallel: int = 1) -> None:
    """Whether a job of so many `ranks` can have this `degree`."""
    if type(degree) is not int or degree < 1 or ranks % degree:
        divisors = ", ".join(str(n) for n in range(1, ranks + 1) if ranks % n == 0)
        raise ValueError(
            f"context_parallel is {degree!r}, but must divide the job's {ranks} rank(s). "
            f"Use one of: {divisors}."
        )
    # Otherwise the two kinds of group would cut across each other, which is untested.
    if degree % expert_parallel and expert_parallel % degree:
        raise ValueError(
            f"context_parallel is {degree} and expert_parallel is {expert_parallel}. "
            "Make one of them a multiple of the other."
        )


def mesh_for(mesh: DeviceMesh, degree: int) -> DeviceMesh:
    """The ranks of `mesh` as ("data", "context"). Neighbours have the fastest links."""
    ranks = dist.get_world_size()
    if mesh.mesh.flatten().tolist() != list(range(ranks)):
        raise ValueError(
            f"context_parallel={degree} needs a mesh that holds every rank of the job in order, "
            f"not {mesh}. Leave mesh out, or leave context_parallel out."
        )
    shape = ranks // degree, degree
    return init_device_mesh(mesh.device_type, shape, mesh_dim_names=("data", "context"))


def even_ranges(count: int, parts: int) -> list[range]:
    """They differ in length by one at most."""
    return [range(*ends) for ends in pairwise(ceil_div(i * count, parts) for i in range(parts + 1))]


class TokenSplit:
    """Consecutive tokens for each rank of `group`. Its methods are collectives, with a backward."""

    def __init__(self, group: Any, counts: Sequence[int]) -> None:
        self.group, self.counts, self.rank = group, list(counts), group.rank()
        self.own = slice(*list(accumulate(counts, initial=0))[self.rank : self.rank + 2])

    def to_heads(self, tensor: Tensor, heads: Sequence[range]) -> Tensor:
        """From (own tokens, all heads, ...) to (all tokens, own heads, ...).

        `heads` are each rank's. They may overlap, or be empty.
        """
        back = partial(self._to_tokens, heads=heads)
        return Travel.apply(tensor, partial(self._to_heads, heads=heads), back)

    def to_tokens(self, tensor: Tensor, heads: Sequence[range]) -> Tensor:
        """The way back, on which heads that several ranks hold are summed."""
        back = partial(self._to_heads, heads=heads)
        return Travel.apply(tensor, partial(self._to_tokens, heads=heads), back)

    def gather(self, tensor: Tensor) -> Tensor:
        """From (own tokens, ...) to (all tokens, ...)."""
        return self.to_heads(tensor.unsqueeze(1), [range(1)] * len(self.counts)).squeeze(1)

    def shared(self, tensor: Tensor) -> Tensor:
        """A tensor that all the ranks hold alike. Each gets the mean of their gradients for it."""
        return Travel.apply(tensor, Tensor.detach, self._mean)

    def _mean(self, tensor: Tensor) -> Tensor:
        mean = (tensor / len(self.counts)).contiguous()
        dist.all_reduce(mean, group=self.group)
        return mean

    def _sizes(self, tensor: Tensor, heads: Sequence[range]) -> tuple[list[int], list[int]]:
        """For each rank: the values of our tokens in its heads, and of its tokens in our heads."""
        size = math.prod(tensor.shape[2:])
        return (
            [self.counts[self.rank] * len(theirs) * size for theirs in heads],
            [count * len(heads[self.rank]) * size for count in self.counts],
        )

    def _to_heads(self, tensor: Tensor, heads: Sequence[range]) -> Tensor:
        sent, received = self._sizes(tensor, heads)
        outgoing = tensor.new_empty(sum(sent))
        for piece, theirs in zip(outgoing.split(sent), heads, strict=True):
            source = tensor[:, theirs.start : theirs.stop]
            piece.view(source.shape).copy_(source)
        result = tensor.new_empty(sum(self.counts), len(heads[self.rank]), *tensor.shape[2:])
        dist.all_to_all_single(result.view(-1), outgoing, received, sent, self.group)
        return result

    def _to_tokens(self, tensor: Tensor, heads: Sequence[range]) -> Tensor:
        received, sent = self._sizes(tensor, heads)
        incoming = tensor.new_empty(sum(received))
        dist.all_to_all_single(incoming, tensor.contiguous().view(-1), received, sent, self.group)
        count = max(theirs.stop for theirs in heads)
        result = tensor.new_zeros(self.counts[self.rank], count, *tensor.shape[2:])
        for piece, theirs in zip(incoming.split(received), heads, strict=True):
            target = result[:, theirs.start : theirs.stop]
            target += piece.view(target.shape)
        return result
