"""The part of a tensor that this rank holds, and the whole of it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from shardq import _world
from shardq._compat.torch_internals import is_strided, local_part
from shardq.format import ceil_div


def local(tensor: torch.Tensor) -> torch.Tensor:
    return local_part(tensor.detach())


def offsets(tensor: torch.Tensor) -> tuple[int, ...]:
    """Where this rank's part starts along each dimension."""
    if not isinstance(tensor, DTensor):
        return (0,) * tensor.dim()
    spans, mesh = [range(length) for length in tensor.shape], tensor.device_mesh
    placement: Any
    # FSDP2 cuts what expert or tensor parallelism has left, though its mesh dimension is earlier.
    for axis, placement in sorted(enumerate(tensor.placements), key=lambda p: is_strided(p[1])):
        if placement.is_replicate():
            continue
        if not (type(placement) is Shard or is_strided(placement)):
            raise NotImplementedError(
                "Only sharded or replicated weights can be loaded in place, not "
                f"{tensor.placements}. Load the model first, then distribute it."
            )
        span = spans[placement.dim]
        step = ceil_div(len(span), mesh.size(axis))
        spans[placement.dim] = span[step * mesh.get_local_rank(axis) :][:step]
    return tuple(span.start for span in spans)


def first_index(tensor: torch.Tensor) -> int:
    """Where this rank's part starts along dimension 0."""
    return offsets(tensor)[0] if tensor.dim() else 0


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All of `tensor`, still packed if it was. A collective when it is sharded."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        # Offloaded shards are on the CPU, where the mesh may have no backend.
        return tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    return tensor


def compute_device(tensor: torch.Tensor) -> torch.device:
    """Where `tensor` is used, which is not where an offloaded shard lies."""
    if isinstance(tensor, DTensor):
        return torch.device(tensor.device_mesh.device_type)
    return tensor.device


def reshard(model: nn.Module) -> bool:
    """Put the shards back where a forward left gathered copies; return whether there are any."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def together(sharded: bool) -> AbstractContextManager[None]:
    """Share errors between ranks, unless the model is this process's own."""
    return _world.together() if sharded else nullcontext()
