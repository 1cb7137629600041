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


def product(
    input: Tensor,
    weights: Sequence[NF4Tensor],
    known_peaks: WeightPeaks,
    transposed: bool,
    thin: tuple[Tensor, Tensor] | None,
    out: Tensor,
) -> None:
    """Write `input @ cat(weights).T`, or `input @ cat(weights)`, plus `thin[0] @ thin[1].T`."""
    kernels, dtype = kernels_for(input), input.dtype
    rows = [weight._rows.shape[0] for weight in weights]
    peaks = known_peaks.get((transposed, dtype))
    known = peaks is not None and peaks.device == input.device
    if peaks is None or not known:
        peaks = input.new_full((out.shape[1],), SMALLEST_PEAK, dtype=torch.float32)
    own_peaks = [peaks] * len(rows) if transposed else peaks.split_with_sizes(rows)
    if not known:
        for weight, own in zip(weights, own_peaks, strict=True):
            kernels.measure_weight(weight._rows, weight._format, dtype, transposed, own)
        known_peaks[transposed, dtype] = peaks

    left, left_peaks = kernels.round_to_int8(input)
    right = left.new_empty(out.shape[1], input.shape[1])
    parts = right.split_with_sizes(rows, int(transposed))
    for weight, own, part in zip(weights, own_peaks, parts, strict=True):
        kernels.decode_to_int8(weight._rows, weight._format, dtype, transposed, own, part)
    kernels.int8_product(left, left_peaks, right, peaks, thin, out)
