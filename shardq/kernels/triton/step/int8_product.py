"""A product on INT8 tensor cores, which applies the scales and the adapter as it stores."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from shardq.format import ceil_div
from shardq.kernels.triton.launch import aligned
from shardq.kernels.triton.tiles import Card, card_of

# Programs walk down this many tiles of tokens at a time, so that their operands stay in the cache.
BAND = 8
# The kernel indexes the thin factor in 32 bits.
MOST_THIN_VALUES = 2**31


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int
    descriptors: bool


def tile_for(card: Card) -> Tile:
    """Only Hopper's was tuned. The others were chosen to fit registers and shared memory."""
    if card.tensor_memory:  # With 8 warps, adding the adapter's term would spill.
        return Tile(128, 256, 128, 16, 4, descriptors=True)
    if card.descriptors:
        if card.shared_bytes > 200 << 10:
            return Tile(128, 256, 128, 8, 4, descriptors=True)
        return Tile(128, 128, 128, 4, 3, descriptors=True)
    # Without TMA, Triton reads a tensor descriptor one byte at a time.
    if card.shared_bytes > 160 << 10:
        return Tile(128, 256, 128, 8, 3, descriptors=False)
    return Tile(128, 128, 64, 4, 4, descriptors=False)


@triton.jit
def _lines(matrix, first, count, INPUTS: tl.constexpr, LINES: tl.constexpr, DEPTH: tl.constexpr):
    """Pointers to the start of LINES rows. Those past the last repeat it, and are never stored."""
    line = tl.minimum(tl.arange(0, LINES), count - 1 - first)
    return matrix + first.to(tl.int64) * INPUTS + (line[:, None] * INPUTS + tl.arange(0, DEPTH))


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
    DESCRIPTORS: tl.constexpr,
):
    """`left`, `right` and `out` are tensor descriptors, or else pointers to contiguous matrices."""
    in_band: tl.constexpr = BAND * ((OUTPUTS + WIDTH - 1) // WIDTH)
    band, within = tl.program_id(0) // in_band, tl.program_id(0) % in_band
    tall = tl.minimum(tl.cdiv(tokens, HEIGHT) - band * BAND, BAND)
    first_token, first_output = (band * BAND + within % tall) * HEIGHT, within // tall * WIDTH

    total = tl.zeros((HEIGHT, WIDTH), tl.int32)
    if not DESCRIPTORS:
        left = _lines(left, first_token, tokens, INPUTS, HEIGHT, DEPTH)
        right = _lines(right, first_output, OUTPUTS, INPUTS, WIDTH, DEPTH)
    for depth in range(0, INPUTS, DEPTH):
        if DESCRIPTORS:
            weights = right.load([first_output, depth])
            codes = left.load([first_token, depth])
        elif INPUTS % DEPTH:
            inside = depth + tl.arange(0, DEPTH)[None, :] < INPUTS
            weights, codes = tl.load(right + depth, inside, 0), tl.load(left + depth, inside, 0)
        else:
            weights, codes = tl.load(right + depth), tl.load(left + depth)
        total = tl.dot(codes, weights.T, total, out_dtype=tl.int32)

    # Spare tokens and outputs repeat the last one, and are never stored.
    token = tl.minimum(first_token + tl.arange(0, HEIGHT), tokens - 1)
    output = tl.minimum(first_output + tl.arange(0, WIDTH), OUTPUTS - 1)
    result = total.to(tl.float32) * (tl.load(left_peaks + token) * (1 / 127**2))[:, None]
    result *= tl.load(right_peaks + output)[None, :]
    for first in tl.static_range(0, RANK, 16):
        rank = first + tl.arange(0, 16)[None, :]
        factor = tl.load(thin_right + output[:, None] * RANK + rank)
        result = tl.dot(tl.load(thin_left + token[:, None] * RANK + rank), factor.T, result)
    if DESCRIPTORS:
        out.store([first_token, first_output], result.to(out.dtype))
    else:
        down, across = tl.arange(0, HEIGHT)[:, None], first_output + tl.arange(0, WIDTH)[None, :]
        target = out + first_token.to(tl.int64) * OUTPUTS + (down * OUTPUTS + across)
        live = (down < tokens - first_token) & (across < OUTPUTS)
        tl.store(target, result.to(out.dtype.element_ty), live)


def int8_product(
    left: Tensor,
    left_peaks: Tensor,
    right: Tensor,
    right_peaks: Tensor,
    thin: tuple[Tensor, Tensor] | None,
    out: Tensor,
    tile: Tile | None = None,
) -> None:
    """The thin factors' rank must be a multiple of 16. `tile` overrides the card's own."""
    height, width, depth, warps, stages, descriptors = tile or tile_for(card_of(out.device))
    (tokens, inputs), outputs = left.shape, right.shape[0]
    if thin and tokens > height and thin[0].numel() > MOST_THIN_VALUES:
        half = ceil_div(tokens, 2 * height) * height
        for rows in (slice(half), slice(half, None)):
            own = thin[0][rows], thin[1]
            int8_product(left[rows], left_peaks[rows], right, right_peaks, own, out[rows], tile)
        return
    if descriptors:
        blocks = [height, depth], [width, depth], [height, width]
        matrices = [*map(TensorDescriptor.from_tensor, (left, right, out), blocks)]
    else:
        matrices = [*map(aligned, (left, right, out))]
    with torch.cuda.device_of(out):
        product_kernel[(ceil_div(tokens, height) * ceil_div(outputs, width),)](
            *matrices,
            left_peaks,
            right_peaks,
            *(map(aligned, thin) if thin else (out, out)),
            *(tokens, outputs, inputs, thin[0].shape[1] if thin else 0),
            *(height, width, depth, BAND, descriptors),
            num_warps=warps,
            num_stages=stages,
            enable_fp_fusion=True,
        )
    if not descriptors and matrices[2] is not out:
        out.copy_(matrices[2])
