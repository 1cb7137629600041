"""Collectives that only move data: they run on the packed rows. DTensor and DDP use them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardq._compat import torch_internals
from shardq.format import RowFormat
from shardq.tensor.creation import concatenate, with_rows
from shardq.tensor.fallback import refusal
from shardq.tensor.nf4 import (
    FUNCTIONS,
    OPERATORS,
    Handler,
    NF4Tensor,
    encode,
    handles,
    is_reordered,
    own_rows,
)

aten = torch.ops.aten


class _Bucket(Tensor):
    """Flattened parameters, some of them NF4, that DDP joins, broadcasts and cuts up again."""

    pieces: list[Tensor]

    @staticmethod
    def __new__(cls: type[_Bucket], pieces: Sequence[Tensor]) -> _Bucket:
        length, first = sum(len(piece) for piece in pieces), pieces[0]
        self = torch_internals.make_wrapper(cls, [length], None, first.dtype, first.device)
        self.pieces = list(pieces)
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.ops.c10d.broadcast_.default:
            ([bucket], *rest), work = args, None
            for piece in bucket.pieces:
                if work is not None:
                    work.wait()
                _, work = func([piece], *rest, **(kwargs or {}))
            return [bucket], work
        if func is aten.slice.Tensor:
            bucket, _, start, end = args[:4]
            for piece in bucket.pieces:
                if start == 0 and end == len(piece):
                    return aten.alias.default(piece)
                start, end = start - len(piece), end - len(piece)
        raise refusal(func, "flattened NF4 weights can only be broadcast")


@handles(OPERATORS, aten.cat.default)
def _cat(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if any(isinstance(t, NF4Tensor) and t._form == "flat" for t in tensors):
        return _Bucket(tensors)
    return concatenate(tensors, dim)


@handles(FUNCTIONS, torch.cat, torch.concat, torch.concatenate, torch.hstack)
def _python_cat(func: Any, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Only DDP, which calls from C++, gets a bucket."""
    flat = [isinstance(t, NF4Tensor) and t._form == "flat" for t in tensors]
    tensors = [t.dequantize() if is_flat else t for t, is_flat in zip(tensors, flat, strict=True)]
    return func(tensors, *args, **kwargs)


class _PackedSize:
    """Sent in place of a shape, so that the receivers' `torch.empty` makes an NF4Tensor."""

    def __init__(self, leading: Sequence[int], fmt: RowFormat, form: Any, swapped: bool) -> None:
        self.leading, self.fmt, self.form, self.swapped = leading, fmt, form, swapped

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.empty:
            return NotImplemented
        size = kwargs.get("size") or args[0]
        shape = (*size.leading, size.fmt.row_bytes)
        rows = torch.zeros(shape, dtype=torch.uint8, device=kwargs["device"])
        return NF4Tensor(rows, size.fmt, kwargs["dtype"], size.form, swapped=size.swapped)


@handles(FUNCTIONS, Tensor.size)
def _size(func: Any, tensor: NF4Tensor, *args: Any, **kwargs: Any) -> Any:
    # With broadcast_from_rank0, the other ranks would receive packed bytes into dense tensors.
    if not args and not kwargs and torch_internals.called_by_state_dict_broadcast():
        leading = tuple(tensor._rows.shape[:-1])
        return _PackedSize(leading, tensor.row_format, tensor._form, tensor._swapped)
    return func(tensor, *args, **kwargs)


def _in_place(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a c10d collective, whose first argument is what it writes."""
    template = torch_internals.instances(NF4Tensor, args)[0]

    def rows_of(tensor: Tensor) -> Tensor:
        if isinstance(tensor, NF4Tensor):
            alike = tensor._swapped == template._swapped and not is_reordered(tensor)
            if not (alike and tensor.row_format.same_layout(template.row_format)):
                raise refusal(func, "all its tensors must have one format, and not be transposed")
            return own_rows(tensor).contiguous()
        # DTensor pads a scatter with dense zeros for ranks that get no rows.
        return encode(tensor.mT if template._swapped else tensor, template.row_format)

    for target in torch_internals.instances(Tensor, args[0]):
        if not (
            isinstance(target, NF4Tensor)
            and target._window is None
            and target._rows.is_contiguous()
        ):
            raise refusal(func, "it must receive into a contiguous NF4Tensor")
    result = func(*torch_internals.map_instances(Tensor, rows_of, args), **kwargs)
    return (args[0], result[1]) if isinstance(result, tuple) else result


def _functional(func: Any, tensor: NF4Tensor, *args: Any) -> NF4Tensor:
    if is_reordered(tensor) or tensor.dim() == 1:
        raise refusal(func, "only a weight with rows, not transposed, can be gathered")
    rows = func(own_rows(tensor).contiguous(), *args)
    return with_rows(
        tensor, torch_internals.distributed_operator("_c10d_functional.wait_tensor")(rows)
    )


def _already_waited(func: Any, tensor: NF4Tensor) -> NF4Tensor:
    return with_rows(tensor, tensor._rows)


def _change_shard_dim(
    func: Any, tensor: NF4Tensor, gather_dim: int, shard_dim: int, group: Any
) -> Tensor:
    group = torch_internals.resolve_group(group)
    if tensor._form != "plain":
        raise refusal(func, "a transposed weight cannot change its sharded dimension")
    tensor.chunk(group.size(), shard_dim)  # a cut inside a block raises before the collective
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor.contiguous(), group)
    return torch.cat(parts, gather_dim).chunk(group.size(), shard_dim)[group.rank()].clone()


_COLLECTIVES: dict[str, Handler] = {
    "c10d.broadcast_": _in_place,
    "c10d.scatter_": _in_place,
    "c10d.gather_": _in_place,
    "c10d.allgather_": _in_place,
    "c10d._allgather_base_": _in_place,
    "c10d.send": _in_place,
    "c10d.recv_": _in_place,
    "_c10d_functional.all_gather_into_tensor": _functional,
    "_c10d_functional.broadcast": _functional,
    "_c10d_functional.wait_tensor": _already_waited,
    "_c10d_functional._wrap_tensor_autograd": _already_waited,
    "_dtensor.shard_dim_alltoall": _change_shard_dim,
}
if dist.is_available():
    for _name, _handler in _COLLECTIVES.items():
        handles(OPERATORS, torch_internals.distributed_operator(_name))(_handler)
