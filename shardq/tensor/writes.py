"""Operators that change packed rows in place."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardq._compat import torch_internals
from shardq.format import RowFormat
from shardq.kernels import ops, reference
from shardq.kernels.scales import with_tensor_scale
from shardq.tensor.creation import with_rows
from shardq.tensor.nf4 import (
    FUNCTIONS,
    OPERATORS,
    NF4Tensor,
    decode,
    encode,
    encode_like,
    fold,
    handles,
    own_rows,
)
from shardq.tensor.views import inside_block

aten = torch.ops.aten


def _warn_merge() -> None:
    warnings.warn(
        "Changing an NF4 weight requantizes it, which loses detail: a small update, such as a "
        "merged adapter, can be rounded away. To keep it, save a dense model with "
        'shardq.export(model, path, "merged").',
        stacklevel=1,
    )


def _described(weight: NF4Tensor) -> str:
    name = weight._format.served_as or weight._format.table
    return (
        f"an {name.upper()} weight with block_size={weight.block_size}, "
        f"double_quant={weight.double_quant}"
    )


def store_rows(target: NF4Tensor, rows: Tensor, non_blocking: bool = False) -> None:
    """Write rows that are in `target.row_format`."""
    # Linear saves the rows for backward, and autograd does not see this write.
    torch.autograd.graph.increment_version(target._rows)
    if target._window is None:
        target._rows.copy_(rows, non_blocking)
        return
    (start, width), whole, part = target._window, target._format, target.row_format
    if width % whole.block_size and start + width != whole.columns:
        raise inside_block(aten.copy_.default, target, start + width)
    old, new = fold(target._rows), fold(rows.to(target.device).expand(*target._rows.shape[:-1], -1))
    merged = torch.empty_like(old)
    for some in reference.row_chunks(old, whole):
        held, size = reference.read_parts(old[some], whole), whole.block_size
        before, after = (
            held.columns(0, start, size),
            held.columns(start + width, whole.columns, size),
        )
        pieces = before, reference.read_parts(new[some], part), after
        merged[some] = reference.write_parts(reference.join_parts(pieces, whole), whole)
    target._rows.copy_(merged.view(target._rows.shape))


def _converted(parts: reference.Parts, old: RowFormat, fmt: RowFormat) -> Tensor:
    """Raises ValueError where `fmt` cannot hold these values."""
    if old.scale_type != fmt.scale_type:
        scales = with_tensor_scale(parts.scales, parts.tensor_scales, old)
        parts = parts._replace(scales=scales, tensor_scales=None)
    return reference.write_parts(parts, fmt)


def _exact_rows(source: NF4Tensor, fmt: RowFormat) -> Tensor | None:
    """The source's rows in `fmt`, if that changes no value."""
    rows, old = own_rows(source), source.row_format
    if old.same_layout(fmt):
        return rows
    if (old.columns, old.block_size, old.table) != (fmt.columns, fmt.block_size, fmt.table):
        return None
    stored = fold(rows)
    packed = stored.new_empty(len(stored), fmt.row_bytes)
    try:
        for some in reference.row_chunks(stored, fmt):
            packed[some] = _converted(reference.read_parts(stored[some], old), old, fmt)
    except ValueError:
        return None
    return packed.view(*rows.shape[:-1], fmt.row_bytes)


def _same_order(a: NF4Tensor, b: NF4Tensor) -> bool:
    """Whether an element has the same place in the rows of both."""
    if a._form == b._form == "flat" and (a._swapped or b._swapped):
        return a._swapped == b._swapped and a._rows.shape[-2] == b._rows.shape[-2]
    return a._form == b._form


def _quantize_into(target: NF4Tensor, dense: Tensor) -> None:
    dtype = target.dtype if target.dtype in ops.DTYPES else torch.float32
    dense = dense.detach().to(target.device).to(dtype).expand(target.shape)
    fmt = target.row_format
    if target._form == "transposed":
        dense = dense.mT
    elif target._swapped:
        dense = dense.reshape(-1, fmt.columns, target._rows.shape[-2]).mT
    store_rows(target, encode(dense.reshape(*target._rows.shape[:-1], fmt.columns), fmt))


@handles(OPERATORS, aten.copy_.default)
def _copy(func: Any, target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        # torch unwraps a Python number before it calls a subclass.
        source = torch.empty((), dtype=target.dtype, device=target.device).copy_(source)  # type: ignore[arg-type]
    if not isinstance(target, NF4Tensor):
        assert isinstance(source, NF4Tensor)
        dtype = target.dtype if target.dtype in ops.DTYPES else source.dtype
        return target.copy_(decode(source, dtype), non_blocking)
    if torch.broadcast_shapes(source.shape, target.shape) != target.shape:
        raise RuntimeError(f"Cannot copy shape {tuple(source.shape)} to {tuple(target.shape)}.")
    if target.is_meta or target.numel() == 0:
        return target
    if isinstance(source, NF4Tensor):
        rows = _exact_rows(source, target.row_format) if _same_order(source, target) else None
        if rows is not None:
            if target._form == "flat":
                rows = rows.reshape(target._rows.shape)
            store_rows(target, rows, non_blocking)
            return target
        warnings.warn(
            f"Copying {_described(source)} into {_described(target)} requantizes it, which adds "
            "error. Give both the same options and orientation to copy exactly.",
            stacklevel=1,
        )
        source = decode(source, torch.float32)
    elif getattr(target, "_is_parameter_data", False) and target._rows.any():
        # `param.data.copy_(dense)` over real weights is how PEFT merges DoRA.
        _warn_merge()
    _quantize_into(target, source)
    return target


@handles(OPERATORS, torch_internals.copy_each)
def _copy_each(
    func: Any, targets: Sequence[Tensor], sources: Sequence[Tensor], non_blocking: bool = False
) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking)


@handles(OPERATORS, aten.zero_.default)
def _zero(func: Any, tensor: NF4Tensor) -> NF4Tensor:
    store_rows(tensor, tensor._rows.new_zeros(tensor.row_format.row_bytes))
    return tensor


@handles(OPERATORS, aten.add_.Tensor, aten.sub_.Tensor)
def _add(func: Any, target: Tensor, other: Any, **options: Any) -> Tensor:
    """PEFT merges and unmerges adapters with these."""
    if isinstance(other, NF4Tensor):
        other = decode(other, other.dtype)
    if not isinstance(target, NF4Tensor):
        return func(target, other, **options)
    _warn_merge()
    _quantize_into(target, func(decode(target, torch.float32), other, **options))
    return target


@handles(FUNCTIONS, Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _stay_frozen(func: Any, tensor: NF4Tensor, requires_grad: bool = True) -> Any:
    """4-bit weights cannot learn, and `fully_shard` unfreezes those it moves to the GPU."""
    return func(tensor, False)


@handles(FUNCTIONS, Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(func: Any, tensor: NF4Tensor, value: Tensor) -> None:
    if not isinstance(value, NF4Tensor):
        _warn_merge()
        dense = value.detach() if value.dtype in ops.DTYPES else value.detach().float()
        packed = encode_like(dense, tensor)
        value = with_rows(packed, packed._rows, value.dtype)
    # torch moves only the outer tensor's metadata.
    func(tensor, value)
    tensor._rows, tensor._format = value._rows, value._format
    tensor._form, tensor._window, tensor._swapped = value._form, value._window, value._swapped
