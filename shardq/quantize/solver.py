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
from shardq.kernels import feedback, ops, reference, tables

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


def solve(dense: Tensor, usage: Usage | None, fmt: RowFormat, rows_are_inputs: bool) -> Tensor:
    """Pack the matrix `dense`. Without `usage`, these are the bytes that `to_nf4` gives.

    A row that is an output is solved on its own, so any of them may be left out. Rows that are
    inputs, as in GPT-2's `Conv1D`, make up for each other and must all be there.
    """
    plain = ops.quantize(dense, fmt)
    if usage is None or dense.numel() == 0:
        return plain
    scales = reference.unpack_rows(plain, fmt)[1]
    if fmt.search and not rows_are_inputs:
        for rows in reference.row_chunks(dense, fmt):
            scales[rows] = _search(dense[rows], usage.cost, scales[rows], fmt)
    return round_with(scales, dense, usage, fmt, rows_are_inputs)


def round_with(
    scales: Tensor, dense: Tensor, usage: Usage, fmt: RowFormat, rows_are_inputs: bool
) -> Tensor:
    """Pack `dense` under these scales, each code making up for the errors before it."""
    if rows_are_inputs:
        spread = scales[usage.order].repeat_interleave(fmt.block_size, 1)[:, : fmt.columns]
    else:
        spread = scales.T[usage.order // fmt.block_size]
    by_input = dense if rows_are_inputs else dense.T
    ordered = feedback.round_in_turn(by_input[usage.order].float(), spread, usage.carry)
    codes = torch.empty_like(ordered).index_copy_(0, usage.order, ordered)
    return reference.pack_rows(codes if rows_are_inputs else codes.T.contiguous(), scales, fmt)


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
