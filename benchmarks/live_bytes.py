"""The bytes of live tensors on a CPU, as a stand-in for a GPU's allocated memory.

It sees what torch's operators return. So it misses their scratch memory, and fragmentation.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardq.kernels.grouped import reference as grouped
from shardq.kernels.step import reference as step
from shardq.training import offload


class LiveBytes(TorchDispatchMode):
    """Counts tensors made within it, but not offloaded ones, nor a fused kernel's temporaries."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = self._depth = 0
        self._sizes: dict[int, int] = {}
        self._patches = ExitStack()

    def __enter__(self) -> Any:
        for module in (step, grouped):
            for name, function in inspect.getmembers(module, inspect.isfunction):
                self._patches.enter_context(mock.patch.object(module, name, self._fused(function)))
        park = offload._Parked.__init__

        def to_host(parked: Any, *args: Any) -> None:
            park(parked, *args)
            self._forget(id(parked.host.untyped_storage()))

        self._patches.enter_context(
            mock.patch.object(offload._Parked, "__init__", self._fused(to_host))
        )
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._patches.close()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        given = {id(x.untyped_storage()) for x in _plain_tensors((args, kwargs))}
        for storage in (x.untyped_storage() for x in _plain_tensors(result)):
            if id(storage) not in given and id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage))
        self._note_peak()
        return result

    def _forget(self, storage: int) -> None:
        self.now -= self._sizes.pop(storage, 0)

    def _note_peak(self) -> None:
        if not self._depth:
            self.peak = max(self.peak, self.now)

    def _fused(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= 1
                self._note_peak()

        return call


def _plain_tensors(values: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if type(x) in (torch.Tensor, torch.nn.Parameter)]
