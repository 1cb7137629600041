"""Which blocks FSDP2 gathers together."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import nn

from shardq.tensor.nf4 import NF4Tensor

# A gather costs the host a millisecond or two, whatever its size. Three buffers of a unit's size
# are alive at once, so larger units would cost more memory than the time is worth.
_MOST_BYTES = 384 << 20
_MOST_BLOCKS = 4
# With fewer, too little of the gathering would overlap the computation.
_FEWEST_UNITS = 4


def gather_units(
    blocks: Sequence[nn.Module], whole: Collection[nn.Parameter]
) -> list[list[nn.Module]]:
    """Runs of neighbouring blocks of one class. The parameters in `whole` are not gathered."""
    units: list[list[nn.Module]] = []
    most, total = min(_MOST_BLOCKS, len(blocks) // _FEWEST_UNITS), 0
    for block in blocks:
        moved = (p for p in block.parameters() if p not in whole)
        size = sum(p.packed.numel() if isinstance(p, NF4Tensor) else p.nbytes for p in moved)
        total += size
        if (
            units
            and len(units[-1]) < most
            and type(block) is type(units[-1][0])
            and total <= _MOST_BYTES
        ):
            units[-1].append(block)
        else:
            units.append([block])
            total = size
    return units
