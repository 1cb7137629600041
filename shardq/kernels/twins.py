"""Running a Triton kernel in place of its torch reference, for as long as it can be trusted."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import torch

Function = Callable[..., Any]
# Takes a kernel, its reference and their arguments. Leaves the arguments as they were.
Agrees = Callable[[Function, Function, tuple[Any, ...]], bool]


def give_way(error: Exception, remark: str) -> None:
    """Warn that torch takes the place of a kernel. With SHARDQ_KERNELS=triton, raise instead."""
    if os.environ.get("SHARDQ_KERNELS") == "triton":
        raise RuntimeError(f"SHARDQ_KERNELS=triton forbids this fallback: {remark}") from error
    warnings.warn(remark, stacklevel=2)


def twins_of(slow: Any, package: str, agrees: Agrees | None = None) -> Any:
    """The functions of a package of Triton kernels, with those of `slow` to fall back on.

    With `agrees`, each kernel is compared with its reference on the first call of every kind.
    """
    fast, kernels = importlib.import_module(package), SimpleNamespace()
    for name in fast.__all__:
        kernel, reference = getattr(fast, name), getattr(slow, name)
        kernel = _compared(kernel, reference, agrees) if agrees else kernel
        setattr(kernels, name, _giving_way(kernels, name, kernel, reference))
    return kernels


def _giving_way(kernels: Any, name: str, fast: Function, slow: Function) -> Function:
    """`fast`, until it fails on this card; from then on `slow`."""

    def call(*args: Any) -> Any:
        try:
            return fast(*args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # noqa: BLE001 (compilers raise many kinds)
            result = slow(*args)  # A fault of the caller's is raised here.
            give_way(
                error,
                f"The Triton kernel {name} failed ({str(error).strip()[-200:]}). "
                "Plain torch takes its place, which is slower.",
            )
            setattr(kernels, name, slow)
            return result

    return call


def _compared(fast: Function, slow: Function, agrees: Agrees) -> Function:
    trusted: set[Hashable] = set()

    def call(*args: Any) -> Any:
        kind = _kind(args)
        # A comparison waits for the device, which a CUDA graph cannot hold.
        if kind not in trusted and not (
            args[0].is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            if not agrees(fast, slow, args):
                raise RuntimeError("its result is not the reference's")
            trusted.add(kind)
        return fast(*args)

    return call


def _kind(value: Any) -> Hashable:
    """All that picks a kernel's code. Counts of tokens vary, so only their magnitude counts."""
    if isinstance(value, torch.Tensor):
        return len(value).bit_length(), value.shape[1:]
    return tuple(map(_kind, value)) if type(value) is tuple else value
