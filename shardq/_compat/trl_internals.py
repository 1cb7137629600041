"""Every private TRL API that shardq relies on. This does not import TRL."""

from __future__ import annotations

import sys
from typing import Literal


def weight_sync_calling() -> Literal["plain", "fsdp"] | None:
    """Which of TRL's two loops over the weights for vLLM called the caller, if either did.

    TRL has no hook there. Its loop for FSDP2 takes only DTensors.
    """
    frame = sys._getframe(2)
    if not frame.f_globals.get("__name__", "").startswith("trl."):
        return None
    if frame.f_code.co_name == "_iter_fsdp2_params":
        return "fsdp"
    return "plain" if frame.f_code.co_name == "_iter_named_params" else None
