"""Applying FSDP2 to a model, with some parameters left whole on every rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, fully_shard

from shardq._compat import fsdp_internals
from shardq.parallel.replicas import averaging
from shardq.tensor.nf4 import NF4Tensor

# Up to this size, FSDP2's host time for a vector costs more than holding it whole.
_SMALL_VECTOR = 1 << 16


def shard(
    model: nn.Module,
    units: Iterable[list[nn.Module]],
    options: dict[str, Any],
    *,
    whole: Iterable[nn.Parameter] = (),
    entrances: Iterable[nn.Module] = (),
) -> None:
    """Make a group of each of `units`, innermost first, and one of the rest of `model`.

    `options` are `fully_shard`'s, with a mesh. The parameters in `whole`, and any added later,
    stay outside FSDP2; see `replicas.keep_equal`, which also explains `entrances`.
    """
    fsdp_internals.all_gather_record()  # If it has changed, say so before any weight is read.
    ignored = {*whole, *(options.get("ignored_params") or ())}
    for unit in (*units, [model]):
        if modules := [module for module in unit if not isinstance(module, FSDPModule)]:
            fully_shard(modules, **{**options, "ignored_params": ignored or None})
    fsdp_internals.check_flags(model)
    averaging.keep_equal(model, options["mesh"], entrances)


def untied(model: nn.Module, modules: Iterable[nn.Module | None]) -> list[nn.Module]:
    """Those of `modules` that share no parameter with the rest of `model`, so can be groups."""
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    present = (module for module in modules if module is not None)
    return [m for m in present if all(owners[id(p)] == 1 for p in m.parameters())]


def small_vectors(model: nn.Module, options: dict[str, Any]) -> list[nn.Parameter]:
    """Norm weights, biases and the like, unless FSDP2 is needed to cast them."""
    return [
        parameter
        for parameter in model.parameters()
        if parameter.dim() <= 1
        and parameter.numel() <= _SMALL_VECTOR
        and not isinstance(parameter, NF4Tensor)
        and param_dtype(options) in (None, parameter.dtype)
    ]


def param_dtype(options: dict[str, Any]) -> torch.dtype | None:
    return getattr(options.get("mp_policy"), "param_dtype", None)


def offloads(options: dict[str, Any]) -> bool:
    return isinstance(options.get("offload_policy"), CPUOffloadPolicy)


def has_work(options: dict[str, Any], dtype: torch.dtype) -> bool:
    """Whether FSDP2 would spread, move or cast anything in a model of `dtype`."""
    casts = (param_dtype(options), getattr(options.get("mp_policy"), "output_dtype", None))
    return options["mesh"].size() > 1 or offloads(options) or not {*casts} <= {None, dtype}


def accept_sync_switch(model: nn.Module) -> None:
    """Let a loop that was written for a sharded model run on this unsharded one."""
    vars(model)["set_requires_gradient_sync"] = _nothing_to_sync


def _nothing_to_sync(requires_gradient_sync: bool, *, recurse: bool = True) -> None:
    pass
