"""A reference policy with no second copy of the frozen weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from shardq.parallel import shards
from shardq.tensor.fsdp import wait_for_uploads

# Gives a context in which the model computes as the reference does.
Reference = Callable[[], AbstractContextManager[None]]


class Snapshot:
    """A `Reference`: the model as it is when this is made.

    That differs from the later model only in the values that train. The host keeps a copy of this
    rank's share of those, which takes their place inside the context.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._values = [
            torch.empty_like(shard, device="cpu", pin_memory=shard.is_cuda).copy_(shard)
            for shard in self._trained_shards()
        ]

    @contextmanager
    def __call__(self) -> Iterator[None]:
        # The copy takes the room of the gradients, which do not exist between steps.
        current = [shard.clone() for shard in self._trained_shards()]
        self._set(self._values)
        try:
            yield
        finally:
            self._set(current)

    def _set(self, values: list[Tensor]) -> None:
        trained = self._trained_shards()
        wait_for_uploads(trained)
        for shard, value in zip(trained, values, strict=True):
            shard.copy_(value, non_blocking=True)

    def _trained_shards(self) -> list[Tensor]:
        shards.reshard(self._model)  # Gathered copies would keep the values from before.
        return [shards.local(p) for p in self._model.parameters() if p.requires_grad]
