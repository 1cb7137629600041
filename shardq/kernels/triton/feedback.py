"""`feedback.round_tile` in one launch. Outputs are independent, so each warp takes a few."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.kernels.triton.launch import Kernel, aligned

__all__ = ["round_tile"]

_OUTPUTS_A_WARP = 32


@triton.jit(do_not_specialize=["count"])
def round_tile_kernel(
    wanted,
    errors,
    scales,
    carry,
    codes,
    values,
    midpoints,
    count,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    inputs, outputs = tl.arange(0, TILE), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    live, levels = outputs < OUTPUTS, tl.arange(0, 16)
    edges = tl.load(midpoints + levels, levels < 15, float("inf"))
    places = inputs[:, None] * OUTPUTS + outputs[None, :]
    pending = tl.load(wanted + places, (inputs < count)[:, None] & live[None, :], 0.0)
    for turn in range(TILE):
        # Broadcast first: Triton 3.9's interpreter turns a broadcast comparison into integers.
        at, here = turn * OUTPUTS + outputs, live & (turn < tl.broadcast_to(count, (WIDTH,)))
        want = tl.sum(tl.where(inputs[:, None] == turn, pending, 0.0), 0)
        scale = tl.load(scales + at, here, 0.0)
        relative = tl.div_rn(want, tl.where(scale == 0, float("inf"), scale))
        code = tl.sum((relative[None, :] > edges[:, None]).to(tl.int32), 0)
        error = tl.load(errors + at, here, 0.0) - tl.load(values + code) * scale
        tl.debug_barrier()  # Several threads may read the weight that one of them replaces.
        tl.store(errors + at, error, here)
        tl.store(codes + at, code.to(tl.uint8), here)
        shares = tl.load(carry + turn * count + inputs, (inputs > turn) & (inputs < count), 0.0)
        pending += shares[:, None] * error[None, :]


@functools.cache
def plan(outputs: int, tile: int, device: torch.device) -> Kernel:
    constants = {"OUTPUTS": outputs, "TILE": tile, "WIDTH": _OUTPUTS_A_WARP}
    return Kernel(round_tile_kernel, device, constants, num_warps=1, num_stages=1)


def round_tile(
    wanted: Tensor,
    errors: Tensor,
    scales: Tensor,
    carry: Tensor,
    codes: Tensor,
    levels: tuple[Tensor, Tensor],
) -> None:
    count, outputs = wanted.shape
    kernel = plan(outputs, max(triton.next_power_of_2(count), 16), wanted.device)
    tensors = (wanted, errors, scales, aligned(carry), codes, *levels)
    kernel.launch((triton.cdiv(outputs, _OUTPUTS_A_WARP), 1, 1), tensors, count)
