"""The thin products of adapters on experts."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.format import ceil_div
from shardq.kernels.triton.grouped.slots import gathered, group_of, most_slots, source_of, tile_of
from shardq.kernels.triton.launch import Kernel, aligned

_TOKENS, _WIDTH, _MOST_RANKS = 64, 128, 64


@triton.jit(do_not_specialize=["count"])
def narrow_kernel(
    input,
    sources,
    factor,
    ends,
    out,
    count,
    EXPERTS: tl.constexpr,
    RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATHER: tl.constexpr,
):
    expert, start, end = tile_of(ends, tl.program_id(0), EXPERTS, TOKENS)
    end = tl.minimum(end, count)
    if start >= end:  # See [Note: slots].
        return
    token = (start + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    rank = tl.program_id(1) * RANKS + tl.arange(0, RANKS)[None, :]
    own = factor + (expert.to(tl.int64) * RANK + rank) * COLUMNS
    inputs = input + source_of(sources, tl.minimum(token, end - 1), GATHER) * COLUMNS
    total = tl.zeros((TOKENS, RANKS), tl.float32)
    for first in range(0, COLUMNS, WIDTH):
        wide, tall = first + tl.arange(0, WIDTH)[None, :], first + tl.arange(0, WIDTH)[:, None]
        x = tl.load(inputs + wide, wide < COLUMNS, 0.0)
        total = tl.dot(x, tl.load(own + tall, (tall < COLUMNS) & (rank < RANK), 0.0), total)
    stored = (token < end) & (rank < RANK)
    tl.store(out + token * RANK + rank, total.to(out.dtype.element_ty), stored)


@triton.jit(do_not_specialize=["count"])
def outer_kernel(
    narrow,
    wide,
    sources,
    ends,
    out,
    count,
    RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATHER: tl.constexpr,
):
    """One program sums a whole group: atomics would make the result vary from run to run."""
    expert = tl.program_id(1).to(tl.int64)
    start, end = group_of(ends, expert)
    end = tl.minimum(end, count)
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[:, None]
    rank = tl.program_id(2) * RANKS + tl.arange(0, RANKS)[None, :]
    total = tl.zeros((WIDTH, RANKS), tl.float32)
    for first in range(start, end, TOKENS):
        token = (first + tl.arange(0, TOKENS)).to(tl.int64)
        across, down = token[None, :], token[:, None]
        at = source_of(sources, tl.minimum(across, end - 1), GATHER) * COLUMNS + column
        left = tl.load(wide + at, (across < end) & (column < COLUMNS), 0.0)
        right = tl.load(narrow + down * RANK + rank, (down < end) & (rank < RANK), 0.0)
        total = tl.dot(left, right, total)
    target = out + (expert * RANK + rank) * COLUMNS + column
    tl.store(target, total.to(out.dtype.element_ty), (column < COLUMNS) & (rank < RANK))


@functools.cache
def _plan(
    experts: int, rank: int, columns: int, gather: bool, device: torch.device, dtype: torch.dtype
) -> tuple[Kernel, Kernel, int]:
    ranks = min(_MOST_RANKS, max(16, triton.next_power_of_2(rank)))
    sizes = {"RANK": rank, "COLUMNS": columns, "RANKS": ranks, "TOKENS": _TOKENS, "WIDTH": _WIDTH}
    sizes["GATHER"] = gather
    return (
        Kernel(narrow_kernel, device, {"EXPERTS": experts, **sizes}, num_warps=4),
        Kernel(outer_kernel, device, sizes, num_warps=4),
        ceil_div(rank, ranks),
    )


def narrow(input: Tensor, sources: Tensor | None, factor: Tensor, ends: Tensor) -> Tensor:
    count, (experts, rank, columns) = len(input if sources is None else sources), factor.shape
    out = input.new_empty(count, rank)
    if count:
        kernel, _, pieces = _plan(
            experts, rank, columns, sources is not None, out.device, out.dtype
        )
        grid = (most_slots(count, experts, _TOKENS), pieces, 1)
        kernel.launch(grid, (*gathered(input, sources), aligned(factor), aligned(ends), out), count)
    return out


def outer(narrow: Tensor, wide: Tensor, sources: Tensor | None, ends: Tensor) -> Tensor:
    (count, rank), experts, columns = narrow.shape, len(ends), wide.shape[1]
    if not count:
        return wide.new_zeros(experts, rank, columns)
    out = wide.new_empty(experts, rank, columns)
    _, kernel, pieces = _plan(experts, rank, columns, sources is not None, out.device, out.dtype)
    grid = (ceil_div(columns, _WIDTH), experts, pieces)
    kernel.launch(grid, (aligned(narrow), *gathered(wide, sources), aligned(ends), out), count)
    return out
