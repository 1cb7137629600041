"""gpt-oss's MXFP4 files: `P_blocks` holds 16 bytes for each 32 inputs, `P_scales` an exponent."""

from __future__ import annotations

import torch

from shardq.hf.formats.files import Stored
from shardq.hf.formats.nibbles import Nibbles
from shardq.hf.formats.scales import Scales
from shardq.hf.formats.schemes import MXFP4


def take_weights(tensors: dict[str, Stored]) -> dict[str, Nibbles]:
    """Remove the MXFP4 tensors, and return their weights, as (experts, outputs, inputs)."""
    weights = {}
    for key in [key for key in tensors if key.endswith("_blocks")]:
        name, blocks = key.removesuffix("_blocks"), tensors[key]
        if blocks.dtype != torch.uint8 or len(blocks.shape) < 3:
            continue
        scales = tensors.pop(f"{name}_scales", None)
        if scales is None or scales.dtype.itemsize != 1 or blocks.shape != (*scales.shape, 16):
            raise ValueError(
                f"{key}, of shape {blocks.shape}, needs {name}_scales with one byte for each 16 of "
                "its own. Check that the download is whole."
            )
        shape = (*blocks.shape[:-2], blocks.shape[-2] * MXFP4.block_size)
        tiles = [(1, MXFP4.block_size)]
        weights[name] = Nibbles(tensors.pop(key), shape, Scales(scales, shape, tiles), MXFP4)
    return weights
