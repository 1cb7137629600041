"""Reading a block's modules, with or without PEFT's adapters, as specs and weights.

It happens in every forward, since adapters come, go and are switched off, and settings change.
Whatever a kernel would not compute exactly is left *foreign*: the block calls that module.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

from peft.tuners import lora
from torch import Tensor, nn

from shardq._compat import module_internals
from shardq._compat.torch_internals import children_of, local_part, parameters_of
from shardq.nn.block.spec import Adapter, Linear, Norm, Weights
from shardq.tensor.nf4 import NF4Tensor

# transformers' hooks that collect outputs such as a router's logits, once any were asked for.
COLLECTING_HOOKS = "transformers.utils.output_capturing"
# The fast path does the work of these itself.
_SERVED_HOOKS = (COLLECTING_HOOKS, "shardq.hf.optimize", "shardq.parallel.precision")


class Called(NamedTuple):
    """A foreign part."""

    module: nn.Module
    reason: str | None  # None if nothing is lost by calling it.


def interference(module: nn.Module, *besides: str) -> str | None:
    """Why the module has to be called, whatever its class, `besides` these packages' hooks."""
    for hook in module_internals.hooks_of(module):
        if not module_internals.source_of(hook).startswith(_SERVED_HOOKS + besides):
            return "it has a hook"
    own = vars(module).get("forward")
    if own is None or getattr(own, "__func__", None) is type(module).forward:
        return None
    is_ours = module_internals.source_of(own).startswith("shardq.hf.optimize")
    return None if is_ours else "another library replaced its forward"


def adapter_of(layer: Any, is_running: bool = False) -> tuple[Adapter, Tensor, Tensor] | str | None:
    """The active LoRA of one of PEFT's layers and its factors, or why it is no plain one."""
    if not is_running and (reason := interference(layer)):
        return reason
    if layer.merged:  # With adapters off, its own forward unmerges them.
        return "its adapter is merged" if layer.disable_adapters else None
    parts = children_of(layer)
    downs = children_of(parts["lora_A"])
    active = [] if layer.disable_adapters else [n for n in layer.active_adapters if n in downs]
    if len(active) != 1:
        return "it has several active adapters" if active else None
    (name,) = active
    if name in layer.lora_variant:
        return f"its adapter is a {type(layer.lora_variant[name]).__name__}"
    down, up = downs[name], children_of(parts["lora_B"])[name]
    dropout = children_of(parts["lora_dropout"])[name]
    if (
        not (type(down) is type(up) is nn.Linear and type(dropout) in (nn.Dropout, nn.Identity))
        or parameters_of(up)["bias"] is not None
        or any(map(interference, (down, up, dropout)))
    ):
        return "its adapter has a bias, a hook or a class of its own"
    rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    factors = parameters_of(down)["weight"], parameters_of(up)["weight"]
    return Adapter(float(layer.scaling[name]), rate), *factors


def is_plain_matrix(weight: Any) -> bool:
    """Whether it is dense, or packed as the kernels read it."""
    weight = local_part(weight)
    if type(weight) is NF4Tensor:
        return weight._form == "plain" and weight._window is None
    return type(weight) in (nn.Parameter, Tensor)


@functools.cache
def _path(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Reader:
    """Stands at one module of a block, and collects the weights of what it reads.

    Args:
        classes: Those that the probe has confirmed.
        norm_offset: What the family's norms add to their weights.
    """

    def __init__(self, block: nn.Module, classes: Collection[type], norm_offset: float) -> None:
        self.module: Any = block
        self.path, self.classes, self.norm_offset = "", classes, norm_offset
        self.weights: Weights = {}
        self.called: dict[str, Called] = {}

    def find(self, *names: str) -> str | None:
        """The first of these children that the module has."""
        children = children_of(self.module)
        return next((name for name in names if children.get(name) is not None), None)

    def enter(self, name: Any, module: Any = None) -> Reader:
        """At a child. `module` stands in for it, if PEFT has wrapped it."""
        inner = object.__new__(Reader)
        vars(inner).update(vars(self), path=_path(self.path, name))
        inner.module = children_of(self.module)[name] if module is None else module
        return inner

    def obstacle(self, module: nn.Module) -> str | None:
        """Why the block cannot do this module's work in place of calling it."""
        if type(module) not in self.classes:
            return f"it is a {type(module).__module__}.{type(module).__name__}"
        return interference(module)

    def call(self, name: str, reason: str | None) -> str:
        """Make a child foreign, and return its path."""
        path = _path(self.path, name)
        self.called[path] = Called(children_of(self.module)[name], reason)
        return path

    def tensor(self, name: str, tensor: Tensor) -> str:
        path = _path(self.path, name)
        self.weights[path] = tensor
        return path

    def norm(self, name: str | None, offset: float | None = None) -> Norm | None:
        if name is None or (module := children_of(self.module).get(name)) is None:
            return None
        if reason := self.obstacle(module):
            return Norm(self.call(name, reason), 0.0)
        own, weight = vars(module), parameters_of(module).get("weight")
        epsilon = own["variance_epsilon"] if "variance_epsilon" in own else own["eps"]
        if weight is None:
            return Norm(None, epsilon, 1.0)
        return Norm(
            self.tensor(name, weight), epsilon, self.norm_offset if offset is None else offset
        )

    def linear(self, name: Any) -> Linear:
        layer = children_of(self.module)[name]
        adapter = adapter_of(layer) if type(layer) is lora.Linear else None
        base = children_of(layer)["base_layer"] if type(layer) is lora.Linear else layer
        reason = adapter if isinstance(adapter, str) else interference(base)
        if type(base) is not nn.Linear:
            reason = f"it is a {type(base).__module__}.{type(base).__name__}"
        elif not is_plain_matrix(parameters_of(base).get("weight")):
            reason = "its weight is neither dense nor packed by rows"
        if reason is None:
            return self.matrix(name, base, adapter)
        sized = next(m for m in layer.modules() if hasattr(m, "out_features"))
        return Linear(self.call(name, reason), sized.in_features, sized.out_features)

    def matrix(self, name: str, module: Any, adapter: Any) -> Linear:
        """The module's `weight` and `bias`, with what `adapter_of` found."""
        own = parameters_of(module)
        path = self.tensor(name, own["weight"])
        if own.get("bias") is not None:
            self.weights[_path(path, "bias")] = own["bias"]
        sizes = vars(module)
        outputs, inputs = (
            (sizes["out_features"], sizes["in_features"])
            if "in_features" in sizes
            else own["weight"].shape
        )
        return Linear(path, inputs, outputs, self.adapter(path, adapter))

    def adapter(self, path: str, found: Any) -> Adapter | None:
        if found is None:
            return None
        self.weights[_path(path, "down")], self.weights[_path(path, "up")] = found[1:]
        return found[0]
