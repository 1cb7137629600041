"""Every private TRL API that shardq relies on. This does not import TRL."""

from __future__ import annotations

import sys
from typing import Literal


def weight_sync_calling() -> Literal["plain", "fsdp"] | None:
    """Which of TRL's two loops over the weights for vLLM called the caller, if either did.

    TRL has no hook there. Its loop for FSDP2 takes only DTensors. The other is known by its
    module, where nothing else reads parameters by name, since releases name it differently.
    """
    frame = sys._getframe(2)
    if frame.f_globals.get("__name__") != "trl.generation.vllm_generation":
        return None
    return "fsdp" if frame.f_code.co_name == "_iter_fsdp2_params" else "plain"
