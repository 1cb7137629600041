"""`input @ weight.T` for the fewest tokens, where reading the weight is all that counts.

Codes go from global memory straight to registers, 16 bytes a thread, a step ahead of their use.
The warps of a program share its rows and take different columns. The order of columns within a
step is free, so they are renumbered until each thread already holds what its tensor core wants.
That only affects speed: if Triton lays a tile out differently, it moves the values.
"""

import triton
import triton.language as tl

from shardq.kernels.triton.decode import decode_words, scale_pair
from shardq.kernels.triton.matmul_adapter import add_adapter
from shardq.kernels.triton.ptx import load_word, pair_of, prefetch, prmt
from shardq.kernels.triton.scales import E4M3, FLOAT16, offset_in, scale_in


@triton.jit
def _unit(column, step, STRIDE: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr):
    """Which stretch of SIZE columns holds `column + step * STRIDE`; past the end, the last."""
    if STRIDE % SIZE == 0:  # the same, but the compiler hoists the division
        unit = column // SIZE + step * (STRIDE // SIZE)
    else:
        unit = (column + step * STRIDE) // SIZE
    return tl.minimum(unit, (COLUMNS - 1) // SIZE) if COLUMNS % STRIDE else unit


@triton.jit
def _load_codes(start, at, SCALES_AT: tl.constexpr, MASKED: tl.constexpr):
    return tl.load(start + at, at < SCALES_AT, 0) if MASKED else tl.load(start + at)


@triton.jit
def _scales(
    words, block, bases, GROUP_BLOCKS: tl.constexpr, SCALE_TYPE: tl.constexpr, DTYPE: tl.constexpr
):
    """`bases` is the group word, or the tensor scale."""
    if GROUP_BLOCKS:
        byte = prmt(words, 0, (block & 3) * 0x1111 + 0x8880)
        return scale_pair(byte, bases, DTYPE)
    elif SCALE_TYPE:
        return pair_of(scale_in(words, block, bases, SCALE_TYPE), DTYPE)
    else:
        return pair_of(words.to(tl.float32, bitcast=True), DTYPE)


@triton.jit(do_not_specialize=["tokens"])
def narrow_kernel(
    input,
    packed,
    table,
    bias,
    narrow,
    up,
    output,
    tokens,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_BLOCKS: tl.constexpr,
    SCALES_AT: tl.constexpr,
    GROUPS_AT: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    OFFSETS_AT: tl.constexpr,
    ROWS: tl.constexpr,
    BIAS: tl.constexpr,
    RANK: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WARPS: tl.constexpr,
):
    dtype: tl.constexpr = input.dtype.element_ty
    # Columns whose scales share a word.
    in_bytes: tl.constexpr = GROUP_BLOCKS > 0 or SCALE_TYPE > FLOAT16
    per_word: tl.constexpr = BLOCK * (4 if in_bytes else 2 if SCALE_TYPE == FLOAT16 else 1)
    stride: tl.constexpr = WARPS * DEPTH
    steps: tl.constexpr = (COLUMNS + stride - 1) // stride
    ragged: tl.constexpr = steps * stride != COLUMNS
    chunks: tl.constexpr = DEPTH // 128
    octets: tl.constexpr = TILE_ROWS // 8

    # A line of the tile is 128 columns of one row. Triton gives 8 lines to each warp in turn.
    line = tl.arange(0, chunks * octets * WARPS * 8)[:, None]
    word = tl.arange(0, 16)[None, :]
    row = tl.program_id(0) * TILE_ROWS + line // (8 * WARPS) % octets * 8 + line % 8
    if ROWS % TILE_ROWS:
        row = tl.minimum(row, ROWS - 1)
    start = packed.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * ROW_WORDS
    first = line // 8 % WARPS * (DEPTH // 8) + line // (8 * WARPS * octets) * 16
    at = first + word
    column = first * 8 + word // 4 * 32

    # Programs start at different columns; all reading the same inputs at once is slow.
    step = tl.program_id(0) % steps
    words = _load_codes(start, at + step * (stride // 8), SCALES_AT, ragged)
    scale_words = load_word(start + SCALES_AT + _unit(column, step, stride, per_word, COLUMNS))
    bases = load_word(start + GROUPS_AT + word * 0) if GROUP_BLOCKS > 0 or SCALE_TYPE >= E4M3 else 0
    # Odd lines read a copy. With one address, ptxas would keep the table in uniform registers
    # and move it out before each use.
    mine = table + line % 2 * 8 + word * 0
    planes = (
        load_word(mine),
        load_word(mine + 1),
        load_word(mine + 2),
        load_word(mine + 3),
        load_word(mine + 4),
        load_word(mine + 5),
        load_word(mine + 6),
        load_word(mine + 7),
    )

    token = tl.program_id(1) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    depth = tl.arange(0, WARPS)[:, None, None] * DEPTH + tl.arange(0, DEPTH)[None, :, None]
    inputs = input + tl.minimum(token, tokens - 1) * COLUMNS + depth
    live = token[None, None, :] < tokens
    total = tl.zeros((WARPS, TILE_ROWS, TILE_TOKENS), tl.float32)

    # For prefetching, each thread has one spot in a step's codes.
    spots: tl.constexpr = WARPS * 32 // TILE_ROWS
    thread = tl.arange(0, WARPS * 32)
    spot_row = tl.minimum(tl.program_id(0) * TILE_ROWS + thread // spots, ROWS - 1)
    spot_start = packed + spot_row.to(tl.int64) * (ROW_WORDS * 4)
    spot = thread % spots * (stride // 2 // spots)

    for turn in range(steps):
        following = tl.where(step == steps - 1, 0, step + 1)
        next_words = _load_codes(start, at + following * (stride // 8), SCALES_AT, ragged)
        next_unit = _unit(column, following, stride, per_word, COLUMNS)
        next_scale_words = load_word(start + SCALES_AT + next_unit)
        # On an H200, it only slows many short rows down.
        if steps > (8 if ROWS >= 4096 else 2):
            later = (step + 2) % steps * (stride // 2)
            prefetch(spot_start + tl.minimum(spot + later, ROW_WORDS * 4 - 1))
        # The same as `step`, in a form that Triton can pipeline.
        first_column = (turn + tl.program_id(0)) % steps * stride
        if ragged:
            x = tl.load(inputs + first_column, live & (first_column + depth < COLUMNS), 0.0)
        elif TILE_TOKENS > 1:
            x = tl.load(inputs + first_column, live, 0.0)
        else:
            x = tl.load(inputs + first_column)

        group = bases
        if GROUP_BLOCKS > 0 and GROUP_BLOCKS * BLOCK < COLUMNS:
            group = load_word(
                start + GROUPS_AT + _unit(column, step, stride, GROUP_BLOCKS * BLOCK, COLUMNS)
            )
        block = _unit(column, step, stride, BLOCK, COLUMNS)
        scale = _scales(scale_words, block, group, GROUP_BLOCKS, SCALE_TYPE, dtype)
        offset = scale
        if OFFSETS_AT:
            offset = pair_of(offset_in(load_word(start + OFFSETS_AT + block // 4), block), dtype)
        second = scale
        if BLOCK == 16:  # NVFP4's runs have two blocks, whose scales lie in one word.
            second = _scales(scale_words, block + 1, group, GROUP_BLOCKS, SCALE_TYPE, dtype)
        w = decode_words(words, planes, (scale, offset), (second, offset), OFFSETS_AT, dtype)
        # Axes: chunk, octet, warp, row, run, pair of words, word, byte, nibble. A thread holds a
        # run. In this order, each instruction's inputs are in adjacent registers as loaded.
        w = tl.reshape(w, (chunks, octets, WARPS, 8, 4, 2, 2, 4, 2))
        w = tl.reshape(tl.permute(w, (2, 1, 3, 0, 7, 6, 4, 5, 8)), (WARPS, TILE_ROWS, DEPTH))
        # Axes: chunk, run, byte, pair of words, word, nibble, token.
        x = tl.reshape(x, (WARPS * chunks, 4, 4, 2, 2, 2, TILE_TOKENS))
        x = tl.reshape(tl.permute(x, (0, 2, 4, 1, 3, 5, 6)), (WARPS, DEPTH, TILE_TOKENS))
        total = tl.dot(w, x, total)
        step, words, scale_words = following, next_words, next_scale_words

    result = tl.sum(total, 0)
    out_row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    if RANK:
        own = token[None, :]
        result = add_adapter(result, narrow, up, own, own < tokens, out_row, ROWS, RANK)
    if BIAS:
        result += tl.load(bias + out_row, out_row < ROWS, 0.0).to(tl.float32)
    stored = (token[None, :] < tokens) & (out_row < ROWS)
    tl.store(output + token[None, :] * ROWS + out_row, result.to(dtype), stored)
