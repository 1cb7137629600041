"""Decoding the scales and offsets of format version 3, for every kernel that reads a weight.

SCALE_TYPE is as in `layout_constants`. See docs/format.md.
"""

import triton
import triton.language as tl

from shardq.format import SCALE_TYPES

# 0 stands for NF4's two kinds of scales.
NUMBERS = {name: number for number, name in enumerate((None, *SCALE_TYPES))}
FLOAT16, E8M0, E4M3 = (tl.constexpr(NUMBERS[name]) for name in ("float16", "e8m0", "e4m3"))


@triton.jit
def scale_of(bits, tensor_word, SCALE_TYPE: tl.constexpr):
    """A float32 from the stored scale in the low end of `bits`. Only E4M3 reads `tensor_word`."""
    if SCALE_TYPE == FLOAT16:
        scale = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif SCALE_TYPE == E8M0:
        scale = ((bits & 255) << 23).to(tl.float32, bitcast=True)
    else:
        # As a float16, whose exponent's bias is 8 more. Older cards cannot convert E4M3.
        half = ((bits & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        scale = half.to(tl.float32) * 256.0
        tensor_scale = tensor_word.to(tl.float32, bitcast=True)
        if SCALE_TYPE == E4M3:
            scale = scale * tensor_scale
        else:
            scale = tl.div_rn(scale, tl.where(scale == 0, 1.0, tensor_scale))
    return scale


@triton.jit
def scale_word(block, SCALE_TYPE: tl.constexpr):
    """Which of a row's words of scales holds the block's."""
    return block // (2 if SCALE_TYPE == FLOAT16 else 4)


@triton.jit
def scale_in(word, block, tensor_word, SCALE_TYPE: tl.constexpr):
    """The block's scale, from the word that `scale_word` names."""
    shift = block % 2 * 16 if SCALE_TYPE == FLOAT16 else block % 4 * 8
    return scale_of(word >> shift.to(tl.int32), tensor_word, SCALE_TYPE)


@triton.jit
def offset_in(word, block):
    """The block's offset as a float32, from word `block // 4` of the row's offsets."""
    return (word << (24 - block % 4 * 8).to(tl.int32) >> 24).to(tl.float32)
