"""The norm of gradients that are spread over the ranks in different ways."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import get_total_norm

from shardq import _world
from shardq._compat.torch_internals import local_part


def squares_here(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """This rank's share of the tensors' sum of squares. The shares of all ranks add up to it.

    A plain tensor is taken to be the same on every rank. What several ranks hold counts once.
    """
    by_holders: defaultdict[float, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if (shard := local_part(tensor)).numel():
            by_holders[_world.size() / _pieces(tensor)].append(shard)
    total = torch.zeros((), device=device)
    for holders, shards in by_holders.items():
        total += get_total_norm(shards).to(total).square() / holders
    return total


def _pieces(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(
            f"A tensor with placements {tensor.placements} is not yet summed over its ranks, so "
            "its parts have no norm. Redistribute it first."
        )
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
