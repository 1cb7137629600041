"""`grouped_mm` with a stack of NF4 weights, which reads only the experts that have tokens."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardq._compat import torch_internals
from shardq.kernels import ops
from shardq.kernels.grouped import grouped_linear_op
from shardq.tensor.fallback import on_dense_values
from shardq.tensor.nf4 import OPERATORS, NF4Tensor, handles


def is_stack(weight: Any) -> bool:
    """Whether the grouped kernels can read `weight`."""
    return type(weight) is NF4Tensor and weight._window is None and weight.dim() == 3


@handles(OPERATORS, torch_internals.grouped_mm)
def _grouped_mm(
    func: Any,
    input: Tensor,
    weight: NF4Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Autograd's formula for the input's gradient comes back here, with the weight transposed."""
    if (
        is_stack(weight)
        and not isinstance(input, NF4Tensor)
        and input.shape[1:] == weight.shape[1:2]
        and input.dtype == weight.dtype == (out_dtype or input.dtype)
        and bias is None
        and offs is not None
        and (offs.shape, offs.dtype) == (weight.shape[:1], torch.int32)
        and input.device == weight.device == offs.device
    ):
        layout, transposed = ops.layout_of(weight._format), weight._form == "plain"
        return grouped_linear_op(input, weight._rows, offs, *layout, transposed)
    return on_dense_values(func, input, weight, offs, bias, out_dtype)
