"""Holding a sharded model's weights gathered for one call, and agreeing with the other ranks.

FSDP2's hooks are off during the call. Its public `unshard` and `reshard` do their work, so a rank
whose weights are all gathered runs no collective until it has finished.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardq import _world
from shardq._compat import torch_internals
from shardq.parallel.experts import stays
from shardq.tensor.packing import Packing


class Ranks:
    """Those that hold the other shards of a model. Its replicas need not take part."""

    def __init__(self, model: nn.Module) -> None:
        shards = (p for p in model.parameters() if isinstance(p, DTensor))
        cuts = dict.fromkeys((p.device_mesh, p.placements) for p in shards)
        found = {
            mesh.get_group(dim): mesh.device_type
            for mesh, placements in cuts
            for dim, placement in enumerate(placements)
            if not placement.is_replicate() and mesh.size(dim) > 1
        }
        self._groups = {g: kind for g, kind in found.items() if dist.get_backend(g) != "fake"}

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, some of them more than once."""
        return _world.gather_over(self._groups, value)

    def most(self, number: int) -> int:
        for group, kind in self._groups.items():
            largest = torch.tensor(number, device=kind)
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
            number = int(largest)
        return number

    def together(self) -> AbstractContextManager[None]:
        return _world.together(self._groups)


class Lockstep:
    """For ranks whose forwards have collectives. An error between two ends the loop on all."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self.has_failed = ranks, False
        self._error: Exception | None = None

    @contextmanager
    def deferring(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except kind as error:
            self._error = self._error or error

    def goes_on(self, is_busy: bool) -> bool:
        """Whether any rank is busy, and none has failed. A collective."""
        state = self._ranks.most(2 if self._error else int(is_busy))
        self.has_failed = state == 2
        return state == 1

    def __enter__(self) -> Lockstep:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is None:  # Otherwise it failed within a forward, and the others cannot be told.
            with self._ranks.together():
                if self._error:
                    raise self._error


def _groups_in(*modules: nn.Module) -> list[Any]:
    return [m for module in modules for m in module.modules() if isinstance(m, FSDPModule)]


def _gathered_bytes(block: nn.Module) -> int:
    def size(parameter: Any) -> int:
        packing = Packing.of(parameter)
        whole = parameter.numel() * parameter.element_size()
        return math.prod(packing.rows_shape(parameter.shape)) if packing else whole

    total = 0
    for module in block.modules():
        shards = [p for p in module.parameters(recurse=False) if isinstance(p, DTensor)]
        if not stays(module):
            total += sum(map(size, shards))
        elif isinstance(module, FSDPModule):  # Only this rank's experts are gathered.
            total += sum(size(p) // p.device_mesh.shape[-1] for p in shards)
    return total


class Gathered:
    """The first units of blocks stay gathered, and the others are gathered in every forward."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self._all, self._inside = _groups_in(model), set(_groups_in(*blocks))

        def unit_of(index: int) -> int:
            is_sharded = isinstance(blocks[index], FSDPModule)
            return torch_internals.fsdp_unit_of(blocks[index]) if is_sharded else index

        self._units = [list(unit) for _, unit in groupby(range(len(blocks)), unit_of)]
        self._groups = [_groups_in(*(blocks[index] for index in unit)) for unit in self._units]
        self.sizes = [sum(_gathered_bytes(blocks[i]) for i in unit) for unit in self._units]
        self._held = len(self._units)

    @contextmanager
    def ends(self) -> Iterator[None]:
        """Within it, all that is outside the blocks is gathered. Afterwards nothing is."""
        try:
            for group in self._all:
                if group not in self._inside:
                    group.unshard()
            yield
        finally:
            for group in self._all:
                group.reshard()

    def hold(self, units: int) -> None:
        self._held = units
        for group in chain.from_iterable(self._groups[:units]):
            group.unshard()

    def is_held(self, block: int) -> bool:
        passing = zip(self._units[self._held :], self._groups[self._held :], strict=True)
        return not any(groups and block in unit for unit, groups in passing)

    @contextmanager
    def passing(self, block: int) -> Iterator[None]:
        """Around a block that is not held. The next unit's all-gather overlaps with it."""
        place = next(place for place, unit in enumerate(self._units) if block in unit)
        if block == self._units[place][0]:
            for group in self._groups[place]:
                group.unshard()
            for group in chain.from_iterable(self._groups[place + 1 : place + 2]):
                group.unshard(async_op=True)
        yield
        if block == self._units[place][-1]:
            for group in self._groups[place]:
                group.reshard()
