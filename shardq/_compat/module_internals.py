"""The private state of modules that decides what a call does: hooks, and PEFT's switches."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# PEFT passes some arguments, as aLoRA's offsets, through hooks that last for one forward.
_SWITCHES = ("training", "_active_adapter", "_disable_adapters", "scaling", "merged_adapters")
_PRE_HOOKS = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
_hook_tables = operator.itemgetter(*_HOOKS)

State = list[tuple[dict[str, Any], str, Any]]


def hooks_of(module: nn.Module) -> list[Any]:
    tables = _hook_tables(vars(module))
    return [hook for table in tables for hook in table.values()] if any(tables) else []


def hooks_on_keywords(module: nn.Module) -> list[Any]:
    """Those that run before the module, and can read or change its keyword arguments."""
    keyed = module._forward_pre_hooks_with_kwargs
    return [hook for key, hook in module._forward_pre_hooks.items() if key in keyed]


def global_hooks() -> list[Any]:
    """Those that run for every module."""
    tables = (getattr(nn.modules.module, f"_global{kind}", {}) for kind in _HOOKS)
    return [hook for table in tables for hook in table.values()]


def is_machinery(hook: Any) -> bool:
    """Whether a hook is part of how the model runs, and not the user's."""
    return source_of(hook).startswith(("torch.", "shardq.", "accelerate."))


def source_of(hook: Any) -> str:
    """The name of the Python module that defines a hook."""
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


@contextmanager
def only_hooks(model: nn.Module, keep: Callable[[Any], bool]) -> Iterator[None]:
    """Within it, the model's other hooks do not run."""
    with ExitStack() as undo:
        for own in map(vars, model.modules()):
            for kind in _HOOKS:
                if not all(map(keep, own[kind].values())):
                    undo.callback(own.__setitem__, kind, own[kind])
                    own[kind] = type(own[kind])(item for item in own[kind].items() if keep(item[1]))
        yield


def state_of(modules: Iterable[nn.Module]) -> State:
    """What `as_before` puts back."""
    names = (*_SWITCHES, *_PRE_HOOKS)
    return [
        (own, name, own[name].copy() if isinstance(own[name], dict | list) else own[name])
        for own in map(vars, modules)
        for name in names
        if name in own
    ]


def changes_since(state: State) -> State:
    return [(own, name, then) for own, name, then in state if _differ(own[name], then)]


def _differ(now: Any, then: Any) -> bool:
    return now is not then and (not isinstance(now, dict | list) or now != then)


@contextmanager
def as_before(state: State) -> Iterator[None]:
    """Within it, the modules' switches and hooks are as they were."""
    with ExitStack() as undo:
        for own, name, then in changes_since(state):
            if name == "merged_adapters":
                raise RuntimeError(
                    f"The merged adapters changed from {then} to {own[name]} between a forward and "
                    "its backward, which needs the same weights. Merge or unmerge after backward."
                )
            undo.callback(own.__setitem__, name, own[name])
            own[name] = copy.copy(then)
        yield
