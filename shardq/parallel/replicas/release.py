"""Taking trained parameters back out of FSDP2, for code that can only handle whole ones."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from shardq._compat import fsdp_internals, torch_internals
from shardq.parallel import shards
from shardq.parallel.replicas import averaging

_SUCCESSOR = "_shardq_successor"


def replicate_trained_(root: nn.Module) -> set[nn.Parameter]:
    """Replace each sharded parameter that `root` trains with a whole one, and return the new ones.

    A collective. An optimizer that holds the old ones gets the new ones at its next step.
    """
    fsdp_internals.check_dropping(root)
    shards.reshard(root)
    trained = (p for p in root.parameters() if p.requires_grad and isinstance(p, DTensor))
    successors: dict[nn.Parameter, nn.Parameter] = {
        old: nn.Parameter(shards.whole(old).clone()) for old in trained
    }
    if not successors:
        return set()
    torch_internals.drop_from_fsdp(root, set(successors))
    for module in root.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old in successors:
                module.register_parameter(name, successors[old])
                setattr(old, _SUCCESSOR, successors[old])
    averaging.take_over(root, successors.values())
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
