"""The elementwise middle of a gated feed-forward layer."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.format import ceil_div
from shardq.kernels.triton.launch import Kernel, aligned

_TILE = 2048


@triton.jit(do_not_specialize=["unused"])
def gate_kernel(
    joined,
    grad,
    out,
    unused,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    BACKWARD: tl.constexpr,
    TILE: tl.constexpr,
):
    tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    live, both, one = column < WIDTH, token * 2 * WIDTH + column, token * WIDTH + column
    gate = tl.load(joined + both, live).to(tl.float32)
    up = tl.load(joined + both + WIDTH, live).to(tl.float32)
    # Both activations are `gate * sigmoid(inner)`.
    inner, slope = gate, 1.0
    if GELU:
        inner = 1.5957691216057308 * gate * (1 + 0.044715 * gate * gate)
        slope = 1.5957691216057308 * (1 + 3 * 0.044715 * gate * gate)
    opening = tl.sigmoid(inner)
    if BACKWARD:
        passed = tl.load(grad + one, live).to(tl.float32) * opening
        tl.store(out + both, passed * up * (1 + gate * slope * (1 - opening)), live)
        tl.store(out + both + WIDTH, passed * gate, live)
    else:
        tl.store(out + one, gate * opening * up, live)


@functools.cache
def plan(width: int, activation: str, backward: bool, dtype: Any, device: torch.device) -> Kernel:
    constants = {"WIDTH": width, "GELU": activation != "silu", "BACKWARD": backward, "TILE": _TILE}
    return Kernel(gate_kernel, device, constants, num_warps=8)


def _launch(joined: Tensor, grad: Tensor | None, out: Tensor, activation: str) -> Tensor:
    width = joined.shape[-1] // 2
    kernel = plan(width, activation, grad is not None, joined.dtype, joined.device)
    grid = (joined.numel() // (2 * width) * ceil_div(width, _TILE), 1, 1)
    kernel.launch(grid, (aligned(joined), out if grad is None else aligned(grad), out), 0)
    return out


def gate_forward(joined: Tensor, activation: str) -> Tensor:
    out = joined.new_empty(*joined.shape[:-1], joined.shape[-1] // 2)
    return _launch(joined, None, out, activation)


def gate_backward(joined: Tensor, grad: Tensor, activation: str) -> Tensor:
    return _launch(joined, grad, joined.new_empty(joined.shape), activation)
