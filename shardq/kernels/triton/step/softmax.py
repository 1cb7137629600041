"""A target's log-probability, and its gradient written over the logits."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.kernels.triton.launch import Kernel, aligned

_TILE = 8192


@triton.jit
def _scores(pointer, live, SCALE: tl.constexpr, CAP: tl.constexpr):
    scores = tl.load(pointer, live, 0.0).to(tl.float32) * SCALE
    if CAP > 0:
        scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # tanh
    return scores


@triton.jit(do_not_specialize=["unused"])
def softmax_kernel(
    logits,
    targets,
    out,
    unused,
    WORDS: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    DIFFERENTIATE: tl.constexpr,
    TILE: tl.constexpr,
):
    start = logits + tl.program_id(0).to(tl.int64) * WORDS
    target, index = tl.load(targets + tl.program_id(0)), tl.arange(0, TILE)
    known = (target >= 0) & (target < WORDS)
    picked = tl.where(known, _scores(start + target, known, SCALE, CAP), float("nan"))
    peak, total = -3e38, 0.0
    for first in range(0, WORDS, TILE):
        live = first + index < WORDS
        scores = tl.where(live, _scores(start + first + index, live, SCALE, CAP), -float("inf"))
        higher = tl.maximum(peak, tl.max(scores))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(scores - higher))
        peak = higher
    log_total = tl.log(total)
    tl.store(out + tl.program_id(0), picked - peak - log_total)
    if DIFFERENTIATE:
        tl.debug_barrier()  # Every thread has read the target's logit.
        for first in range(0, WORDS, TILE):
            live = first + index < WORDS
            scores = _scores(start + first + index, live, SCALE, CAP)
            slope = tl.where(first + index == target, 1.0, 0.0) - tl.exp(scores - peak - log_total)
            if CAP > 0:
                slope *= 1 - scores * scores * (1 / CAP**2)
            tl.store(start + first + index, slope, live)


@functools.cache
def plan(words: int, rule: tuple[float, float], differentiate: bool, device: Any, _: Any) -> Kernel:
    constants = {"WORDS": words, "SCALE": rule[0], "CAP": rule[1], "DIFFERENTIATE": differentiate}
    tile = min(_TILE, triton.next_power_of_2(words))
    return Kernel(softmax_kernel, device, constants | {"TILE": tile}, num_warps=max(tile // 512, 1))


def log_softmax_at(
    logits: Tensor, targets: Tensor, scale: float, cap: float | None, differentiate: bool
) -> Tensor:
    """`logits` is a whole tensor, not a view; `targets` is int64."""
    (tokens, words), rule = logits.shape, (float(scale), float(cap or 0))
    out = logits.new_empty(tokens, dtype=torch.float32)
    kernel = plan(words, rule, differentiate, logits.device, logits.dtype)
    kernel.launch((tokens, 1, 1), (logits, aligned(targets), out), 0)
    return out
