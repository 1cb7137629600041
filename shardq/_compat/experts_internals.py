"""The private parts of transformers' experts interface. Only `hf/` imports this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardq._compat.lookup import find

_default_gate = find("transformers.integrations.moe:_default_apply_gate")


def implementation_of(experts: Any) -> str | None:
    return experts.config._experts_implementation


def set_implementation(experts: Any, name: str) -> None:
    """`set_experts_implementation` would also switch towers whose experts are dense."""
    experts.config._experts_implementation = name


def gate_of(experts: Any) -> Callable[[Tensor], Tensor]:
    return experts._apply_gate


def has_default_gate(experts: Any) -> bool:
    """Whether it is `act_fn(first half) * second half`."""
    return getattr(experts._apply_gate, "__func__", None) is _default_gate


def norm_of(experts: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """What some families apply to each expert's output, given the experts' numbers."""
    has_norm = getattr(experts, "has_post_expert_norm", False)
    return experts._apply_post_expert_norm if has_norm else None


def has_usual_factors(wrapper: Any) -> bool:
    """Whether `lora_A` of PEFT's wrapper is on the side of the inputs, as in a linear layer."""
    swapped = getattr(wrapper, "_did_swap_in_out_features", None)
    inputs_first = vars(wrapper.get_base_layer()).get("is_transposed", True)
    return wrapper.num_experts == 1 or swapped is (not inputs_first)
