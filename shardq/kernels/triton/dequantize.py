"""Packed rows to a dense matrix."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.format import RowFormat, ceil_div
from shardq.kernels.triton.launch import Kernel, aligned, allocator, device_tables, layout_constants
from shardq.kernels.triton.ptx import lane_table, look_up
from shardq.kernels.triton.scales import E4M3, offset_in, scale_in, scale_word

# Pieces of 8 weights in a program; tuned on an H200.
_PIECES = 256


@triton.jit(do_not_specialize=["rows"])
def dequantize_kernel(
    packed,
    values,
    dense,
    rows,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_BLOCKS: tl.constexpr,
    SCALES_AT: tl.constexpr,
    GROUPS_AT: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    OFFSETS_AT: tl.constexpr,
    PIECES: tl.constexpr,
    WIDE: tl.constexpr,
):
    # Unsigned, since signed division takes several more instructions.
    # Last rows first, so that the first, which a product reads next, are still in the L2 cache.
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.uint64 if WIDE else tl.uint32)
    index = program * PIECES + tl.arange(0, PIECES)[:, None]
    # Each word of codes makes one piece, so SCALES_AT is also the number of pieces in a row.
    row, piece = index // SCALES_AT, index % SCALES_AT
    block = piece // (BLOCK // 8)
    live = (row < rows) & (piece * 8 < COLUMNS)
    start = packed.to(tl.pointer_type(tl.int32)) + row * ROW_WORDS

    if GROUP_BLOCKS:
        byte = (
            tl.load(start + SCALES_AT + block // 4, live, 0) >> (block % 4 * 8).to(tl.int32) & 255
        )
        base = tl.load(start + GROUPS_AT + block // GROUP_BLOCKS, live, 0) >> (byte & 3) * 8 & 255
        bits = tl.where(byte == 0, 0, ((byte & 128) << 24) + (base << 23) + ((byte & 124) << 18))
        scale = bits.to(tl.float32, bitcast=True)
    elif SCALE_TYPE:
        word = tl.load(start + SCALES_AT + scale_word(block, SCALE_TYPE), live, 0)
        tensor_word = tl.load(start + GROUPS_AT, live, 0) if SCALE_TYPE >= E4M3 else word
        scale = scale_in(word, block, tensor_word, SCALE_TYPE)
    else:
        scale = tl.load(start + SCALES_AT + block, live, 0).to(tl.float32, bitcast=True)

    words = tl.load(start + piece // 4 * 4 + tl.arange(0, 4)[None, :], live, 0)
    pairs = words >> (piece % 4 * 8).to(tl.int32)
    table = lane_table(values)
    if OFFSETS_AT:
        offset = offset_in(tl.load(start + OFFSETS_AT + block // 4, live, 0), block)
        even = (look_up(table, pairs) - offset) * scale
        odd = (look_up(table, pairs >> 4) - offset) * scale
    else:
        even, odd = look_up(table, pairs) * scale, look_up(table, pairs >> 4) * scale
    decoded = tl.reshape(tl.join(even, odd), (PIECES, 8)).to(dense.dtype.element_ty)

    column = piece * 8 + tl.arange(0, 8)[None, :]
    if COLUMNS % 8:
        live = live & (column < COLUMNS)
    tl.store(dense + row * COLUMNS + column, decoded, live)


@functools.cache
def kernel_for(fmt: RowFormat, dtype: torch.dtype, device: torch.device, wide: bool) -> Kernel:
    constants = {**layout_constants(fmt), "PIECES": _PIECES, "WIDE": wide}
    return Kernel(dequantize_kernel, device, constants, num_warps=4)


@functools.lru_cache(maxsize=1024)
def decoder(
    fmt: RowFormat, rows: int, dtype: torch.dtype, device: torch.device, as_transpose: bool = False
) -> Callable[[Tensor], Tensor]:
    """A function from packed rows of this description to their dense matrix, or to its `.T`."""
    # A row has at most two weights a byte; the margin covers the last program's spare pieces.
    kernel = kernel_for(fmt, dtype, device, rows * fmt.row_bytes > 2**29)
    grid = (ceil_div(rows * kernel.constants["SCALES_AT"], _PIECES), 1, 1)
    values = device_tables(device, fmt.table).values
    if as_transpose:
        new_dense = allocator((fmt.columns, rows), dtype, device, strides=(1, fmt.columns))
    else:
        new_dense = allocator((rows, fmt.columns), dtype, device)

    def decode(packed: Tensor) -> Tensor:
        dense = new_dense()
        kernel.launch(grid, (aligned(packed), values, dense), rows)
        return dense

    return decode


def dequantize(packed: Tensor, fmt: RowFormat, dtype: torch.dtype) -> Tensor:
    return decoder(fmt, packed.shape[0], dtype, packed.device)(packed)
