"""Expert parallelism: each rank keeps some of a layer's experts, and never gathers the others.

[Note: only stacks stay] The frozen stacks are nearly all of the bytes, so only they are placed
here. Adapters and biases stay whole in a forward, and each rank uses its own experts' part. A
rank's gradient is then the sum over all the ranks' tokens for that part and zero elsewhere, so the
usual mean over ranks is right, and optimizers and checkpoints see nothing new.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardq.format import ceil_div
from shardq.parallel import fsdp
from shardq.tensor.nf4 import NF4Tensor

_STAYS = "_shardq_stays"

# Each module of experts, with the names of its stacks.
Stacks = dict[nn.Module, tuple[str, ...]]


def stays(experts: nn.Module) -> bool:
    """Whether the module's stacks are spread over the last dimension of their mesh."""
    return _STAYS in vars(experts)


def own_experts(count: int, ranks: int, rank: int) -> range:
    """The split of `Shard(0)`: the last ranks may have fewer experts, or none."""
    each = ceil_div(count, ranks)
    return range(count)[rank * each : (rank + 1) * each]


def check(stacks: Stacks, mesh: DeviceMesh | None, degree: int) -> None:
    if degree != 1 or type(degree) is not int:
        check_sizes(stacks, 1 if mesh is None else mesh.size(mesh.ndim - 1), degree)
        if mesh is None or mesh.size() != dist.get_world_size():
            raise ValueError(
                f"expert_parallel={degree} needs a mesh that holds every rank of the job, not "
                f"{mesh}. Leave mesh out, or leave expert_parallel out."
            )


def check_sizes(stacks: Stacks, shards: int, degree: int) -> None:
    """Whether a model that is sharded over `shards` ranks can have this `degree`."""
    if type(degree) is not int or degree < 1 or shards % degree:
        divisors = ", ".join(str(n) for n in range(1, shards + 1) if shards % n == 0)
        raise ValueError(
            f"expert_parallel is {degree!r}, but must divide the {shards} rank(s) that the model "
            f"is sharded over. Use one of: {divisors}."
        )
    if degree == 1:
        return
    weights = [getattr(experts, name) for experts, names in stacks.items() for name in names]
    if not weights or not all(isinstance(weight, NF4Tensor) for weight in weights):
        raise ValueError(
            f"expert_parallel={degree} needs a model whose experts are all stacked and quantized, "
            f"and this one has {'dense ones' if weights else 'none'}. Leave expert_parallel out."
        )
    # FSDP2 describes its cut of an uneven cut wrongly, and checkpoints would follow it.
    if degree < shards and (uneven := {len(w) for w in weights if len(w) % degree}):
        raise ValueError(
            f"expert_parallel={degree} does not divide the {min(uneven)} experts of a layer. "
            f"Use a number that does, or {shards}, for which any count works."
        )


def spread(stacks: Stacks, options: dict[str, Any], degree: int) -> set[nn.Parameter]:
    """Place the stacks over `degree` ranks, and have FSDP2 shard each part over the other ranks.

    `options` are `fully_shard`'s. Returns the modules' parameters, which blocks must leave alone.
    """
    mesh: DeviceMesh = options["mesh"]
    *replicas, shards = mesh.shape
    gathering = None
    if degree < shards or fsdp.offloads(options):
        # Tokens travel between neighbouring ranks, which have the fastest links.
        names = (*("replicate",) * len(replicas), "shard", "experts")
        ranks = mesh.mesh.view(*replicas, shards // degree, degree)
        whole = DeviceMesh(mesh.device_type, ranks, mesh_dim_names=names)
        mesh, gathering = whole["experts"], whole[names[:-1]]
    for experts, own in stacks.items():
        vars(experts)[_STAYS] = True
        others = set(experts.parameters()) - {getattr(experts, name) for name in own}
        for name in own:
            setattr(experts, name, _placed(getattr(experts, name), mesh))
        if gathering is not None:
            policy = options.get("mp_policy") or MixedPrecisionPolicy()
            policy = replace(policy, output_dtype=None, cast_forward_inputs=False)
            changed = {"mesh": gathering, "mp_policy": policy, "ignored_params": others or None}
            fully_shard(experts, **{**options, **changed})
    return {parameter for experts in stacks for parameter in experts.parameters()}


def _placed(stack: torch.Tensor, mesh: DeviceMesh) -> nn.Parameter:
    last = mesh.ndim - 1
    own = own_experts(len(stack), mesh.size(last), mesh.get_local_rank(last))
    placed = DTensor.from_local(
        stack.detach()[own.start : own.stop].clone(),
        mesh,
        [*[Replicate()] * last, Shard(0)],
        shape=stack.shape,
        stride=stack.stride(),
    )
    return nn.Parameter(placed, requires_grad=False)
