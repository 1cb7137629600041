"""Refusing a collective call whose arguments differ between ranks, before it can hang."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardq import _world


def given(value: Any) -> str | None:
    """Stands for an argument whose value may be a rank's own, such as its batches or a path."""
    return None if value is None else "given"


def require(call: str, values: Mapping[str, Any], mesh: DeviceMesh | None = None) -> None:
    """A collective: raise on every rank unless those of `mesh`, or all, have the same `values`."""
    if _world.size() == 1:
        return
    mine = {name: _describe(value) for name, value in values.items()}
    digest = hashlib.sha256(repr(sorted(mine.items())).encode()).digest()
    if len(set(_world.gather(digest))) == 1:
        return
    everyone = _world.gather((0 if mesh is None else int(mesh.mesh.min()), mine))
    for rank, (first, theirs) in enumerate(everyone):
        expected = everyone[first][1]
        for name in expected | theirs:
            if expected.get(name) != theirs.get(name):
                raise ValueError(
                    f"The ranks differ in {call}: {name} is {expected.get(name, 'absent')} on rank "
                    f"{first}, but {theirs.get(name, 'absent')} on rank {rank}. Every rank must "
                    "make the same call, on the same model."
                )


def _describe(value: Any) -> str:
    """Text that is the same in every process: no addresses, and no order of a set."""
    if isinstance(value, type):
        return value.__name__
    if value is None or isinstance(value, str | int | float | torch.dtype):
        return str(value)
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}({_describe(vars(value))})"
    if isinstance(value, Mapping):
        return ", ".join(sorted(f"{key}={_describe(each)}" for key, each in value.items()))
    if isinstance(value, list | tuple | set):
        parts = [_describe(each) for each in value]
        return f"[{', '.join(sorted(parts) if isinstance(value, set) else parts)}]"
    return "a function" if callable(value) else f"a {type(value).__name__}"
