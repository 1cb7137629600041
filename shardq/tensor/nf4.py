"""The `NF4Tensor` subclass: its fields, its factories and where its operations are routed.

Vocabulary. A tensor's *rows* are its one inner tensor: uint8, with the weight's leading
dimensions and then the bytes of a row. Views share rows and differ in two ways. Their *form*
is plain, transposed (the last two dimensions swapped) or flat (one dimension). Their *window*,
if any, is the (start, width) of the columns they show; it starts on a block edge.

[Note: swapped stacks] Some models hold their experts as (experts, inputs, outputs). Blocks belong
along the inputs, so such a stack is the transposed form of rows shaped (experts, outputs, bytes).
FSDP2 takes only contiguous parameters, so it is marked *swapped*, which gives it a contiguous
tensor's strides. Its flat view carries the mark too, to remember the order of its elements.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from shardq._compat import torch_internals
from shardq.format import RowFormat, format_for
from shardq.kernels import ops, reference

Form = Literal["plain", "transposed", "flat"]
Window = tuple[int, int]
Handler = Callable[..., Any]

# A cast may give a tensor any of these; float64 decodes through float32.
LOGICAL_DTYPES = (*ops.DTYPES, torch.float64)

# Handlers take the operation, then its arguments. The other modules of this package fill these.
FUNCTIONS: dict[Any, Handler] = {}
OPERATORS: dict[Any, Handler] = {}


def handles(table: dict[Any, Handler], *operations: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(operations, handler))
        return handler

    return register


def _geometry(
    rows: Tensor, fmt: RowFormat, form: Form, window: Window | None, swapped: bool
) -> tuple[list[int], list[int] | None]:
    """The shape and strides that the same view of a dense tensor would have."""
    shape = [*rows.shape[:-1], fmt.columns if window is None else window[1]]
    if form == "flat":
        return [math.prod(shape)], None
    if rows.is_contiguous():
        sizes = [*rows.shape[:-1], fmt.columns]
        strides = [math.prod(max(1, n) for n in sizes[dim + 1 :]) for dim in range(len(sizes))]
    else:
        strides = [*(s // fmt.row_bytes * fmt.columns for s in rows.stride()[:-1]), 1]
    if form == "transposed":
        shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
    if swapped and window is None and rows.is_contiguous():
        strides[-2:] = max(1, shape[-1]), 1
    return shape, strides


class NF4Tensor(Tensor):
    """A frozen weight in 4 bits, with the dense weight's shape and dtype. See `to_nf4`."""

    _rows: Tensor
    _format: RowFormat
    _form: Form
    _window: Window | None
    _swapped: bool

    @staticmethod
    def __new__(
        cls: type[NF4Tensor],
        rows: Tensor,
        fmt: RowFormat,
        dtype: torch.dtype,
        form: Form = "plain",
        window: Window | None = None,
        swapped: bool = False,
    ) -> NF4Tensor:
        swapped = swapped and form != "plain" and rows.dim() > 2
        shape, strides = _geometry(rows, fmt, form, window, swapped)
        self = torch_internals.make_wrapper(cls, shape, strides, dtype, rows.device)
        torch_internals.forbid_data_pointer(self)
        self._rows, self._format, self._form, self._window = rows, fmt, form, window
        self._swapped = swapped
        ops.prepare(rows)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def from_tensor(
        cls,
        tensor: Tensor,
        block_size: int | None = None,
        scaler_block_size: int = 256,
        *,
        double_quant: bool = True,
        search: bool = True,
        table: str = "nf4",
    ) -> NF4Tensor:
        """The same as `to_nf4`."""
        return to_nf4(
            tensor,
            block_size,
            scaler_block_size,
            double_quant=double_quant,
            search=search,
            table=table,
        )

    @property
    def row_format(self) -> RowFormat:
        """The layout of `packed`."""
        return self._format if self._window is None else self._format.with_columns(self._window[1])

    @property
    def block_size(self) -> int:
        return self._format.block_size

    @property
    def scaler_block_size(self) -> int:
        return self._format.scaler_block_size

    @property
    def double_quant(self) -> bool:
        return self._format.double_quant

    @property
    def search(self) -> bool:
        return self._format.search

    @property
    def packed(self) -> Tensor:
        """The bytes: uint8, one row for each row of the weight, leading dimensions folded."""
        return fold(own_rows(self))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:  # type: ignore[override]
        """The dense values, decoded in float32 and rounded once to `dtype` (default: its own)."""
        if torch.compiler.is_dynamo_compiling():
            return torch.dequantize(torch_internals.to_copy(self, dtype=dtype or self.dtype))
        return decode(self, dtype or self.dtype)

    def get_original_weight(self) -> Tensor:
        """torchao's name for `dequantize()`."""
        return self.dequantize()

    def data_ptr(self) -> int:
        """0, as for any tensor with no storage of its own. The bytes are in `packed`."""
        return 0

    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc]
        """`copy += sparse` gives a dense sum: 4 bits would round such an update away.

        SHiRA adds its update to a clone of the weight in every forward.
        """
        is_weight = isinstance(self, torch.nn.Parameter) or vars(self).get("_is_parameter_data")
        if isinstance(other, Tensor) and other.is_sparse and not is_weight:
            return self.dequantize().add_(other)
        return self.add_(other)

    def __repr__(self) -> str:  # type: ignore[override]
        name = self._format.served_as or self._format.encoding
        table = "" if name == "nf4" else f", table='{name}'"
        return (
            f"NF4Tensor(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"block_size={self.block_size}, double_quant={self.double_quant}{table})"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return FUNCTIONS[Tensor.__reduce_ex__](Tensor.__reduce_ex__, self, protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> NF4Tensor:
        twin = self.detach().clone()
        assert isinstance(twin, NF4Tensor)
        memo[id(self)] = twin
        for name, value in self.__dict__.items():
            if name not in twin.__dict__:
                setattr(twin, name, copy.deepcopy(value, memo))
        return twin

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_rows"], (self._format, self.dtype, self._form, self._window, self._swapped)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], fields: Any, outer_size: Any, outer_stride: Any
    ) -> NF4Tensor:
        return NF4Tensor(inner["_rows"], *fields)

    def _stable_hash_for_caching(self) -> str:
        """What torch.compile's cache on disk tells weights apart by. It warns without this."""
        rows = self._rows
        place = rows.shape, rows.stride(), rows.storage_offset(), rows.device, rows.is_inference()
        return repr((self.__tensor_flatten__(), place, self.requires_grad))

    @property
    def fsdp_pre_all_gather(self) -> Callable[..., tuple[tuple[Any, ...], Any]]:
        return FUNCTIONS["fsdp_pre_all_gather"](self)

    def fsdp_post_all_gather(
        self,
        outputs: tuple[Tensor, ...],
        metadata: Any,
        param_dtype: torch.dtype,
        *,
        out: Tensor | None = None,
    ) -> tuple[NF4Tensor, tuple[Tensor, ...]] | None:
        return FUNCTIONS["fsdp_post_all_gather"](self, outputs[0], metadata, param_dtype, out)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch_internals.NoSubclassFunctions():
            if torch.compiler.is_dynamo_compiling():
                # Operators suit the compiler; only the result of a cast differs without FUNCTIONS.
                if func in CASTS:
                    return FUNCTIONS["cast"](func, *args, **kwargs)
                return func(*args, **kwargs)
            handler = FUNCTIONS.get(func)
            return func(*args, **kwargs) if handler is None else handler(func, *args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(torch_internals.wraps_others(kind) for kind in types):
            return NotImplemented
        with torch_internals.NoSubclassFunctions():
            handler = OPERATORS.get(func) or OPERATORS["other"]
            return handler(func, *args, **(kwargs or {}))


CASTS = (Tensor.to, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.double, Tensor.type_as)


def fold(tensor: Tensor) -> Tensor:
    """A matrix with the same last dimension."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def own_rows(tensor: NF4Tensor) -> Tensor:
    """Rows in `tensor.row_format`: the stored ones, or a compact copy of a window."""
    if tensor._window is None:
        return tensor._rows
    (start, width), fmt, stored = tensor._window, tensor.row_format, fold(tensor._rows)
    packed = stored.new_empty(len(stored), fmt.row_bytes)
    for some in reference.row_chunks(stored, tensor._format):
        parts = reference.read_parts(stored[some], tensor._format)
        parts = parts.columns(start, start + width, fmt.block_size)
        packed[some] = reference.write_parts(parts, fmt)
    return packed.view(*tensor._rows.shape[:-1], fmt.row_bytes)


def is_reordered(tensor: NF4Tensor) -> bool:
    """Whether a contiguous copy of `tensor` would have to be dense."""
    return tensor._form == "transposed" and not tensor._swapped


def as_swapped(stack: NF4Tensor) -> NF4Tensor:
    """`stack.mT` with contiguous strides. See [Note: swapped stacks]."""
    return NF4Tensor(own_rows(stack), stack.row_format, stack.dtype, "transposed", swapped=True)


def decode(tensor: NF4Tensor, dtype: torch.dtype) -> Tensor:
    fmt = tensor._format
    dense = ops.dequantize(fold(tensor._rows), fmt, dtype)
    if tensor._rows.dim() != 2:
        dense = dense.view(*tensor._rows.shape[:-1], fmt.columns)
    if tensor._window is not None:
        dense = dense.narrow(-1, *tensor._window).clone(memory_format=torch.contiguous_format)
    if tensor._swapped:
        dense = dense.mT.contiguous()
    elif tensor._form == "transposed":
        return dense.mT
    return dense.flatten() if tensor._form == "flat" else dense


def encode(dense: Tensor, fmt: RowFormat) -> Tensor:
    """The rows of a dense tensor."""
    packed = ops.quantize(fold(dense), fmt)
    if fmt.has_tensor_scale and packed.numel() and not packed.is_meta:
        reference.rebase_(packed, fmt, reference.largest_factor(packed, fmt))
    return packed.view(*dense.shape[:-1], fmt.row_bytes)


def encode_like(dense: Tensor, like: NF4Tensor) -> NF4Tensor:
    """`dense`, of any shape, with the options of `like`, and swapped if that is."""
    if like._swapped and dense.dim() > 2:
        fmt = like._format.with_columns(dense.shape[-2])
        return as_swapped(NF4Tensor(encode(dense.mT, fmt), fmt, dense.dtype))
    fmt = like._format.with_columns(dense.shape[-1])
    return NF4Tensor(encode(dense, fmt), fmt, dense.dtype)


def to_nf4(
    tensor: Tensor,
    block_size: int | None = None,
    scaler_block_size: int = 256,
    *,
    double_quant: bool = True,
    search: bool = True,
    table: str = "nf4",
) -> NF4Tensor:
    """Quantize a bfloat16, float16 or float32 tensor to 4 bits, on its own device.

    Args:
        tensor: Any shape with at least one dimension. Blocks run along the last one.
        block_size: Weights that share a scale; a power of two from 16 to 4096. By default 64.
        scaler_block_size: The most blocks of a row whose 8-bit scales share a group word.
        double_quant: Store scales in 8 bits. False stores them in float32.
        search: Try about ten scales for each block and keep the one with the least error.
        table: "nf4", or what a server runs: "int4", "iq4_nl", "mxfp4" or "nvfp4". Each of those
            brings its own block size and type of scales; see docs/format.md.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"to_nf4 takes a tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in ops.DTYPES:
        raise ValueError(
            f"Cannot quantize a tensor of dtype {tensor.dtype}; convert it to bfloat16, "
            "float16 or float32 first."
        )
    if tensor.dim() == 0:
        raise ValueError("Cannot quantize a tensor with no dimensions; use tensor.reshape(1).")
    if torch_internals.wraps_others(type(tensor)) or tensor.layout != torch.strided:
        raise ValueError(
            f"Cannot quantize a {type(tensor).__name__} with layout {tensor.layout}; pass a plain "
            "dense tensor. Quantize before fully_shard or parallelize_module, not after."
        )
    options = block_size, scaler_block_size, double_quant, search, table
    fmt = format_for(int(tensor.shape[-1]), *options)
    if isinstance(tensor, NF4Tensor):
        if tensor._form == "plain" and tensor.row_format.same_layout(fmt):
            return NF4Tensor(own_rows(tensor).clone(), fmt, tensor.dtype)
        tensor = tensor.dequantize()
    return NF4Tensor(encode(tensor.detach(), fmt), fmt, tensor.dtype)


def from_packed(
    packed: Tensor, shape: Sequence[int], dtype: torch.dtype, row_format: RowFormat
) -> NF4Tensor:
    """Wrap bytes as `NF4Tensor.packed` gives them, without a copy."""
    expected = (math.prod(shape[:-1]), row_format.row_bytes)
    if packed.dtype != torch.uint8 or packed.shape != expected or shape[-1] != row_format.columns:
        raise ValueError(
            f"An NF4 weight of shape {tuple(shape)} in {row_format} needs uint8 bytes of shape "
            f"{expected}, but these are {packed.dtype} of shape {tuple(packed.shape)}. The data "
            "is damaged, or was written with other options."
        )
    if dtype not in LOGICAL_DTYPES:
        raise ValueError(f"An NF4 weight cannot have dtype {dtype}; use a floating-point dtype.")
    rows = packed.detach().contiguous().view(*shape[:-1], row_format.row_bytes)
    return NF4Tensor(rows, row_format, dtype)
