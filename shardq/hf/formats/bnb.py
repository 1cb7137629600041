"""The bitsandbytes 4-bit file format, read and written without bitsandbytes.

A weight `P` is its row-major codes, the earlier in the high nibble, in blocks that run across row
ends. `P.absmax` holds a scale for each block: fp32, or when nested a byte that indexes
`P.nested_quant_map`. `P.quant_state.bitsandbytes__nf4` is JSON with the shape and block sizes.
"""

from __future__ import annotations

import json
import math
from typing import Any

import torch

from shardq._compat.transformers_internals import should_convert_module
from shardq.format import NF4_VALUES, RowFormat
from shardq.hf.formats.files import Span, Stored
from shardq.hf.formats.matrices import Matrix
from shardq.hf.formats.schemes import unsupported
from shardq.kernels.reference import pack_rows, unpack_rows
from shardq.tensor.nf4 import NF4Tensor

_STATE = ".quant_state.bitsandbytes__nf4"
_SIDE_TENSORS = (_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_BLOCK_SIZES = (64, 128, 256, 512, 1024, 2048, 4096)
_JOINED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("w1", "w3"), "w13"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), "in_proj_qkvz"),
    **dict.fromkeys(("in_proj_b", "in_proj_a"), "in_proj_ba"),
}


class BnbWeight(Matrix):
    quantized = True

    def __init__(self, name: str, tensors: dict[str, Stored]) -> None:
        try:
            state = json.loads(tensors[name + _STATE].span().read().numpy().tobytes())
            self.shape, self.block_size = tuple(state["shape"]), int(state["blocksize"])
            self.codes, self.scales = tensors[name], tensors[name + ".absmax"]
            self.group_size = state.get("nested_blocksize")
            blocks = -(-math.prod(self.shape) // self.block_size)
            sizes = [(self.codes, -(-math.prod(self.shape) // 2))]
            if self.group_size:
                self.offset = state["nested_offset"]
                self.factors = tensors[name + ".nested_absmax"]
                self.table = tensors[name + ".nested_quant_map"]
                groups = -(-blocks // self.group_size)
                sizes += [(self.scales, blocks), (self.factors, 4 * groups), (self.table, 1024)]
            else:
                sizes += [(self.scales, 4 * blocks)]
        except (KeyError, ValueError) as error:
            raise ValueError(
                f"The bitsandbytes state of {name} is incomplete ({error!r}). "
                "Download the checkpoint again, or load the model's 16-bit one."
            ) from error
        for tensor, nbytes in sizes:
            if tensor.nbytes != nbytes:
                raise ValueError(
                    f"{tensor.name} has {tensor.nbytes} bytes, but a weight of shape {self.shape} "
                    f"needs {nbytes}. It may be one rank's shard: load a whole checkpoint."
                )

    def _blocks(self, start: int, stop: int) -> tuple[int, int]:
        columns = self.shape[-1]
        return start * columns // self.block_size, -(-stop * columns // self.block_size)

    def spans(self, start: int, stop: int) -> list[Span]:
        first, last = self._blocks(start, stop)
        block_bytes = self.block_size // 2
        codes = self.codes.span(first * block_bytes, min(last * block_bytes, self.codes.nbytes))
        if not self.group_size:
            return [codes, self.scales.span(4 * first, 4 * last)]
        groups = first // self.group_size, -(-last // self.group_size)
        factors = self.factors.span(4 * groups[0], 4 * groups[1])
        return [codes, self.scales.span(first, last), factors, self.table.span()]

    def _decode(
        self, data: list[torch.Tensor], start: int, stop: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One code a byte, and the fp32 scales, of the blocks that these rows touch."""
        codes = torch.stack((data[0] >> 4, data[0] & 15), dim=1).flatten()
        if not self.group_size:
            return codes, data[1].view(torch.float32)
        first, last = self._blocks(start, stop)
        groups = torch.arange(first, last, device=codes.device) // self.group_size
        factors = data[2].view(torch.float32)[groups - first // self.group_size]
        return codes, data[3].view(torch.float32)[data[1].int()] * factors + self.offset

    def values(self, data: list[torch.Tensor], start: int, stop: int) -> torch.Tensor:
        codes, scales = self._decode(data, start, stop)
        values = _table(codes.device)[codes.int()]
        values *= scales.repeat_interleave(self.block_size)[: len(values)]
        skip = start * self.shape[-1] % self.block_size
        return values[skip : skip + (stop - start) * self.shape[-1]].view(stop - start, -1)

    def fits(self, row_format: RowFormat) -> bool:
        return (
            row_format.table == "nf4"
            and not row_format.double_quant
            and row_format.block_size == self.block_size
            and self.shape[-1] % self.block_size == 0
        )

    def packed(
        self, data: list[torch.Tensor], start: int, stop: int, row_format: RowFormat
    ) -> torch.Tensor:
        codes, scales = self._decode(data, start, stop)
        return pack_rows(codes.view(stop - start, -1), scales.view(stop - start, -1), row_format)


def take_weights(tensors: dict[str, Stored]) -> dict[str, BnbWeight]:
    """Remove the 4-bit weights and their side tensors from `tensors`, and return the weights."""
    for name in tensors:
        if name.endswith((".quant_state.bitsandbytes__fp4", ".SCB", ".qweight")):
            kind = {"SCB": "8-bit", "qweight": "GPTQ or AWQ"}.get(name.split(".")[-1], "FP4")
            raise unsupported(f"{kind} (it holds {name})")
    names = [name.removesuffix(_STATE) for name in tensors if name.endswith(_STATE)]
    weights = {name: BnbWeight(name, tensors) for name in names}
    for name in names:
        for suffix in ("", *_SIDE_TENSORS):
            tensors.pop(name + suffix, None)
    return weights


def can_write(weight: NF4Tensor) -> bool:
    fmt = weight.row_format
    in_blocks = fmt.block_size in _BLOCK_SIZES and fmt.columns % fmt.block_size == 0
    return in_blocks and fmt.table == "nf4"


def write_weight(name: str, weight: NF4Tensor) -> dict[str, torch.Tensor]:
    """The tensors that store `weight`. Scales are not nested, which would round them."""
    codes, scales = unpack_rows(weight.packed, weight.row_format)
    pairs = codes.reshape(-1, 2)
    state = {
        "quant_type": "nf4",
        "blocksize": weight.block_size,
        "dtype": str(weight.dtype).removeprefix("torch."),
        "shape": list(weight.shape),
    }
    return {
        name: pairs[:, :1] << 4 | pairs[:, 1:],
        name + ".absmax": scales.flatten(),
        name + ".quant_map": _table(torch.device("cpu")),
        name + _STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
    }


def joined_name(name: str) -> str:
    """The name of the layer that vLLM makes of this one and its neighbours, or else its own."""
    parent, dot, last = name.rpartition(".")
    return parent + dot + _JOINED.get(last, last)


def write_config(dtype: torch.dtype, skipped: list[str], packed: list[str]) -> dict[str, Any]:
    # transformers takes each entry as a prefix or a suffix, so some have to be anchored.
    names = [
        name if all(should_convert_module(other, [name]) for other in packed) else f"{name}$"
        for name in dict.fromkeys([*skipped, *map(joined_name, skipped)])
    ]
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_quant_storage": "uint8",
        "bnb_4bit_compute_dtype": str(dtype).removeprefix("torch."),
        "llm_int8_skip_modules": names,
    }


def _table(device: torch.device) -> torch.Tensor:
    return torch.tensor(NF4_VALUES, dtype=torch.float32, device=device)
