"""Packed weights as compressed-tensors stores them, through that package. `compressed` reads."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardq.hf.formats import served
from shardq.kernels.reference import read_parts, rebase_
from shardq.kernels.scales import as_factors, read_tensor_scales
from shardq.tensor.nf4 import NF4Tensor

# The package's preset and format, for weights in 4 bits and activations in 16.
_SCHEMES = {
    "int4": ("W4A16", "pack-quantized"),
    "mxfp4": ("MXFP4A16", "mxfp4-pack-quantized"),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized"),
}


def share_tensor_scale_(weights: list[NF4Tensor]) -> str | None:
    """Give these NVFP4 matrices the coarsest of their tensor scales. Returns what went wrong.

    shardq's own are powers of two, so only block scales near E4M3's smallest lose bits.
    """
    stored = [(read_tensor_scales(w.packed, w.row_format), w.row_format) for w in weights]
    found = [as_factors(scales, fmt) for scales, fmt in stored if scales is not None]
    if not found or len(factors := torch.cat(found).unique()) == 1:
        return None
    if (torch.frexp(factors).mantissa != 0.5).any():
        return "The base was published with several, which are kept, so vLLM would misread it."
    is_exact = True
    for weight in weights:
        before = weight.dequantize(torch.float32)
        rebase_(weight.packed, weight.row_format, factors.max())
        is_exact &= torch.equal(weight.dequantize(torch.float32), before)
    return None if is_exact else "It rounds blocks that are 10,000 times smaller than the largest."


def write_weight(name: str, weight: NF4Tensor) -> dict[str, Tensor]:
    """The tensors that store the matrix `weight`."""
    from compressed_tensors.compressors import pack_to_int32

    fmt = weight.row_format
    parts = read_parts(weight.packed, fmt)
    nibbles, scales, more = served.nibbles(parts.codes, fmt), parts.scales, {}
    if fmt.table == "int4":
        packed = pack_to_int32(nibbles.to(torch.int8) - 8, 4)
        if torch.equal(scales.to(weight.dtype).float(), scales):
            scales = scales.to(weight.dtype)
        more["_shape"] = torch.tensor(weight.shape, device="cpu")
    else:
        if parts.tensor_scales is not None:
            first = parts.tensor_scales[0]
            if (parts.tensor_scales != first).any():
                raise _inexact(name, "its rows have different tensor scales")
            more["_global_scale"] = first.clone() if fmt.scale_type == "e4m3_divided" else 1 / first
            scales = scales.to(torch.float8_e4m3fn)
        elif found := served.exponents(nibbles, scales):
            nibbles, scales = found
        else:
            raise _inexact(name, "its scales are not powers of two")
        packed = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    return {name + end: t for end, t in {"_packed": packed, "_scale": scales, **more}.items()}


def _inexact(name: str, reason: str) -> ValueError:
    return ValueError(
        f"compressed-tensors cannot hold {name} exactly: {reason}. Use format='merged'."
    )


def write_config(table: str, block_size: int, ignored: list[str]) -> dict[str, Any]:
    import compressed_tensors
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    preset, format = _SCHEMES[table]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size, scheme.format = block_size, format
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=format,
        quantization_status="compressed",
        ignore=ignored,
    )
    return {**config.model_dump(mode="json"), "version": compressed_tensors.__version__}
