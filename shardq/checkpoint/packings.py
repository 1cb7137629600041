"""Giving a model's weights the table and the direction of blocks that a checkpoint's had."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from shardq.checkpoint.errors import CheckpointError, some
from shardq.tensor.packing import Packing, repack_

# A loader leaves a function of (module, weights) under this name, which reads them again.
REREAD = "_shardq_reread"


def describe(tensors: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
    return {name: held.fields() for name, t in tensors.items() if (held := Packing.of(t))}


def differences(
    tensors: dict[str, Tensor], described: dict[str, dict[str, Any]] | None
) -> dict[str, Packing]:
    """The checkpoint's packing of each weight that the model holds in another kind."""
    changes = {}
    for name, tensor in tensors.items():
        if (held := Packing.of(tensor)) is None:
            continue
        if described is None:  # From before there were other tables or swapped stacks.
            saved = replace(held, swapped=False) if held.table == "nf4" else Packing()
        else:
            saved = Packing(**described[name]) if name in described else held
        if not saved.same_kind(held):
            changes[name] = saved
    return changes


def can_reread(weight: Tensor, saved: Packing) -> bool:
    """Whether both could have been quantized from the same file."""
    return saved.table == "nf4" == getattr(Packing.of(weight), "table", None)


def reread_(model: nn.Module, changes: dict[str, tuple[Tensor, Packing]]) -> None:
    """Quantize frozen stacks again from their source, with blocks in the other direction."""
    loaded = [module for module in model.modules() if REREAD in vars(module)]
    if not loaded:
        swapped = next(iter(changes.values()))[1].swapped
        raise CheckpointError(
            f"The checkpoint was saved without its frozen base, in which {some(changes)} had "
            f"blocks along the {'inputs' if swapped else 'outputs'}. Quantize the model with "
            f"experts_along_inputs={swapped}, or load it with shardq.from_pretrained."
        )
    for weight, packing in changes.values():
        repack_(weight, packing)
    for module in loaded:
        vars(module)[REREAD](module, [weight for weight, _ in changes.values()])
