"""The gated delta rule as a recurrence. A program holds some columns of one head's state."""

from __future__ import annotations

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from shardq.format import ceil_div
from shardq.kernels.triton.launch import Kernel, aligned

_COLUMNS = 32


@triton.jit(do_not_specialize=["unused"])
def recurrence_kernel(
    query,
    key,
    value,
    log_decay,
    strength,
    states,
    slots,
    starts,
    out,
    unused,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    TILE_VALUES: tl.constexpr,
):
    sequence, head = tl.program_id(1), tl.program_id(2)
    row, column = (
        tl.arange(0, TILE_SIZE),
        tl.program_id(0) * TILE_VALUES + tl.arange(0, TILE_VALUES),
    )
    states += ((tl.load(slots + sequence) * HEADS + head) * SIZE + row[:, None]) * VALUE_SIZE
    inside = (row[:, None] < SIZE) & (column[None, :] < VALUE_SIZE)
    state = tl.load(states + column, inside, 0.0)
    for token in range(tl.load(starts + sequence), tl.load(starts + sequence + 1)):
        at = token * HEADS + head
        in_keys, in_values = at // (HEADS // KEY_HEADS) * SIZE + row, at * VALUE_SIZE + column
        queries = tl.load(query + in_keys, row < SIZE, 0.0).to(tl.float32)[:, None]
        keys = tl.load(key + in_keys, row < SIZE, 0.0).to(tl.float32)[:, None]
        values = tl.load(value + in_values, column < VALUE_SIZE, 0.0).to(tl.float32)
        state *= tl.exp(tl.load(log_decay + at).to(tl.float32))
        correction = (values - tl.sum(keys * state, 0)) * tl.load(strength + at).to(tl.float32)
        state += keys * correction[None, :]
        tl.store(out + in_values, tl.sum(queries * state, 0) * SIZE**-0.5, column < VALUE_SIZE)
    tl.store(states + column, state, inside)


@functools.cache
def plan(key_heads: int, shape: tuple[int, ...], device: Any, *_: Any) -> Kernel:
    """`shape` is that of a state. The last arguments are the dtypes."""
    constants = dict(zip(("HEADS", "SIZE", "VALUE_SIZE"), shape, strict=True))
    constants |= {"KEY_HEADS": key_heads, "TILE_SIZE": triton.next_power_of_2(shape[1])}
    return Kernel(recurrence_kernel, device, constants | {"TILE_VALUES": _COLUMNS}, num_warps=4)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    states: Tensor,
    slots: Tensor,
    starts: Tensor,
) -> Tensor:
    inputs, out = (query, key, value, log_decay, strength), value.new_empty(value.shape)
    kernel = plan(key.shape[1], states.shape[1:], query.device, *(x.dtype for x in inputs))
    grid = ceil_div(value.shape[2], _COLUMNS), len(slots), value.shape[1]
    kernel.launch(grid, (*map(aligned, inputs), states, aligned(slots), aligned(starts), out), 0)
    return out
