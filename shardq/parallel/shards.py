"""The part of a tensor that this rank holds, and the whole of it."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from shardq import _world
from shardq._compat.torch_internals import is_strided, local_part


def local(tensor: torch.Tensor) -> torch.Tensor:
    return local_part(tensor.detach())


def first_index(tensor: torch.Tensor) -> int:
    """Where this rank's part starts along dimension 0."""
    if not isinstance(tensor, DTensor):
        return 0
    start, stop = 0, tensor.shape[0]
    mesh = tensor.device_mesh
    # FSDP2 cuts what expert or tensor parallelism has left, though its mesh dimension is earlier.
    for dim, placement in sorted(enumerate(tensor.placements), key=lambda p: is_strided(p[1])):
        if placement.is_replicate():
            continue
        if not (type(placement) is Shard or is_strided(placement)) or placement.dim != 0:  # type: ignore[attr-defined]
            raise NotImplementedError(
                f"Only weights sharded by rows can be loaded in place, not {tensor.placements}. "
                "Load the model first, then apply tensor parallelism."
            )
        step = -(-(stop - start) // mesh.size(dim))
        start = min(start + step * mesh.get_local_rank(dim), stop)
        stop = min(start + step, stop)
    return start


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
