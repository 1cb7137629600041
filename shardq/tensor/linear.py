"""Matrix products with an NF4 weight. Backward keeps only the packed rows."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq._compat import torch_internals
from shardq.format import RowFormat
from shardq.kernels import Product, ops
from shardq.tensor.fallback import on_dense_values
from shardq.tensor.nf4 import FUNCTIONS, OPERATORS, Form, NF4Tensor, fold, handles

aten = torch.ops.aten


class _Plan:
    """The products of a layer, forward and backward, for one shape of input.

    With a few hundred tokens the GPU waits for this Python, so each choice is made only once.
    """

    def __init__(
        self,
        shape: torch.Size,
        fmt: RowFormat,
        rows: int,
        has_bias: bool,
        transposed: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shape, self.fmt, self.rows, self.has_bias = shape, fmt, rows, has_bias
        self.transposed, self.dtype, self.device = transposed, dtype, device

    @functools.cached_property
    def backward(self) -> _Plan:
        outputs = self.fmt.columns if self.transposed else self.rows
        shape = torch.Size((*self.shape[:-1], outputs))
        fields = (self.fmt, self.rows, False, not self.transposed, self.dtype, self.device)
        return _Plan(shape, *fields)

    @functools.cached_property
    def _product(self) -> Product:
        weight = (ops.layout_of(self.fmt), self.rows, self.has_bias, self.transposed)
        return ops.product_for(self.shape, *weight, self.dtype, self.device)

    def multiply(self, input: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
        if (
            type(input) in ops.PLAIN_TYPES
            and type(rows) is Tensor
            and input.dtype is self.dtype
            and not torch_internals.operators_are_watched()
        ):
            return self._product(input, rows, bias)
        return ops.linear(input, rows, self.fmt, bias, self.transposed)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Tensor | None, rows: Tensor, plan: _Plan) -> Tensor:
        # Saved, not stored on ctx: FSDP2 frees and refills this storage, and hooks must see it.
        ctx.save_for_backward(rows)
        ctx.plan = plan
        output = plan.multiply(input, rows, bias)
        # Autograd forbids in-place changes to a view that a Function returns.
        return output.detach() if torch_internals.is_view(output) else output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), needed = ctx.saved_tensors, ctx.needs_input_grad
        grad_input = None
        if needed[0] and grad.requires_grad and torch.is_grad_enabled():
            grad_input = _apply_linear(grad, None, rows, ctx.plan.backward)
        elif needed[0]:
            grad_input = ctx.plan.backward.multiply(grad, rows, None)
        return grad_input, fold(grad).sum(0) if needed[1] else None, None, None


_apply_linear = torch_internals.direct_apply(_Linear)


def _shapes_fit(
    shape: torch.Size, stored: torch.Size, columns: int, bias: torch.Size | None, transposed: bool
) -> bool:
    if len(stored) != 2 or not shape:
        return False
    inputs, outputs = (stored[0], columns) if transposed else (columns, stored[0])
    return shape[-1] == inputs and (bias is None or bias == (outputs,))


def _fits(input: Tensor, weight: NF4Tensor, bias: Tensor | None, transposed: bool) -> bool:
    """Whether the kernels take this product. If not, torch computes it or says what is wrong."""
    if weight._window is not None or weight._form == "flat" or type(bias) is NF4Tensor:
        return False
    bias_shape = None if bias is None else bias.shape
    return (
        _shapes_fit(input.shape, weight._rows.shape, weight._format.columns, bias_shape, transposed)
        and input.device == weight.device
        and (bias is None or bias.device == weight.device)
    )


@functools.lru_cache(maxsize=4096)
def _plan_for(
    shape: torch.Size,
    stored: torch.Size,
    layout: ops.Layout,
    form: Form,
    bias: torch.Size | None,
    dtype: torch.dtype,
    device: torch.device,
) -> _Plan | None:
    transposed = form == "transposed"
    if form == "flat" or not _shapes_fit(shape, stored, layout[0], bias, transposed):
        return None
    fmt = ops.format_of(*layout)
    return _Plan(shape, fmt, stored[0], bias is not None, transposed, dtype, device)


def _same_dtype(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return input.dtype is weight.dtype and (bias is None or bias.dtype is weight.dtype)


@handles(FUNCTIONS, F.linear)
def _linear(func: Any, input: Tensor, weight: NF4Tensor, bias: Tensor | None = None) -> Tensor:
    if not (
        type(input) in ops.PLAIN_TYPES
        and type(weight) is NF4Tensor
        and weight._window is None
        and input.layout is torch.strided
        and (device := input.device) == weight.device
        and (bias is None or (type(bias) in ops.PLAIN_TYPES and bias.device == device))
        and not (input.is_nested or weight.requires_grad or torch_internals.transforms_active())
    ):
        return func(input, weight, bias)

    dtype, kind = input.dtype, "cuda" if input.is_cuda else "cpu" if input.is_cpu else device.type
    if autocast := kind != "meta" and torch.is_autocast_enabled(kind):
        if not dtype.is_floating_point or torch.float64 in (dtype, weight.dtype):
            return func(input, weight, bias)
        dtype = torch.get_autocast_dtype(kind)
    elif dtype is not weight.dtype or (bias is not None and bias.dtype is not dtype):
        return func(input, weight, bias)

    rows, layout = weight._rows, ops.layout_of(weight._format)
    bias_shape = None if bias is None else bias.shape
    plan = _plan_for(input.shape, rows.shape, layout, weight._form, bias_shape, dtype, device)
    if plan is None:
        return func(input, weight, bias)
    if autocast:
        input, bias = input.to(dtype), None if bias is None else bias.to(dtype)
    if (
        input.requires_grad or (bias is not None and bias.requires_grad)
    ) and torch.is_grad_enabled():
        return _apply_linear(input, bias, rows, plan)
    return plan.multiply(input, rows, bias)


def linear_nf4(input: Tensor, weight: NF4Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with a frozen NF4 weight, which is decoded to the input's dtype."""
    if weight.dtype != input.dtype and input.is_floating_point():
        if type(weight) is NF4Tensor and not torch.compiler.is_compiling():
            fields = (weight._format, input.dtype, weight._form, weight._window)
            weight = NF4Tensor(weight._rows, *fields, weight._swapped)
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
    elif isinstance(right, NF4Tensor) and right._swapped:
        right = right.mT.mT  # This view decodes without a transposing copy.
    return on_dense_values(func, left, right) if result is None else result
