"""From one projection's output to query, key and value heads with rotary positions, and back."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.kernels.step.reference import HeadNorms
from shardq.kernels.triton.launch import Kernel, aligned

# Heads in a program.
_HEADS = 8


@triton.jit
def _load_halves(pointer, live, SIZE: tl.constexpr):
    first, second = tl.load(pointer, live, 0.0), tl.load(pointer + SIZE // 2, live, 0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _mean(first, second, SIZE: tl.constexpr):
    return tl.sum(first + second, 1, keep_dims=True) / SIZE


@triton.jit(do_not_specialize=["positions"])
def heads_kernel(
    joined,
    joined_grad,
    query,
    key,
    value,
    cos,
    sin,
    query_norm,
    key_norm,
    positions,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    OFFSET: tl.constexpr,
    BACKWARD: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
):
    """Backward reads gradients from `query`, `key` and `value`. EPSILON None means no norms."""
    query_parts: tl.constexpr = (QUERIES + HEADS - 1) // HEADS
    key_parts: tl.constexpr = (KEYS + HEADS - 1) // HEADS
    token = (tl.program_id(0) // (query_parts + 2 * key_parts)).to(tl.int64)
    part = tl.program_id(0) % (query_parts + 2 * key_parts)
    is_query, turns = part < query_parts, part < query_parts + key_parts
    count = tl.where(is_query, QUERIES, KEYS)
    before = tl.where(is_query, 0, tl.where(turns, QUERIES, QUERIES + KEYS))
    head = tl.where(is_query, part, (part - query_parts) % key_parts) * HEADS
    head += tl.arange(0, HEADS)[:, None]
    # With every head spelled out, all loads get one layout and need no shared memory.
    column = tl.broadcast_to(tl.arange(0, HALF)[None, :], (HEADS, HALF))
    inside = column < SIZE // 2
    live = inside & (head < count)
    in_joined = (token * (QUERIES + 2 * KEYS) + before + head) * SIZE + column
    apart, norm = value, key_norm
    if is_query:
        apart, norm = query, query_norm
    elif turns:
        apart = key
    apart += (token * count + head) * SIZE + column

    first, second = _load_halves(apart if BACKWARD else joined + in_joined, live, SIZE)
    if turns:
        cos1, cos2 = _load_halves(cos + token % positions * SIZE + column, inside, SIZE)
        sin1, sin2 = _load_halves(sin + token % positions * SIZE + column, inside, SIZE)
        if BACKWARD:
            first, second = first * cos1 + second * sin2, second * cos2 - first * sin1
        if EPSILON is not None:
            weight1, weight2 = _load_halves(norm + column, inside, SIZE)
            raw1, raw2 = _load_halves(joined + in_joined, live, SIZE)
            inverse = tl.rsqrt(_mean(raw1 * raw1, raw2 * raw2, SIZE) + EPSILON)
            first, second = first * (weight1 + OFFSET), second * (weight2 + OFFSET)
            if BACKWARD:
                along = _mean(first * raw1, second * raw2, SIZE) * inverse * inverse
                first, second = first - raw1 * along, second - raw2 * along
            first, second = first * inverse, second * inverse
        if not BACKWARD:
            first, second = first * cos1 - second * sin1, second * cos2 + first * sin2
    target = joined_grad + in_joined if BACKWARD else apart
    tl.store(target, first, live)
    tl.store(target + SIZE // 2, second, live)


@functools.cache
def plan(
    counts: tuple[int, int], size: int, norm: Any, backward: bool, device: torch.device, *_: Any
) -> tuple[Kernel, int]:
    """The kernel, and its programs for each token. The last arguments are the dtypes."""
    constants = {"QUERIES": counts[0], "KEYS": counts[1], "SIZE": size}
    constants |= {"EPSILON": norm[0], "OFFSET": norm[1], "BACKWARD": backward, "HEADS": _HEADS}
    constants["HALF"] = triton.next_power_of_2(size // 2)
    parts = triton.cdiv(counts[0], _HEADS) + 2 * triton.cdiv(counts[1], _HEADS)
    return Kernel(heads_kernel, device, constants, num_warps=2), parts


def _launch(
    joined: Tensor,
    joined_grad: Tensor | None,
    heads: tuple[Tensor, ...],
    angles: tuple[Tensor, Tensor],
    norms: HeadNorms | None,
) -> None:
    (batch, length, queries, size), backward = heads[0].shape, joined_grad is not None
    lookups = (*map(aligned, angles), *map(aligned, norms[:2] if norms else angles))
    kernel, parts = plan(
        (queries, heads[1].shape[2]),
        size,
        norms[2:] if norms else (None, 0.0),
        backward,
        joined.device,
        *(tensor.dtype for tensor in (joined, *lookups)),
    )
    tensors = (aligned(joined), heads[0] if joined_grad is None else joined_grad, *heads, *lookups)
    kernel.launch((batch * length * parts, 1, 1), tensors, angles[0].numel() // size)


def heads_forward(
    joined: Tensor, cos: Tensor, sin: Tensor, counts: tuple[int, int], norms: HeadNorms | None
) -> tuple[Tensor, ...]:
    (batch, length, _), size = joined.shape, cos.shape[-1]
    heads = tuple(joined.new_empty(batch, length, count, size) for count in (*counts, counts[1]))
    _launch(joined, None, heads, (cos, sin), norms)
    return heads


def heads_backward(
    grads: tuple[Tensor, ...], cos: Tensor, sin: Tensor, joined: Any, norms: HeadNorms | None
) -> Tensor:
    batch, length, queries, size = grads[0].shape
    result = grads[0].new_empty(batch, length, (queries + 2 * grads[1].shape[2]) * size)
    _launch(joined if norms else result, result, tuple(map(aligned, grads)), (cos, sin), norms)
    return result
