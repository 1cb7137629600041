"""Operators with no packed form: they run on the dense values, or are refused."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq._compat import torch_internals
from shardq.tensor.nf4 import FUNCTIONS, OPERATORS, NF4Tensor, decode, handles

aten = torch.ops.aten


def refusal(operator: Any, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"NF4Tensor does not support {operator} here: {reason}. "
        "Call .dequantize() first to work on the dense values."
    )


def on_dense_values(func: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = torch_internals.map_instances(
        NF4Tensor, lambda t: decode(t, t.dtype), (args, kwargs)
    )
    return func(*args, **kwargs)


@handles(OPERATORS, "other")
def _other(func: Any, *args: Any, **kwargs: Any) -> Any:
    # Under inference_mode, composite operators such as `narrow` arrive whole.
    result = func.decompose(*args, **kwargs)
    if result is not NotImplemented:
        return result
    # Collectives write to their arguments without saying so in their schemas.
    if func.namespace == "c10d" or torch_internals.instances(
        NF4Tensor, torch_internals.aliased_arguments(func, args, kwargs)
    ):
        raise refusal(func, "it would write to, or return a view of, a temporary dense copy")
    return on_dense_values(func, *args, **kwargs)


# These only read, but torch builds them from views that packed rows cannot give.
handles(
    FUNCTIONS,
    *(torch.einsum, torch.tensordot, torch.outer, torch.kron, torch.diff, F.dropout),
    *(torch.repeat_interleave, Tensor.repeat_interleave),
)(on_dense_values)


@handles(FUNCTIONS, Tensor.__dlpack__)
def _dlpack(func: Any, *args: Any, **kwargs: Any) -> None:
    raise refusal("DLPack", "it has no dense storage to share")


@handles(OPERATORS, aten.dequantize.self)
def _dequantize(func: Any, tensor: NF4Tensor) -> Tensor:
    return decode(tensor, tensor.dtype)
