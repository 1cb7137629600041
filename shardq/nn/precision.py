"""Stepping out of autocast, for layers that choose their own dtypes."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_NOTHING = nullcontext()


def autocast_off(device_type: str) -> AbstractContextManager[Any]:
    """Entering `torch.autocast` takes microseconds, so it is skipped where it changes nothing."""
    on = torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if on else _NOTHING


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype of a product with `tensor`: autocast's, if that is on."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype
