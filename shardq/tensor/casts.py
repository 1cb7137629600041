"""Moves between devices, which keep the bytes, and casts.

The cast operator stays packed, which is what parameters, autocast and DTensor need. Only a
Python-level cast of a bare tensor gives dense values, as it does in torchao.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardq._compat import torch_internals
from shardq.tensor.creation import with_rows
from shardq.tensor.nf4 import (
    CASTS,
    FUNCTIONS,
    LOGICAL_DTYPES,
    OPERATORS,
    NF4Tensor,
    decode,
    handles,
    is_reordered,
    own_rows,
)

aten = torch.ops.aten


@handles(OPERATORS, torch_internals.to_copy)
def _to_copy(
    func: Any, tensor: NF4Tensor, dtype: Any = None, memory_format: Any = None, **options: Any
) -> Tensor:
    reordered = memory_format not in (None, torch.preserve_format) and (
        is_reordered(tensor) or memory_format != torch.contiguous_format
    )
    if reordered or (dtype or tensor.dtype) not in LOGICAL_DTYPES:
        dense = decode(tensor, tensor.dtype)
        return func(dense, dtype=dtype, memory_format=memory_format, **options)
    if (
        torch_internals.inside_autocast()
        and not tensor.is_meta
        and options.get("device") in (None, tensor.device)
        and tensor.dtype != dtype == torch.get_autocast_dtype(tensor.device.type)
    ):
        # Backward would keep a copy, and with it a whole weight that FSDP2 means to free.
        return with_rows(tensor, own_rows(tensor).detach(), dtype)
    rows = func(own_rows(tensor), memory_format=torch.contiguous_format, **options)
    return with_rows(tensor, rows, dtype)


@handles(OPERATORS, torch_internals.pin_memory)
def _pin_memory(func: Any, tensor: NF4Tensor, *args: Any) -> NF4Tensor:
    return with_rows(tensor, func(own_rows(tensor), *args))


@handles(OPERATORS, aten.is_pinned.default, aten.record_stream.default)
def _ask_rows(func: Any, tensor: NF4Tensor, *args: Any) -> Any:
    return func(tensor._rows, *args)


@handles(FUNCTIONS, Tensor.is_shared, Tensor.share_memory_)
def _share_memory(func: Any, tensor: NF4Tensor) -> Any:
    result = func(tensor._rows)
    return tensor if isinstance(result, Tensor) else result


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or getattr(tensor, "_is_parameter_data", False)


@handles(FUNCTIONS, Tensor.data.__get__)  # type: ignore[attr-defined]
def _get_data(func: Any, tensor: NF4Tensor) -> NF4Tensor:
    data = func(tensor)
    data._is_parameter_data = _is_parameter(tensor)
    return data


@handles(FUNCTIONS, "cast", *CASTS, Tensor.type)
def _cast(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *kwargs.values()]
    if func is Tensor.to:
        names_dtype = any(isinstance(value, (torch.dtype, Tensor)) for value in given)
    else:
        names_dtype = func is not Tensor.type or len(given) > 0
    if not isinstance(tensor, NF4Tensor):
        return func(tensor, *args, **kwargs)
    if _is_parameter(tensor) or not names_dtype:
        result = func(tensor, *args, **kwargs)
        if result is not tensor and isinstance(result, NF4Tensor) and _is_parameter(tensor):
            # `p.data.to(device).to(dtype)` is still a cast of a parameter.
            result._is_parameter_data = True  # type: ignore[attr-defined]
        return result
    # An empty tensor lets torch parse every spelling of the arguments.
    empty = torch.empty([0] * tensor.dim(), dtype=tensor.dtype, device=tensor.device)
    target = func(empty, *args, **kwargs)
    dtype = target.dtype if target.dtype in LOGICAL_DTYPES else tensor.dtype
    dense = tensor.to(target.device).dequantize(dtype)  # type: ignore[call-arg]
    memory_format = kwargs.get("memory_format") or torch.preserve_format
    if memory_format != torch.preserve_format:
        dense = dense.contiguous(memory_format=memory_format)
    return dense.to(target.dtype)
