"""Summing each token's rows from its experts, in a fixed order."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.format import ceil_div
from shardq.kernels.triton.launch import Kernel, aligned

_WIDTH = 1024


@triton.jit(do_not_specialize=["count"])
def collect_kernel(
    rows, places, out, count, CHOICES: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside = column < COLUMNS
    total = tl.zeros((WIDTH,), tl.float32)
    for choice in tl.static_range(CHOICES):
        place = tl.load(places + token * CHOICES + choice)
        # Broadcast first: Triton 3.9's interpreter turns a broadcast comparison into integers.
        live = inside & (tl.broadcast_to(place, (WIDTH,)) < count)
        row = tl.load(rows + place * COLUMNS + column, live, 0.0)
        total += row.to(tl.float32)
    tl.store(out + token * COLUMNS + column, total.to(out.dtype.element_ty), inside)


@functools.cache
def _plan(choices: int, columns: int, device: torch.device, dtype: torch.dtype) -> Kernel:
    constants = {"CHOICES": choices, "COLUMNS": columns, "WIDTH": _WIDTH}
    return Kernel(collect_kernel, device, constants, num_warps=4)


def collect(rows: Tensor, places: Tensor) -> Tensor:
    (tokens, choices), (count, columns) = places.shape, rows.shape
    if not (rows.numel() and places.numel()):
        return rows.new_zeros(tokens, columns)
    out = rows.new_empty(tokens, columns)
    kernel = _plan(choices, columns, out.device, out.dtype)
    tensors = (aligned(rows), aligned(places.long()), out)
    kernel.launch((tokens, ceil_div(columns, _WIDTH), 1), tensors, count)
    return out
