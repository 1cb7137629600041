"""The masked softmax between the two products of chunked attention. A program takes one row."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.kernels.step.reference import KEY_STEP
from shardq.kernels.triton.launch import Kernel, aligned

_TILE = 1024


@triton.jit
def _scores(logits, key, keys, first, last, SCALE: tl.constexpr, CAP: tl.constexpr):
    """The scores, and their slope by the logits."""
    scores = tl.load(logits + key, key < keys, 0.0) * SCALE
    slope = tl.full(key.shape, SCALE, tl.float32)
    if CAP is not None:
        squashed = 2 * tl.sigmoid(scores * (2 / CAP)) - 1
        scores, slope = squashed * CAP, SCALE * (1 - squashed * squashed)
    return tl.where((key >= first) & (key <= last), scores, float("-inf")), slope


@triton.jit(do_not_specialize=["steps"])
def attention_softmax_kernel(
    logits,
    earliest,
    weights,
    lse,
    grad_weights,
    along,
    grad_logits,
    steps,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BACKWARD: tl.constexpr,
    STEP: tl.constexpr,
    TILE: tl.constexpr,
):
    keys, query = steps * STEP, tl.program_id(0) // GROUP
    first, last = tl.load(earliest + query), keys - tl.num_programs(0) // GROUP + query
    row = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
    logits += row * keys
    if BACKWARD:
        total, subtracted = tl.load(lse + row), tl.load(along + row)
    else:
        peak, mass = -1e30, 0.0
        for tile in range(first // TILE, last // TILE + 1):
            key = tile * TILE + tl.arange(0, TILE)
            scores, _ = _scores(logits, key, keys, first, last, SCALE, CAP)
            higher = tl.maximum(peak, tl.max(scores))
            peak, mass = higher, mass * tl.exp(peak - higher) + tl.sum(tl.exp(scores - higher))
        total = peak + tl.log(mass)
        tl.store(lse + row, total)
    for tile in range(tl.cdiv(keys, TILE)):
        key = tile * TILE + tl.arange(0, TILE)
        scores, slope = _scores(logits, key, keys, first, last, SCALE, CAP)
        own = tl.exp(scores - total)
        tl.store(weights + row * keys + key, own, key < keys)
        if BACKWARD:
            upstream = tl.load(grad_weights + row * keys + key, key < keys, 0.0)
            tl.store(
                grad_logits + row * keys + key, own * (upstream - subtracted) * slope, key < keys
            )


@functools.cache
def plan(group: int, scale: float, cap: Any, backward: bool, device: Any, dtype: Any) -> Kernel:
    constants = {"GROUP": group, "SCALE": scale, "CAP": cap, "BACKWARD": backward}
    constants |= {"STEP": KEY_STEP, "TILE": _TILE}
    return Kernel(attention_softmax_kernel, device, constants, num_warps=4)


def _launch(settings: tuple[Any, ...], logits: Tensor, earliest: Tensor, *others: Tensor) -> None:
    heads, rows, keys = logits.shape
    kernel = plan(rows // len(earliest), *settings, logits.device, others[0].dtype)
    kernel.launch(
        (rows, heads, 1), tuple(map(aligned, (logits, earliest, *others))), keys // KEY_STEP
    )


def attention_softmax(
    logits: Tensor, earliest: Tensor, scale: float, cap: float | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    weights, lse = logits.new_empty(logits.shape, dtype=dtype), logits.new_empty(logits.shape[:2])
    _launch((scale, cap, False), logits, earliest, weights, lse, logits, lse, weights)
    return weights, lse


def attention_softmax_backward(
    logits: Tensor,
    earliest: Tensor,
    scale: float,
    cap: float | None,
    dtype: torch.dtype,
    grad_weights: Tensor,
    lse: Tensor,
    along: Tensor,
) -> tuple[Tensor, Tensor]:
    weights, grad_logits = (logits.new_empty(logits.shape, dtype=dtype) for _ in range(2))
    _launch((scale, cap, True), logits, earliest, weights, lse, grad_weights, along, grad_logits)
    return weights, grad_logits
