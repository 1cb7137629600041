"""Taking trained parameters back out of FSDP2, for code that can only handle whole ones."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from shardq._compat import torch_internals
from shardq.parallel import replicas, shards

_SUCCESSOR = "_shardq_successor"


def replicate_trained_(root: nn.Module) -> set[nn.Parameter]:
    """Replace each sharded parameter that `root` trains with a whole one, and return the new ones.

    A collective. An optimizer that holds the old ones gets the new ones at its next step.
    """
    shards.reshard(root)
    trained = (p for p in root.parameters() if p.requires_grad and isinstance(p, DTensor))
    successors: dict[nn.Parameter, nn.Parameter] = {
        old: nn.Parameter(shards.whole(old).clone()) for old in trained
    }
    if not successors:
        return set()
    _drop_from_groups(root, set(successors))
    for module in root.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old in successors:
                module.register_parameter(name, successors[old])
                setattr(old, _SUCCESSOR, successors[old])
    replicas.take_over(root, successors.values())
    _follow_successors()
    return set(successors.values())


@cache
def _follow_successors() -> None:
    """Otherwise an optimizer made earlier would step the old parameters, and train nothing."""

    def update(optimizer: Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                if (new := getattr(old, _SUCCESSOR, None)) is not None:
                    group["params"][index] = new
                    optimizer.state[new] = {
                        field: shards.whole(value) if isinstance(value, DTensor) else value
                        for field, value in optimizer.state.pop(old, {}).items()
                    }

    register_optimizer_step_pre_hook(update)


def _drop_from_groups(root: nn.Module, parameters: set[nn.Parameter]) -> None:
    """FSDP2 has no public way to let go of a parameter."""
    for module in root.modules():
        if not isinstance(module, FSDPModule):
            continue
        state: Any = module._get_fsdp_state()
        for group in list(torch_internals._fsdp_groups(state)):
            group.comm_ctx.post_forward_order = []  # Or backward might prefetch an emptied group.
            for record in [p for p in group.fsdp_params if p.sharded_param in parameters]:
                record._post_load_hook_handle.remove()
                group.fsdp_params.remove(record)
            if group.fsdp_params:
                continue
            if hasattr(state, "_fsdp_param_groups"):
                state._fsdp_param_groups.remove(group)
            else:
                state._fsdp_param_group = None
