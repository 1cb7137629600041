"""Decoding codes to 16-bit weights in registers, for the fused matmuls.

Weights stay in pairs, one pair to a 32-bit word, from the lookup to the tensor core.

[Note: lookup by byte shuffle] `prmt(a, b, selector)` picks any four of the eight bytes in `a` and
`b`, so one instruction makes four lookups in a table of eight bytes. A 4-bit table has sixteen
values of two bytes. It is kept as four such tables, in the eight words called `planes`:

    planes 0, 1: low bytes of values 0-7      planes 4, 5: high bytes of values 0-7
    planes 2, 3: low bytes of values 8-15     planes 6, 7: high bytes of values 8-15

A code's low three bits index all four tables, and its top bit then chooses between the columns.
Read a selector from right to left: its last hex digit names the result's lowest byte.
"""

import triton
import triton.language as tl

from shardq.kernels.triton.ptx import choose, multiply_pairs, pair_of, prmt, subtract_pairs
from shardq.kernels.triton.scales import E4M3, FLOAT16, scale_of, scale_word


@triton.jit
def scale_pair(byte, bases, DTYPE: tl.constexpr):
    """A block's scale as DTYPE, in both halves of a word.

    `byte` is its scale byte, sign-extended to 32 bits. From the top, that holds a sign, 2 bits to
    add to an exponent, 3 bits of mantissa, and 2 bits that name one of the four exponents in the
    group word `bases`. See docs/format.md.
    """
    # Assemble a bfloat16. The mask keeps the sign (bit 15) and the 5 middle bits (8 to 4). The
    # shuffle takes the named byte of `bases`, with zeros above it; bit 7 starts the exponent.
    bits = (byte << 2 & 0x81F0) + (prmt(bases, 0, byte & 3 | 0x4440) << 7)
    # Byte 0 means a scale of zero. Any other byte, shifted up, exceeds all 16-bit values.
    bits = tl.minimum(bits.to(tl.uint32), (byte << 16).to(tl.uint32)).to(tl.int32)
    if DTYPE == tl.bfloat16:
        return bits * 0x10001  # copies the low half to the high half
    else:
        return pair_of((bits << 16).to(tl.float32, bitcast=True), DTYPE)


@triton.jit
def load_blocks(
    start,
    table,
    block,
    BLOCKS: tl.constexpr,
    GROUP_BLOCKS: tl.constexpr,
    SCALES_AT: tl.constexpr,
    GROUPS_AT: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    OFFSETS_AT: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """The scales and offsets of any blocks, as pairs. Past the row's end, the last stand in.

    The offsets mean nothing in a format without them.
    """
    block = tl.minimum(block, BLOCKS - 1)
    if GROUP_BLOCKS:
        byte = prmt(tl.load(start + SCALES_AT + block // 4), 0, tl.load(table + 16 + block % 4))
        scale = scale_pair(byte, tl.load(start + GROUPS_AT + block // GROUP_BLOCKS), DTYPE)
    elif SCALE_TYPE:
        word = tl.load(start + SCALES_AT + scale_word(block, SCALE_TYPE))
        selector = tl.load(table + (20 + block % 2 if SCALE_TYPE == FLOAT16 else 16 + block % 4))
        tensor_word = tl.load(start + GROUPS_AT) if SCALE_TYPE >= E4M3 else word
        scale = pair_of(scale_of(prmt(word, 0, selector), tensor_word, SCALE_TYPE), DTYPE)
    else:
        scale = pair_of(tl.load(start + SCALES_AT + block).to(tl.float32, bitcast=True), DTYPE)
    offset = scale
    if OFFSETS_AT:
        signed = prmt(tl.load(start + OFFSETS_AT + block // 4), 0, tl.load(table + 16 + block % 4))
        offset = pair_of(signed.to(tl.float32), DTYPE)
    return scale, offset


@triton.jit
def load_planes(table, row):
    # Odd rows read a copy. With one address, ptxas would keep the table in uniform registers
    # and move it out before each use.
    mine = table + row % 2 * 8
    return (
        tl.load(mine),
        tl.load(mine + 1),
        tl.load(mine + 2),
        tl.load(mine + 3),
        tl.load(mine + 4),
        tl.load(mine + 5),
        tl.load(mine + 6),
        tl.load(mine + 7),
    )


@triton.jit
def _scaled(pair, block, OFFSETS_AT: tl.constexpr, DTYPE: tl.constexpr):
    if OFFSETS_AT:
        pair = subtract_pairs(pair, block[1], DTYPE)
    return multiply_pairs(pair, block[0], DTYPE)


@triton.jit
def _decode_four(index, upper, planes, block, OFFSETS_AT: tl.constexpr, DTYPE: tl.constexpr):
    """Four codes to two pairs of scaled weights; see [Note: lookup by byte shuffle].

    The four lowest nibbles of `index` hold each code's low 3 bits. Each byte of `upper` is 255
    where its code is above 7, and 0 otherwise.
    """
    low = choose(upper, prmt(planes[2], planes[3], index), prmt(planes[0], planes[1], index))
    high = choose(upper, prmt(planes[6], planes[7], index), prmt(planes[4], planes[5], index))
    # Put each value's low and high byte side by side: values 0 and 1, then values 2 and 3.
    first = _scaled(prmt(low, high, 0x5140), block, OFFSETS_AT, DTYPE)
    return first, _scaled(prmt(low, high, 0x7362), block, OFFSETS_AT, DTYPE)


@triton.jit
def decode_words(words, planes, block, later_block, OFFSETS_AT: tl.constexpr, DTYPE: tl.constexpr):
    """Each word's 8 weights in the order of its nibbles, as three new dimensions of 2.

    `block` is a scale and an offset, as from `load_blocks`. The last four take `later_block`, which
    differs only for blocks of 16, where a word holds codes of two blocks.
    """
    # A selector digit above 7 spreads the top bit of the byte that it names over a whole byte.
    # That bit is the top bit of an odd code in `words`, and of an even code in `shifted`.
    index, shifted = words & 0x77777777, words * 16
    upper, later_upper = prmt(shifted, words, 0xD9C8), prmt(shifted, words, 0xFBEA)
    pair0, pair1 = _decode_four(index, upper, planes, block, OFFSETS_AT, DTYPE)
    pair2, pair3 = _decode_four(index >> 16, later_upper, planes, later_block, OFFSETS_AT, DTYPE)
    # `join` adds a last dimension, so this nesting gives the order 0, 1, 2, 3.
    pairs = tl.join(tl.join(pair0, pair2), tl.join(pair1, pair3))
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
