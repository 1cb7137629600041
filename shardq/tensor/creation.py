"""Operators that make new packed rows from existing ones, without requantizing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq.format import ZERO_CODE
from shardq.kernels import ops, reference
from shardq.kernels.scales import read_tensor_scales
from shardq.tensor.fallback import on_dense_values
from shardq.tensor.nf4 import (
    LOGICAL_DTYPES,
    OPERATORS,
    NF4Tensor,
    as_swapped,
    decode,
    encode_like,
    handles,
    is_reordered,
    own_rows,
)
from shardq.tensor.views import stored_dim

aten = torch.ops.aten


def with_rows(source: NF4Tensor, rows: Tensor, dtype: torch.dtype | None = None) -> NF4Tensor:
    """A tensor like `source`, given rows in the format of `own_rows(source)`."""
    dtype = dtype or source.dtype
    return NF4Tensor(rows, source.row_format, dtype, source._form, swapped=source._swapped)


@handles(OPERATORS, aten.clone.default)
def _clone(func: Any, tensor: NF4Tensor, memory_format: Any = None) -> Tensor:
    keeps_strides = memory_format in (None, torch.preserve_format)
    if not keeps_strides and (is_reordered(tensor) or memory_format != torch.contiguous_format):
        # Packed rows cannot lie in another order.
        return on_dense_values(func, tensor, memory_format=memory_format)
    return with_rows(tensor, own_rows(tensor).clone(memory_format=torch.contiguous_format))


@handles(OPERATORS, aten.new_zeros.default, aten.new_empty.default)
def _new_zeros(func: Any, tensor: NF4Tensor, size: Sequence[int], **options: Any) -> Tensor:
    # Even "empty" is zeroed: stray bytes could decode to Inf.
    dtype = options.pop("dtype", None) or tensor.dtype
    if dtype not in LOGICAL_DTYPES or len(size) == 0:
        return func(tensor._rows, size, dtype=dtype, **options)
    swapped = tensor._swapped and len(size) > 2
    if swapped:
        size = [*size[:-2], size[-1], size[-2]]
    fmt = tensor._format.with_columns(size[-1])
    rows = aten.new_zeros.default(tensor._rows, [*size[:-1], fmt.row_bytes], **options)
    zeros = NF4Tensor(rows, fmt, dtype)
    return as_swapped(zeros) if swapped else zeros


@handles(OPERATORS, aten.zeros_like.default, aten.empty_like.default)
def _zeros_like(func: Any, tensor: NF4Tensor, memory_format: Any = None, **options: Any) -> Tensor:
    dtype = options.get("dtype") or tensor.dtype
    reordered = is_reordered(tensor) and memory_format == torch.contiguous_format
    if dtype not in LOGICAL_DTYPES or reordered:
        return _new_zeros(aten.new_zeros.default, tensor, tensor.shape, **options)
    options.pop("dtype", None)
    size = [*tensor._rows.shape[:-1], tensor.row_format.row_bytes]
    return with_rows(tensor, aten.new_zeros.default(tensor._rows, size, **options), dtype)


@handles(OPERATORS, aten.ones_like.default)
def _ones_like(func: Any, tensor: NF4Tensor, **options: Any) -> Tensor:
    dense = func(tensor._rows.new_empty(tensor.shape, dtype=tensor.dtype), **options)
    return encode_like(dense, tensor) if dense.dtype in ops.DTYPES else dense


def _join_columns(pieces: Sequence[NF4Tensor], width: int, dtype: torch.dtype) -> NF4Tensor:
    """Put pieces side by side, then zeros up to `width`. All but the last are whole blocks."""
    first = pieces[0]
    fmt, leading = first._format.with_columns(width), first._rows.shape[:-1]
    if any(piece._rows.shape[:-1] != leading for piece in pieces):
        raise RuntimeError(f"Cannot join shapes {[tuple(piece.shape) for piece in pieces]}.")
    sources = [(piece.packed, piece.row_format) for piece in pieces]
    packed = first._rows.new_empty(leading.numel(), fmt.row_bytes)
    for some in reference.row_chunks(packed, fmt):
        parts = [reference.read_parts(rows[some], source) for rows, source in sources]
        codes, scales, tensor_scales, offsets = reference.join_parts(parts, fmt)
        codes = F.pad(codes, (0, width - codes.shape[1]), value=ZERO_CODE)
        more = (0, fmt.blocks - scales.shape[1])
        offsets = None if offsets is None else F.pad(offsets, more)
        padded = reference.Parts(codes, F.pad(scales, more), tensor_scales, offsets)
        packed[some] = reference.write_parts(padded, fmt)
    rows = packed.view(*leading, fmt.row_bytes)
    return NF4Tensor(rows, fmt, dtype, first._form, swapped=first._swapped)


def _adds_nothing(piece: Tensor, to: Tensor, dim: int) -> bool:
    """Whether `piece` is dense and fits beside `to` with a length of 0, like DTensor's padding."""
    shape = list(to.shape)
    shape[dim] = 0
    return not isinstance(piece, NF4Tensor) and list(piece.shape) == shape


def _tensor_scales_agree(pieces: Sequence[NF4Tensor]) -> bool:
    """Whether each row has the same in all the pieces, but for those made as zeros."""
    held = [piece for piece in pieces if piece.numel() and not piece.is_meta]
    found = [read_tensor_scales(piece.packed, piece.row_format) for piece in held]
    columns = [each for each in found if each is not None]
    if len({len(each) for each in columns}) != 1:
        return True
    own = torch.cat(columns, 1)
    return bool(((own == own.amax(1, keepdim=True)) | (own == 0)).all())


def concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Packed where that is exact, dense otherwise."""
    first = next(t for t in tensors if isinstance(t, NF4Tensor))
    # torch skips pieces of shape (0,), whatever `dim` is.
    pieces = [t for t in tensors if t.shape != (0,)]
    if not pieces:
        pieces, dim = [first], 0
    first, dtype = next((t for t in pieces if isinstance(t, NF4Tensor)), first), first.dtype
    for piece in tensors:
        dtype = torch.promote_types(dtype, piece.dtype)
    packed = [t for t in pieces if isinstance(t, NF4Tensor) and t._form == first._form != "flat"]
    if packed and len(packed) == sum(not _adds_nothing(t, first, dim) for t in pieces):
        along, fmt = stored_dim(first, dim), first.row_format
        if along is not None and all(t.row_format.same_layout(fmt) for t in packed):
            return with_rows(first, torch.cat([own_rows(t) for t in packed], along), dtype)
        widths = [t.row_format.columns for t in packed if t.row_format.columns]
        if (
            along is None
            and len({(t.block_size, t.double_quant, t._format.encoding) for t in packed}) == 1
            and all(width % fmt.block_size == 0 for width in widths[:-1])
            and _tensor_scales_agree(packed)
        ):
            return _join_columns(packed, sum(widths), dtype)
    return on_dense_values(aten.cat.default, tensors, dim)


@handles(OPERATORS, aten.stack.default)
def _stack(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if any(t.shape != tensors[0].shape for t in tensors):
        raise RuntimeError(f"Cannot stack unequal shapes {[tuple(t.shape) for t in tensors]}.")
    count = tensors[0].dim() + 1
    if dim % count == count - 1 or any(
        isinstance(t, NF4Tensor) and t._form != "plain" for t in tensors
    ):
        return on_dense_values(func, tensors, dim)
    return concatenate([t.unsqueeze(dim) for t in tensors], dim)


@handles(OPERATORS, aten.constant_pad_nd.default)
def _pad(func: Any, tensor: NF4Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    left, right, *leading = pad or (0, 0)
    if value == 0 and tensor._form == "transposed" and tensor._swapped:
        left, right, top, bottom, *leading = (*pad, *[0] * (4 - len(pad)))
        padded = _pad(func, tensor.mT, [top, bottom, left, right, *leading])  # type: ignore[arg-type]
        return as_swapped(padded) if isinstance(padded, NF4Tensor) else padded.mT.contiguous()
    if value != 0 or tensor._form != "plain" or left != 0 or right < 0:
        return on_dense_values(func, tensor, pad, value)
    if right:
        fmt = tensor.row_format
        if fmt.columns % fmt.block_size and (fmt.offsets or fmt.values[ZERO_CODE]):
            return on_dense_values(func, tensor, pad, value)  # No code is zero in the last block.
        tensor = _join_columns([tensor], tensor.shape[-1] + right, tensor.dtype)
    return with_rows(tensor, func(own_rows(tensor), [0, 0, *leading], 0))


@handles(OPERATORS, aten.index_select.default)
def _index_select(func: Any, tensor: NF4Tensor, dim: int, index: Tensor) -> Tensor:
    along = stored_dim(tensor, dim)
    if along is None:
        return on_dense_values(func, tensor, dim, index)
    return with_rows(tensor, own_rows(tensor).index_select(along, index))


@handles(OPERATORS, aten.index.Tensor)
def _index(func: Any, tensor: NF4Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    masks = (torch.bool, torch.uint8)
    used = sum(i.dim() if i is not None and i.dtype in masks else 1 for i in indices)
    whole = 2 if tensor._form == "transposed" else 1  # The last dimensions, which stay as they are.
    if tensor._form == "flat" or used > tensor.dim() - whole:
        return on_dense_values(func, tensor, indices)
    return with_rows(tensor, func(own_rows(tensor), indices).contiguous())


@handles(OPERATORS, aten.embedding.default)
def _embedding(func: Any, weight: NF4Tensor, indices: Tensor, *args: Any) -> Tensor:
    if weight._form != "plain":
        return on_dense_values(func, weight, indices, *args)
    return decode(with_rows(weight, func(own_rows(weight), indices)), weight.dtype)
