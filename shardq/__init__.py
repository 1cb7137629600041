"""4-bit NF4 weights that shard, gather and checkpoint under stock PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shardq.quantize.convert import quantize_
from shardq.tensor import NF4Tensor, linear_nf4, to_nf4
from shardq.tensor.pickling import _rebuild_nf4  # noqa: F401  (stored files name it here)

if TYPE_CHECKING:
    from shardq.checkpoint import load_checkpoint as load_checkpoint
    from shardq.checkpoint import save_checkpoint as save_checkpoint
    from shardq.hf import NF4Config as NF4Config
    from shardq.hf import export as export
    from shardq.hf import from_pretrained as from_pretrained
    from shardq.hf import load_weights_ as load_weights_
    from shardq.hf.generate.api import generate as generate
    from shardq.hf.optimize.api import optimize_ as optimize_

__version__ = "0.3.0"

# Imported on first use: these are slow to import, or need the `train` extra.
_LAZY = {
    "load_checkpoint": "shardq.checkpoint",
    "save_checkpoint": "shardq.checkpoint",
    "NF4Config": "shardq.hf",
    "export": "shardq.hf",
    "from_pretrained": "shardq.hf",
    "generate": "shardq.hf.generate.api",
    "load_weights_": "shardq.hf",
    "optimize_": "shardq.hf.optimize.api",
}

__all__ = ["NF4Tensor", "linear_nf4", "load_checkpoint", "quantize_", "save_checkpoint", "to_nf4"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'shardq' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(_LAZY[name]), name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"shardq.{name} needs {error.name}. In shardq's clone, run: pip install '.[train]'",
            name=error.name,
        ) from error


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY})
