"""Matrix products with an NF4 weight. Backward keeps only the packed rows."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq._compat import torch_internals
from shardq.format import RowFormat
from shardq.kernels import ops
from shardq.tensor.fallback import on_dense_values
from shardq.tensor.nf4 import FUNCTIONS, OPERATORS, NF4Tensor, fold, handles

aten = torch.ops.aten


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, bias: Tensor | None, rows: Tensor, fmt: RowFormat, transposed: bool
    ) -> Tensor:
        # Saved, not stored on ctx: FSDP2 frees and refills this storage, and hooks must see it.
        ctx.save_for_backward(rows)
        ctx.layout = fmt, transposed
        output = ops.linear(input, rows, fmt, bias, transposed)
        # Autograd forbids in-place changes to a view that a Function returns.
        return output.detach() if torch_internals.is_view(output) else output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), (fmt, transposed) = ctx.saved_tensors, ctx.layout
        grad_input = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_input = _product(grad, rows, fmt, None, not transposed)
        if ctx.needs_input_grad[1]:
            grad_bias = fold(grad).sum(0)
        return grad_input, grad_bias, None, None, None


_apply_linear = torch_internals.direct_apply(_Linear)


def _product(
    input: Tensor, rows: Tensor, fmt: RowFormat, bias: Tensor | None, transposed: bool
) -> Tensor:
    if (
        input.requires_grad or (bias is not None and bias.requires_grad)
    ) and torch.is_grad_enabled():
        return _apply_linear(input, bias, rows, fmt, transposed)
    return ops.linear(input, rows, fmt, bias, transposed)


def _fits(input: Tensor, weight: NF4Tensor, bias: Tensor | None, transposed: bool) -> bool:
    """Whether the kernels take this product. If not, torch computes it or says what is wrong."""
    if weight._window is not None or weight._form == "flat":
        return False
    stored, shape, device = weight._rows.shape, input.shape, weight.device
    if len(stored) != 2 or not shape or input.device != device:
        return False
    inputs, outputs = weight._format.columns, stored[0]
    if transposed:
        inputs, outputs = outputs, inputs
    return shape[-1] == inputs and (
        bias is None
        or (type(bias) is not NF4Tensor and bias.shape == (outputs,) and bias.device == device)
    )


def _same_dtype(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return input.dtype is weight.dtype and (bias is None or bias.dtype is weight.dtype)


@handles(FUNCTIONS, F.linear)
def _linear(func: Any, input: Tensor, weight: NF4Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        type(input) in ops.PLAIN_TYPES
        and type(weight) is NF4Tensor
        and (bias is None or type(bias) in ops.PLAIN_TYPES)
        and input.layout is torch.strided
        and not (input.is_nested or weight.requires_grad or torch_internals.transforms_active())
        and _fits(input, weight, bias, transposed := weight._form != "plain")
    ):
        kind = "cuda" if input.is_cuda else input.device.type
        if kind != "meta" and torch.is_autocast_enabled(kind):
            if input.is_floating_point() and torch.float64 not in (input.dtype, weight.dtype):
                dtype = torch.get_autocast_dtype(kind)
                bias = None if bias is None else bias.to(dtype)
                return _product(input.to(dtype), weight._rows, weight._format, bias, transposed)
        elif _same_dtype(input, weight, bias):
            return _product(input, weight._rows, weight._format, bias, transposed)
    return func(input, weight, bias)


def linear_nf4(input: Tensor, weight: NF4Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with a frozen NF4 weight, which is decoded to the input's dtype."""
    if weight.dtype != input.dtype and input.is_floating_point():
        if type(weight) is NF4Tensor and not torch.compiler.is_compiling():
            fields = (weight._format, input.dtype, weight._form, weight._window)
            weight = NF4Tensor(weight._rows, *fields)
        else:
            weight = torch_internals.to_copy(weight, dtype=input.dtype)
    return F.linear(input, weight, None if bias is None else bias.to(input.dtype))


def _matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """`left @ right + bias`, if the kernels take it."""
    if isinstance(right, NF4Tensor) and not isinstance(left, NF4Tensor):
        transposed = right._form == "plain"
        if _fits(left, right, bias, transposed) and _same_dtype(left, right, bias):
            return ops.linear(left, right._rows, right._format, bias, transposed)
    return None


@handles(OPERATORS, aten.mm.default)
def _mm(func: Any, left: Tensor, right: Tensor) -> Tensor:
    result = None
    if left.dim() == right.dim() == 2:
        if isinstance(right, NF4Tensor):
            result = _matmul(left, right)
        elif (product := _matmul(right.T, left.T)) is not None:
            result = product.T.contiguous()
    return on_dense_values(func, left, right) if result is None else result


@handles(OPERATORS, aten.mv.default)
def _mv(func: Any, matrix: Tensor, vector: Tensor) -> Tensor:
    result = _matmul(vector, matrix.t()) if vector.dim() == 1 else None
    return on_dense_values(func, matrix, vector) if result is None else result


@handles(OPERATORS, aten.addmm.default)
def _addmm(
    func: Any, bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    result = _matmul(left, right, bias) if beta == alpha == 1 and left.dim() == 2 else None
    if result is None:
        return on_dense_values(func, bias, left, right, beta=beta, alpha=alpha)
    return result


@handles(OPERATORS, aten.bmm.default)
def _bmm(func: Any, left: Tensor, right: Tensor) -> Tensor:
    """`matmul` expands one weight over the batch when its input is not contiguous."""
    result = None
    if right.dim() == left.dim() == 3 and right.stride(0) == 0 and 0 < len(right) == len(left):
        result = _matmul(left, right[0])
    return on_dense_values(func, left, right) if result is None else result
