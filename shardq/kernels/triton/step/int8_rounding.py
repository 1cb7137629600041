"""Rotating activations and packed weights, and rounding them to INT8."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.format import RowFormat, ceil_div
from shardq.kernels import tables
from shardq.kernels.step import reference
from shardq.kernels.step.reference import hadamard
from shardq.kernels.triton.launch import Kernel, aligned, device_tables, layout_constants
from shardq.kernels.triton.step.tile import decode_tile

_ROTATION = tl.constexpr(reference.ROTATION)
_SMALLEST_PEAK = tl.constexpr(reference.SMALLEST_PEAK)
_ROUNDER = tl.constexpr(tables.ROUNDER)
# Rotated blocks that a program holds in registers at once.
_MOST_BLOCKS = 128
# Rows, columns and warps of a program, for a weight as it is and transposed; tuned on an H100.
TILES = {False: (32, 256, 4), True: (64, 128, 4)}


@triton.jit
def _load_rotation(rotation):
    index = tl.arange(0, _ROTATION)
    return tl.load(rotation + index[:, None] * _ROTATION + index[None, :])


@triton.jit
def _to_int8(value):
    """Round to nearest by an addition, which is faster than a conversion."""
    return (value + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _peak_bits(rotated):
    """As integers, since a maximum of floats would drop a NaN."""
    return tl.max(rotated.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["unused"])
def round_kernel(
    matrix, rotation, codes, peaks, unused, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr
):
    """A program takes one token, in parts of BLOCKS blocks. With several parts it reads twice."""
    part: tl.constexpr = BLOCKS * _ROTATION
    start = tl.program_id(0).to(tl.int64) * COLUMNS
    at = tl.arange(0, BLOCKS)[:, None] * _ROTATION + tl.arange(0, _ROTATION)[None, :]
    turn = _load_rotation(rotation)
    rotated = tl.dot(tl.load(matrix + start + at, at < COLUMNS, 0.0), turn)
    bits = _peak_bits(rotated)
    for first in range(part, COLUMNS, part):
        later = tl.load(matrix + start + first + at, first + at < COLUMNS, 0.0)
        bits = tl.maximum(bits, _peak_bits(tl.dot(later, turn)))
    peak = bits.to(tl.float32, bitcast=True)
    peak = tl.where(peak < _SMALLEST_PEAK, _SMALLEST_PEAK, peak)
    tl.store(peaks + tl.program_id(0), peak)
    tl.store(codes + start + at, _to_int8(rotated * (127 / peak)), at < COLUMNS)
    for first in range(part, COLUMNS, part):
        live = first + at < COLUMNS
        again = tl.dot(tl.load(matrix + start + first + at, live, 0.0), turn)
        tl.store(codes + start + first + at, _to_int8(again * (127 / peak)), live)


@functools.cache
def round_plan(columns: int, dtype: torch.dtype, device: torch.device) -> Kernel:
    blocks = min(max(triton.next_power_of_2(columns // reference.ROTATION), 16), _MOST_BLOCKS)
    constants = {"COLUMNS": columns, "BLOCKS": blocks}
    return Kernel(round_kernel, device, constants, num_warps=min(blocks // 16, 4))


def round_to_int8(matrix: Tensor) -> tuple[Tensor, Tensor]:
    matrix, (tokens, columns) = aligned(matrix), matrix.shape
    codes = torch.empty_like(matrix, dtype=torch.int8)
    peaks = matrix.new_empty(tokens, dtype=torch.float32)
    tensors = (matrix, hadamard(matrix.dtype, matrix.device), codes, peaks)
    round_plan(columns, matrix.dtype, matrix.device).launch((tokens, 1, 1), tensors, 0)
    return codes, peaks


@triton.jit(do_not_specialize=["unused"])
def weight_kernel(
    packed,
    values,
    rotation,
    peaks,
    out,
    unused,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """A *line* is a row of the result, which has one peak. STRIDE 0 only measures the peaks."""
    # Neighbouring programs write neighbouring bytes.
    first_row = tl.program_id(0 if TRANSPOSED else 1) * HEIGHT
    first_column = tl.program_id(1 if TRANSPOSED else 0) * WIDTH
    tile = decode_tile(packed, values, first_row, first_column, LAYOUT, ROWS, HEIGHT, WIDTH, 32)
    tile = tile.to(rotation.dtype.element_ty)
    if TRANSPOSED:
        tile = tl.trans(tl.reshape(tile, (HEIGHT, WIDTH)))
    length: tl.constexpr = HEIGHT if TRANSPOSED else WIDTH
    blocks: tl.constexpr = HEIGHT * WIDTH // _ROTATION
    rotated = tl.dot(tl.reshape(tile, (blocks, _ROTATION)), _load_rotation(rotation))

    block = tl.arange(0, blocks)[:, None]
    line = (first_column if TRANSPOSED else first_row) + block // (length // _ROTATION)
    along = (first_row if TRANSPOSED else first_column) + block % (length // _ROTATION) * _ROTATION
    if TRANSPOSED:
        live = (line < LAYOUT[0]) & (along < ROWS)
    else:
        live = (line < ROWS) & (along < LAYOUT[0])
    if STRIDE:
        scaled = rotated * (127 / tl.load(peaks + line, live, 1.0))
        target = out + line.to(tl.int64) * STRIDE + along + tl.arange(0, _ROTATION)[None, :]
        tl.store(target, _to_int8(scaled), live)
    else:
        tl.atomic_max(peaks + line, tl.max(tl.abs(rotated), 1, keep_dims=True), live)


@functools.cache
def weight_plan(
    fmt: RowFormat, rows: int, transposed: bool, stride: int, dtype: Any, device: torch.device
) -> Any:
    height, width, warps = TILES[transposed]
    constants = {"LAYOUT": tuple(layout_constants(fmt).values()), "ROWS": rows}
    constants |= {"TRANSPOSED": transposed, "STRIDE": stride, "HEIGHT": height, "WIDTH": width}
    down, across = ceil_div(rows, height), ceil_div(fmt.columns, width)
    grid = (down, across, 1) if transposed else (across, down, 1)
    lookups = (device_tables(device, fmt.table).values, hadamard(dtype, device))
    return Kernel(weight_kernel, device, constants, num_warps=warps), grid, lookups


def measure_weight(
    packed: Tensor, fmt: RowFormat, dtype: torch.dtype, transposed: bool, peaks: Tensor
) -> None:
    kernel, grid, lookups = weight_plan(fmt, packed.shape[0], transposed, 0, dtype, packed.device)
    kernel.launch(grid, (aligned(packed), *lookups, peaks, peaks), 0)


def decode_to_int8(
    packed: Tensor, fmt: RowFormat, dtype: torch.dtype, transposed: bool, peaks: Tensor, out: Tensor
) -> None:
    rows, stride = packed.shape[0], out.stride(0)
    kernel, grid, lookups = weight_plan(fmt, rows, transposed, stride, dtype, packed.device)
    kernel.launch(grid, (aligned(packed), *lookups, peaks, out), 0)
