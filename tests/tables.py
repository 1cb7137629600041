"""Random weights in the published 4-bit formats."""

import math

import torch

from shardq.format import RowFormat
from shardq.kernels.reference import Parts, write_parts
from shardq.tensor.nf4 import from_packed

FORMATS = {
    "mxfp4": {"table": "fp4", "block_size": 32},
    "nvfp4": {"table": "fp4", "block_size": 16, "double_quant": False},
    "int4": {"table": "int4", "block_size": 128, "double_quant": False},
    "q4_0": {"table": "int4", "block_size": 32, "scale_type": "float16"},
    "iq4_nl": {"table": "iq4_nl", "block_size": 32, "scale_type": "float16"},
    "e8m0": {"table": "fp4", "block_size": 32, "scale_type": "e8m0"},
    "e4m3": {"table": "fp4", "block_size": 16, "scale_type": "e4m3"},
    "e4m3_divided": {"table": "fp4", "block_size": 16, "scale_type": "e4m3_divided"},
    "offsets": {"table": "int4", "block_size": 64, "scale_type": "float16", "offsets": True},
    "offsets_16": {"table": "int4", "block_size": 16, "double_quant": False, "offsets": True},
}


def random_weight(kind, *shape):
    """A packed weight, and its values worked out apart from the kernels."""
    fmt, rows = RowFormat(shape[-1], **FORMATS[kind]), math.prod(shape[:-1])
    codes = torch.randint(16, (rows, fmt.columns), dtype=torch.uint8)
    scales = 2.0 ** torch.randint(-9, -3, (rows, fmt.blocks))
    if not fmt.double_quant and fmt.scale_type != "e8m0":
        scales *= 1 + torch.rand_like(scales)
    if fmt.scale_type == "float16":
        scales = (scales * torch.randn_like(scales).sign()).half().float()
    whole, tensor_scale, offsets = scales, None, None
    if fmt.has_tensor_scale:
        scales = (scales * 2 ** torch.randint(12, scales.shape)).to(torch.float8_e4m3fn).float()
        tensor_scale = torch.tensor(0.0013 if fmt.scale_type == "e4m3" else 731.7)
        whole = scales * tensor_scale if fmt.scale_type == "e4m3" else scales / tensor_scale

    def spread(of_blocks):
        return of_blocks.repeat_interleave(fmt.block_size, 1)[:, : fmt.columns]

    values = torch.tensor(fmt.values)[codes.int()]
    if fmt.offsets:
        offsets = torch.randint(-8, 9, scales.shape, dtype=torch.int8)
        values -= spread(offsets)
    packed = write_parts(Parts(codes, scales, tensor_scale, offsets), fmt)
    return from_packed(packed, shape, torch.float32, fmt), (values * spread(whole)).view(shape)
