"""Telling which fused gate a module's activation is, by what it computes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardq._compat import experts_internals
from shardq.kernels.step.reference import ClampedSwiglu, gate_forward
from shardq.nn.gate import Activation

_HALVES: tuple[Activation, ...] = ("silu", "gelu_tanh")
_found: dict[Hashable, Activation | None] = {}


def _matching(
    key: Hashable, gate: Callable[[Tensor], Tensor], candidates: tuple[Activation, ...]
) -> Activation | None:
    if key not in _found:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            values = torch.arange(800, dtype=torch.float32, device="cpu").sin().pow(3)[None] * 20
            expected = gate(values.clone())
            same = (
                candidate
                for candidate in candidates
                if torch.allclose(gate_forward(values, candidate), expected, atol=1e-4)
            )
            _found[key] = next(same, None)
    return _found[key]


def gate_halves(function: Callable[[Tensor], Tensor], joined: Tensor) -> Tensor:
    gate, up = joined.chunk(2, -1)
    return function(gate) * up


def activation_of(function: Any) -> Activation | None:
    """For `function(gate) * up`. None of its hooks run."""
    if not isinstance(function, nn.Module) or next(function.parameters(), None) is not None:
        return None
    key: Any = type(function), function.extra_repr()
    return _matching(key, partial(gate_halves, function.forward), _HALVES)


def activation_of_experts(experts: Any) -> Activation | None:
    if not vars(experts).get("has_gate", True):
        return None
    if "has_gate" not in vars(experts) or experts_internals.has_default_gate(experts):
        return activation_of(getattr(experts, "act_fn", None))
    numbers = vars(experts).get("alpha"), vars(experts).get("limit")
    if not all(isinstance(number, int | float) for number in numbers):
        return None
    gate = experts_internals.gate_of(experts)
    return _matching((type(experts), numbers), gate, (ClampedSwiglu(*numbers),))  # type: ignore[arg-type]
