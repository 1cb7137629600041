"""Taking over the calls to a transformers module, and adjusting their arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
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


def has_stock_forward(module: Any) -> bool:
    own = vars(module).get("forward")
    return own is None or getattr(own, "__func__", None) is type(module).forward


def replace_forward(module: Any, function: Any) -> None:
    """As a method: the compiler would take a `partial` for new code in every block.

    A method is pickled by its name, so an unpickled module has its stock `forward` again.
    """
    function.__name__ = "forward"
    module.forward = MethodType(function, module)


@contextmanager
def replacing_forward(module: Any, function: Any) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = function
    try:
        yield
    finally:
        if own is None:
            del module.forward
        else:
            module.forward = own
