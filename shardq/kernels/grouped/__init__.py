"""Products with a stack of experts. `reference` defines them, and Triton has twins of them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from shardq._compat.torch_internals import operators_are_watched
from shardq.kernels import ops, step
from shardq.kernels.grouped import reference
from shardq.kernels.twins import Function, twins_of

# The most of a stack that is decoded at once.
DECODED_BYTES = 256 << 20
# Of the largest value: several times what the order of a 16-bit sum can change.
_TOLERANCE = 0.04


def kernels_for(tensor: Tensor) -> Any:
    """A namespace with the functions of `reference`, for tensors of this device and dtype."""
    if type(tensor) is not Tensor or operators_are_watched():
        return reference
    return _kernels(tensor.device, tensor.dtype)


@functools.cache
def _kernels(device: torch.device, dtype: torch.dtype) -> Any:
    if not step.has_triton(device, dtype):
        return reference
    return twins_of(reference, "shardq.kernels.triton.grouped", agrees)


@torch.no_grad()
def agrees(fast: Function, slow: Function, args: tuple[Any, ...]) -> bool:
    def result(function: Function) -> Tensor:
        if slow is not reference.product:
            return function(*args)
        function(*args[:-1], out := torch.zeros_like(args[-1]))
        return out

    expected = result(slow)
    if not expected.numel():
        return True
    largest = torch.linalg.vector_norm(expected, torch.inf).float()
    error = torch.linalg.vector_norm(expected.sub_(result(fast)), torch.inf)
    limits = torch.finfo(expected.dtype)
    # At the edge of an overflow, only one of the two may be finite.
    return not largest < limits.max / 2 or bool(error <= _TOLERANCE * largest + limits.tiny)


# One opaque operator: a tracer cannot follow group sizes that only the device knows.
@torch.library.custom_op("shardq::grouped_linear", mutates_args=())
def grouped_linear_op(
    input: Tensor,
    stack: Tensor,
    ends: Tensor,
    columns: int,
    block_size: int,
    group: int,
    double_quant: bool,
    table: str,
    transposed: bool,
) -> Tensor:
    fmt = ops.format_of(columns, block_size, group, double_quant, table)
    out = input.new_empty(len(input), columns if transposed else stack.shape[1])
    with torch.autocast(input.device.type, enabled=False):
        kernels_for(input).product(input, None, stack, fmt, transposed, ends, None, None, out)
    return out


@grouped_linear_op.register_fake
def _(
    input: Tensor,
    stack: Tensor,
    ends: Tensor,
    columns: int,
    block_size: int,
    group: int,
    double_quant: bool,
    table: str,
    transposed: bool,
) -> Tensor:
    return input.new_empty(input.shape[0], columns if transposed else stack.shape[1])
