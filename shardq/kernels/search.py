"""Choosing scales and codes for the tables that servers run, with scales in the servers' types.

Errors come from an integer table, and every floating-point step is one IEEE operation. So without
`cost`, every device gives the same result, whatever the number of rows.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from shardq.format import TABLES, ZERO_CODE, RowFormat
from shardq.kernels import scales as stored

# Where a block's largest weight is tried, in the table's units. The first is the usual choice.
# The table's own large values are among them, so that writing a weight's values back keeps them.
_PEAKS = {
    "int4": (-8, -7, 7, -6, -7.25, -7.5, -7.75, -8.25, -8.5, -8.8, -9.2, 7.35, -6.7),
    "iq4_nl": (-127, 113, -104, -116, -121, -133, -139, -147, 104, 108, 118, 124, 131),
    "fp4": (6, 4, 3, 6.4, 6.9, 5.6, 5.2, 4.4, 3.7),
}
_PEAKS_FOR_POWERS_OF_TWO = (6, 3)
# Errors are looked up at this many points for each unit of weight / scale / the table's extreme.
_RESOLUTION, _REACH = 2048, 2
_SMALLEST_SCALE = 2.0**-100


@functools.cache
def levels(device: torch.device, table: str) -> tuple[Tensor, Tensor, Tensor]:
    """A table's values in rising order, the midpoints between them, and their codes."""
    unsorted = torch.tensor(TABLES[table], dtype=torch.float32, device="cpu")
    values, codes = unsorted.sort(stable=True)
    return values.to(device), ((values[:-1] + values[1:]) / 2).to(device), codes.byte().to(device)


def _extreme(table: str) -> float:
    return max(map(abs, TABLES[table]))


@functools.cache
def _squared_errors(device: torch.device, table: str) -> Tensor:
    """Of the nearest value, in squared points."""
    points = torch.arange(-_REACH * _RESOLUTION, _REACH * _RESOLUTION + 1, device="cpu")
    values = levels(points.device, table)[0] * (_RESOLUTION / _extreme(table))
    return (points[:, None] - values).square().amin(1).round().to(device, torch.int32)


def tensor_scales_for(dense: Tensor, fmt: RowFormat) -> Tensor | None:
    """For each row alone, the tensor scale that puts its largest block near the top of E4M3.

    It is a power of two. Rows can then agree on one later, and bfloat16 holds every value exactly.
    """
    if not fmt.has_tensor_scale:
        return None
    peaks = dense.abs().amax(1, keepdim=True).float()
    powers = (peaks.view(torch.int32) & 0x7F800000).view(torch.float32)
    return stored.as_factors((powers * 2**-9).clamp_(min=_SMALLEST_SCALE), fmt)


def _rounded(wanted: Tensor, fmt: RowFormat) -> Tensor:
    """The nearest scales that the format's type holds."""
    if fmt.scale_type == "e8m0":
        return ((wanted.view(torch.int32) + (1 << 22)) & 0x7F800000).view(torch.float32)
    if fmt.has_tensor_scale:
        return wanted.clamp(max=stored.LARGEST_E4M3).to(torch.float8_e4m3fn).float()
    # llama.cpp holds INT4's scales in float16, and compressed-tensors in the model's dtype.
    return (wanted.bfloat16() if fmt.table == "int4" else wanted).half().float()


def best_scales(
    blocks: Tensor,
    fmt: RowFormat,
    dtype: torch.dtype,
    tensor_scales: Tensor | None,
    cost: Tensor | None = None,
) -> Tensor:
    """For float32 (rows, blocks, weights), the scales with the least squared error, times `cost`.

    A block that is too large for any scale of the type gets NaN.
    """
    low, high = blocks.amin(2), blocks.amax(2)
    peak = torch.where(high > -low, high, low)
    size = peak.abs().clamp_(min=_SMALLEST_SCALE)
    # Only float16 scales have a sign.
    wanted = peak if fmt.scale_type == "float16" else peak.abs()
    if tensor_scales is not None:
        wanted = wanted / stored.as_factors(tensor_scales, fmt).clamp(min=_SMALLEST_SCALE)
    errors, extreme = _squared_errors(blocks.device, fmt.table), _extreme(fmt.table)
    errors = errors if cost is None else errors.float()
    places = _PEAKS_FOR_POWERS_OF_TWO if fmt.scale_type == "e8m0" else _PEAKS[fmt.table]
    # Every value must be finite in `dtype`. The margin covers the rounding of a scale.
    largest = torch.finfo(dtype).max / extreme / (1.5 if fmt.scale_type == "e8m0" else 1.07)
    if tensor_scales is not None:
        largest = largest / stored.as_factors(tensor_scales, fmt)  # type: ignore[assignment]
    best, least = torch.full_like(peak, torch.nan), torch.full_like(peak, torch.inf)
    for place in places if fmt.search else places[:1]:
        candidate = _rounded((wanted * (1 / place)).clamp_(-largest, largest), fmt)
        step = stored.with_tensor_scale(candidate, tensor_scales, fmt) * (extreme / _RESOLUTION)
        # A scale of zero loses the whole block, and is taken only where no other is offered.
        vanishes = step == 0
        points = blocks / step.masked_fill(vanishes, 1)[..., None]
        index = points.add_(_REACH * _RESOLUTION + 0.5).clamp_(0, len(errors) - 1).int()
        each = errors.index_select(0, index.flatten()).view_as(blocks)
        total = each.sum(2, dtype=torch.int32).float() if cost is None else each.mul_(cost).sum(2)
        relative = step / size
        error = total.mul_(relative * relative).masked_fill_(vanishes, 2.0**100)
        better = error < least
        best, least = torch.where(better, candidate, best), torch.where(better, error, least)
    return best.masked_fill_(best == 0, 0)  # Never -0.


def nearest_codes(blocks: Tensor, scales: Tensor, table: str) -> Tensor:
    """`scales` include the tensor scale."""
    _, midpoints, codes = levels(blocks.device, table)
    nearest = torch.bucketize(blocks / scales[..., None], midpoints, out_int32=True)
    found = codes.index_select(0, nearest.flatten()).view_as(blocks)
    return found.masked_fill_((scales == 0)[..., None], ZERO_CODE)
