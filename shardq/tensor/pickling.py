"""Pickling, which `torch.save` and distributed checkpoints use."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardq.format import FORMAT_VERSION, LATEST_VERSION, TABLES, RowFormat
from shardq.tensor.nf4 import FUNCTIONS, NF4Tensor, as_swapped, from_packed, handles


def _rebuild_nf4(version: int, packed: Tensor, fields: dict[str, Any]) -> Tensor:
    """Stored files call this by its name, `shardq._rebuild_nf4`: never rename it."""
    table = "nf4" if version == FORMAT_VERSION else fields.get("table")
    if version not in range(FORMAT_VERSION, LATEST_VERSION + 1) or table not in TABLES:
        raise ValueError(
            f"This packed weight has format version {version!r} and the table {table!r}, but this "
            f"shardq reads versions up to {LATEST_VERSION} and {', '.join(TABLES)}. Upgrade shardq."
        )
    shape = fields["shape"]
    fmt = RowFormat(
        shape[-1],
        fields["block_size"],
        fields["scaler_block_size"],
        fields["double_quant"],
        fields["search"],
        table,
        fields.get("scale_type"),
        fields.get("offsets", False),
    )
    tensor: Tensor = from_packed(packed, shape, fields["dtype"], fmt)
    if fields.get("swapped"):
        tensor = as_swapped(tensor)  # type: ignore[arg-type]
    elif fields["form"] == "transposed":
        tensor = tensor.mT
    if fields["form"] == "flat":
        tensor = tensor.view(-1)
    return torch.nn.Parameter(tensor, requires_grad=False) if fields["parameter"] else tensor


_rebuild_nf4.__module__ = "shardq"
torch.serialization.add_safe_globals([_rebuild_nf4])


@handles(FUNCTIONS, Tensor.__reduce_ex__)
def _reduce(func: Any, tensor: NF4Tensor, protocol: int) -> tuple[Any, ...]:
    packed, fmt = tensor.packed, tensor.row_format
    # A slice would write its whole buffer.
    if not packed.is_contiguous() or packed.untyped_storage().nbytes() != packed.numel():
        packed = packed.clone(memory_format=torch.contiguous_format)
    fields = {
        "shape": (*tensor._rows.shape[:-1], fmt.columns),
        "dtype": tensor.dtype,
        "block_size": fmt.block_size,
        "scaler_block_size": fmt.scaler_block_size,
        "double_quant": fmt.double_quant,
        "search": fmt.search,
        "form": tensor._form,
        "parameter": isinstance(tensor, torch.nn.Parameter),
    }
    if tensor._swapped:
        fields["swapped"] = True
    # A reader of version 1 ignores "swapped", which only in a flat view changes the values.
    version = max(fmt.version, 2 if tensor._swapped and tensor._form == "flat" else FORMAT_VERSION)
    if version > FORMAT_VERSION:
        fields["table"] = fmt.table
    if version > 2:
        fields |= {"scale_type": fmt.scale_type, "offsets": fmt.offsets}
    return _rebuild_nf4, (version, packed, fields)
