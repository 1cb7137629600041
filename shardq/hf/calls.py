"""Reading and adjusting the arguments of a call to a transformers model."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from transformers import Cache


@functools.cache
def _parameters_of(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


def by_keyword(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameters_of(model.__class__), args, strict=False)) | kwargs


def is_cache(argument: Any) -> bool:
    return isinstance(argument, Cache)


def drop_default_cache(model: Any, kwargs: dict[str, Any]) -> None:
    """A cache that nobody asked for would stop recomputation, and hide packing from attention."""
    if (
        "use_cache" in _parameters_of(model.__class__)
        and kwargs.get("use_cache") is None
        and not any(map(is_cache, kwargs.values()))
    ):
        kwargs["use_cache"] = False
