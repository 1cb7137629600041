"""The kernels of a training step. `reference` defines them; Triton has twins of the same names."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from shardq._compat.torch_internals import operators_are_watched
from shardq.kernels import ops
from shardq.kernels.step import reference
from shardq.kernels.twins import twins_of


def kernels_for(tensor: Tensor) -> Any:
    """A namespace with the functions of `reference`, for tensors of this device and dtype."""
    if type(tensor) is not Tensor or operators_are_watched():
        return reference
    return _kernels(tensor.device, tensor.dtype)


def has_triton(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        dtype in (torch.bfloat16, torch.float16)
        and ops.backend(device) == "triton"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


@functools.cache
def _kernels(device: torch.device, dtype: torch.dtype) -> Any:
    if not has_triton(device, dtype):
        return reference
    return twins_of(reference, "shardq.kernels.triton.step")
