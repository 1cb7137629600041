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

# The largest magnitude on each line of some rotated weights, by direction and dtype. It starts
# empty, is filled on first use, and must be emptied when the weights change.
WeightPeaks = dict[tuple[bool, torch.dtype], Tensor]


def fits(weights: Sequence[NF4Tensor]) -> bool:
    sizes = [weights[0]._format.columns, *(weight._rows.shape[0] for weight in weights)]
    whole = all(size and size % ROTATION == 0 for size in sizes)
    return whole and max(sizes[0], sum(sizes[1:])) <= _MOST_TERMS


def _lines_of(weights: Sequence[NF4Tensor], peaks: Tensor, transposed: bool) -> Sequence[Tensor]:
    """Each weight's part of `peaks`. Transposed, they lie side by side and share all lines."""
    rows = [weight._rows.shape[0] for weight in weights]
    return [peaks] * len(rows) if transposed else peaks.split_with_sizes(rows)


def _measure(weights: Sequence[NF4Tensor], like: Tensor, known: WeightPeaks) -> None:
    known.clear()
    sizes = (sum(weight._rows.shape[0] for weight in weights), weights[0]._format.columns)
    for transposed, size in zip((False, True), sizes, strict=True):
        peaks = like.new_full((size,), SMALLEST_PEAK, dtype=torch.float32)
        for weight, own in zip(weights, _lines_of(weights, peaks, transposed), strict=True):
            measure = kernels_for(like).measure_weight
            measure(weight._rows, weight._format, like.dtype, transposed, own)
        known[transposed, like.dtype] = peaks


def product(
    input: Tensor,
    weights: Sequence[NF4Tensor],
    known_peaks: WeightPeaks,
    transposed: bool,
    thin: tuple[Tensor, Tensor] | None,
    out: Tensor,
) -> None:
    """Write `input @ cat(weights).T`, or `input @ cat(weights)`, plus `thin[0] @ thin[1].T`."""
    kernels, key = kernels_for(input), (transposed, input.dtype)
    if key not in known_peaks or known_peaks[key].device != input.device:
        _measure(weights, input, known_peaks)
    peaks = known_peaks[key]
    left, left_peaks = kernels.round_to_int8(input)
    right = left.new_empty(out.shape[1], input.shape[1])
    parts = right.split_with_sizes([w._rows.shape[0] for w in weights], int(transposed))
    for weight, own, part in zip(
        weights, _lines_of(weights, peaks, transposed), parts, strict=True
    ):
        kernels.decode_to_int8(weight._rows, weight._format, input.dtype, transposed, own, part)
    kernels.int8_product(left, left_peaks, right, peaks, thin, out)
