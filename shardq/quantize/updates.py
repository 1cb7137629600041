"""Adding an update, such as an adapter's, to a packed matrix so that it survives the rounding.

A small update leaves each weight nearest to its old code. Error feedback moves some codes, but what
it leaves undone always lies against the update, so about half is lost. The update is therefore
magnified before rounding, until the part of it that reaches the outputs is whole. The scales stay,
so most weights keep their values exactly.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from shardq.kernels import ops, reference
from shardq.quantize import solver
from shardq.tensor.nf4 import NF4Tensor

_TRIES, _CLOSE = 10, 0.02
# The share that is kept grows faster than the magnification, about as its power 1 / _POWER.
_POWER, _LARGEST_STEP = 0.6, 3.0


def solve(before: NF4Tensor, after: Tensor, moments: Tensor, usage: solver.Usage) -> Tensor:
    """Packed rows for `after`, which is `before` with an update. Rows are outputs."""
    fmt, start = before.row_format, before.dequantize(torch.float32)
    update = after.float() - start.to(after.dtype).float()
    if not update.any():
        return before.packed
    effect = update @ (moments / moments.diagonal().mean())
    effect /= (effect * update).sum()

    def kept(packed: Tensor) -> float:
        return float((ops.dequantize(packed, fmt, torch.float32).sub_(start) * effect).sum())

    # A large update needs new scales, and no help.
    parts = reference.read_parts(before.packed, fmt)
    best = solver.solve(after, usage, fmt, rows_are_inputs=False, tensor_scales=parts.tensor_scales)
    miss = abs(kept(best) - 1)
    factor, low, high = 1.0, 0.0, math.inf
    for _ in range(_TRIES):
        if not miss > _CLOSE:
            break
        packed = solver.round_with(
            parts, start + factor * update, usage, fmt, rows_are_inputs=False
        )
        share = kept(packed)
        if abs(share - 1) < miss:
            best, miss = packed, abs(share - 1)
        low, high = (factor, high) if share < 1 else (low, factor)
        factor *= min(max(share, 1e-3) ** -_POWER, _LARGEST_STEP)
        if not low < factor < high:
            factor = (low + high) / 2
    return best
