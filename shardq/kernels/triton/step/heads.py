"""From some of a projection's columns to heads that are normed and rotated, and back."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.kernels.step.reference import Heads
from shardq.kernels.triton.launch import Kernel, aligned

# Values in a program.
_TILE = 1024


@triton.jit
def _columns(WIDTH: tl.constexpr, HEADS: tl.constexpr):
    """With every head spelled out, all loads get one layout and need no shared memory."""
    tile: tl.constexpr = triton.next_power_of_2(WIDTH + (WIDTH == 0))
    return tl.broadcast_to(tl.arange(0, tile)[None, :], (HEADS, tile))


@triton.jit
def _load(start, live, WIDTH: tl.constexpr, HEADS: tl.constexpr):
    column = _columns(WIDTH, HEADS)
    return tl.load(start + column, live & (column < WIDTH), 0.0).to(tl.float32)


@triton.jit
def _store(start, values, live, WIDTH: tl.constexpr, HEADS: tl.constexpr, ADD: tl.constexpr):
    column = _columns(WIDTH, HEADS)
    if ADD:
        values += _load(start, live, WIDTH, HEADS)
    tl.store(start + column, values, live & (column < WIDTH))


@triton.jit
def _load_head(start, live, CUT: tl.constexpr, HEADS: tl.constexpr):
    """The first and the second value of each pair, and the values that are in none.

    CUT holds the number of pairs, where they start, whether a pair's values are neighbours, the
    number of other values, and where those start.
    """
    if CUT[2]:
        both = _load(start + CUT[1], live, 2 * CUT[0], HEADS)
        first, second = tl.split(tl.reshape(both, (HEADS, triton.next_power_of_2(CUT[0]), 2)))
    else:
        first = _load(start + CUT[1], live, CUT[0], HEADS)
        second = _load(start + CUT[1] + CUT[0], live, CUT[0], HEADS)
    rest = (
        _load(start + CUT[4], live, CUT[3], HEADS) if CUT[3] else tl.zeros((HEADS, 1), tl.float32)
    )
    return first, second, rest


@triton.jit
def _mean(first, second, rest, SIZE: tl.constexpr):
    return (tl.sum(first + second, 1, keep_dims=True) + tl.sum(rest, 1, keep_dims=True)) / SIZE


@triton.jit(do_not_specialize=["unused"])
def heads_kernel(
    joined,
    joined_grad,
    apart,
    weight,
    cos,
    sin,
    unused,
    WIDTH: tl.constexpr,
    START: tl.constexpr,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    CUT: tl.constexpr,
    ROTATE: tl.constexpr,
    NORM: tl.constexpr,
    WEIGHT: tl.constexpr,
    BACKWARD: tl.constexpr,
    ADD: tl.constexpr,
    HEADS: tl.constexpr,
):
    """Forward writes the heads to `apart`, and backward reads their gradient there."""
    parts: tl.constexpr = (COUNT + HEADS - 1) // HEADS
    token = (tl.program_id(0) // parts).to(tl.int64)
    head = tl.program_id(0) % parts * HEADS + tl.arange(0, HEADS)[:, None]
    live, in_joined = head < COUNT, token * WIDTH + START + head * STRIDE
    apart += (token * COUNT + head) * SIZE

    first, second, rest = _load_head(apart if BACKWARD else joined + in_joined, live, CUT, HEADS)
    if ROTATE:
        cosine = _load(cos + token * CUT[0], live, CUT[0], HEADS)
        sine = _load(sin + token * CUT[0], live, CUT[0], HEADS)
        if BACKWARD:
            first, second = first * cosine + second * sine, second * cosine - first * sine
    if NORM is not None:
        raw1, raw2, raw3 = first, second, rest
        if BACKWARD:
            raw1, raw2, raw3 = _load_head(joined + in_joined, live, CUT, HEADS)
        inverse = tl.rsqrt(_mean(raw1 * raw1, raw2 * raw2, raw3 * raw3, SIZE) + NORM[0])
        if WEIGHT:
            scale1, scale2, scale3 = _load_head(weight, live, CUT, HEADS)
            first, second = first * (scale1 + NORM[1]), second * (scale2 + NORM[1])
            rest *= scale3 + NORM[1]
        else:
            first, second, rest = first * NORM[1], second * NORM[1], rest * NORM[1]
        if BACKWARD:
            along = _mean(first * raw1, second * raw2, rest * raw3, SIZE) * inverse * inverse
            first, second, rest = first - raw1 * along, second - raw2 * along, rest - raw3 * along
        first, second, rest = first * inverse, second * inverse, rest * inverse
    if ROTATE and not BACKWARD:
        first, second = first * cosine - second * sine, second * cosine + first * sine

    target = joined_grad + in_joined if BACKWARD else apart
    if CUT[2]:
        _store(target + CUT[1], tl.interleave(first, second), live, 2 * CUT[0], HEADS, ADD)
    else:
        _store(target + CUT[1], first, live, CUT[0], HEADS, ADD)
        _store(target + CUT[1] + CUT[0], second, live, CUT[0], HEADS, ADD)
    if CUT[3]:
        _store(target + CUT[4], rest, live, CUT[3], HEADS, ADD)


@functools.cache
def plan(
    width: int, heads: Heads, pairs: int, modes: tuple[bool, ...], device: torch.device, *_: Any
) -> tuple[Kernel, int]:
    """The kernel, and its programs for each token. The last arguments are the dtypes.

    `modes` say whether the norm has a weight, whether this is backward, and whether it adds.
    """
    rest = heads.size - 2 * pairs
    starts = (rest, 0) if heads.rotates_end else (0, 2 * pairs)
    together = min(_TILE // triton.next_power_of_2(heads.size), triton.next_power_of_2(heads.count))
    constants: dict[str, Any] = dict(
        zip(("WIDTH", "START", "COUNT", "SIZE", "STRIDE"), (width, *heads), strict=False)
    )
    constants["CUT"] = pairs, starts[0], heads.rotary == "pairs", rest, starts[1]
    constants |= {"ROTATE": bool(heads.rotary), "NORM": heads.norm, "HEADS": max(together, 1)}
    constants |= dict(zip(("WEIGHT", "BACKWARD", "ADD"), modes, strict=True))
    kernel = Kernel(heads_kernel, device, constants, num_warps=2)
    return kernel, triton.cdiv(heads.count, max(together, 1))


def _launch(
    joined: Tensor, out: Any, apart: Tensor, heads: Heads, add: bool, *lookups: Tensor | None
) -> None:
    """`lookups` are the norm's weight, the cosines and the sines."""
    pairs = lookups[1].shape[1] if heads.rotary else heads.size // 2  # type: ignore[union-attr]
    read = [apart if tensor is None else aligned(tensor) for tensor in lookups]
    modes = lookups[0] is not None, out is not None, add
    dtypes = (tensor.dtype for tensor in (apart, *read))
    kernel, parts = plan(joined.shape[1], heads, pairs, modes, apart.device, *dtypes)
    tensors = aligned(joined), apart if out is None else out, apart, *read
    kernel.launch((len(apart) * parts, 1, 1), tensors, 0)


def heads_forward(joined: Tensor, heads: Heads, weight: Any, cos: Any, sin: Any) -> Tensor:
    apart = joined.new_empty(len(joined), heads.count, heads.size)
    _launch(joined, None, apart, heads, False, weight, cos, sin)
    return apart


def heads_backward(
    joined: Any, heads: Heads, weight: Any, cos: Any, sin: Any, grad: Tensor, add: bool, out: Tensor
) -> None:
    _launch(joined if heads.norm else out, out, aligned(grad), heads, add, weight, cos, sin)
