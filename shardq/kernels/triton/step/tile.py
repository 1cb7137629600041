"""Decoding a rectangle of a packed weight, for kernels that go on to multiply it."""

import triton
import triton.language as tl

from shardq.kernels.triton.ptx import lane_table, load_word, look_up
from shardq.kernels.triton.scales import E4M3, offset_in, scale_in, scale_word


@triton.jit
def _block(start, block, LAYOUT: tl.constexpr):
    """Its scale, and its offset, which means nothing in a format without them."""
    group_blocks: tl.constexpr = LAYOUT[2]
    scale_type: tl.constexpr = LAYOUT[6]
    offsets_at: tl.constexpr = LAYOUT[7]
    if group_blocks:
        byte = load_word(start + LAYOUT[3] + block // 4) >> (block % 4 * 8).to(tl.int32) & 255
        base = load_word(start + LAYOUT[4] + block // group_blocks) >> (byte & 3) * 8 & 255
        bits = tl.where(byte == 0, 0, ((byte & 128) << 24) + (base << 23) + ((byte & 124) << 18))
        scale = bits.to(tl.float32, bitcast=True)
    elif scale_type:
        word = load_word(start + LAYOUT[3] + scale_word(block, scale_type))
        tensor_word = load_word(start + LAYOUT[4]) if scale_type >= E4M3 else word
        scale = scale_in(word, block, tensor_word, scale_type)
    else:
        scale = load_word(start + LAYOUT[3] + block).to(tl.float32, bitcast=True)
    offset = offset_in(load_word(start + offsets_at + block // 4), block) if offsets_at else scale
    return scale, offset


@triton.jit
def _decode_byte(table, byte, block, LAYOUT: tl.constexpr):
    scale, offset = block
    if LAYOUT[7]:
        even, odd = look_up(table, byte) - offset, look_up(table, byte >> 4) - offset
        return tl.join(even * scale, odd * scale)
    else:
        return tl.join(look_up(table, byte) * scale, look_up(table, byte >> 4) * scale)


@triton.jit
def decode_tile(
    packed,
    values,
    first_row,
    first_column,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
):
    """The float32 weights in reading order, as (HEIGHT * WIDTH / SPAN, SPAN).

    A thread decodes SPAN neighbours: a whole run of 32, or 8, which suits a direct store. Past the
    weight's edges the values mean nothing. LAYOUT holds the values of `layout_constants`.
    """
    index = tl.arange(0, HEIGHT * WIDTH // SPAN)[:, None].to(tl.uint32)
    row = first_row.to(tl.uint32) + index // (WIDTH // SPAN)
    column = first_column.to(tl.uint32) + index % (WIDTH // SPAN) * SPAN
    return decode_spans(packed, values, row, column, LAYOUT, ROWS, HEIGHT, WIDTH, SPAN)


@triton.jit
def decode_spans(
    packed,
    values,
    row,
    column,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
):
    """`decode_tile` in any order: `row` and `column` say where each span starts."""
    row, column = row.to(tl.uint32), column.to(tl.uint32)
    block_size: tl.constexpr = LAYOUT[1]
    last_block: tl.constexpr = (LAYOUT[0] - 1) // block_size
    run, block = column // 32, column // block_size
    if ROWS % HEIGHT:
        row = tl.minimum(row, ROWS - 1)
    if LAYOUT[0] % WIDTH:
        run, block = tl.minimum(run, (LAYOUT[0] - 1) // 32), tl.minimum(block, last_block)
    start = packed.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * LAYOUT[5]
    words = tl.load(start + run * 4 + tl.arange(0, 4)[None, :])
    table, own = lane_table(values), _block(start, block, LAYOUT)
    # Byte n of a run's four words makes its columns 8n to 8n + 7.
    if SPAN == 8:
        weights = _decode_byte(table, words >> (column % 32).to(tl.int32), own, LAYOUT)
    else:
        later = own
        if block_size == 16:
            later = _block(start, tl.minimum(block + 1, last_block), LAYOUT)
        even = tl.join(
            _decode_byte(table, words, own, LAYOUT), _decode_byte(table, words >> 16, later, LAYOUT)
        )
        odd = tl.join(
            _decode_byte(table, words >> 8, own, LAYOUT),
            _decode_byte(table, words >> 24, later, LAYOUT),
        )
        weights = tl.permute(tl.join(even, odd), (0, 3, 4, 1, 2))
    return tl.reshape(weights, (HEIGHT * WIDTH // SPAN, SPAN))
