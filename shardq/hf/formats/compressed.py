"""compressed-tensors' 4-bit files: `P_packed` and `P_scale`, and for NVFP4 `P_global_scale`.

Its FP8 files are read by `fp8`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from shardq.hf.formats import schemes
from shardq.hf.formats.files import Stored
from shardq.hf.formats.nibbles import Nibbles
from shardq.hf.formats.scales import Scales, discard_for_activations

_SIDE_TENSORS = ("_packed", "_scale", "_global_scale", "_shape", "_zero_point", "_g_idx")


def take_weights(
    tensors: dict[str, Stored], tiles: Sequence[tuple[int, int]]
) -> dict[str, Nibbles]:
    """Remove the 4-bit weights and their side tensors from `tensors`, and return the weights."""
    weights = {}
    for name in [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]:
        parts = {end: tensors.pop(name + end) for end in _SIDE_TENSORS if name + end in tensors}
        try:
            read = _int4 if parts["_packed"].dtype == torch.int32 else _fp4
            weights[name] = read(parts, tiles)
        except KeyError as error:
            raise ValueError(
                f"The checkpoint has {name}_packed but no {name}{error.args[0]}. "
                "Check that the download is whole."
            ) from error
        discard_for_activations(tensors, name)
    return weights


def _whole(stored: Stored) -> torch.Tensor:
    return stored.span().read().view(stored.dtype)


def _int4(parts: dict[str, Stored], tiles: Sequence[tuple[int, int]]) -> Nibbles:
    codes, stored = parts["_packed"], parts["_scale"]
    # Older versions store these even where they say nothing.
    if "_g_idx" in parts and (_whole(parts["_g_idx"]).diff() < 0).any():
        raise schemes.unsupported(f"INT4 with reordered groups (it holds {parts['_g_idx'].name})")
    if "_zero_point" in parts and parts["_zero_point"].span().read().any():
        raise schemes.unsupported(f"asymmetric INT4 (it holds {parts['_zero_point'].name})")
    columns = 8 * codes.shape[-1]
    in_groups = len(stored.shape) > 1 and stored.shape[-1] > 1
    if not in_groups:  # The last word of a row may be part empty.
        columns = min(columns, int(_whole(parts["_shape"])[-1]))
    shape = (*codes.shape[:-1], columns)
    scales = Scales(stored, shape, tiles)
    return Nibbles(codes, shape, scales, schemes.int4(scales.width if in_groups else None))


def _fp4(parts: dict[str, Stored], tiles: Sequence[tuple[int, int]]) -> Nibbles:
    codes, stored = parts["_packed"], parts["_scale"]
    is_mx = stored.dtype in (torch.uint8, torch.float8_e8m0fnu)
    packing, divisor = (schemes.MXFP4, None) if is_mx else (schemes.NVFP4, parts["_global_scale"])
    if not is_mx and stored.dtype != torch.float8_e4m3fn:  # Then only float32 is sure to hold them.
        packing = replace(packing, scale_type=None)
    if codes.dtype != torch.uint8 or (divisor and math.prod(divisor.shape) != 1):
        raise schemes.unsupported(f"an unknown kind of compressed-tensors (it holds {codes.name})")
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    scales = Scales(stored, shape, [(1, packing.block_size)])
    return Nibbles(codes, shape, scales, packing, divisor)
