"""The kernels' entry points: they pick Triton or plain torch, and register with torch.library.

Eager calls skip the registered operators, whose dispatch costs more than a small kernel.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import operator
import os
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from shardq._compat.torch_internals import operators_are_watched
from shardq.format import TABLES, RowFormat
from shardq.kernels import Product, reference
from shardq.kernels.twins import give_way

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Any other type may be a fake or functional stand-in, which no kernel can read.
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Past this many tokens, dequantizing and calling cuBLAS is as fast.
MOST_FUSED_TOKENS = 256
# The fused matmul indexes its input and output with 32 bits.
_MOST_FUSED_FEATURES = 1 << 19


@functools.cache
def _triton_kernels() -> ModuleType | None:
    try:
        kernels = importlib.import_module("shardq.kernels.triton")
        kernels.check_toolchain()
    except Exception as error:  # noqa: BLE001  (a failed build can raise almost anything)
        give_way(
            error,
            f"Triton cannot run here ({error!r:.300}), so NF4 weights use plain torch, which is "
            "several times slower. Triton needs a C compiler and Python's headers: install gcc "
            "and python3-dev, or set CC. SHARDQ_KERNELS=torch chooses plain torch silently.",
        )
        return None
    return kernels


@functools.cache
def _kernels(device: torch.device) -> ModuleType:
    if (
        device.type == "cuda"
        and os.environ.get("SHARDQ_KERNELS") != "torch"
        and importlib.util.find_spec("triton") is not None
        and torch.cuda.get_device_capability(device) >= (7, 5)
        and (kernels := _triton_kernels())
    ):
        for table in TABLES:
            kernels.device_tables(device, table)
        return kernels
    return reference


def _can_fuse(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        dtype in (torch.bfloat16, torch.float16)
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def backend(device: torch.device | str) -> str:
    """Which kernels serve `device`: "triton" or "torch"."""
    return "torch" if _kernels(torch.device(device)) is reference else "triton"


def warm_up(device: torch.device) -> None:
    """Start Triton, which takes about a second, while the caller does something else."""
    if (kernels := _kernels(device)) is not reference:
        kernels.warm_up(device)


def prepare(packed: Tensor) -> None:
    """Upload the kernels' tables now: it cannot be done while a CUDA graph is being captured."""
    if packed.is_cuda and type(packed) is Tensor:
        _kernels(packed.device)


# A format's fields as a tuple, which unlike the format hashes without running Python code.
Layout = tuple[int, int, int, bool, str]
layout_of = operator.attrgetter(
    "columns", "block_size", "scaler_block_size", "double_quant", "encoding"
)


@functools.cache
def format_of(
    columns: int,
    block_size: int,
    group: int,
    double_quant: bool,
    encoding: str,
    search: bool = True,
) -> RowFormat:
    """The inverse of `layout_of`."""
    table, scale_type, offsets = f"{encoding}//".split("/")[:3]
    options = block_size, group, double_quant, search
    return RowFormat(columns, *options, table, scale_type or None, bool(offsets))


def _check_width(matrix: Tensor, width: int) -> None:
    if matrix.dim() != 2 or matrix.shape[1] != width:
        raise ValueError(f"Expected a matrix of {width} columns, not shape {tuple(matrix.shape)}.")


def quantize(dense: Tensor, fmt: RowFormat) -> Tensor:
    """Pack a (rows, columns) matrix. Each row gets its own tensor scale, if the format has one."""
    if type(dense) not in PLAIN_TYPES or operators_are_watched():
        return quantize_op(dense, *layout_of(fmt)[:4], fmt.search, fmt.encoding)
    return _quantize(dense, fmt)


def _quantize(dense: Tensor, fmt: RowFormat) -> Tensor:
    _check_width(dense, fmt.columns)
    if dense.is_meta or dense.numel() == 0:
        return dense.new_empty(len(dense), fmt.row_bytes, dtype=torch.uint8)
    # Only NF4 has an encoder in Triton.
    kernels = _kernels(dense.device) if fmt.table == "nf4" else reference
    packed = kernels.quantize(dense, fmt)
    if packed is None:
        cause = "NaN" if dense.isnan().any() else "Inf"
        raise ValueError(
            f"Cannot quantize a tensor that holds {cause} (as {dense.dtype}). Check where the "
            "weights came from, or replace such values with torch.nan_to_num."
        )
    return packed


def dequantize(packed: Tensor, fmt: RowFormat, dtype: torch.dtype) -> Tensor:
    """Decode packed rows to a (rows, columns) matrix."""
    if type(packed) is not Tensor or operators_are_watched():
        return dequantize_op(packed, *layout_of(fmt)[:4], dtype, fmt.encoding)
    return _dequantize(packed, fmt, dtype)


def _dequantize(packed: Tensor, fmt: RowFormat, dtype: torch.dtype) -> Tensor:
    _check_width(packed, fmt.row_bytes)
    if packed.is_meta or packed.numel() == 0:
        return packed.new_empty(len(packed), fmt.columns, dtype=dtype)
    if dtype not in DTYPES:
        return _dequantize(packed, fmt, torch.float32).to(dtype)
    return _kernels(packed.device).dequantize(packed, fmt, dtype)


@functools.lru_cache(maxsize=4096)
def product_for(
    input_shape: torch.Size,
    layout: Layout,
    rows: int,
    has_bias: bool,
    transposed: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Product:
    """`linear` for plain tensors of this description, with every choice already made.

    Every call looks this up, so the arguments are ones that hash without running Python code.
    """
    kernels, fmt = _kernels(device), format_of(*layout)
    decode = functools.partial(_dequantize, fmt=fmt, dtype=dtype)
    if kernels is not reference and dtype in DTYPES and rows and fmt.columns:
        decode = kernels.decoder(fmt, rows, dtype, device)
        if (
            not transposed
            and 0 < input_shape[:-1].numel() <= MOST_FUSED_TOKENS
            and max(rows, fmt.columns) <= _MOST_FUSED_FEATURES
            and _can_fuse(device, dtype)
            and (fused := kernels.fused_linear(input_shape, fmt, rows, has_bias, dtype, device))
        ):
            return fused
        if not has_bias:
            # Decoding straight into the right operand spares torch a transpose and a dispatch.
            operand = kernels.decoder(fmt, rows, dtype, device, as_transpose=not transposed)
            multiply = torch.mm if len(input_shape) == 2 else torch.matmul
            return lambda input, packed, bias: multiply(input, operand(packed))
    if not transposed:
        return lambda input, packed, bias: F.linear(input, decode(packed), bias)
    if has_bias:
        return lambda input, packed, bias: F.linear(input, decode(packed).T, bias)
    return lambda input, packed, bias: torch.matmul(input, decode(packed))


def linear(
    input: Tensor, packed: Tensor, fmt: RowFormat, bias: Tensor | None, transposed: bool
) -> Tensor:
    """`input @ weight.T + bias`, or `input @ weight + bias` if `transposed`, in input's dtype.

    The caller has checked shapes, dtypes and devices.
    """
    layout = layout_of(fmt)
    if type(input) not in PLAIN_TYPES or type(packed) is not Tensor or operators_are_watched():
        return linear_op(input, packed, bias, *layout[:4], transposed, fmt.encoding)
    rows, has_bias = packed.shape[0], bias is not None
    product = product_for(
        input.shape, layout, rows, has_bias, transposed, input.dtype, input.device
    )
    return product(input, packed, bias)


@torch.library.custom_op("shardq::quantize", mutates_args=())
def quantize_op(
    dense: Tensor,
    columns: int,
    block_size: int,
    group: int,
    double_quant: bool,
    search: bool,
    table: str = "nf4",
) -> Tensor:
    return _quantize(dense, format_of(columns, block_size, group, double_quant, table, search))


@quantize_op.register_fake
def _(
    dense: Tensor,
    columns: int,
    block_size: int,
    group: int,
    double_quant: bool,
    search: bool,
    table: str = "nf4",
) -> Tensor:
    fmt = format_of(columns, block_size, group, double_quant, table, search)
    return dense.new_empty(dense.shape[0], fmt.row_bytes, dtype=torch.uint8)


@torch.library.custom_op("shardq::dequantize", mutates_args=())
def dequantize_op(
    packed: Tensor,
    columns: int,
    block_size: int,
    group: int,
    double_quant: bool,
    dtype: torch.dtype,
    table: str = "nf4",
) -> Tensor:
    return _dequantize(packed, format_of(columns, block_size, group, double_quant, table), dtype)


@dequantize_op.register_fake
def _(
    packed: Tensor,
    columns: int,
    block_size: int,
    group: int,
    double_quant: bool,
    dtype: torch.dtype,
    table: str = "nf4",
) -> Tensor:
    return packed.new_empty(packed.shape[0], columns, dtype=dtype)


# One opaque operator: if the compiler saw the dense weight, it would save it for backward.
@torch.library.custom_op("shardq::linear", mutates_args=())
def linear_op(
    input: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    columns: int,
    block_size: int,
    group: int,
    double_quant: bool,
    transposed: bool,
    table: str = "nf4",
) -> Tensor:
    layout = columns, block_size, group, double_quant, table
    _check_width(packed, format_of(*layout).row_bytes)
    product = product_for(
        input.shape, layout, len(packed), bias is not None, transposed, input.dtype, input.device
    )
    with torch.autocast(input.device.type, enabled=False):
        return product(input, packed, bias).contiguous()


@linear_op.register_fake
def _(
    input: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    columns: int,
    block_size: int,
    group: int,
    double_quant: bool,
    transposed: bool,
    table: str = "nf4",
) -> Tensor:
    return input.new_empty(*input.shape[:-1], columns if transposed else packed.shape[0])
