"""PTX instructions that Triton's language lacks.

Triton's interpreter cannot run PTX, so each also has a plain form with the same result.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from shardq.kernels.triton.launch import INTERPRETED

_PLAIN = tl.constexpr(INTERPRETED or torch.version.hip is not None)


@triton.jit
def lane_table(values):
    """Sixteen float32 values, spread over the lanes of each warp, for `look_up`."""
    if _PLAIN:
        return values
    else:
        return tl.inline_asm_elementwise(
            "{.reg .b32 l; .reg .b64 a; mov.u32 l, %laneid; and.b32 l, l, 15;"
            " mad.wide.u32 a, l, 4, $1; ld.global.nc.f32 $0, [a];}",
            "=f,l",
            [values],
            tl.float32,
            False,
            1,
        )


@triton.jit
def look_up(table, index):
    """The values that the low 4 bits of `index` name. A shuffle needs no address arithmetic."""
    if _PLAIN:
        return tl.load(table + (index & 15))
    else:
        return tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=f,f,r", [table, index], tl.float32, False, 1
        )


@triton.jit
def load_word(pointer):
    """A load that Triton treats as arithmetic: it takes any layout, and repeats merge.

    It is not marked read-only (`.nc`): ptxas would then delay it until just before its use.
    """
    if _PLAIN:
        return tl.load(pointer)
    else:
        return tl.inline_asm_elementwise(
            "ld.global.b32 $0, [$1];", "=r,l", [pointer], tl.int32, True, 1
        )


@triton.jit
def prefetch(pointer):
    """Start bringing these addresses into the L2 cache."""
    if not _PLAIN:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointer], tl.int32, False, 1
        )


@triton.jit
def let_next_kernel_start():
    """If that one is a dependent launch."""
    if not _PLAIN and cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def wait_for_last_kernel():
    """In a dependent launch. Any other has waited before it started."""
    if not _PLAIN and cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def prmt(low, high, selector):
    """Byte n of the result is the byte of (low, high) that nibble n of `selector` names.

    Where a nibble's top bit is set, that byte's sign fills the result's byte.
    """
    if _PLAIN:
        result = 0
        for n in tl.static_range(4):
            nibble = selector >> 4 * n & 15
            byte = tl.where(nibble & 4 != 0, high, low) >> (nibble & 3) * 8 & 255
            result = result | tl.where(nibble & 8 != 0, (byte >> 7) * 255, byte) << 8 * n
        return result
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
        )


@triton.jit
def choose(mask, where_set, where_clear):
    """A bitwise select, as one instruction."""
    if _PLAIN:
        return mask & where_set | ~mask & where_clear
    else:
        return tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xCA;",
            "=r,r,r,r",
            [mask, where_set, where_clear],
            tl.int32,
            True,
            1,
        )


@triton.jit
def opaque(halves):
    """The same 16-bit values, by a step that Triton cannot move a reshape across."""
    if _PLAIN:
        return halves
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [halves], halves.dtype, True, 2)


@triton.jit
def finished(total):
    """The sums of a `tl.dot`, by a step that waits until the tensor cores are done with it.

    On Hopper, Triton lets a dot run on into the loop's next turn, which then overwrites a left
    operand that is in registers (triton-lang/triton#9433).
    """
    if _PLAIN:
        return total
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)


@triton.jit
def _to_half(value, DTYPE: tl.constexpr):
    return value.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def _from_half(word, DTYPE: tl.constexpr):
    return word.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)


@triton.jit
def pair_of(value, DTYPE: tl.constexpr):
    """A float32, rounded to DTYPE, in both halves of a word."""
    return _to_half(value, DTYPE) * 0x10001


# For two neighbouring values. $0 is both results, $1-2 the weights, $3-4 the updates, $5-6 the
# scale, $7-8 the dithers and $9-10 the bound. The last two `fma`s are negative for a small update.
_ADD_DITHERED = tl.constexpr("""{
    .reg .b32 a, b, c, nearest, small, mask;
    fma.rn.f32 a, $3, $5, $1; fma.rn.f32 b, $4, $6, $2; cvt.rn.bf16x2.f32 nearest, b, a;
    cvt.rn.bf16x2.f32 small, $2, $1; shl.b32 a, small, 16; and.b32 b, small, 0xFFFF0000;
    fma.rn.f32 a, $3, $5, a; fma.rn.f32 b, $4, $6, b;
    add.s32 a, a, $7; add.s32 b, b, $8; prmt.b32 small, a, b, 0x7632;
    abs.f32 a, $3; abs.f32 c, $1; neg.f32 c, c; fma.rn.f32 a, a, $9, c;
    abs.f32 b, $4; abs.f32 c, $2; neg.f32 c, c; fma.rn.f32 b, b, $10, c;
    prmt.b32 mask, a, b, 0xFFBB; lop3.b32 $0, mask, small, nearest, 0xCA;
}""")


@triton.jit
def add_dithered(weight, update, scale, dither, DTYPE: tl.constexpr):
    """`weight + scale * update` as DTYPE, rounded as in the reference's `decode_merged`.

    Triton would convert each value alone, which takes several times as long as a pair.
    """
    dropped: tl.constexpr = 16 if DTYPE == tl.bfloat16 else 13
    bound = tl.abs(scale) * 2 ** (22 - dropped)
    if _PLAIN or tl.float16 == DTYPE:
        total = (weight.to(DTYPE).to(tl.float32) + update * scale).to(tl.int32, bitcast=True)
        small = ((total + dither) >> dropped << dropped).to(tl.float32, bitcast=True)
        is_small = tl.abs(update) * bound < tl.abs(weight)
        return tl.where(is_small, small, weight + update * scale).to(DTYPE)
    else:
        operands = [weight, update, scale, dither, bound]
        return tl.inline_asm_elementwise(
            _ADD_DITHERED, "=r,r,r,r,r,r,r,r,r,r,r", operands, tl.bfloat16, True, 2
        )


@triton.jit
def multiply_pairs(left, right, DTYPE: tl.constexpr):
    """Multiply the halves of two words as DTYPE."""
    if _PLAIN:
        low = _from_half(left, DTYPE) * _from_half(right, DTYPE)
        high = _from_half(left >> 16, DTYPE) * _from_half(right >> 16, DTYPE)
        return _to_half(low, DTYPE) | _to_half(high, DTYPE) << 16
    elif tl.float16 == DTYPE:
        return tl.inline_asm_elementwise(
            "mul.rn.f16x2 $0, $1, $2;", "=r,r,r", [left, right], tl.int32, True, 1
        )
    else:
        # sm_80 has no bfloat16 multiply, so add -0.0.
        return tl.inline_asm_elementwise(
            "{.reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z;}",
            "=r,r,r",
            [left, right],
            tl.int32,
            True,
            1,
        )


@triton.jit
def subtract_pairs(left, right, DTYPE: tl.constexpr):
    """Subtract the halves of two words as DTYPE."""
    if _PLAIN:
        low = _from_half(left, DTYPE) - _from_half(right, DTYPE)
        high = _from_half(left >> 16, DTYPE) - _from_half(right >> 16, DTYPE)
        return _to_half(low, DTYPE) | _to_half(high, DTYPE) << 16
    elif tl.float16 == DTYPE:
        return tl.inline_asm_elementwise(
            "sub.rn.f16x2 $0, $1, $2;", "=r,r,r", [left, right], tl.int32, True, 1
        )
    else:
        # Nor has it a subtraction, so multiply by -1.0 and add.
        return tl.inline_asm_elementwise(
            "{.reg .b32 m; mov.b32 m, 0xBF80BF80; fma.rn.bf16x2 $0, $2, m, $1;}",
            "=r,r,r",
            [left, right],
            tl.int32,
            True,
            1,
        )
