"""An RMS norm with a frozen weight."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.kernels.triton.launch import Kernel, aligned


@triton.jit(do_not_specialize=["unused"])
def norm_kernel(
    input,
    weight,
    grad,
    out,
    unused,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    OFFSET: tl.constexpr,
    BACKWARD: tl.constexpr,
    TILE: tl.constexpr,
):
    column = tl.arange(0, TILE)
    live, at = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    raw = tl.load(input + at, live, 0.0).to(tl.float32)
    result = tl.load(grad + at, live, 0.0).to(tl.float32) if BACKWARD else raw
    result *= tl.load(weight + column, live, 0.0).to(tl.float32) + OFFSET
    inverse = tl.rsqrt(tl.sum(raw * raw) / WIDTH + EPSILON)
    if BACKWARD:
        result -= raw * (tl.sum(result * raw) / WIDTH * inverse * inverse)
    tl.store(out + at, result * inverse, live)


@functools.cache
def plan(width: int, settings: Any, backward: bool, device: torch.device, *_: Any) -> Kernel:
    tile = triton.next_power_of_2(width)
    constants = {"WIDTH": width, "EPSILON": settings[0], "OFFSET": settings[1]}
    constants |= {"BACKWARD": backward, "TILE": tile}
    return Kernel(norm_kernel, device, constants, num_warps=min(max(tile // 512, 1), 16))


def norm_backward(input: Tensor, weight: Tensor, settings: Any, grad: Tensor | None) -> Tensor:
    """With no `grad`, this is the forward."""
    out, width = input.new_empty(input.shape), input.shape[-1]
    kernel = plan(width, settings, grad is not None, input.device, input.dtype, weight.dtype)
    tensors = (aligned(input), aligned(weight), out if grad is None else aligned(grad), out)
    kernel.launch((input.numel() // width, 1, 1), tensors, 0)
    return out


def norm_forward(input: Tensor, weight: Tensor, settings: Any) -> Tensor:
    return norm_backward(input, weight, settings, None)
