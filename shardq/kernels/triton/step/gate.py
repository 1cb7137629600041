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
    shares,
    grad_shares,
    unused,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    BACKWARD: tl.constexpr,
    WEIGHTED: tl.constexpr,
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
    share = tl.load(shares + token).to(tl.float32) if WEIGHTED else 1.0
    if BACKWARD:
        passed = tl.load(grad + one, live).to(tl.float32) * opening
        if WEIGHTED:  # A sum for each tile.
            tl.store(grad_shares + tl.program_id(0), tl.sum(tl.where(live, passed * gate * up, 0)))
            passed *= share
        tl.store(out + both, passed * up * (1 + gate * slope * (1 - opening)), live)
        tl.store(out + both + WIDTH, passed * gate, live)
    else:
        tl.store(out + one, gate * opening * up * share, live)


@functools.cache
def plan(
    width: int, activation: str, backward: bool, shares: Any, dtype: Any, device: torch.device
) -> Kernel:
    """`shares` is their dtype, or None."""
    tile = min(_TILE, max(256, triton.next_power_of_2(width)))
    constants = {"WIDTH": width, "GELU": activation != "silu", "BACKWARD": backward}
    constants |= {"WEIGHTED": shares is not None, "TILE": tile}
    return Kernel(gate_kernel, device, constants, num_warps=tile // 256)


def _launch(
    joined: Tensor, grad: Tensor | None, out: Tensor, activation: str, *weighted: Tensor
) -> Tensor:
    """`weighted` holds the shares, and the room for their gradient."""
    width, shares = joined.shape[-1] // 2, weighted[0].dtype if weighted else None
    kernel = plan(width, activation, grad is not None, shares, joined.dtype, joined.device)
    grid = (joined.numel() // (2 * width) * ceil_div(width, _TILE), 1, 1)
    if not out.numel():  # A rank's experts may get no token.
        return out
    tensors = (aligned(joined), out if grad is None else aligned(grad), out)
    kernel.launch(grid, (*tensors, *(weighted or (out, out))), 0)
    return out


def gate_forward(joined: Tensor, activation: str) -> Tensor:
    out = joined.new_empty(*joined.shape[:-1], joined.shape[-1] // 2)
    return _launch(joined, None, out, activation)


def gate_backward(joined: Tensor, grad: Tensor, activation: str) -> Tensor:
    return _launch(joined, grad, joined.new_empty(joined.shape), activation)


def weighted_gate_forward(joined: Tensor, shares: Tensor, activation: str) -> Tensor:
    out = joined.new_empty(len(joined), joined.shape[1] // 2)
    return _launch(joined, None, out, activation, aligned(shares), out)


def weighted_gate_backward(
    joined: Tensor, shares: Tensor, grad: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    sums = grad.new_empty(len(grad), ceil_div(grad.shape[1], _TILE), dtype=torch.float32)
    out = _launch(joined, grad, joined.new_empty(joined.shape), activation, aligned(shares), sums)
    return out, sums.sum(1, keepdim=True).to(shares.dtype)
