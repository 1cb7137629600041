"""Rounding a matrix one input at a time, each making up for the errors of those before it."""

from __future__ import annotations

import functools
import importlib

import torch
from torch import Tensor

from shardq.format import NF4_VALUES
from shardq.kernels import ops

# Inputs that are rounded between two matrix products.
TILE = 64


@functools.cache
def levels(device: torch.device) -> tuple[Tensor, Tensor]:
    """The NF4 values, and the midpoints between them."""
    values = torch.tensor(NF4_VALUES, dtype=torch.float32, device=device)
    return values, (values[:-1] + values[1:]) / 2


def round_in_turn(weights: Tensor, scales: Tensor, carry: Tensor) -> Tensor:
    """The codes for float32 `weights` (inputs, outputs), which become the errors.

    `scales` has one for each weight. Row `j` is rounded after `carry[i, j]` times the error of
    each earlier row `i` has been added to it.
    """
    errors, scales, carry = weights.contiguous(), scales.contiguous(), carry.contiguous()
    codes = torch.empty_like(errors, dtype=torch.uint8)
    step, table = round_tile, levels(errors.device)
    if ops.backend(errors.device) == "triton":
        step = importlib.import_module("shardq.kernels.triton.feedback").round_tile
    for start in range(0, len(errors), TILE):
        tile = slice(start, start + TILE)
        wanted = torch.addmm(errors[tile], carry[:start, tile].T, errors[:start])
        step(wanted, errors[tile], scales[tile], carry[tile, tile], codes[tile], table)
    return codes


def round_tile(
    wanted: Tensor,
    errors: Tensor,
    scales: Tensor,
    carry: Tensor,
    codes: Tensor,
    levels: tuple[Tensor, Tensor],
) -> None:
    """Fill `codes`, and subtract their values from `errors`. `wanted` is used up."""
    values, midpoints = levels
    # A block of zeros has the scale 0, and takes the code for 0.
    divisors = scales.masked_fill(scales == 0, torch.inf)
    rows = zip(wanted, errors, scales, divisors, carry, codes, strict=True)
    for later, (want, error, scale, divisor, shares, code) in enumerate(rows, 1):
        nearest = torch.bucketize(want / divisor, midpoints)
        code.copy_(nearest)
        error.sub_(values.index_select(0, nearest).mul_(scale))
        wanted[later:].addr_(shares[later:], error)
