"""The product with a stack, which decodes the weights in registers and never writes them.

The weight is the left operand, as in `wide_kernel`. So the tokens, whose number varies, are on the
side where a tensor core takes any size. LAYOUT holds the values of `layout_constants`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from shardq.kernels.triton.decode import decode_words, load_blocks, load_planes
from shardq.kernels.triton.grouped.slots import source_of, tile_of
from shardq.kernels.triton.ptx import finished, opaque


class Call(NamedTuple):
    """What the kernel is compiled for."""

    experts: int
    rows: int
    transposed: bool
    gather: bool  # Whether there are sources.
    repeat: int  # If not 0, `routing` has that many choices for each input row, and no ends.
    rank: int
    bias: bool
    width: int  # Outputs in a tile.
    depth: int  # Inputs in a step.
    tensor_memory: bool


@triton.jit
def _decode(
    packed,
    table,
    planes,
    row,
    first_column,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """WIDTH columns of `row`, which has the shape (1, rows, 1). Past the edge they mean nothing."""
    block_size: tl.constexpr = LAYOUT[1]
    blocks: tl.constexpr = (LAYOUT[0] + block_size - 1) // block_size
    # A span is the whole runs of codes that share a scale.
    span: tl.constexpr = min(max(block_size, 32), WIDTH)
    spans = tl.arange(0, WIDTH // span)[:, None, None]
    start = packed + row * LAYOUT[5]
    at = first_column // 8 + spans * (span // 8) + tl.arange(0, span // 8)[None, None, :]
    at = tl.max_contiguous(tl.multiple_of(at, (1, 1, 4)), (1, 1, 4))
    words = tl.load(start + at, at < LAYOUT[3], 0) if LAYOUT[0] % WIDTH else tl.load(start + at)
    block = (first_column + spans * span) // block_size
    own = load_blocks(
        start, table, block, blocks, LAYOUT[2], LAYOUT[3], LAYOUT[4], LAYOUT[6], LAYOUT[7], DTYPE
    )
    later = own
    if block_size == 16:
        later = load_blocks(
            start,
            table,
            block + 1,
            blocks,
            LAYOUT[2],
            LAYOUT[3],
            LAYOUT[4],
            LAYOUT[6],
            LAYOUT[7],
            DTYPE,
        )
    weights = tl.permute(
        decode_words(words, planes, own, later, LAYOUT[7], DTYPE), (1, 0, 2, 3, 4, 5)
    )
    # Axes: row, run, word, byte, nibble. Byte n of a run's words makes its columns 8n to 8n + 7.
    weights = tl.reshape(weights, (row.shape[1], WIDTH // 32, 4, 4, 2))
    return tl.reshape(tl.permute(weights, (0, 1, 3, 2, 4)), (row.shape[1], WIDTH))


@triton.jit
def _multiply(
    tensors, expert, start, end, LAYOUT: tl.constexpr, CALL: tl.constexpr, TOKENS: tl.constexpr
):
    input, sources, stack, table, narrow, factor, bias, out = tensors
    dtype: tl.constexpr = input.dtype.element_ty
    inputs: tl.constexpr = CALL.rows if CALL.transposed else LAYOUT[0]
    outputs: tl.constexpr = LAYOUT[0] if CALL.transposed else CALL.rows
    rank: tl.constexpr = CALL.rank
    width: tl.constexpr = CALL.width
    depth: tl.constexpr = CALL.depth
    height: tl.constexpr = depth if CALL.transposed else width
    packed = stack.to(tl.pointer_type(tl.int32)) + expert * (CALL.rows * LAYOUT[5])
    token = (start + tl.arange(0, TOKENS)[None, :]).to(tl.int64)
    # Spare tokens repeat the last one: cheaper than a mask, and never stored.
    source = source_of(sources, tl.minimum(token, end - 1), CALL.gather)
    if CALL.repeat:
        source //= CALL.repeat
    across, down = tl.program_id(0) * width, tl.arange(0, depth)[:, None]
    own_inputs = input + source * inputs + down
    rows = tl.arange(0, height)[None, :, None]
    planes = load_planes(table, rows)

    total = tl.zeros((width, TOKENS), tl.float32)
    for step in range((inputs + depth - 1) // depth):
        first = step * depth
        if inputs % depth:  # The weights past the edge are finite, so zeros cancel them.
            x = tl.load(own_inputs + first, first + down < inputs, 0.0)
        else:
            x = tl.load(own_inputs + first)
        row = rows + (first if CALL.transposed else across)
        if CALL.rows % height:
            row = tl.minimum(row, CALL.rows - 1)
        if CALL.transposed:
            weight = _decode(packed, table, planes, row, across, LAYOUT, width, dtype)
        else:
            weight = _decode(packed, table, planes, row, first, LAYOUT, depth, dtype)
        if CALL.tensor_memory:  # As in `wide_kernel`.
            weight = opaque(weight)
        total = tl.dot(tl.trans(weight) if CALL.transposed else weight, x, total)
        if not CALL.tensor_memory:
            total = finished(total)

    output = across + tl.arange(0, width)[:, None]
    live, inside = token < end, output < outputs
    for first in tl.static_range(0, rank, 16):
        wide, tall = first + tl.arange(0, 16)[None, :], first + tl.arange(0, 16)[:, None]
        at = (expert * rank + wide) * outputs + output
        left = tl.load(factor + at, (wide < rank) & inside, 0.0)
        right = tl.load(narrow + token * rank + tall, live & (tall < rank), 0.0)
        total = tl.dot(left, right, total)
    if CALL.bias:
        # As a vector: Triton 3.6 would load a column again for every token.
        own = across + tl.arange(0, width)
        total += tl.load(bias + expert * outputs + own, own < outputs, 0.0).to(tl.float32)[:, None]
    tl.store(out + token * outputs + output, total.to(dtype), live & inside)


@triton.jit(do_not_specialize=["count"])
def fused_kernel(
    input,
    sources,
    stack,
    table,
    narrow,
    factor,
    bias,
    out,
    routing,
    count,
    LAYOUT: tl.constexpr,
    CALL: tl.constexpr,
    TOKENS: tl.constexpr,
    TAILS: tl.constexpr,
):
    """A group's last tile may be short, so there are TAILS more sizes, each half the one before."""
    if CALL.repeat:
        start = tl.program_id(1)
        expert, end = tl.load(routing + start), start + 1
    else:
        expert, start, end = tile_of(routing, tl.program_id(1), CALL.experts, TOKENS)
    end = tl.minimum(end, count)
    if (start >= end) | (expert >= CALL.experts):  # See [Note: slots].
        return
    tensors, expert = (input, sources, stack, table, narrow, factor, bias, out), expert.to(tl.int64)
    if TAILS > 1 and end - start <= TOKENS // 4:
        _multiply(tensors, expert, start, end, LAYOUT, CALL, TOKENS // 4)
    elif TAILS > 0 and end - start <= TOKENS // 2:
        _multiply(tensors, expert, start, end, LAYOUT, CALL, TOKENS // 2)
    else:
        _multiply(tensors, expert, start, end, LAYOUT, CALL, TOKENS)
