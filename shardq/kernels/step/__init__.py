"""The kernels of a training step. `reference` defines them; Triton has twins of the same names."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from shardq._compat.torch_internals import operators_are_watched
from shardq.kernels import ops
from shardq.kernels.step import reference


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


def twins_of(slow: Any, package: str) -> Any:
    """The functions of a package of Triton kernels, with those of `slow` to fall back on."""
    fast, kernels = importlib.import_module(package), SimpleNamespace()
    for name in fast.__all__:
        setattr(kernels, name, _giving_way(kernels, name, getattr(fast, name), getattr(slow, name)))
    return kernels


def _giving_way(
    kernels: Any, name: str, fast: Callable[..., Any], slow: Callable[..., Any]
) -> Callable[..., Any]:
    """`fast`, until it fails to build for this card; from then on `slow`."""

    def call(*args: Any) -> Any:
        try:
            return fast(*args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # noqa: BLE001 (compilers raise many kinds)
            result = slow(*args)  # A fault of the caller's is raised here.
            setattr(kernels, name, slow)
            warnings.warn(
                f"The Triton kernel {name} failed ({str(error).strip()[-200:]}). "
                "Plain torch takes its place, which is slower.",
                stacklevel=1,
            )
            return result

    return call
