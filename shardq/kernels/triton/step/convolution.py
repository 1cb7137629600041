"""The short causal convolution of a gated delta net, which stops at each sample's start."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardq.format import ceil_div
from shardq.kernels.triton.launch import Kernel, aligned

_TOKENS, _CHANNELS = 16, 256


@triton.jit(do_not_specialize=["tokens"])
def convolution_kernel(
    input,
    taps,
    firsts,
    grad,
    out,
    tokens,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    STAGE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """STAGE is "forward", or one of backward's two: "activation" and then "transposed"."""
    strips: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    token = (tl.program_id(0) // strips * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    channel = tl.program_id(0) % strips * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    channel = tl.broadcast_to(channel, (TOKENS, CHANNELS))
    live = (token < tokens) & (channel < WIDTH)
    total = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for age in tl.static_range(TAPS):
        other = token + age if STAGE == "transposed" else token - age
        later = other if STAGE == "transposed" else token
        seen = live & (tl.load(firsts + later, later < tokens, tokens) <= later - age)
        seen &= later < tokens
        tap = tl.load(taps + (TAPS - 1 - age) * WIDTH + channel, channel < WIDTH, 0.0)
        values = tl.load(input + other * WIDTH + channel, seen, 0.0)
        total += values.to(tl.float32) * tap.to(tl.float32)
    if STAGE == "forward":
        total *= tl.sigmoid(total)
    elif STAGE == "activation":
        opening = tl.sigmoid(total)
        upstream = tl.load(grad + token * WIDTH + channel, live, 0.0).to(tl.float32)
        total = upstream * opening * (1 + total * (1 - opening))
    tl.store(out + token * WIDTH + channel, total, live)


@functools.cache
def plan(shape: torch.Size, stage: str, device: torch.device, *_: Any) -> Kernel:
    """`shape` is that of the taps. The last arguments are the dtypes."""
    constants = {"WIDTH": shape[1], "TAPS": shape[0], "STAGE": stage}
    constants |= {"TOKENS": _TOKENS, "CHANNELS": _CHANNELS}
    return Kernel(convolution_kernel, device, constants, num_warps=4)


def _launch(stage: str, input: Tensor, taps: Tensor, firsts: Tensor, grad: Tensor) -> Tensor:
    out = input.new_empty(input.shape)
    kernel = plan(taps.shape, stage, input.device, input.dtype, taps.dtype)
    grid = (ceil_div(len(input), _TOKENS) * ceil_div(input.shape[1], _CHANNELS), 1, 1)
    kernel.launch(grid, (*map(aligned, (input, taps, firsts, grad)), out), len(input))
    return out


def convolve_forward(input: Tensor, taps: Tensor, firsts: Tensor) -> Tensor:
    return _launch("forward", input, taps, firsts, input)


def convolve_backward(input: Tensor, taps: Tensor, firsts: Tensor, grad: Tensor) -> Tensor:
    grad = _launch("activation", input, taps, firsts, grad)
    return _launch("transposed", grad, taps, firsts, grad)
