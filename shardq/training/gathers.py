"""When FSDP2 gathers a stack's weights, and how long it holds them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardq._compat import fsdp_internals, torch_internals
from shardq.parallel.experts import stays
from shardq.tensor.packing import Packing


def gather_into_shared_memory(model: nn.Module) -> None:
    """Let gathers reuse the computation's memory, unless a second stream hides offloaded shards."""
    shards = [p for p in model.parameters() if isinstance(p, DTensor)]
    root = next((m for m in model.modules() if isinstance(m, FSDPModule)), None)
    if root is not None and all(p.device.type == p.device_mesh.device_type for p in shards):
        torch_internals.gather_on_one_stream(root)


def _gathered_bytes(parameter: DTensor) -> int:
    if packing := Packing.of(parameter):
        return math.prod(packing.rows_shape(parameter.shape))
    # Until it is reduced, a trained weight also has a whole gradient, in float32.
    return parameter.numel() * (parameter.element_size() + 4 * parameter.requires_grad)


class Gathers:
    """For blocks that may be sharded later, as trainers do: call `prepare` before each forward."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self._model, self._blocks = model, blocks
        self._mesh: Any = None
        self._releasing: list[Any] = []  # The units that free their weights after forward.
        self._held: list[Any] = []
        self._held_over = 0  # Units whose weights the last backward left gathered.
        self.unit_bytes = 0

    def prepare(self) -> None:
        """Drop what a forward with no backward holds, and prefetch once the blocks are sharded."""
        if self._held:  # An optimizer may have changed the shards since.
            self._reshard()
            self.release()
        if self._mesh is not None or not isinstance(self._blocks[0], FSDPModule):
            return
        fsdp_internals.check_flags(self._model)
        # Neighbouring blocks may be gathered together, as one unit.
        sharded = (block for block in self._blocks if isinstance(block, FSDPModule))
        groups = [list(unit) for _, unit in groupby(sharded, torch_internals.fsdp_unit_of)]
        homes = [[m for block in group for m in block.modules() if stays(m)] for group in groups]
        apart = {p for own in homes for experts in own for p in experts.parameters()}
        shards = [
            [p for b in group for p in b.parameters() if isinstance(p, DTensor) and p not in apart]
            for group in groups
        ]
        if not any(shards):
            return
        units: list[Any] = [group[0] for group in groups]
        self._mesh = next(p.device_mesh for own in shards for p in own)
        self.unit_bytes = max(sum(map(_gathered_bytes, own)) for own in shards)
        self._releasing = list(filter(torch_internals.reshards_after_forward, units))
        for index, unit in enumerate(units):
            own = [experts for experts in homes[index] if isinstance(experts, FSDPModule)]
            unit.set_modules_to_forward_prefetch([*own[:1], *units[index + 1 : index + 2]])
        # Left alone, backward would also gather the head and the embeddings, and use neither.
        root = next(m for m in self._model.modules() if isinstance(m, FSDPModule))
        if root is not units[0]:
            root.set_modules_to_backward_prefetch([units[-1]])
        units[0].set_modules_to_backward_prefetch([units[0]])

    @property
    def held_over_bytes(self) -> int:
        return self._held_over * self.unit_bytes

    def agree(self, numbers: list[int], device: torch.device) -> list[int]:
        """The least of each number over the ranks that gather together."""
        if self._mesh is None:
            return numbers
        least = torch.tensor(numbers, device=device)
        for group in self._mesh.get_all_groups():
            dist.all_reduce(least, dist.ReduceOp.MIN, group)
        return least.tolist()

    def hold(self, count: int) -> None:
        """Keep the last `count` units' weights until backward, and on if more passes follow."""
        self._held = self._releasing[::-1][:count]
        for unit in self._releasing[::-1][count : self._held_over]:
            unit.reshard()
        step_goes_on = bool(self._held) and not torch_internals.reduces_gradients(self._held[0])
        self._held_over = len(self._held) * step_goes_on
        for unit in self._held:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.set_reshard_after_backward(not step_goes_on, recurse=False)

    def release(self) -> None:
        """Back to the usual rules, so that evaluation and generation hold nothing."""
        # The caller may have turned the reduction on between forward and backward.
        if self._held and self._held_over and torch_internals.reduces_gradients(self._held[0]):
            self._reshard()
        for unit in self._held:
            unit.set_reshard_after_forward(True, recurse=False)
            unit.set_reshard_after_backward(True, recurse=False)
        self._held = []

    def _reshard(self) -> None:
        for unit in self._held:
            unit.reshard()
        self._held_over = 0
