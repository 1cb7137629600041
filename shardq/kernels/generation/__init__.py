"""The kernels of generation. `reference` defines them, and Triton has twins of them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from shardq._compat.torch_internals import operators_are_watched
from shardq.kernels import grouped, step
from shardq.kernels.generation import reference
from shardq.kernels.twins import Function, twins_of


def kernels_for(tensor: Tensor) -> Any:
    """A namespace with the functions of `reference`, for tensors of this device and dtype."""
    return reference if operators_are_watched() else _kernels(tensor.device, tensor.dtype)


@functools.cache
def _kernels(device: torch.device, dtype: torch.dtype) -> Any:
    if not step.has_triton(device, dtype):
        return reference
    return twins_of(reference, "shardq.kernels.triton.generation", agrees)


def agrees(fast: Function, slow: Function, args: tuple[Any, ...]) -> bool:
    check = {"attention": _attention_agrees, "delta_rule": _recurrence_agrees}.get(slow.__name__)
    return check(fast, slow, *args) if check else grouped.agrees(fast, slow, args)


def _attention_agrees(fast: Function, slow: Function, *args: Any) -> bool:
    """On two sequences: the reference copies their keys, and the cache has taken the memory."""
    query, keys, values, table, slots, starts, positions, *rest = args
    end = int(starts[:3][-1])
    some = query[:end], keys, values, table, slots[:2], starts[:3], positions[:end], *rest
    return grouped.agrees(lambda: fast(*args)[:end], lambda: slow(*some), ())


def _recurrence_agrees(fast: Function, slow: Function, *args: Any) -> bool:
    """On copies of two sequences' states: it writes them, and fillers share one."""
    *inputs, states, slots, starts = args
    slots, starts = slots[:2], starts[:3]
    inputs = [tensor[: int(starts[-1])] for tensor in inputs]
    places = torch.arange(len(slots), dtype=slots.dtype, device=slots.device)
    kernel, expected = (
        lambda run=run: run(*inputs, states[slots], places, starts) for run in (fast, slow)
    )
    return grouped.agrees(kernel, expected, ())
