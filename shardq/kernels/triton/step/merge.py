"""Decoding a weight and adding its adapter in the same pass."""

from __future__ import annotations

import functools
import struct
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.format import RowFormat, ceil_div
from shardq.kernels.triton.launch import Kernel, aligned, device_tables, layout_constants
from shardq.kernels.triton.step.tile import decode_tile

# Rows, columns and warps of a program; tuned on an H100.
TILE = (64, 64, 4)


@triton.jit(do_not_specialize=["scale_bits"])
def merge_kernel(
    packed,
    values,
    down,
    up,
    out,
    scale_bits,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    RANK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    columns: tl.constexpr = LAYOUT[0]
    dtype: tl.constexpr = out.dtype.element_ty
    first_row, first_column = tl.program_id(1) * HEIGHT, tl.program_id(0) * WIDTH
    weight = decode_tile(packed, values, first_row, first_column, LAYOUT, ROWS, HEIGHT, WIDTH, 8)
    if RANK:
        rows = first_row + tl.arange(0, HEIGHT)[:, None]
        across = first_column + tl.arange(0, WIDTH)[None, :]
        update = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for first in range(0, RANK, 16):
            wide, tall = first + tl.arange(0, 16)[None, :], first + tl.arange(0, 16)[:, None]
            left = tl.load(up + rows * RANK + wide, (rows < ROWS) & (wide < RANK), 0.0)
            right = tl.load(down + tall * columns + across, (tall < RANK) & (across < columns), 0.0)
            update = tl.dot(left.to(dtype), right.to(dtype), update)
        # In 16 bits, since it passes through shared memory on its way to the weight's layout.
        update = tl.reshape(update.to(dtype), (HEIGHT * WIDTH // 8, 8))
        weight += update.to(tl.float32) * scale_bits.to(tl.float32, bitcast=True)

    index = tl.arange(0, HEIGHT * WIDTH // 8)[:, None]
    row = first_row + index // (WIDTH // 8)
    column = first_column + index % (WIDTH // 8) * 8 + tl.arange(0, 8)[None, :]
    live = ((ROWS % HEIGHT == 0) | (row < ROWS)) & ((columns % WIDTH == 0) | (column < columns))
    tl.store(out + row.to(tl.int64) * columns + column, weight.to(dtype), live)


@functools.cache
def plan(fmt: RowFormat, rows: int, rank: int, device: torch.device, *dtypes: Any) -> Any:
    height, width, warps = TILE
    layout = tuple(layout_constants(fmt).values())
    constants = {"LAYOUT": layout, "ROWS": rows, "RANK": rank, "HEIGHT": height, "WIDTH": width}
    kernel = Kernel(merge_kernel, device, constants, num_warps=warps)
    grid = (ceil_div(fmt.columns, width), ceil_div(rows, height), 1)
    return kernel, grid, device_tables(device, fmt.table).values


def decode_merged(
    packed: Tensor,
    fmt: RowFormat,
    down: Tensor | None,
    up: Tensor | None,
    scale: float,
    out: Tensor,
) -> None:
    if out.data_ptr() % 16:  # Behind a weight of an odd size.
        apart = torch.empty_like(out)
        decode_merged(packed, fmt, down, up, scale, apart)
        out.copy_(apart)
        return
    if down is None or up is None:
        rank, down, up = 0, out, out  # Never read.
    else:
        rank, down, up = down.shape[0], aligned(down), aligned(up)
    dtypes = (down.dtype, up.dtype, out.dtype)
    kernel, grid, values = plan(fmt, packed.shape[0], rank, out.device, *dtypes)
    # As bits, so that a new scale needs no new compilation.
    (scale_bits,) = struct.unpack("i", struct.pack("f", scale))
    kernel.launch(grid, (aligned(packed), values, down, up, out), scale_bits)
