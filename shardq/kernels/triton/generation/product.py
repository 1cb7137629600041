"""The fused matmuls, with an adapter's term added as the result is stored."""

from __future__ import annotations

import functools

from torch import Tensor

from shardq.format import RowFormat
from shardq.kernels.generation import reference
from shardq.kernels.triton.matmul import fused_linear

_product_for = functools.lru_cache(maxsize=4096)(fused_linear)


def adapted_linear(
    input: Tensor, packed: Tensor, fmt: RowFormat, bias: Tensor | None, down: Tensor, up: Tensor
) -> Tensor:
    kinds = bias is not None, input.dtype, input.device, up.shape[1]
    if product := _product_for(input.shape, fmt, len(packed), *kinds):
        return product(input, packed, bias, down, up)
    return reference.adapted_linear(input, packed, fmt, bias, down, up)
