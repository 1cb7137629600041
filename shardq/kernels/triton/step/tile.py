"""Decoding a rectangle of a packed weight, for kernels that go on to multiply it."""

import triton
import triton.language as tl

from shardq.kernels.triton.ptx import lane_table, look_up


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
):
    """The float32 weights, as (HEIGHT * WIDTH / 8, 8) in reading order; zero past the edges.

    LAYOUT holds the values of `layout_constants`.
    """
    columns: tl.constexpr = LAYOUT[0]
    block_size: tl.constexpr = LAYOUT[1]
    group_blocks: tl.constexpr = LAYOUT[2]
    # A piece is 8 neighbouring weights: one byte from each of a run's four words.
    index = tl.arange(0, HEIGHT * WIDTH // 8)[:, None].to(tl.uint32)
    row = first_row.to(tl.uint32) + index // (WIDTH // 8)
    piece = first_column.to(tl.uint32) // 8 + index % (WIDTH // 8)
    block = piece // (block_size // 8)
    live = ((ROWS % HEIGHT == 0) | (row < ROWS)) & ((columns % WIDTH == 0) | (piece * 8 < columns))
    start = packed.to(tl.pointer_type(tl.int32)) + row * LAYOUT[5]

    if group_blocks:
        word = tl.load(start + LAYOUT[3] + block // 4, live, 0)
        byte = word >> (block % 4 * 8).to(tl.int32) & 255
        base = tl.load(start + LAYOUT[4] + block // group_blocks, live, 0) >> (byte & 3) * 8 & 255
        bits = tl.where(byte == 0, 0, ((byte & 128) << 24) + (base << 23) + ((byte & 124) << 18))
    else:
        bits = tl.load(start + LAYOUT[3] + block, live, 0)
    scale = bits.to(tl.float32, bitcast=True)

    words = tl.load(start + piece // 4 * 4 + tl.arange(0, 4)[None, :], live, 0)
    pairs = words >> (piece % 4 * 8).to(tl.int32)
    table = lane_table(values)
    even, odd = look_up(table, pairs) * scale, look_up(table, pairs >> 4) * scale
    return tl.reshape(tl.join(even, odd), (HEIGHT * WIDTH // 8, 8))
