"""The kernels of the product with a stack. LAYOUT holds the values of `layout_constants`."""

import triton
import triton.language as tl

from shardq.kernels.triton.grouped.slots import group_of, tile_of
from shardq.kernels.triton.step.tile import decode_tile


@triton.jit
def _finish(
    total,
    narrow,
    factor,
    bias,
    out,
    expert,
    token,
    live,
    output,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    BIAS: tl.constexpr,
):
    """Add the adapter's term and the bias to a tile of sums, and store it."""
    inside = output < OUTPUTS
    if RANK:
        for first in range(0, RANK, 16):
            wide, tall = first + tl.arange(0, 16)[None, :], first + tl.arange(0, 16)[:, None]
            left = tl.load(narrow + token * RANK + wide, live & (wide < RANK), 0.0)
            at = (expert * RANK + tall) * OUTPUTS + output
            total = tl.dot(left, tl.load(factor + at, (tall < RANK) & inside, 0.0), total)
    if BIAS:
        total += tl.load(bias + expert * OUTPUTS + output, inside, 0.0).to(tl.float32)
    tl.store(out + token * OUTPUTS + output, total.to(out.dtype.element_ty), live & inside)


@triton.jit(do_not_specialize=["first_output"])
def decode_kernel(
    stack,
    values,
    ends,
    dense,
    first_output,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SLICE: tl.constexpr,
    SIDE: tl.constexpr,
):
    """SLICE outputs of each expert that has tokens. The rest of `dense` stays as it was."""
    height: tl.constexpr = ROWS if TRANSPOSED else SLICE
    width: tl.constexpr = SLICE if TRANSPOSED else LAYOUT[0]
    expert = tl.program_id(2).to(tl.int64)
    top, left = tl.program_id(1) * SIDE, tl.program_id(0) * SIDE
    if TRANSPOSED:
        first_row, first_column = top, left + first_output
    else:
        first_row, first_column = top + first_output, left
    start, end = group_of(ends, expert)
    if (start >= end) | (first_row >= ROWS) | (first_column >= LAYOUT[0]):
        return
    packed = stack + expert * (ROWS * LAYOUT[5] * 4)
    weight = decode_tile(packed, values, first_row, first_column, LAYOUT, ROWS, SIDE, SIDE, 8)
    index = tl.arange(0, SIDE * SIDE // 8)[:, None]
    row = top + index // (SIDE // 8)
    column = left + index % (SIDE // 8) * 8 + tl.arange(0, 8)[None, :]
    live = ((height % SIDE == 0) | (row < height)) & ((width % SIDE == 0) | (column < width))
    target = dense + (expert * height + row) * width + column
    tl.store(target, weight.to(dense.dtype.element_ty), live)


@triton.jit(do_not_specialize=["first_output"])
def finish_kernel(
    part,
    ends,
    narrow,
    factor,
    bias,
    out,
    first_output,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLICE: tl.constexpr,
    RANK: tl.constexpr,
    BIAS: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Put a slice's product in its place in `out`, with the adapter's term and the bias."""
    expert, start, end = tile_of(ends, tl.program_id(1), EXPERTS, TOKENS)
    if start >= end:  # See [Note: slots].
        return
    token = (start + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    live = token < end
    total = tl.load(part + token * SLICE + column, live, 0.0).to(tl.float32)
    output = first_output // WIDTH * WIDTH + column  # The same number, now known to be aligned.
    expert = expert.to(tl.int64)
    _finish(total, narrow, factor, bias, out, expert, token, live, output, OUTPUTS, RANK, BIAS)
