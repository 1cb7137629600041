"""Random weights in the published 4-bit formats."""

import math

import torch

from shardq.format import RowFormat
from shardq.kernels.reference import pack_rows
from shardq.tensor.nf4 import from_packed

FORMATS = {
    "mxfp4": {"table": "fp4", "block_size": 32},
    "nvfp4": {"table": "fp4", "block_size": 16, "double_quant": False},
    "int4": {"table": "int4", "block_size": 128, "double_quant": False},
}


def random_weight(kind, *shape):
    """A packed weight, and its values worked out apart from the kernels."""
    fmt, rows = RowFormat(shape[-1], **FORMATS[kind]), math.prod(shape[:-1])
    codes = torch.randint(16, (rows, fmt.columns), dtype=torch.uint8)
    scales = 2.0 ** torch.randint(-9, -3, (rows, fmt.blocks))
    if not fmt.double_quant:
        scales *= 1 + torch.rand_like(scales)
    spread = scales.repeat_interleave(fmt.block_size, 1)[:, : fmt.columns]
    dense = torch.tensor(fmt.values)[codes.int()] * spread
    return from_packed(pack_rows(codes, scales, fmt), shape, torch.float32, fmt), dense.view(shape)
