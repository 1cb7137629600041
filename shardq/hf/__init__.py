"""Hugging Face models in and out. Importing this registers the quantizer with transformers."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shardq.hf import quantizer  # noqa: F401
from shardq.hf.config import NF4Config

if TYPE_CHECKING:
    from shardq.hf.exports.api import export
    from shardq.hf.load.fill import load_weights_
    from shardq.hf.load.pretrained import from_pretrained

# Imported on first use, so that reading a file format needs neither PEFT nor the fast path.
_LAZY = {
    "export": "exports.api",
    "from_pretrained": "load.pretrained",
    "load_weights_": "load.fill",
}

__all__ = ["NF4Config", "export", "from_pretrained", "load_weights_"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'shardq.hf' has no attribute {name!r}")
    return getattr(importlib.import_module(f"shardq.hf.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
