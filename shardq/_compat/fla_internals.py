"""fla's kernel for the gated delta rule, with its tuning cut short where the answer is known."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch

# What fla's autotuner chose on an H200 for heads of 128: a kernel's constants, warps and stages.
# Trying all the others takes it minutes. On other cards it does that once, and keeps the result.
_ON_HOPPER: dict[str, tuple[dict[str, int], int, int]] = {
    "chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": ({"BK": 64}, 1, 2),
    "chunk_gated_delta_rule_fwd_kernel_inter_solve": ({"BK": 64, "BV": 64}, 2, 3),
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": ({"BV": 32}, 4, 3),
    "chunk_gated_delta_rule_fwd_kernel_wy": ({}, 4, 3),
    "chunk_fwd_kernel_o": ({"BK": 64, "BV": 64}, 4, 3),
    "chunk_bwd_kernel_dv_local": ({}, 4, 4),
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": ({"BV": 32}, 4, 3),
    "chunk_gated_delta_rule_bwd_kernel_wy_dqkg": ({"BK": 64, "BV": 128}, 4, 2),
}


def gated_delta_rule(device: torch.device) -> Any:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    if torch.cuda.get_device_capability(device)[0] == 9:
        for name, kernel in _tuners().items():
            kernel.early_config_prune = partial(
                _prefer, _ON_HOPPER[name], kernel.early_config_prune
            )
    return chunk_gated_delta_rule


def _tuners() -> dict[str, Any]:
    """Those that fla still has under these names. It tunes any others as usual."""
    from triton.runtime import Autotuner

    found = {}
    for module in [module for name, module in sys.modules.items() if name.startswith("fla.ops.")]:
        for name in _ON_HOPPER.keys() & vars(module).keys():
            kernel = vars(module)[name]  # Maybe under `triton.heuristics`.
            found[name] = kernel if isinstance(kernel, Autotuner) else getattr(kernel, "fn", None)
    return {name: kernel for name, kernel in found.items() if isinstance(kernel, Autotuner)}


def _prefer(best: Any, prune: Any, configs: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
    """Only among what fla itself allows, since it rules out settings that miscompile."""
    allowed = prune(configs, *args, **kwargs) if prune else configs
    return [c for c in allowed if (c.kwargs, c.num_warps, c.num_stages) == best] or allowed
