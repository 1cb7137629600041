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
    CLAMP: tl.constexpr,
    BACKWARD: tl.constexpr,
    WEIGHTED: tl.constexpr,
    TILE: tl.constexpr,
):
    """CLAMP is a `ClampedSwiglu`'s two numbers, or None."""
    tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    token = (tl.program_id(0) // tiles).to(tl.int64)
    column = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    live, both, one = column < WIDTH, token * 2 * WIDTH + column, token * WIDTH + column
    if CLAMP is not None:
        both = token * 2 * WIDTH + tl.program_id(0) % tiles * 2 * TILE + tl.arange(0, 2 * TILE)
        pairs_live = tl.program_id(0) % tiles * 2 * TILE + tl.arange(0, 2 * TILE) < 2 * WIDTH
        pairs = tl.load(joined + both, pairs_live).to(tl.float32)
        raw_gate, raw_up = tl.split(tl.reshape(pairs, (TILE, 2)))
        gate = tl.where(raw_gate > CLAMP[1], CLAMP[1], raw_gate)
        up = tl.where(raw_up > CLAMP[1], CLAMP[1], tl.where(raw_up < -CLAMP[1], -CLAMP[1], raw_up))
        up += 1
    else:
        gate = tl.load(joined + both, live).to(tl.float32)
        up = tl.load(joined + both + WIDTH, live).to(tl.float32)
    # Every activation is `gate * sigmoid(inner)`.
    inner, slope = gate, 1.0
    if CLAMP is not None:
        inner, slope = gate * CLAMP[0], CLAMP[0]
    elif GELU:
        inner = 1.5957691216057308 * gate * (1 + 0.044715 * gate * gate)
        slope = 1.5957691216057308 * (1 + 3 * 0.044715 * gate * gate)
    opening = tl.sigmoid(inner)
    share = tl.load(shares + token).to(tl.float32) if WEIGHTED else 1.0
    if BACKWARD:
        passed = tl.load(grad + one, live).to(tl.float32) * opening
        if WEIGHTED:  # A sum for each tile.
            tl.store(grad_shares + tl.program_id(0), tl.sum(tl.where(live, passed * gate * up, 0)))
            passed *= share
        grad_gate, grad_up = passed * up * (1 + gate * slope * (1 - opening)), passed * gate
        if CLAMP is not None:
            grad_gate = tl.where(raw_gate > CLAMP[1], 0.0, grad_gate)
            grad_up = tl.where(tl.abs(raw_up) > CLAMP[1], 0.0, grad_up)
            tl.store(out + both, tl.interleave(grad_gate, grad_up), pairs_live)
        else:
            tl.store(out + both, grad_gate, live)
            tl.store(out + both + WIDTH, grad_up, live)
    else:
        tl.store(out + one, gate * opening * up * share, live)


@functools.cache
def plan(
    width: int, activation: Any, backward: bool, shares: Any, dtype: Any, device: torch.device
) -> Kernel:
    """`shares` is their dtype, or None."""
    tile = min(_TILE, max(256, triton.next_power_of_2(width)))
    clamp = None if isinstance(activation, str) else tuple(map(float, activation))
    constants = {"WIDTH": width, "GELU": activation != "silu", "CLAMP": clamp, "BACKWARD": backward}
    constants |= {"WEIGHTED": shares is not None, "TILE": tile}
    return Kernel(gate_kernel, device, constants, num_warps=tile // 256)


def _launch(
    joined: Tensor, grad: Tensor | None, out: Tensor, activation: Any, *weighted: Tensor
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


def gate_forward(joined: Tensor, activation: Any) -> Tensor:
    out = joined.new_empty(*joined.shape[:-1], joined.shape[-1] // 2)
    return _launch(joined, None, out, activation)


def gate_backward(joined: Tensor, grad: Tensor, activation: Any) -> Tensor:
    return _launch(joined, grad, joined.new_empty(joined.shape), activation)


def weighted_gate_forward(joined: Tensor, shares: Tensor, activation: Any) -> Tensor:
    out = joined.new_empty(len(joined), joined.shape[1] // 2)
    return _launch(joined, None, out, activation, aligned(shares), out)


def weighted_gate_backward(
    joined: Tensor, shares: Tensor, grad: Tensor, activation: Any
) -> tuple[Tensor, Tensor]:
    sums = grad.new_empty(len(grad), ceil_div(grad.shape[1], _TILE), dtype=torch.float32)
    out = _launch(joined, grad, joined.new_empty(joined.shape), activation, aligned(shares), sums)
    return out, sums.sum(1, keepdim=True).to(shares.dtype)
