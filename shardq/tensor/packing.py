"""How a weight is packed, and changing that in place so that it can take stored bytes exactly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from shardq._compat import fsdp_internals
from shardq._compat.torch_internals import local_part
from shardq.format import RowFormat, ceil_div, format_for
from shardq.tensor.nf4 import NF4Tensor, as_swapped


@dataclass(frozen=True)
class Packing:
    """A `RowFormat` for any shape, and whether the weight is swapped ([Note: swapped stacks])."""

    block_size: int = 64
    scaler_block_size: int = 256
    double_quant: bool = True
    search: bool = True
    table: str = "nf4"
    swapped: bool = False
    scale_type: str | None = None
    offsets: bool = False

    @classmethod
    def of(cls, weight: Tensor) -> Packing | None:
        """None for a dense weight."""
        shard = local_part(weight)
        if not isinstance(shard, NF4Tensor):
            return None
        return cls._like(shard._format, shard._swapped)

    @classmethod
    def chosen_by(cls, swapped: bool = False, **options: Any) -> Packing:
        """What `to_nf4` makes with these options."""
        return cls._like(format_for(1, **options), swapped)

    @classmethod
    def _like(cls, fmt: RowFormat, swapped: bool) -> Packing:
        options = fmt.block_size, fmt.scaler_block_size, fmt.double_quant, fmt.search
        return cls(*options, fmt.table, swapped, fmt.scale_type, fmt.offsets)

    def fields(self) -> dict[str, Any]:
        """For files. Those of version 3 are left out where unused, so that older readers cope."""
        later = ("scale_type", "offsets")
        return {name: value for name, value in asdict(self).items() if value or name not in later}

    def same_kind(self, other: Packing) -> bool:
        """Whether they differ at most in NF4's options, which are the user's choice."""
        kinds = {(p.table, p.swapped, p.scale_type, p.offsets) for p in (self, other)}
        return len(kinds) == 1

    def row_format(self, shape: Sequence[int]) -> RowFormat:
        options = self.block_size, self.scaler_block_size, self.double_quant, self.search
        encoding = self.table, self.scale_type, self.offsets
        return RowFormat(shape[-2 if self.swapped else -1], *options, *encoding)

    def rows_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        leading = (*shape[:-2], shape[-1]) if self.swapped else shape[:-1]
        return (*leading, self.row_format(shape).row_bytes)

    def wrap(self, rows: Tensor, shape: Sequence[int], dtype: torch.dtype) -> NF4Tensor:
        """The weight of this shape that `rows` hold."""
        weight = NF4Tensor(rows, self.row_format(shape), dtype)
        return as_swapped(weight) if self.swapped else weight


def check_cuts(parameter: Any, packing: Packing) -> None:
    """Raise, on every rank alike, if the shards would start inside blocks of `packing`."""
    if local_part(parameter) is parameter:
        return
    dim = parameter.dim() - (2 if packing.swapped else 1)
    length = parameter.shape[dim]
    for ranks, placement in zip(parameter.device_mesh.shape, parameter.placements, strict=True):
        if getattr(placement, "dim", None) == dim and ceil_div(length, ranks) < length:
            length = ceil_div(length, ranks)
            if length % packing.block_size:
                raise NotImplementedError(
                    f"Shard({dim}) cuts a {tuple(parameter.shape)} weight at {length}, inside a "
                    f"block of {packing.block_size} of the stored one. Use Shard(0) for it."
                )


def repack_(parameter: Tensor, packing: Packing) -> None:
    """Turn a packed parameter, sharded or not, into zeros that are packed as `packing`."""
    with fsdp_internals.changing_bytes(parameter) as sharded:
        check_cuts(sharded, packing)
        shard = local_part(sharded)
        rows = torch.zeros(packing.rows_shape(shard.shape), dtype=torch.uint8, device=shard.device)
        shard.data = packing.wrap(rows, shard.shape, shard.dtype)
