"""A dense matrix to packed rows: one kernel chooses scales and codes, a second stores scales."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.format import RUN, RowFormat, ceil_div
from shardq.kernels import tables
from shardq.kernels.triton.launch import Kernel, aligned, device_tables, layout_constants

_UNIT = tl.constexpr(float(tables.UNIT))
_REACH = tl.constexpr(tables.REACH)
_CELL = tl.constexpr(tables.CELL)
_STEP = tl.constexpr(tables.STEP)
_SMALLEST = tl.constexpr(tables.SMALLEST_SCALE)
_INFINITY = tl.constexpr(tables.INFINITY)
_ROUNDER = tl.constexpr(tables.ROUNDER)
_ROUNDER_BITS = tl.constexpr(tables.ROUNDER_BITS)
_ERRORS_PER_SUM = tl.constexpr(tables.ERRORS_PER_SUM)

# Weights, and scales, in a program; tuned on an H200.
_WEIGHTS = 1024
_SCALES = 1024


@triton.jit
def _reciprocal(bits):
    return tl.div_rn(tl.full(bits.shape, _UNIT, tl.float32), bits.to(tl.float32, bitcast=True))


@triton.jit
def _nearest_entry(middle, scaled):
    """The table entry at `middle + round(scaled)`."""
    rounded = (scaled + _ROUNDER).to(tl.uint32, bitcast=True)
    return tl.load(middle - _ROUNDER_BITS + rounded.to(tl.int64))


@triton.jit
def _search(weights, centre, errors, LARGEST: tl.constexpr):
    count: tl.constexpr = weights.shape[0]
    width: tl.constexpr = weights.shape[1]
    best = centre
    least = tl.full(centre.shape, float("inf"), tl.float32)
    for turn in tl.static_range(5):
        # The offsets of tables.NEIGHBOURS, in order.
        offset = (turn + 1) // 2 * (1 - 2 * (turn % 2))
        bits = centre + tl.minimum(LARGEST - centre, offset * _STEP)
        both = _nearest_entry(errors + _REACH, weights * _reciprocal(bits))
        if width <= _ERRORS_PER_SUM:
            sums = tl.sum(both, 1, keep_dims=True)
            positive, negative = sums & 0xFFFF, sums >> 16 & 0xFFFF
        else:
            sums = tl.sum(tl.reshape(both, (count, width // _ERRORS_PER_SUM, _ERRORS_PER_SUM)), 2)
            positive = tl.sum(sums & 0xFFFF, 1, keep_dims=True)
            negative = tl.sum(sums >> 16 & 0xFFFF, 1, keep_dims=True)
        relative = (bits - (centre & _INFINITY) + (127 << 23)).to(tl.float32, bitcast=True)
        error = tl.minimum(positive, negative).to(tl.float32) * (relative * relative)
        best = tl.where(error < least, bits | (negative < positive).to(tl.int32) << 31, best)
        least = tl.minimum(error, least)
    return best


@triton.jit(do_not_specialize=["rows"])
def codes_kernel(
    dense,
    thresholds,
    errors,
    packed,
    scales,
    not_finite,
    rows,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_BLOCKS: tl.constexpr,
    SCALES_AT: tl.constexpr,
    GROUPS_AT: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
    LARGEST: tl.constexpr,
    SEARCH: tl.constexpr,
    WIDE: tl.constexpr,
):
    program = tl.program_id(0).to(tl.uint64 if WIDE else tl.uint32)
    tl.store(not_finite, 0, program == 0)
    slot = program * TILE + tl.arange(0, TILE)[:, None]
    row = slot // SLOTS
    column = slot % SLOTS * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = row < rows
    inside = live if SLOTS * BLOCK == COLUMNS else live & (column < COLUMNS)
    weights = tl.load(dense + row * COLUMNS + column, inside, 0.0).to(tl.float32)

    # As integers, NaN and Inf are the largest values.
    peak = tl.max(weights.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    finite = peak < _INFINITY
    weights = tl.where(finite, weights, 0.0)
    bits = tl.minimum(peak, LARGEST)
    if GROUP_BLOCKS:
        bits = (bits + _STEP // 2) & -_STEP
    bits = tl.maximum(bits, _SMALLEST)
    if SEARCH:
        bits = _search(weights, bits, errors, LARGEST)
    tl.store(scales + slot, tl.where(finite, tl.where(peak == 0, 0, bits), _INFINITY), live)

    scaled = weights * _reciprocal(bits)
    threshold = _nearest_entry(thresholds + _REACH // _CELL, scaled * (1.0 / _CELL))
    codes = (threshold & 15) + (scaled > threshold.to(tl.float32, bitcast=True)).to(tl.int32)

    runs: tl.constexpr = TILE * BLOCK // 32
    even, odd = tl.split(tl.reshape(codes, (runs, 4, 4, 2)))
    pairs = tl.reshape(tl.permute((even + odd * 16).to(tl.uint8), (0, 2, 1)), (runs, 16))
    run = program * runs + tl.arange(0, runs)[:, None]
    run_row, first = run // (SLOTS * BLOCK // 32), run % (SLOTS * BLOCK // 32) * 16
    target = packed + run_row * (ROW_WORDS * 4) + first + tl.arange(0, 16)[None, :]
    tl.store(target, pairs, (run_row < rows) & (first < SCALES_AT * 4))


@triton.jit(do_not_specialize=["rows"])
def scales_kernel(
    scales,
    packed,
    not_finite,
    rows,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_BLOCKS: tl.constexpr,
    SCALES_AT: tl.constexpr,
    GROUPS_AT: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    SLOTS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    blocks: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    spans: tl.constexpr = (blocks + SPAN - 1) // SPAN
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    row, span = index // spans, index % spans
    lane = tl.arange(0, WIDTH)[None, :]
    block = span * SPAN + lane
    live = (row < rows) & (lane < SPAN) & (block < blocks)
    bits = tl.load(scales + row * SLOTS + block, live, 0)
    tl.store(not_finite, 1, tl.max(bits) == _INFINITY)

    words = packed.to(tl.pointer_type(tl.int32)) + row * ROW_WORDS
    if GROUP_BLOCKS:
        exponents = bits >> 23 & 255
        encoded = tl.zeros(bits.shape, tl.int32)
        bases = tl.zeros((TILE, 1), tl.int32)
        for turn in tl.static_range(4):
            base = tl.maximum(tl.max(exponents, 1, keep_dims=True) - 3, 0)
            inside = (exponents >= base) & (exponents > 0)
            byte = bits >> 24 & 128 | (exponents - base) << 5 | bits >> 18 & 28 | (3 - turn)
            encoded = tl.where(inside, byte, encoded)
            exponents = tl.where(inside, 0, exponents)
            bases = bases << 8 | base
        scale_bytes = packed + (row * ROW_WORDS + SCALES_AT) * 4
        tl.store(scale_bytes + block, encoded.to(tl.uint8), live)
        tl.store(words + GROUPS_AT + span, bases, row < rows)
        spare = blocks + tl.arange(0, 4)[None, :]
        tl.store(scale_bytes + spare, 0, (row < rows) & (spare < (GROUPS_AT - SCALES_AT) * 4))
        padding = GROUPS_AT + spans + tl.arange(0, 4)[None, :]
    else:
        tl.store(words + SCALES_AT + block, bits, live)
        padding = GROUPS_AT + tl.arange(0, 4)[None, :]
    tl.store(words + padding, 0, (row < rows) & (padding < ROW_WORDS))


@functools.cache
def kernels_for(
    fmt: RowFormat, dtype: torch.dtype, device: torch.device, wide: bool
) -> tuple[Kernel, Kernel]:
    # Slots are the blocks of a row, plus an empty one if that completes a run of codes.
    slots = max(fmt.blocks, ceil_div(fmt.columns, RUN) * RUN // fmt.block_size)
    shared = {**layout_constants(fmt), "SLOTS": slots}
    del shared["SCALE_TYPE"], shared["OFFSETS_AT"]  # NF4 has neither.
    codes = {
        "TILE": max(1, _WEIGHTS // fmt.block_size),
        "LARGEST": tables.largest_scale(dtype, fmt.double_quant),
        "SEARCH": fmt.search,
        "WIDE": wide,
    }
    options = {"num_warps": max(1, fmt.block_size // 1024)}
    if slots * fmt.block_size != fmt.columns and torch.version.hip is None:
        options["maxnreg"] = 255  # With the masks of a ragged row, ptxas stops at 168 and spills.
    span = shared["GROUP_BLOCKS"] or min(fmt.blocks, _SCALES)
    width = triton.next_power_of_2(span)
    scales = {"SPAN": span, "WIDTH": width, "TILE": max(1, _SCALES // width)}
    return (
        Kernel(codes_kernel, device, shared | codes, **options),
        Kernel(scales_kernel, device, shared | scales, num_warps=4),
    )


def quantize(dense: Tensor, fmt: RowFormat) -> Tensor | None:
    rows, device = len(dense), dense.device
    wide = rows * (fmt.columns + fmt.block_size + RUN) > 2**30
    choose, store = kernels_for(fmt, dense.dtype, device, wide)
    slots = rows * choose.constants["SLOTS"]
    packed = torch.empty((rows, fmt.row_bytes), dtype=torch.uint8, device=device)
    scales = torch.empty(slots, dtype=torch.int32, device=device)
    not_finite = torch.empty(1, dtype=torch.int32, device=device)
    lookup = device_tables(device, fmt.table)
    choose.launch(
        (ceil_div(slots, choose.constants["TILE"]), 1, 1),
        (aligned(dense), lookup.thresholds, lookup.errors, packed, scales, not_finite),
        rows,
    )
    spans = rows * ceil_div(fmt.blocks, store.constants["SPAN"])
    grid = (ceil_div(spans, store.constants["TILE"]), 1, 1)
    store.launch(grid, (scales, packed, not_finite), rows)
    return None if not_finite.item() else packed
