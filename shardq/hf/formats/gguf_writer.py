"""Writing a GGUF file a tensor at a time, through the gguf package."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardq.hf.formats import served
from shardq.kernels.reference import read_parts, row_chunks
from shardq.tensor.nf4 import NF4Tensor

BLOCK = 32
TYPES = {"int4": "Q4_0", "iq4_nl": "IQ4_NL", "mxfp4": "MXFP4"}
_DENSE_TYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


def blocks(weight: NF4Tensor) -> Tensor | None:
    """Its bytes, shaped (..., rows, blocks, bytes). None if the type's scales would round its own.

    A block is its scale, then weights 0 to 15 in the low nibbles and 16 to 31 in the high ones.
    """
    fmt, packed, pieces = weight.row_format, weight.packed, []
    for rows in row_chunks(packed, fmt):
        parts = read_parts(packed[rows], fmt)
        nibbles = served.nibbles(parts.codes, fmt)
        scales = parts.scales.repeat_interleave(fmt.block_size // BLOCK, 1)
        if fmt.table != "fp4":
            if not torch.equal(scales.half().float(), scales):
                return None
            stored = scales.half().unsqueeze(2).view(torch.uint8)
        elif found := served.exponents(nibbles, scales):
            nibbles, stored = found[0], found[1].unsqueeze(2)
        else:
            return None
        low, high = nibbles.unflatten(1, (-1, 2, BLOCK // 2)).unbind(2)
        pieces.append(torch.cat([stored, low | high << 4], 2).cpu())
    return torch.cat(pieces).unflatten(0, weight.shape[:-1])


class GgufFile:
    """The header lists every tensor, so their bytes wait in a temporary file beside `path`."""

    def __init__(self, path: Path, architecture: str) -> None:
        import gguf

        self._gguf, self._architecture = gguf, architecture
        self.header: Any = gguf.GGUFWriter(path, architecture, use_temp_file=True)
        # Its own would be in the system's folder, which is often small.
        self.header.temp_file = tempfile.SpooledTemporaryFile(1, dir=str(path.parent))  # noqa: SIM115
        self.header.temp_file.rollover()

    def add_keys(self, keys: dict[str, Any]) -> None:
        """Each under the architecture's name."""
        header = self.header
        add = {
            bool: header.add_bool,
            int: header.add_uint32,
            float: header.add_float32,
            str: header.add_string,
            list: header.add_array,
        }
        for key, value in keys.items():
            add[type(value)](f"{self._architecture}.{key}", value)

    def add_dense(self, name: str, tensor: Tensor) -> None:
        tensor = tensor if tensor.dtype in _DENSE_TYPES else tensor.float()
        data = tensor.cpu().contiguous().flatten().view(torch.uint8)
        self._add(name, data.view(*tensor.shape[:-1], -1), _DENSE_TYPES[tensor.dtype])

    def add_blocks(self, name: str, data: Tensor, table: str) -> None:
        self._add(name, data.flatten(-2), TYPES[table])

    def _add(self, name: str, data: Tensor, kind: str) -> None:
        raw = self._gguf.GGMLQuantizationType[kind]
        self.header.add_tensor(name, data.contiguous().numpy(), raw_dtype=raw)

    def describe_types(self, table: str | None, dtype: torch.dtype) -> None:
        """What tools show as the file's quantization."""
        kind = TYPES[table] if table else _DENSE_TYPES.get(dtype, "F32")
        name = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(kind, f"MOSTLY_{kind}")
        self.header.add_file_type(self._gguf.LlamaFileType[name])
        self.header.add_quantization_version(self._gguf.GGML_QUANT_VERSION)

    def finish(self) -> None:
        self.header.write_header_to_file()
        self.header.write_kv_data_to_file()
        self.header.write_tensors_to_file()
        self.close()

    def close(self) -> None:
        self.header.temp_file.close()
        self.header.close()
