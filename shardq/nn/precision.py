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
