"""An RMS norm with a frozen weight."""

from __future__ import annotations

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from shardq.kernels.triton.launch import Kernel, aligned


@triton.jit(do_not_specialize=["unused"])
def norm_kernel(
    input,
    weight,
    grad,
    addend,
    total,
    out,
    unused,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    OFFSET: tl.constexpr,
    BACKWARD: tl.constexpr,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
):
    """Forward adds `addend` to the input and writes the `total`; backward, to the result."""
    column = tl.arange(0, TILE)
    live, at = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    raw = tl.load(input + at, live, 0.0)
    extra = tl.load(addend + at, live, 0.0).to(tl.float32) if ADD else 0.0
    if ADD and not BACKWARD:
        raw = (raw.to(tl.float32) + extra).to(raw.dtype)
        tl.store(total + at, raw, live)
    values = raw.to(tl.float32)
    result = tl.load(grad + at, live, 0.0).to(tl.float32) if BACKWARD else values
    result *= tl.load(weight + column, live, 0.0).to(tl.float32) + OFFSET
    inverse = tl.rsqrt(tl.sum(values * values) / WIDTH + EPSILON)
    if BACKWARD:
        result -= values * (tl.sum(result * values) / WIDTH * inverse * inverse)
    tl.store(out + at, result * inverse + (extra if BACKWARD else 0.0), live)


@functools.cache
def plan(width: int, settings: Any, backward: bool, add: bool, device: Any, *_: Any) -> Kernel:
    """The last arguments are the dtypes."""
    tile = triton.next_power_of_2(width)
    constants = {"WIDTH": width, "EPSILON": settings[0], "OFFSET": settings[1]}
    constants |= {"BACKWARD": backward, "ADD": add, "TILE": tile}
    return Kernel(norm_kernel, device, constants, num_warps=min(max(tile // 512, 1), 16))


def _launch(input: Tensor, weight: Tensor, settings: Any, *optional: Tensor | None) -> Tensor:
    """`optional` are the gradient, the addend and the total."""
    out, width = input.new_empty(input.shape), input.shape[-1]
    modes = (optional[0] is not None, optional[1] is not None)
    kernel = plan(width, settings, *modes, input.device, input.dtype, weight.dtype)
    tensors = (out if tensor is None else aligned(tensor) for tensor in (input, weight, *optional))
    kernel.launch((input.numel() // width, 1, 1), (*tensors, out), 0)
    return out


def norm_forward(
    input: Tensor, weight: Tensor, settings: Any, addend: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total = None if addend is None else input.new_empty(input.shape)
    return _launch(input, weight, settings, None, addend, total), input if total is None else total


def norm_backward(
    input: Tensor, weight: Tensor, settings: Any, grad: Tensor, addend: Tensor | None = None
) -> Tensor:
    return _launch(input, weight, settings, grad, addend, None)
