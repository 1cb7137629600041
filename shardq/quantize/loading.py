"""What `load_state_dict` needs before it copies into a packed weight."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardq._compat.torch_internals import local_part
from shardq.tensor.packing import Packing, repack_


def watch(module: nn.Module) -> None:
    """Prepare the module's packed weights each time that a state dict is loaded."""
    if not vars(module).get("_shardq_watched"):
        vars(module)["_shardq_watched"] = True
        module.register_load_state_dict_pre_hook(_prepare)


def _prepare(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Pickled models name this function: never rename it."""
    for name, weight in list(module.named_parameters(recurse=False)):
        held, given = Packing.of(weight), state.get(prefix + name)
        if held is None or not isinstance(given, Tensor) or given.shape != weight.shape:
            continue
        if (packing := Packing.of(given)) is None:
            if local_part(given) is not given:
                _refuse_unless_finite(prefix + name, given, weight.dtype)
        elif not packing.same_kind(held):
            repack_(weight, packing)  # Copying would round the values a second time.


def _refuse_unless_finite(name: str, sharded: Any, dtype: torch.dtype) -> None:
    """A collective. Only the rank with the bad value would fail, and the others hang later."""
    mesh, shard = sharded.device_mesh, local_part(sharded).detach()
    extremes = (
        torch.stack(shard.aminmax()) if shard.numel() and not shard.is_meta else torch.zeros(1)
    )
    bad = (~extremes.to(dtype).isfinite()).any().to(mesh.device_type, torch.int32)
    for group in mesh.get_all_groups():
        dist.all_reduce(bad, group=group)
    if bad:
        raise RuntimeError(
            f"Cannot quantize {name}, which holds NaN or Inf (as {dtype}) on some rank. Check "
            "where the weights came from, or replace such values with torch.nan_to_num."
        )
