"""Quantize, dequantize and multiply on plain tensors. `ops` picks the implementation."""

from collections.abc import Callable

from torch import Tensor

# `product(input, packed, bias)`
Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
