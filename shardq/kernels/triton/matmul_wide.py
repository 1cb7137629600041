"""`input @ weight.T` for some dozens of tokens, with Triton's pipelined loads.

The weight is the left operand of `tl.dot`, since a tensor core takes that one from registers.
Triton keeps it there only if it is computed from loads and constants alone, so even the
table and the byte selectors are loaded.
"""

import triton
import triton.language as tl

from shardq.kernels.triton.decode import decode_words, load_blocks, load_planes, scale_pair
from shardq.kernels.triton.matmul_adapter import add_adapter
from shardq.kernels.triton.ptx import finished, opaque, prmt


@triton.jit(do_not_specialize=["tokens"])
def wide_kernel(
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
    SPLITS: tl.constexpr,
    ADJACENT: tl.constexpr,
    TENSOR_MEMORY: tl.constexpr,
):
    dtype: tl.constexpr = input.dtype.element_ty
    blocks: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    steps: tl.constexpr = (COLUMNS + DEPTH * SPLITS - 1) // (DEPTH * SPLITS)
    ragged: tl.constexpr = steps * DEPTH * SPLITS != COLUMNS
    # A span is the whole runs of codes that share a scale within a step.
    span: tl.constexpr = min(max(BLOCK, 32), DEPTH)
    spans: tl.constexpr = DEPTH // span
    # The usual case: a step's scale bytes lie in one word, and share a group word.
    one_word: tl.constexpr = (
        GROUP_BLOCKS > 0
        and spans <= 4
        and span == BLOCK
        and (GROUP_BLOCKS % 4 == 0 or blocks == GROUP_BLOCKS)
    )

    # Spans come first, so that neighbouring rows do not share banks of shared memory.
    span_index = tl.arange(0, spans)[:, None, None]
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :, None]
    planes = load_planes(table, row)
    if ROWS % TILE_ROWS:
        row = tl.minimum(row, ROWS - 1)
    start = packed.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * ROW_WORDS
    word = span_index * (span // 8) + tl.arange(0, span // 8)[None, None, :]
    if one_word:
        selectors = tl.load(table + 16 + span_index)
        bases = tl.load(start + GROUPS_AT)

    token = tl.program_id(1) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[None, :]
    depth = tl.arange(0, DEPTH)[:, None]
    # Spare tokens are never stored. They repeat the real ones in turn, which is cheaper than a
    # mask; many loads of one address would wait for each other.
    inputs = input + token % tokens * COLUMNS + depth
    total = tl.zeros((TILE_ROWS, TILE_TOKENS), tl.float32)

    for turn in range(steps):
        step = tl.program_id(2) * steps + turn
        at = step * (DEPTH // 8) + word
        if ragged:
            words = tl.load(start + at, at < SCALES_AT, 0)
            x = tl.load(inputs + step * DEPTH, step * DEPTH + depth < COLUMNS, 0.0)
        else:
            words = tl.load(start + at)
            x = tl.load(inputs + step * DEPTH)

        if one_word:
            quad = step * spans // 4
            if ragged:
                quad = tl.minimum(quad, GROUPS_AT - SCALES_AT - 1)
            group = (
                bases
                if blocks == GROUP_BLOCKS
                else tl.load(start + GROUPS_AT + quad // (GROUP_BLOCKS // 4))
            )
            chosen = (
                selectors if spans == 4 else tl.load(table + 16 + step * spans % 4 + span_index)
            )
            scale = scale_pair(prmt(tl.load(start + SCALES_AT + quad), 0, chosen), group, dtype)
            own = scale, scale
            later = own
        else:
            block = (step * DEPTH + span_index * span) // BLOCK
            own = load_blocks(
                start,
                table,
                block,
                blocks,
                GROUP_BLOCKS,
                SCALES_AT,
                GROUPS_AT,
                SCALE_TYPE,
                OFFSETS_AT,
                dtype,
            )
            later = own
            if BLOCK == 16:
                later = load_blocks(
                    start,
                    table,
                    block + 1,
                    blocks,
                    GROUP_BLOCKS,
                    SCALES_AT,
                    GROUPS_AT,
                    SCALE_TYPE,
                    OFFSETS_AT,
                    dtype,
                )

        w = tl.permute(
            decode_words(words, planes, own, later, OFFSETS_AT, dtype), (1, 0, 2, 3, 4, 5)
        )
        # Put ADJACENT weights of a word side by side, as the instruction in use wants them.
        # Two gives column order; for four, the input is shuffled to match.
        w = tl.reshape(w, (TILE_ROWS, DEPTH // 32, 4, 8 // ADJACENT, ADJACENT))
        w = tl.reshape(tl.permute(w, (0, 1, 3, 2, 4)), (TILE_ROWS, DEPTH))
        if ADJACENT == 4:
            pairs = tl.reshape(x, (DEPTH // 16, 2, 4, 2, TILE_TOKENS))
            x = tl.reshape(tl.permute(pairs, (0, 2, 1, 3, 4)), (DEPTH, TILE_TOKENS))
        if TENSOR_MEMORY:
            # Triton would redo the reshapes above in shared memory, where they have no layout.
            w = opaque(w)
        total = tl.dot(w, x, total)
        if not TENSOR_MEMORY:
            total = finished(total)

    out_row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    if RANK:
        live = token < tl.where(tl.program_id(2) == 0, tokens, 0)  # Only the first split adds it.
        total = add_adapter(total, narrow, up, token, live, out_row, ROWS, RANK)
    if BIAS:
        total += tl.load(bias + out_row, out_row < ROWS, 0.0).to(tl.float32)
    target = output + (tl.program_id(2) * tokens + token) * ROWS + out_row
    tl.store(target, total.to(output.dtype.element_ty), (token < tokens) & (out_row < ROWS))


@triton.jit(do_not_specialize=["tokens"])
def sum_kernel(
    parts,
    bias,
    output,
    tokens,
    ROWS: tl.constexpr,
    BIAS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Add the splits in a fixed order; atomics would make the result vary from run to run."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    at, live = tl.program_id(1) * ROWS + row, row < ROWS
    total = tl.zeros((TILE,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * tokens * ROWS + at, live, 0.0)
    if BIAS:
        total += tl.load(bias + row, live, 0.0).to(tl.float32)
    tl.store(output + at, total.to(output.dtype.element_ty), live)
