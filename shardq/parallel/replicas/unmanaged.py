"""Which parameters of a sharded model FSDP2 does not manage, kept current at little cost."""

from __future__ import annotations

from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.distributed.tensor import DTensor

from shardq._compat.torch_internals import children_of, parameters_of


class UnmanagedParameters:
    """Walking a large model takes milliseconds. Comparing its tables with copies does not."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        # Between a gather and a reshard FSDP2's parameters look plain, so their places are kept.
        self._sharded: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
        self._take()

    def refresh(self) -> bool:
        """Bring `plain` up to date, and return whether the model had changed."""
        changed = (
            self._children != self._children_then
            or sum(map(len, self._parameters)) != self._count
            or not all(map(is_, map(dict.get, self._homes, self._keys), self._occupants))
        )
        if changed:
            self._take()
        return changed

    def forget(self, released: set[nn.Parameter]) -> None:
        """Count as plain these parameters, which FSDP2 has let go of."""
        for module, keys in self._sharded.items():
            keys -= {key for key, p in parameters_of(module).items() if p in released}
        self._count = -1  # So that the next refresh looks again.

    def _take(self) -> None:
        self._children: list[dict[str, Any]] = []
        self._parameters: list[dict[str, Any]] = []
        self._homes: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._occupants: list[nn.Parameter | None] = []
        names: dict[nn.Parameter, str] = {}
        for prefix, module in self._root.named_modules():
            children, parameters = children_of(module), parameters_of(module)
            self._children.append(children)
            self._parameters.append(parameters)
            for key, parameter in parameters.items():
                if isinstance(parameter, DTensor):
                    self._sharded.setdefault(module, set()).add(key)
                elif key not in self._sharded.get(module, ()):
                    self._homes.append(parameters)
                    self._keys.append(key)
                    self._occupants.append(parameter)
                    if parameter is not None:
                        names.setdefault(parameter, f"{prefix}.{key}".lstrip("."))
        self._children_then = [children.copy() for children in self._children]
        self._count = sum(map(len, self._parameters))
        self.plain = {name: parameter for parameter, name in names.items()}
