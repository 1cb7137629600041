"""Products with frozen NF4 weights on INT8 tensor cores.

Both operands are rotated along the summed dimension, 64 values at a time. That leaves the product
as it is, but spreads outliers, so that one scale for each token and each output is enough. Forward
sums along a weight's columns and backward along its rows, so each has its own rotation and scales.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shardq.kernels.step import kernels_for
from shardq.kernels.step.reference import ROTATION, SMALLEST_PEAK
from shardq.tensor.nf4 import NF4Tensor

# More terms than this could overflow a 32-bit sum.
_MOST_TERMS = 2**31 // 127**2


def fits(weights: Sequence[NF4Tensor]) -> bool:
    sizes = [weights[0]._format.columns, *(weight._rows.shape[0] for weight in weights)]
    whole = all(size and size % ROTATION == 0 for size in sizes)
    return whole and max(sizes[0], sum(sizes[1:])) <= _MOST_TERMS


def _lines_of(weights: Sequence[NF4Tensor], peaks: Tensor, transposed: bool) -> Sequence[Tensor]:
    """Each weight's part of `peaks`. Transposed, they lie side by side and share all lines."""
    rows = [weight._rows.shape[0] for weight in weights]
    return [peaks] * len(rows) if transposed else peaks.split_with_sizes(rows)


def measure(weights: Sequence[NF4Tensor], dtype: torch.dtype) -> Tensor:
    """The *peaks*: the largest magnitude in each rotated row, and then in each rotated column."""
    like = weights[0]._rows.new_empty(0, dtype=dtype)
    sizes = [sum(weight._rows.shape[0] for weight in weights), weights[0]._format.columns]
    both = like.new_full((sum(sizes),), SMALLEST_PEAK, dtype=torch.float32)
    for transposed, peaks in zip((False, True), both.split(sizes), strict=True):
        for weight, own in zip(weights, _lines_of(weights, peaks, transposed), strict=True):
            kernels_for(like).measure_weight(weight._rows, weight._format, dtype, transposed, own)
    return both


def product(
    input: Tensor,
    weights: Sequence[NF4Tensor],
    both_peaks: Tensor,
    transposed: bool,
    thin: tuple[Tensor, Tensor] | None,
    out: Tensor,
) -> None:
    """Write `input @ cat(weights).T`, or `input @ cat(weights)`, plus `thin[0] @ thin[1].T`."""
    kernels, columns = kernels_for(input), weights[0]._format.columns
    peaks = both_peaks[-columns:] if transposed else both_peaks[:-columns]
    left, left_peaks = kernels.round_to_int8(input)
    right = left.new_empty(out.shape[1], input.shape[1])
    parts = right.split_with_sizes([w._rows.shape[0] for w in weights], int(transposed))
    for weight, own, part in zip(
        weights, _lines_of(weights, peaks, transposed), parts, strict=True
    ):
        kernels.decode_to_int8(weight._rows, weight._format, input.dtype, transposed, own, part)
    kernels.int8_product(left, left_peaks, right, peaks, thin, out)
