"""A product on INT8 tensor cores, which applies the scales and the adapter as it stores."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from shardq.format import ceil_div
from shardq.kernels.triton.launch import aligned

# Tokens, outputs, depth, warps and stages, by whether a card has 200 KiB of shared memory.
# The large tile was tuned on an H100.
TILES = {True: (128, 256, 128, 8, 4), False: (128, 128, 128, 4, 3)}
# Programs walk down this many tiles of tokens at a time, so that their operands stay in the cache.
BAND = 8


@triton.jit(do_not_specialize=["tokens"])
def product_kernel(
    left,
    right,
    out,
    left_peaks,
    right_peaks,
    thin_left,
    thin_right,
    tokens,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
):
    in_band: tl.constexpr = BAND * ((OUTPUTS + WIDTH - 1) // WIDTH)
    band, within = tl.program_id(0) // in_band, tl.program_id(0) % in_band
    tall = tl.minimum(tl.cdiv(tokens, HEIGHT) - band * BAND, BAND)
    first_token, first_output = (band * BAND + within % tall) * HEIGHT, within // tall * WIDTH

    total = tl.zeros((HEIGHT, WIDTH), tl.int32)
    for depth in range(0, INPUTS, DEPTH):
        weights = right.load([first_output, depth])
        total = tl.dot(left.load([first_token, depth]), weights.T, total, out_dtype=tl.int32)

    # Spare tokens and outputs repeat the last one, and are never stored.
    token = tl.minimum(first_token + tl.arange(0, HEIGHT), tokens - 1)
    output = tl.minimum(first_output + tl.arange(0, WIDTH), OUTPUTS - 1)
    result = total.to(tl.float32) * (tl.load(left_peaks + token) * (1 / 127**2))[:, None]
    result *= tl.load(right_peaks + output)[None, :]
    for first in tl.static_range(0, RANK, 16):
        rank = first + tl.arange(0, 16)[None, :]
        factor = tl.load(thin_right + output[:, None] * RANK + rank)
        result = tl.dot(tl.load(thin_left + token[:, None] * RANK + rank), factor.T, result)
    out.store([first_token, first_output], result.to(out.dtype))


@functools.cache
def tile_for(device: torch.device) -> tuple[int, ...]:
    if device.type != "cuda":
        return TILES[True]  # The interpreter.
    return TILES[torch.cuda.get_device_properties(device).shared_memory_per_block_optin > 200 << 10]


def int8_product(
    left: Tensor,
    left_peaks: Tensor,
    right: Tensor,
    right_peaks: Tensor,
    thin: tuple[Tensor, Tensor] | None,
    out: Tensor,
) -> None:
    """The thin factors' rank must be a multiple of 16."""
    height, width, depth, warps, stages = tile_for(out.device)
    (tokens, inputs), outputs = left.shape, right.shape[0]
    with torch.cuda.device_of(out):
        product_kernel[(ceil_div(tokens, height) * ceil_div(outputs, width),)](
            TensorDescriptor.from_tensor(left, [height, depth]),
            TensorDescriptor.from_tensor(right, [width, depth]),
            TensorDescriptor.from_tensor(out, [height, width]),
            left_peaks,
            right_peaks,
            *(map(aligned, thin) if thin else (out, out)),
            *(tokens, outputs, inputs, thin[0].shape[1] if thin else 0, height, width, depth, BAND),
            num_warps=warps,
            num_stages=stages,
        )
