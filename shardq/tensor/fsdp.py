"""FSDP2's all-gather hooks: one input, the packed rows, which carry codes and scales."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.tensor import internals
from shardq.tensor.nf4 import FUNCTIONS, NF4Tensor, handles


def _padded_length(shard: NF4Tensor) -> int:
    """Rows that every rank sends. All ranks raise here alike, before the collective."""
    plan = internals.calling_fsdp_plan()
    if plan is None:
        raise RuntimeError(
            "fsdp_pre_all_gather was not called by fully_shard, or torch "
            f"{torch.__version__} calls it in a way this shardq does not know. Upgrade shardq."
        )
    if plan.shard_dim != 0:
        raise NotImplementedError(
            f"fully_shard cannot gather packed NF4 weights placed with Shard({plan.shard_dim}). "
            "Have shard_placement_fn return Shard(0) or None for them."
        )
    if shard._rows.dim() == 1:
        raise NotImplementedError(
            "fully_shard cannot shard a 1-D NF4 parameter, which is a single packed row. "
            "Keep it dense, or pass it in ignored_params."
        )
    if plan.reshards_to_subgroup:
        raise NotImplementedError(
            "fully_shard cannot use an integer reshard_after_forward with packed NF4 weights. "
            "Pass True or False, or use a 2-D mesh (HSDP) to gather within a node."
        )
    return plan.padded_length


@handles(FUNCTIONS, "fsdp_pre_all_gather")
class _PreAllGather:
    """The hook takes one argument: with five, FSDP2 wants short ranks to send the dense shape."""

    # FSDP2 inspects the hook before every gather, which for a method costs more than the hook.
    __signature__ = inspect.signature(lambda mesh: None)

    def __init__(self, shard: NF4Tensor) -> None:
        self.shard = shard

    def __call__(self, mesh: Any) -> tuple[tuple[Tensor, ...], None]:
        shard, rows = self.shard, self.shard._rows
        # Asked once. FSDP2 makes a new object whenever it cuts or moves a shard.
        if shard._gathered_length is None:
            shard._gathered_length = _padded_length(shard)
        missing = shard._gathered_length - rows.shape[0]
        if missing:
            rows = F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, missing))
        return (rows,), None


@handles(FUNCTIONS, "fsdp_post_all_gather")
def _post_all_gather(
    shard: NF4Tensor, gathered: Tensor, dtype: torch.dtype, out: Tensor | None
) -> tuple[NF4Tensor, tuple[Tensor, ...]] | None:
    if out is None:
        return NF4Tensor(gathered, shard._format, dtype), ()
    # `out` is a view of the buffer that FSDP2 has just refilled.
    out = internals.local_part(out)
    if type(out) is NF4Tensor and not out._format.same_layout(shard._format):
        raise RuntimeError(
            f"A sharded NF4 weight changed from {out._format} to {shard._format} after its first "
            "forward. Load with assign=False, or load before the first forward."
        )
    return None
