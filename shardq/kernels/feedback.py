"""Rounding a matrix one input at a time, each making up for the errors of those before it."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from shardq.kernels import ops, search
from shardq.kernels.twins import Function, twins_of

# Inputs that are rounded between two matrix products.
TILE = 64


def round_in_turn(weights: Tensor, scales: Tensor, carry: Tensor, table: str = "nf4") -> Tensor:
    """The codes for float32 `weights` (inputs, outputs), which become the errors.

    `scales` has one for each weight. Row `j` is rounded after `carry[i, j]` times the error of
    each earlier row `i` has been added to it.
    """
    errors, scales, carry = weights.contiguous(), scales.contiguous(), carry.contiguous()
    codes = torch.empty_like(errors, dtype=torch.uint8)
    kernels = _kernels(errors.device)
    values, midpoints, code_of = search.levels(errors.device, table)
    for start in range(0, len(errors), TILE):
        tile = slice(start, start + TILE)
        wanted = torch.addmm(errors[tile], carry[:start, tile].T, errors[:start])
        kernels.round_tile(
            wanted, errors[tile], scales[tile], carry[tile, tile], codes[tile], (values, midpoints)
        )
        if table != "nf4":  # The others' values are not in rising order.
            codes[tile] = code_of[codes[tile].int()]
    return codes


def round_tile(
    wanted: Tensor,
    errors: Tensor,
    scales: Tensor,
    carry: Tensor,
    codes: Tensor,
    levels: tuple[Tensor, Tensor],
) -> None:
    """Fill `codes` with places in `levels`, and subtract those from `errors`. Uses `wanted` up."""
    values, midpoints = levels
    # A block of zeros has the scale 0, and takes the code for 0.
    divisors = scales.masked_fill(scales == 0, torch.inf)
    rows = zip(wanted, errors, scales, divisors, carry, codes, strict=True)
    for later, (want, error, scale, divisor, shares, code) in enumerate(rows, 1):
        nearest = torch.bucketize(want / divisor, midpoints)
        code.copy_(nearest)
        error.sub_(values.index_select(0, nearest).mul_(scale))
        wanted[later:].addr_(shares[later:], error)


@functools.cache
def _kernels(device: torch.device) -> Any:
    plain = SimpleNamespace(round_tile=round_tile)
    if ops.backend(device) != "triton":
        return plain
    return twins_of(plain, "shardq.kernels.triton.feedback", agrees)


def agrees(fast: Function, slow: Function, args: tuple[Any, ...]) -> bool:
    """Nearly all outputs get the same codes. A tie that falls the other way changes the rest."""
    wanted, errors, scales, carry, codes, table = args
    results = [(errors.clone(), torch.zeros_like(codes)) for _ in range(2)]
    for function, (own_errors, own_codes) in zip((fast, slow), results, strict=True):
        function(wanted.clone(), own_errors, scales, carry, own_codes, table)
    (errors, codes), (expected_errors, expected_codes) = results
    close = (errors - expected_errors).abs() <= 1e-4 * scales.abs()
    return bool(((codes == expected_codes) & close).all(0).float().mean() > 0.95)
