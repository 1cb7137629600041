"""Views: they share the packed rows, so a write to one reaches the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardq._compat import torch_internals
from shardq.tensor.fallback import refusal
from shardq.tensor.nf4 import OPERATORS, Form, NF4Tensor, Window, handles, is_reordered

aten = torch.ops.aten


def _view(
    source: NF4Tensor, rows: Tensor, form: Form | None = None, window: Window | None = None
) -> NF4Tensor:
    form, window = form or source._form, window or source._window
    fields = (source._format, source.dtype, form, window, source._swapped)
    if torch.is_inference_mode_enabled() == source.is_inference():
        return NF4Tensor(rows, *fields)
    # Autograd ties a view to its source's version counter, which inference tensors lack.
    with torch.inference_mode(source.is_inference()):
        return NF4Tensor(rows, *fields)


def stored_dim(tensor: NF4Tensor, dim: int) -> int | None:
    """The dimension of the rows that `dim` walks along, or None if it walks along the columns."""
    count = tensor.dim()
    if not -count <= dim < count:
        raise IndexError(f"Dimension {dim} is out of range for a tensor of shape {tensor.shape}.")
    dim %= count
    if tensor._form == "transposed" and dim >= count - 2:
        dim = 2 * count - 3 - dim
    return None if dim == count - 1 else dim


def inside_block(func: Any, tensor: NF4Tensor, column: int) -> NotImplementedError:
    return refusal(
        func,
        f"it cuts the columns of a {tuple(tensor.shape)} weight at {column}, inside a block of "
        f"{tensor.block_size}. Cut on multiples of block_size or choose a smaller one; with "
        "fully_shard use Shard(0) for this weight, not Shard(1)",
    )


@handles(OPERATORS, aten.detach.default, aten.alias.default)
def _alias(func: Any, tensor: NF4Tensor) -> NF4Tensor:
    return _view(tensor, func(tensor._rows))


@handles(OPERATORS, aten.slice.Tensor)
def _slice(
    func: Any,
    tensor: NF4Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> NF4Tensor:
    along = stored_dim(tensor, dim)
    if along is not None:
        return _view(tensor, aten.slice.Tensor(tensor._rows, along, start, end, step))
    length = tensor.shape[dim]
    start, end, _ = slice(start, end).indices(length)
    width = max(0, end - start)
    if width == length and step == 1:
        return _alias(aten.alias.default, tensor)
    if tensor._form == "flat" or step != 1:
        raise refusal(func, "these elements are not whole blocks of each row")
    if width and start % tensor.block_size:
        raise inside_block(func, tensor, start)
    offset = tensor._window[0] if tensor._window else 0
    return _view(tensor, tensor._rows, window=(offset + start if width else 0, width))


@handles(OPERATORS, aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default)
def _split_with_sizes(
    func: Any, tensor: NF4Tensor, sizes: Sequence[int], dim: int = 0
) -> list[NF4Tensor]:
    if sum(sizes) != tensor.shape[dim] or any(size < 0 for size in sizes):
        raise RuntimeError(f"Sizes {list(sizes)} do not split a length of {tensor.shape[dim]}.")
    pieces, start = [], 0
    for size in sizes:
        pieces.append(_slice(func, tensor, dim, start, start + size))
        start += size
    return pieces


@handles(OPERATORS, aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(func: Any, tensor: NF4Tensor, size: int, dim: int = 0) -> list[NF4Tensor]:
    lengths = [len(piece) for piece in torch.empty(tensor.shape[dim], device="meta").split(size)]
    return _split_with_sizes(func, tensor, lengths, dim)


@handles(OPERATORS, aten.select.int)
def _select(func: Any, tensor: NF4Tensor, dim: int, index: int) -> NF4Tensor:
    along = stored_dim(tensor, dim)
    if along is None:
        raise refusal(func, "a single column is not a whole block")
    drops_row_dim = along == tensor.dim() - 2
    return _view(tensor, tensor._rows.select(along, index), "plain" if drops_row_dim else None)


@handles(OPERATORS, aten.unbind.int)
def _unbind(func: Any, tensor: NF4Tensor, dim: int = 0) -> list[NF4Tensor]:
    return [_select(func, tensor, dim, index) for index in range(tensor.shape[dim])]


@handles(OPERATORS, aten.permute.default)
def _permute(func: Any, tensor: NF4Tensor, dims: Sequence[int]) -> NF4Tensor:
    order = [stored_dim(tensor, dim) for dim in dims]
    if len(set(order)) != len(order) or len(order) != tensor.dim():
        raise RuntimeError(f"{list(dims)} is no permutation of {tensor.dim()} dimensions.")
    if tensor.dim() == 1:
        return _alias(aten.alias.default, tensor)
    if None not in order[-2:]:
        raise refusal(func, "the columns must stay in one of the last two dimensions")
    rows = tensor._rows.permute(*(dim for dim in order if dim is not None), -1)
    return _view(tensor, rows, "plain" if order[-1] is None else "transposed")


@handles(OPERATORS, aten.transpose.int)
def _transpose(func: Any, tensor: NF4Tensor, first: int, second: int) -> NF4Tensor:
    dims = list(range(tensor.dim()))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(func, tensor, dims)


@handles(OPERATORS, aten.t.default)
def _t(func: Any, tensor: NF4Tensor) -> NF4Tensor:
    if tensor.dim() > 2:
        raise RuntimeError(f"t() takes at most 2 dimensions, not {tensor.dim()}; use .mT.")
    return _transpose(func, tensor, 0, -1)


def _stored_shape(tensor: NF4Tensor, shape: Sequence[int]) -> list[int]:
    shape = list(shape)
    if tensor._form == "transposed":
        shape[-2:] = shape[:-3:-1]
    return shape


@handles(OPERATORS, aten.view.default, torch_internals.unsafe_view)
def _reshape(func: Any, tensor: NF4Tensor, size: Sequence[int]) -> NF4Tensor:
    shape = torch.empty(tensor.shape, device="meta").view(size).shape
    if tensor._swapped and tensor._window is None:
        if len(shape) == 1:
            return _view(tensor, tensor._rows, "flat")
        if shape[-2:] == (tensor._format.columns, tensor._rows.shape[-2]):
            rows = tensor._rows.view(*shape[:-2], *tensor._rows.shape[-2:])
            return _view(tensor, rows, "transposed")
        fits = False
    elif tensor._form == "transposed":
        fits = shape[-2:] == tensor.shape[-2:]
    elif len(shape) == 1 and tensor._window is None:
        # FSDP2 and DDP flatten parameters. A 1-D weight turns flat too, so that DDP sees it.
        if tensor._rows.dim() == 1 or shape[0] != tensor._format.columns or size[0] == -1:
            return _view(tensor, tensor._rows, "flat")
        fits = True
    else:
        fits = len(shape) > 0 and shape[-1] == tensor.row_format.columns
    if not fits:
        raise refusal(func, f"viewing {tuple(tensor.shape)} as {tuple(shape)} regroups the blocks")
    rows = tensor._rows.view(*_stored_shape(tensor, shape)[:-1], tensor._format.row_bytes)
    return _view(tensor, rows, "plain" if tensor._form == "flat" else None)


@handles(
    OPERATORS, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims
)
def _squeeze(func: Any, tensor: NF4Tensor, *args: Any) -> NF4Tensor:
    shape = func(torch.empty(tensor.shape, device="meta"), *args).shape
    return _reshape(func, tensor, shape)


@handles(OPERATORS, aten.expand.default)
def _expand(func: Any, tensor: NF4Tensor, size: Sequence[int], implicit: bool = False) -> NF4Tensor:
    shape = _stored_shape(tensor, torch.empty(tensor.shape, device="meta").expand(size).shape)
    if tensor._form == "flat" or shape[-1] != tensor.row_format.columns:
        raise refusal(func, "only leading dimensions can be expanded")
    return _view(tensor, tensor._rows.expand(*shape[:-1], -1))


@handles(OPERATORS, aten.as_strided.default)
def _as_strided(
    func: Any,
    tensor: NF4Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> NF4Tensor:
    """Keep the first rows. FSDP2 drops a gathered weight's padding this way."""
    rows, fmt = tensor._rows, tensor._format
    wanted = torch.empty_strided(size, stride, device="meta")
    # Of a swapped stack, only whole matrices can be kept.
    whole = (fmt.columns, rows.shape[-2]) if tensor._swapped else (fmt.columns,)
    if not (
        tensor.is_contiguous()
        and tensor._window is None
        and not is_reordered(tensor)
        and not storage_offset
        and wanted.is_contiguous()
        and wanted.shape[-len(whole) :] == whole
        and wanted.numel() <= tensor.numel()
    ):
        raise refusal(func, "the result is not the first rows of the weight")
    stored = (*size[: -len(whole)], *rows.shape[-len(whole) :])
    kept = rows.view(-1)[: math.prod(stored)].view(stored)
    return _view(tensor, kept, "transposed" if tensor._swapped else "plain")
