"""Choosing a matrix's scales and codes by how its inputs are used.

With `H` the sum of `x x^T` over a layer's inputs `x`, a row's error `e` costs its output `e H e^T`.
The scales are searched first, each input weighted by its share of that cost. The codes are then
chosen one input at a time, the most used first, and each makes up for the errors before it: GPTQ
(Frantar et al., 2022), in the form that needs no inverse (Chee et al., 2023).
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.format import NF4_VALUES, RowFormat
from shardq.kernels import feedback, ops, reference, search, tables
from shardq.kernels.reference import Parts
from shardq.kernels.scales import with_tensor_scale

FEWEST_TOKENS = 32
# Shares of an input's own mean square, and of the mean input's, that are added to the former.
# They keep the solution from fitting the sample's accidents, which matter more in a small one.
_OWN_DAMPING = 0.2
_SMALL_SAMPLE_DAMPING = 1.0
_COMMON_DAMPING = 0.01

_NEIGHBOURS = (0, -1, 1, -2, 2, -3, -4)
# The search looks errors up at this many points for each unit of weight / scale, up to _REACH.
_RESOLUTION, _REACH = 1024, 2
# A row's 8-bit scales are exact if they lie within this factor of each other.
_SCALE_RANGE = 2.0**14


class Usage(NamedTuple):
    """What the solver needs to know about a layer's inputs."""

    order: Tensor  # The inputs, in the order in which they are rounded.
    carry: Tensor  # In that order: how much of input i's error the later input j makes up for.
    cost: Tensor  # In the layer's order: what an input's squared error costs after that.


def usage_of(moments: Tensor, tokens: int) -> Usage | None:
    """From the sum of `x x^T` over `tokens` inputs. None if it says too little or is singular."""
    power = moments.diagonal()
    mean = power.mean()
    if tokens < FEWEST_TOKENS or not 0 < mean < torch.inf:
        return None
    # Other text may use an input that was dead in this sample, so it counts as an average one.
    power = torch.where(power > 0, power / mean, 1)
    rising = power.argsort(stable=True)
    damped = moments[rising[:, None], rising].div_(mean)
    own = _OWN_DAMPING + _SMALL_SAMPLE_DAMPING * len(power) / tokens
    damped.diagonal().copy_(power[rising] * (1 + own) + _COMMON_DAMPING)
    factor, failed = torch.linalg.cholesky_ex(damped)
    del damped
    pivots = factor.diagonal().clone()
    if failed or not pivots.isfinite().all():
        return None
    cost = torch.empty_like(pivots).index_copy_(0, rising, pivots.square())
    return Usage(rising.flip(0), factor.div_(pivots).flip(0, 1), cost)


def solve(
    dense: Tensor,
    usage: Usage | None,
    fmt: RowFormat,
    rows_are_inputs: bool,
    tensor_scales: Tensor | None = None,
) -> Tensor:
    """Pack the matrix `dense`. Without `usage`, these are the bytes that `ops.quantize` gives.

    A row that is an output is solved on its own, so any of them may be left out. Rows that are
    inputs, as in GPT-2's `Conv1D`, make up for each other and must all be there. If the format has
    a tensor scale, `tensor_scales` fixes it, with one number or one for each row.
    """
    if usage is None or dense.numel() == 0:
        return ops.quantize(dense, fmt)
    if fmt.scale_type:
        cost = None if rows_are_inputs else usage.cost
        parts = _served_scales(dense, cost, fmt, tensor_scales)
    else:
        parts = reference.read_parts(ops.quantize(dense, fmt), fmt)
        if fmt.search and fmt.table == "nf4" and not rows_are_inputs:
            for rows in reference.row_chunks(dense, fmt):
                parts.scales[rows] = _search(dense[rows], usage.cost, parts.scales[rows], fmt)
    return round_with(parts, dense, usage, fmt, rows_are_inputs)


def round_with(
    parts: Parts, dense: Tensor, usage: Usage, fmt: RowFormat, rows_are_inputs: bool
) -> Tensor:
    """Pack `dense` with all of `parts` but its codes. Each makes up for the errors before it."""

    def spread(of_blocks: Tensor) -> Tensor:
        if rows_are_inputs:
            return of_blocks[usage.order].repeat_interleave(fmt.block_size, 1)[:, : fmt.columns]
        return of_blocks.T[usage.order // fmt.block_size]

    scales = spread(with_tensor_scale(parts.scales, parts.tensor_scales, fmt))
    weights = (dense if rows_are_inputs else dense.T)[usage.order].float()
    if parts.offsets is not None:
        weights += spread(parts.offsets) * scales
    ordered = feedback.round_in_turn(weights, scales, usage.carry, fmt.table)
    codes = torch.empty_like(ordered).index_copy_(0, usage.order, ordered)
    codes = codes if rows_are_inputs else codes.T.contiguous()
    return reference.write_parts(parts._replace(codes=codes), fmt)


def _served_scales(
    dense: Tensor, cost: Tensor | None, fmt: RowFormat, tensor_scales: Tensor | None
) -> Parts:
    """Parts with no codes yet."""
    padding, shape = (0, -fmt.columns % fmt.block_size), (-1, fmt.block_size)
    cost = None if cost is None else F.pad(cost, padding).unflatten(0, shape)
    if tensor_scales is None:
        tensor_scales = search.tensor_scales_for(dense, fmt)
    else:
        tensor_scales = tensor_scales.to(dense.device).reshape(-1, 1).expand(len(dense), 1)
    scales = dense.new_empty(len(dense), fmt.blocks, dtype=torch.float32)
    for rows in reference.row_chunks(dense, fmt):
        blocks = F.pad(dense[rows].float(), padding).contiguous().unflatten(1, shape)
        own = None if tensor_scales is None else tensor_scales[rows]
        scales[rows] = search.best_scales(blocks, fmt, dense.dtype, own, cost)
    if scales.isnan().any():
        ops.quantize(dense, fmt)  # It raises, with the cause.
    offsets = torch.zeros_like(scales, dtype=torch.int8) if fmt.offsets else None
    return Parts(scales.new_empty(0, dtype=torch.uint8), scales, tensor_scales, offsets)


@functools.cache
def _squared_errors(device: torch.device) -> Tensor:
    """Of the nearest code, for each point of weight / scale."""
    points = torch.arange(-_REACH * _RESOLUTION, _REACH * _RESOLUTION + 1, device=device)
    values = torch.tensor(NF4_VALUES, dtype=torch.float32, device=device)
    return (points.float()[:, None] / _RESOLUTION - values).square().amin(1)


def _search(dense: Tensor, cost: Tensor, plain: Tensor, fmt: RowFormat) -> Tensor:
    """For each block, the scale near its largest weight, of either sign, that costs least."""
    padding, shape = (0, -fmt.columns % fmt.block_size), (-1, fmt.block_size)
    blocks = F.pad(dense.float(), padding).unflatten(1, shape)
    cost = F.pad(cost, padding).unflatten(0, shape)
    errors = _squared_errors(dense.device)
    largest = tables.largest_scale(dense.dtype, fmt.double_quant)
    centre = blocks.abs().amax(2).view(torch.int32)
    if fmt.double_quant:
        centre = (centre + tables.STEP // 2) & -tables.STEP
    centre = centre.clamp(tables.SMALLEST_SCALE, largest)
    best, least = plain, torch.full_like(plain, torch.inf)
    for offset in _NEIGHBOURS:
        bits = centre + (largest - centre).clamp_(max=offset * tables.STEP)
        scale = bits.view(torch.float32)
        points = (blocks / scale[..., None]).mul_(_RESOLUTION).add_(_REACH * _RESOLUTION + 0.5)
        index = points.int().flatten()
        size = (scale / centre.view(torch.float32)).square_()
        for signed, table in ((scale, errors), (-scale, errors.flip(0))):
            error = table.index_select(0, index).view_as(blocks).mul_(cost).sum(2).mul_(size)
            best = torch.where(error < least, signed, best)
            least = torch.minimum(error, least)
    best = best.masked_fill(plain == 0, 0)
    if not fmt.double_quant:
        return best
    too_small = (best != 0) & (best.abs() < best.abs().amax(1, keepdim=True) / _SCALE_RANGE)
    return torch.where(too_small.any(1, keepdim=True), plain, best)
