"""Context parallelism for a transformers model: its text model runs on a rank's own tokens.

The text model's inputs are cut as it is called, and its output is gathered, so whatever is around
it sees the batch's own shape. With the chunked loss, only the targets' values are gathered.

[Note: the extra position] Dynamic rotary angles follow a batch's highest position. So each rank's
inputs end with that one, and the first block drops it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardq import _world
from shardq._compat import module_internals, transformers_internals
from shardq.hf import tree
from shardq.hf.families.layers import COLLECTING_HOOKS, Reader, interference
from shardq.hf.families.table import FAMILIES, family_of
from shardq.hf.optimize.experts import notes_of
from shardq.nn.samples import Unpadding
from shardq.parallel import context
from shardq.parallel.context import TokenSplit
from shardq.training.ulysses import Ulysses

_MESH = "_shardq_context_mesh"
_STOCK = ("torch.nn.", "transformers.", "peft.tuners.lora.")
_BY_TOKEN = ("input_ids", "inputs_embeds", "per_layer_inputs")
_COMPARED = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cu_seq_lens_q")
# So many of an embedding's values tell it from another.
_COMPARED_COLUMNS = 8


def prepare_(base: nn.Module, mesh: DeviceMesh | None, degree: int, expert_parallel: int) -> None:
    """Have `optimize_` split the model's batches over `degree` ranks."""
    context.check_sizes(_world.size(), degree, expert_parallel)
    if degree == 1 or mesh is None:
        return
    owner = next(filter(family_of, base.modules()), None)
    if owner is None:
        raise ValueError(
            f"context_parallel={degree} needs a family on shardq's fast path, and "
            f"{type(base).__name__} is not. Leave it out, or use one of: {', '.join(FAMILIES)}."
        )
    vars(owner)[_MESH] = context.mesh_for(mesh, degree)


def mesh_of(model: nn.Module) -> DeviceMesh | None:
    """The ("data", "context") mesh, if the model splits its batches."""
    return next((vars(m)[_MESH] for m in model.modules() if _MESH in vars(m)), None)


def obstacle(block: Reader, reports_logits: bool) -> str | None:
    """Why a part that the block calls cannot be given just some of the tokens."""
    for path, (part, _) in block.called.items():
        if path.endswith("experts"):  # They take any tokens, and the block reports the routing.
            continue
        if not all(map(_takes_tokens_alone, part.modules())):
            return f"{path} runs code that may count on whole rows"
        is_watched = any(notes_of(module) is not None for module in part.modules())
        if is_watched or (reports_logits and type(part) is not lora.Linear):
            return f"{path} may report its routing itself"
    return None


def hooked_end(owner: Any) -> str | None:
    """A user's hook around the blocks would take one rank's tokens for the batch."""
    ends = (m for child in owner.children() if child is not owner.layers for m in child.modules())
    for module in (owner, *ends):
        for hook in module_internals.hooks_of(module):
            is_for_backward = transformers_internals.only_asks_for_gradients(hook)
            is_collecting = module_internals.source_of(hook) == COLLECTING_HOOKS
            if not (is_for_backward or is_collecting or module_internals.is_machinery(hook)):
                return f"its {tree.plain_class(module).__name__} has a hook"
    return None


def _takes_tokens_alone(module: nn.Module) -> bool:
    """A hook may look at a token's place in its row, and aLoRA does."""
    if isinstance(module, lora.LoraLayer):
        is_known = all(type(each) is DoraLinearVariant for each in module.lora_variant.values())
    else:
        is_known = tree.plain_class(module).__module__.startswith(_STOCK)
    return is_known and not interference(module, "torch.distributed.fsdp")


def group_agrees(mesh: DeviceMesh, kwargs: dict[str, Any], labels: Any, is_able: bool) -> bool:
    """Whether every rank of this one's group `is_able` to split the batch.

    A collective of all ranks, and all raise if the batches of any group differ.
    """
    mine = {name: _digest(kwargs.get(name)) for name in _COMPARED}
    mine |= {"labels": _digest(labels), "whether gradients are on": torch.is_grad_enabled()}
    mine["which inputs require gradients"] = [
        getattr(kwargs.get(name), "requires_grad", False) for name in _BY_TOKEN
    ]
    everyone, size = _world.gather((mine, is_able)), mesh.size(1)
    for rank, (theirs, _) in enumerate(everyone):
        first = rank - rank % size
        if names := [name for name in theirs if theirs[name] != everyone[first][0][name]]:
            raise ValueError(
                f"With context_parallel={size}, ranks {first} to {first + size - 1} must pass the "
                f"same batch, but {first} and {rank} differ in {' and '.join(names)}. "
                f"Choose each rank's data by rank // {size}."
            )
    return all(everyone[rank][1] for rank in mesh.mesh[_world.rank() // size].tolist())


def _digest(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_digest, value))
    if not isinstance(value, Tensor) or value.dim() > 3:  # Such a mask is never split.
        return None
    if value.is_floating_point() and value.dim() == 3:
        value = value[..., :: max(value.shape[2] // _COMPARED_COLUMNS, 1)]
    values = value.detach().cpu().double().contiguous().numpy()
    return value.shape, hashlib.sha256(values.tobytes()).digest()


class OwnTokens:
    """A rank's part of the `whole` batch. For the blocks, it stands in for that `Unpadding`."""

    def __init__(self, whole: Unpadding, mesh: DeviceMesh) -> None:
        ranges = context.even_ranges(whole.count, mesh.size(1))
        self.whole, self.split = whole, TokenSplit(mesh.get_group(1), list(map(len, ranges)))
        self.count = len(ranges[self.split.rank])
        self.shape = torch.Size((1, self.count))

    def samples(self, chunk: int | None = None) -> Ulysses:
        return Ulysses(self.whole.samples(chunk), self.split)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.squeeze(0)[: self.count]  # See [Note: the extra position].

    def pad(self, flat: Tensor) -> Tensor:
        return flat[None]

    def gather(self, flat: Tensor) -> Tensor:
        """All ranks' tokens, as (rows, length, ...)."""
        return self.whole.pad(self.split.gather(flat))

    def cut_(self, kwargs: dict[str, Any]) -> None:
        """Leave one row of this rank's tokens in the keywords of a call to the text model."""
        (rows, length), places = self.whole.shape, self.whole.places()
        positions = kwargs.get("position_ids")
        if positions is None:
            positions = torch.arange(length, device=places.device)[None]
        # A vision wrapper gives a token a position on each of several axes, which come first.
        positions = positions.expand(*positions.shape[:-2], rows, length).flatten(-2)
        highest = positions.argmax()[None].to(places.device) % (rows * length)
        places = torch.cat([places[self.split.own], highest])  # See [Note: the extra position].
        kwargs["position_ids"] = positions[..., None, places]
        kwargs.pop("cache_position", None)
        for name in _BY_TOKEN:
            if kwargs.get(name) is not None:
                kwargs[name] = self.split.shared(kwargs[name]).flatten(0, 1)[None, places]

    def at_targets(
        self, values_of: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, call: Any
    ) -> Tensor:
        """For the chunked loss: every target's value, from this rank's `hidden` states."""
        places, sources = self.whole.places(), call.sources.to(hidden.device)
        tokens = torch.searchsorted(places, sources).clamp(max=len(places) - 1)
        if call.labels.numel() != self.whole.shape.numel() or not places[tokens].equal(sources):
            raise ValueError(
                f"The batch has shape {tuple(self.whole.shape)}, but the labels have shape "
                f"{tuple(call.labels.shape)}. Give one label for each token."
            )
        ends = torch.searchsorted(tokens, tokens.new_tensor([0, *self.split.counts]).cumsum(0))
        targets = TokenSplit(self.split.group, ends.diff().tolist())
        scored = hidden.squeeze(0).index_select(0, tokens[targets.own] - self.split.own.start)
        values = values_of(scored, call.targets[targets.own].to(hidden.device))
        return targets.gather(values).clone()  # FSDP2 wants no view from a trained head.
