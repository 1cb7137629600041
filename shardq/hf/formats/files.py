"""Finding a checkpoint's safetensors files, and the bytes of each tensor in them.

The safetensors library maps whole files, and mapped pages count as the process's memory. Plain
reads of byte ranges keep a rank's memory, and its traffic on a network disk, to its own rows.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

# How the weight files' names start, in transformers and in diffusers.
USUAL, DIFFUSERS = "model", "diffusion_pytorch_model"
PROCESSOR_CONFIGS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
# Where a model remembers the folder that it was filled from.
ORIGIN = "_shardq_origin"

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Span:
    """A range of bytes in a file."""

    path: str
    offset: int
    length: int

    def read_into(self, buffer: torch.Tensor) -> None:
        view = buffer.numpy().data
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.offset)
            while len(view):
                count = file.readinto(view)
                if not count:
                    raise OSError(f"{self.path} is cut short. Download or copy it again.")
                view = view[count:]

    def read(self) -> torch.Tensor:
        buffer = torch.empty(self.length, dtype=torch.uint8, device="cpu")
        self.read_into(buffer)
        return buffer


@dataclass(frozen=True)
class Stored:
    """One tensor of a safetensors file."""

    name: str
    path: str
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def span(self, start: int = 0, stop: int | None = None) -> Span:
        """Bytes `start` to `stop` of the tensor."""
        return Span(self.path, self.offset + start, (self.nbytes if stop is None else stop) - start)


def stored_tensors(folder: str) -> dict[str, Stored]:
    """Every tensor of the checkpoint, by key."""
    _, paths = weight_files(folder, partial(_existing, folder))
    return {name: tensor for path in paths for name, tensor in _header(path).items()}


def weight_files(source: str, find: Callable[[str], str]) -> tuple[str, list[str]]:
    """The checkpoint's folder and its weight files. `find` gives a file's path, or an OSError."""
    errors = []
    for name in [
        f"{s}.safetensors{end}" for s in (USUAL, DIFFUSERS) for end in ("", ".index.json")
    ]:
        try:
            first = find(name)
        except OSError as error:
            errors.append(error)
        else:
            files = map(find, _indexed(first)) if name.endswith(".json") else [first]
            return os.path.dirname(first), list(files)
    raise FileNotFoundError(
        f"Found neither {USUAL}.safetensors nor {USUAL}.safetensors.index.json in {source}. "
        "Only safetensors can be read by rows: convert other formats with transformers' "
        f"save_pretrained. ({errors[0]})"
    ) from errors[0]


def _indexed(index: str) -> list[str]:
    try:
        return sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is damaged ({error!r}). Download or copy it again.") from error


def _existing(folder: str, name: str) -> str:
    path = os.path.join(folder, name)
    if not os.path.isfile(path):
        raise FileNotFoundError(f"{folder} has no file {name}.")
    return path


def _header(path: str) -> dict[str, Stored]:
    try:
        # Opening checks the header, and that the tensors cover the file exactly.
        with safe_open(path, framework="pt"):
            pass
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}). Download or copy it again.") from error
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ValueError(
                f"{name} in {path} has the unsupported dtype {entry['dtype']}. "
                "Load the model's 16-bit checkpoint instead."
            )
        offset = 8 + length + entry["data_offsets"][0]
        tensors[name] = Stored(name, path, offset, _DTYPES[entry["dtype"]], tuple(entry["shape"]))
    return tensors
