"""What the writers of GGUF and of compressed-tensors share: a packed weight in servers' terms."""

from __future__ import annotations

import torch
from torch import Tensor

from shardq.format import RowFormat
from shardq.tensor.nf4 import NF4Tensor

# The nibble of each code, by table. INT4 is offset by 8; E2M1 is a sign and a magnitude.
_NIBBLES = {
    "int4": (*range(1, 16), 0),
    "iq4_nl": tuple(range(16)),
    "fp4": (*range(15, 8, -1), 0, 8, *range(1, 8)),
}
_E8M0_BIAS = 127


def table_of(fmt: RowFormat) -> str | None:
    """The `table=` whose files hold these rows. Unlike ours, published INT4 has larger blocks."""
    if fmt.offsets or fmt.table == "nf4":
        return None
    if fmt.table == "fp4" and fmt.has_tensor_scale:
        return "nvfp4" if fmt.block_size == 16 else None
    if fmt.table == "fp4":
        return "mxfp4" if fmt.block_size == 32 else None
    return fmt.table if fmt.block_size >= 32 else None


def in_whole_blocks(weight: NF4Tensor, inputs_first: bool) -> bool:
    """Whether its blocks run along the inputs and fill them, as servers need."""
    inputs = weight.shape[-2 if inputs_first else -1]
    return (weight._form == "transposed") == inputs_first and inputs % weight.block_size == 0


def nibbles(codes: Tensor, fmt: RowFormat) -> Tensor:
    return codes.new_tensor(_NIBBLES[fmt.table])[codes.int()]


def exponents(nibbles: Tensor, scales: Tensor) -> tuple[Tensor, Tensor] | None:
    """MXFP4's nibbles and E8M0 bytes. None unless every scale is a power of two, or zero."""
    fractions, powers = torch.frexp(scales)
    is_zero = scales == 0  # E8M0 has no zero.
    if not ((fractions == 0.5) | is_zero).all():
        return None
    blocks = nibbles.unflatten(1, (scales.shape[1], -1)).masked_fill(is_zero.unsqueeze(2), 0)
    return blocks.flatten(1), (powers - 1 + _E8M0_BIAS).to(torch.uint8)
