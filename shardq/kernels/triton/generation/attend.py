"""Flash attention over a paged KV cache, for decoding and for prefill.

A program takes one key head of one sequence, with a few tokens' queries of all the heads that share
it. With few sequences, several programs split the keys, and a second kernel joins their results.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.format import ceil_div
from shardq.kernels.generation.reference import Scores
from shardq.kernels.triton.launch import Kernel, aligned
from shardq.kernels.triton.tiles import card_of


@triton.jit(do_not_specialize=["width"])
def paged_attention_kernel(
    query,
    keys,
    values,
    table,
    slots,
    starts,
    positions,
    sinks,
    out,
    lse,
    width,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    CHUNK: tl.constexpr,
    SINKS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    TILE_VALUES: tl.constexpr,
):
    part, sequence, key_head = tl.program_id(0) % SPLITS, tl.program_id(1), tl.program_id(2)
    first = tl.load(starts + sequence) + tl.program_id(0) // SPLITS * TILE_TOKENS
    end = tl.load(starts + sequence + 1)
    if first < end:
        row = tl.arange(0, TILE_TOKENS * TILE_HEADS)
        live = (first + row // TILE_HEADS < end) & (row % TILE_HEADS < GROUP)
        token = tl.minimum(first + row // TILE_HEADS, end - 1)
        head = key_head * GROUP + tl.minimum(row % TILE_HEADS, GROUP - 1)
        at = token * (KEY_HEADS * GROUP) + head
        column, value_column = tl.arange(0, TILE_SIZE), tl.arange(0, TILE_VALUES)
        in_head, in_value = column[None, :] < SIZE, value_column[None, :] < VALUE_SIZE
        queries = tl.load(query + at[:, None] * SIZE + column, live[:, None] & in_head, 0.0)
        position = tl.load(positions + token).to(tl.int32)
        earliest = position * 0
        if WINDOW is not None:
            earliest = tl.maximum(position - (WINDOW - 1), 0)
        if CHUNK is not None:
            earliest = position - position % CHUNK
        last, pages = tl.max(position), table + tl.load(slots + sequence) * width

        peak, mass = tl.full(row.shape, -1e30, tl.float32), tl.zeros(row.shape, tl.float32)
        if SINKS:  # One more logit, with no value.
            peak = tl.where(part == 0, tl.load(sinks + head).to(tl.float32), peak)
            mass += tl.where(part == 0, 1.0, 0.0)
        total = tl.zeros((TILE_TOKENS * TILE_HEADS, TILE_VALUES), tl.float32)
        for tile in range(tl.min(earliest) // TILE_KEYS + part, last // TILE_KEYS + 1, SPLITS):
            key = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
            page = tl.load(pages + tile // (PAGE // TILE_KEYS))
            place = ((page * PAGE + key % PAGE) * KEY_HEADS + key_head)[:, None]
            stored = key[:, None] <= last
            tile_keys = tl.load(keys + place * SIZE + column, stored & in_head, 0.0)
            scores = tl.dot(queries, tl.trans(tile_keys)) * SCALE
            if CAP is not None:
                scores = (2 * tl.sigmoid(scores * (2 / CAP)) - 1) * CAP
            seen = (key[None, :] >= earliest[:, None]) & (key[None, :] <= position[:, None])
            scores = tl.where(seen, scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            tile_values = tl.load(
                values + place * VALUE_SIZE + value_column, stored & in_value, 0.0
            )
            total = tl.dot(weights.to(tile_values.dtype), tile_values, total * fade[:, None])
            peak, mass = higher, mass * fade + tl.sum(weights, 1)

        mass = tl.where(mass == 0, 1.0, mass)  # A part with no keys; its peak weighs nothing.
        at = at * SPLITS + part
        target = out + at[:, None] * VALUE_SIZE + value_column
        tl.store(target, total / mass[:, None], live[:, None] & in_value)
        if SPLITS > 1:
            tl.store(lse + at, peak + tl.log(mass), live)


@triton.jit(do_not_specialize=["unused"])
def join_kernel(
    parts, lse, out, unused, SIZE: tl.constexpr, SPLITS: tl.constexpr, TILE: tl.constexpr
):
    part, column = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, TILE)
    logits = tl.load(lse + part)
    weights = tl.exp(logits - tl.max(logits))
    outputs = tl.load(parts + part[:, None] * SIZE + column, column[None, :] < SIZE, 0.0)
    joined = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * SIZE + column, joined, column < SIZE)


@functools.cache
def plan(
    shapes: tuple[int, ...], scores: Scores, splits: int, prefills: bool, sinks: Any, *kinds: Any
) -> tuple[Kernel, Kernel, int]:
    """Both kernels, and the tokens of a program. `sinks` is their dtype."""
    heads, page, key_heads, size, value_size = shapes
    group = heads // key_heads
    tile_heads, tile_size, tile_values = (
        max(triton.next_power_of_2(n), least)
        for n, least in ((group, 1 if prefills else 16), (size, 16), (value_size, 16))
    )
    # Wider heads leave registers and shared memory for fewer rows.
    rows = max(min(64, 8192 // tile_size), 16)
    tokens = max(rows // tile_heads, 1) if prefills else 1
    keys = min(rows, 32) if prefills else rows  # More would spill on consumer cards.
    constants: dict[str, Any] = dict(zip(("SCALE", "WINDOW", "CAP", "CHUNK"), scores, strict=True))
    constants |= {"KEY_HEADS": key_heads, "GROUP": group, "SIZE": size, "VALUE_SIZE": value_size}
    constants |= {"PAGE": page, "SINKS": sinks is not None, "SPLITS": splits}
    constants |= {"TILE_TOKENS": tokens, "TILE_HEADS": tile_heads, "TILE_KEYS": min(keys, page)}
    constants |= {"TILE_SIZE": tile_size, "TILE_VALUES": tile_values}
    options = {"num_warps": 8 if tile_size > 256 else 4, "num_stages": 2}
    joins = {"SIZE": value_size, "SPLITS": splits, "TILE": tile_values}
    attend = Kernel(paged_attention_kernel, kinds[0], constants, **options)
    return attend, Kernel(join_kernel, kinds[0], joins, num_warps=2), tokens


def attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    longest: int,
    scores: Scores,
    sinks: Tensor | None,
) -> Tensor:
    (tokens, heads, _), key_heads, size = query.shape, keys.shape[2], values.shape[3]
    # How many programs each sequence and key head may have, if a processor is to get about two.
    room = 2 * card_of(query.device).processors / (len(slots) * key_heads)
    splits = 1 if longest > 1 or room < 2 else 4 if room < 8 else 16
    shapes, kinds = (heads, *keys.shape[1:], size), (query.device, query.dtype)
    sinks_dtype = None if sinks is None else sinks.dtype
    attend, join, each = plan(shapes, scores, splits, longest > 1, sinks_dtype, *kinds)
    out = parts = lse = query.new_empty(tokens, heads, size)
    if splits > 1:
        parts = query.new_empty(tokens, heads, splits, size, dtype=torch.float32)
        lse = parts.new_empty(tokens, heads, splits)
    tensors = query, keys, values, table, slots, starts, positions, out if sinks is None else sinks
    grid = ceil_div(longest, each) * splits, len(slots), key_heads
    attend.launch(grid, (*map(aligned, tensors), parts, lse), table.shape[1])
    if splits > 1:
        join.launch((tokens * heads, 1, 1), (parts, lse, out), 0)
    return out
