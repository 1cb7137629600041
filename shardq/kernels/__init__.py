"""Quantize, dequantize and multiply on plain tensors. `ops` picks the implementation."""

from collections.abc import Callable

from torch import Tensor

# `product(input, packed, bias)`, and for a fused one with an adapter, `narrow` and `up` after them.
Product = Callable[..., Tensor]
