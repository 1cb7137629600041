"""ModelOpt's NVFP4 files: `P` holds the codes, `P_scale` E4M3 scales, `P_scale_2` their factor.

Its FP8 files are read by `fp8`.
"""

from __future__ import annotations

import math

import torch

from shardq.format import RowFormat
from shardq.hf.formats import schemes
from shardq.hf.formats.files import Span, Stored
from shardq.hf.formats.nibbles import Nibbles
from shardq.hf.formats.scales import Scales, discard_for_activations
from shardq.kernels.reference import Parts, write_parts


class Nvfp4(Nibbles):
    """Unlike compressed-tensors, ModelOpt multiplies by the tensor's scale."""

    def __init__(self, codes: Stored, scales: Stored, factor: Stored) -> None:
        shape, packing = (codes.shape[0], 2 * codes.shape[1]), schemes.MODELOPT_NVFP4
        super().__init__(codes, shape, Scales(scales, shape, [(1, packing.block_size)]), packing)
        self.factor = factor

    def spans(self, start: int, stop: int) -> list[Span]:
        return [*super().spans(start, stop), self.factor.span()]

    def _factor(self, data: list[torch.Tensor]) -> torch.Tensor:
        factor = data[2].view(self.factor.dtype).float()
        if not factor.isfinite().all():
            raise ValueError(f"{self.factor.name} holds NaN or Inf. Download the checkpoint again.")
        return factor

    def _decode(
        self, data: list[torch.Tensor], start: int, stop: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        codes, scales = super()._decode(data, start, stop)
        return codes, scales * self._factor(data)

    def packed(
        self, data: list[torch.Tensor], start: int, stop: int, row_format: RowFormat
    ) -> torch.Tensor:
        if not row_format.has_tensor_scale:
            return super().packed(data, start, stop, row_format)
        codes, scales = super()._decode(data, start, stop)
        return write_parts(Parts(codes, scales, self._factor(data)), row_format)


def take_weights(tensors: dict[str, Stored]) -> dict[str, Nvfp4]:
    """Remove the NVFP4 weights and their scales from `tensors`, and return the weights."""
    for key in tensors:
        if key.endswith(".pre_quant_scale"):
            raise schemes.unsupported(f"ModelOpt with scaled inputs (it holds {key})")
        if key.endswith("_weight_scale_2"):
            raise schemes.unsupported(f"ModelOpt's NVFP4 with fused experts (it holds {key})")
    weights = {}
    for name in [k for k, t in tensors.items() if k.endswith(".weight") and t.dtype == torch.uint8]:
        keys = [name, f"{name}_scale", f"{name}_scale_2"]
        if missing := [key for key in keys if key not in tensors]:
            raise ValueError(
                f"The checkpoint has {name} in 4 bits but no {missing[0]}. "
                "Check that the download is whole."
            )
        codes, scales, factor = map(tensors.pop, keys)
        if (len(codes.shape), scales.dtype, math.prod(factor.shape)) != (2, torch.float8_e4m3fn, 1):
            raise schemes.unsupported(f"an unknown kind of NVFP4 (it holds {scales.name})")
        weights[name] = Nvfp4(codes, scales, factor)
        discard_for_activations(tensors, name)
    return weights
