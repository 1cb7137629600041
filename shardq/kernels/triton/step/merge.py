"""Decoding a weight and adding its adapter in the same pass.

[Note: the update stays in registers] A tensor core leaves each thread pairs of values that lie 8
columns and 8 rows apart, while a store wants 8 neighbours. The factors' rows and columns are
permuted so that those scattered values are neighbours in the weight, and none changes threads.
Only the speed depends on the card's layout: any other gives the same result.
"""

from __future__ import annotations

import functools
import struct
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.format import RowFormat, ceil_div
from shardq.kernels.step.reference import DITHER_STEPS
from shardq.kernels.triton.launch import Kernel, aligned, device_tables, layout_constants
from shardq.kernels.triton.ptx import add_dithered
from shardq.kernels.triton.step.tile import decode_spans

# Rows, columns and warps of a program; tuned on an H100.
TILE = (64, 64, 4)
_BY_ROW, _BY_SPAN, _BY_COLUMN = map(tl.constexpr, DITHER_STEPS)


@triton.jit
def _update(
    down,
    up,
    first_row,
    first_column,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """A tile of `up @ down`, in the kernel's spans. See [Note: the update stays in registers]."""
    place = tl.arange(0, HEIGHT)[:, None]
    rows = first_row + place // 8 % 2 * (HEIGHT // 2) + place // 16 * 8 + place % 8
    across = first_column + tl.arange(0, WIDTH)[None, :]
    update = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first in range(0, RANK, 16):
        wide, tall = first + tl.arange(0, 16)[None, :], first + tl.arange(0, 16)[:, None]
        right = tl.load(down + tall * COLUMNS + across, (tall < RANK) & (across < COLUMNS), 0.0)
        # The axes are rank, strip, span, pair, and place in the pair.
        right = tl.permute(tl.reshape(right.to(DTYPE), (16, WIDTH // 32, 4, 4, 2)), (0, 1, 3, 2, 4))
        right = tl.reshape(right, (16, WIDTH))
        left = tl.load(up + rows * RANK + wide, (rows < ROWS) & (wide < RANK), 0.0)
        update = tl.dot(left.to(DTYPE), right, update)
    # The axes are warp, half of the tile, row, strip, pair, span, and place in the pair.
    update = tl.reshape(update, (HEIGHT // 16, 2, 8, WIDTH // 32, 4, 4, 2))
    return tl.reshape(tl.permute(update, (3, 1, 0, 2, 5, 4, 6)), (HEIGHT * WIDTH // 8, 8))


@triton.jit
def _dither(row, column, DTYPE: tl.constexpr):
    """What the reference's `dithered` adds, for spans of 8 that start at `row` and `column`."""
    dropped: tl.constexpr = 16 if DTYPE == tl.bfloat16 else 13
    of_span = ((row * _BY_ROW + column // 8 * _BY_SPAN) & 0xFFFF) >> 16 - dropped
    of_column = (tl.arange(0, 8)[None, :] * _BY_COLUMN & 0xFFFF) >> 16 - dropped
    return of_span ^ of_column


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
    # Spans of 8 weights: four across a strip of 32 columns, then down the strip, then the next.
    span = tl.arange(0, HEIGHT * WIDTH // 8)[:, None]
    row = first_row + span // 4 % HEIGHT
    column = first_column + span // (4 * HEIGHT) * 32 + span % 4 * 8
    weight = decode_spans(packed, values, row, column, LAYOUT, ROWS, HEIGHT, WIDTH, 8)
    if RANK:
        update = _update(
            down, up, first_row, first_column, ROWS, columns, RANK, HEIGHT, WIDTH, dtype
        )
        scale = scale_bits.to(tl.float32, bitcast=True)
        weight = add_dithered(weight, update, scale, _dither(row, column, dtype), dtype)

    column += tl.arange(0, 8)[None, :]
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
