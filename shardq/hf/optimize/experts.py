"""Running a transformers model's experts, and PEFT's adapters on them, on the routed tokens.

[Note: lending factors] PEFT wraps the experts once for each adapted stack, and its wrapper adds the
adapter to the whole dense stack. Here a wrapper instead leaves its factors on the experts' module
for the length of the call. Modules, names and hooks stay as they were.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from shardq._compat import experts_internals, module_internals, torch_internals
from shardq.hf.families.activations import activation_of_experts, gate_halves
from shardq.hf.optimize.calls import has_stock_forward, replace_forward
from shardq.nn.experts import Experts, Stack, mix
from shardq.nn.gate import Activation
from shardq.nn.precision import autocast_off
from shardq.parallel import tokens as travel
from shardq.parallel.experts import own_experts, stays
from shardq.tensor.grouped import is_stack

IMPLEMENTATION = "shardq"
# What transformers picks when the user does not choose.
_DEFAULTS = ("auto", "grouped_mm")
_LENT = "_shardq_lent"
_NOTES = "_shardq_notes"


class Layer(NamedTuple):
    parent: Any  # Holds the router as well.
    outermost: Any  # What the parent calls: the experts, or PEFT's wrapper of them.
    experts: Any


def _is_llama4(experts: nn.Module) -> bool:
    """By name, which survives FSDP2's subclass and needs no import that could fail."""
    return type(experts).__name__.endswith("Llama4TextExperts")


def expert_layers(model: nn.Module) -> Iterator[Layer]:
    """The stacked experts that have transformers' common interface, and those of Llama 4."""
    for parent in model.modules():
        if not isinstance(parent, ParamWrapper):
            yield from _layers_of(parent)


def _layers_of(parent: nn.Module) -> Iterator[Layer]:
    for child in parent.children():
        experts = child.get_base_layer() if isinstance(child, ParamWrapper) else child
        if _is_llama4(experts) or {"has_gate", "config"} <= vars(experts).keys():
            yield Layer(parent, child, experts)


def stack_names(experts: nn.Module) -> tuple[str, ...]:
    return "gate_up_proj" if vars(experts).get("has_gate", True) else "up_proj", "down_proj"


def watch_choices(experts: nn.Module) -> dict[str, Tensor]:
    """A dictionary in which each call of `experts` leaves its "choices"."""
    if _NOTES not in vars(experts):
        vars(experts)[_NOTES] = {}
        experts.register_forward_pre_hook(_note_choices)
    return vars(experts)[_NOTES]


def notes_of(experts: nn.Module) -> dict[str, Tensor] | None:
    """That dictionary, if anyone watches."""
    return vars(experts).get(_NOTES)


@torch.compiler.disable
def _note_choices(experts: nn.Module, args: tuple[Any, ...]) -> None:
    if len(args) > 1:
        vars(experts)[_NOTES]["choices"] = args[1]


def use_grouped_experts_(model: nn.Module, insist: bool = False) -> None:
    """Switch quantized experts to the grouped product, with any adapter, present or added later.

    An implementation that the user chose is left alone, unless we `insist`.
    """
    for parent, _, experts in list(expert_layers(model)):
        if not _is_packed(experts):
            continue
        if not _is_llama4(experts):
            if insist or experts_internals.implementation_of(experts) in _DEFAULTS:
                experts_internals.set_implementation(experts, IMPLEMENTATION)
        elif type(parent).__name__ == "Llama4TextMoe" and all(
            map(has_stock_forward, (parent, experts))
        ):
            replace_forward(parent, _llama4_layer)
            replace_forward(experts, _llama4_experts)
        if _adopt_wrappers not in module_internals.hooks_of(parent):
            parent.register_forward_pre_hook(_adopt_wrappers)
        _adopt_wrappers(parent)


def unshare_config_(model: Any) -> None:
    """Before experts are switched in the config, which other models may have been built from."""
    switched = (
        experts_internals.implementation_of(experts) in _DEFAULTS
        for *_, experts in expert_layers(model)
        if _is_packed(experts) and not _is_llama4(experts)
    )
    if any(switched):
        copies: dict[int, Any] = {}
        for own in (vars(module) for module in model.modules() if "config" in vars(module)):
            own["config"] = copy.deepcopy(own["config"], copies)


def _is_packed(experts: nn.Module) -> bool:
    own = torch_internals.parameters_of(experts)
    first, last = (torch_internals.local_part(own.get(name)) for name in stack_names(experts))  # type: ignore[arg-type]
    return is_stack(first) and is_stack(last) and len(first._rows) == len(last._rows)  # type: ignore[attr-defined]


def _is_ours(experts: Any) -> bool:
    """Asked in every call, since weights get dequantized and implementations switched."""
    if _is_llama4(experts):
        chosen = getattr(experts.forward, "__func__", None) is _llama4_experts
    else:
        chosen = experts_internals.implementation_of(experts) == IMPLEMENTATION
    if not chosen or torch_internals.transforms_active() or not _is_packed(experts):
        return False
    return stays(experts) or not isinstance(experts.down_proj, DTensor)


def _adopt_wrappers(parent: nn.Module, args: Any = ()) -> None:
    """Also a hook, because `get_peft_model` may come after loading."""
    if torch.compiler.is_compiling():
        return
    for _, outermost, experts in _layers_of(parent):
        wrappers = []
        while outermost is not experts:
            wrappers.append(outermost)
            outermost = outermost.base_layer
        if all(map(has_stock_forward, wrappers)):
            for wrapper in wrappers:
                replace_forward(wrapper, _lend_factors)


@torch.compiler.disable
def _lend_factors(wrapper: Any, tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """See [Note: lending factors]."""
    experts, name = wrapper.get_base_layer(), wrapper.parameter_name
    adapters = [adapter for adapter in wrapper.active_adapters if adapter in wrapper.lora_A]
    if (
        wrapper.disable_adapters
        or wrapper.merged
        or len(args) + len(kwargs) != 2
        or not (adapters and name in stack_names(experts) and _is_ours(experts))
    ):
        return type(wrapper).forward(wrapper, tokens, *args, **kwargs)
    lent = vars(experts).setdefault(_LENT, {})
    lent[name] = [wrapper.get_delta_factors(adapter) for adapter in adapters]
    try:
        return wrapper.base_layer(tokens, *args, **kwargs)
    finally:
        del lent[name]


def _stack(experts: Any, name: str, own: range | None, dtype: torch.dtype) -> Stack:
    def part(tensor: Tensor) -> Tensor:
        return tensor if own is None else tensor[own.start : own.stop]

    def compact(factors: list[Tensor]) -> Tensor:
        joined = factors[0] if len(factors) == 1 else torch.cat(factors, 1)
        return joined.to(dtype, memory_format=torch.contiguous_format).contiguous()

    inputs_first = vars(experts).get("is_transposed", True)  # Llama 4 does not say so.
    weight: Any = torch_internals.local_part(getattr(experts, name))
    bias = None
    if vars(experts).get("has_bias"):
        bias = part(getattr(experts, f"{name}_bias")).to(dtype)
    downs, ups = [], []
    # `left @ right` has the shape of the stack.
    for left, right, scale in vars(experts).get(_LENT, {}).get(name, ()):
        down, up = (left.mT, right) if inputs_first else (right, left.mT)
        downs.append(part(down))
        ups.append(part(up) * scale)
    factors = (compact(downs), compact(ups)) if downs else (None, None)
    return Stack(weight, inputs_first, bias, *factors)


def _activation(experts: Any) -> Activation | Callable[[Tensor], Tensor]:
    if _is_llama4(experts):
        stock: Callable[[Tensor], Tensor] = partial(gate_halves, experts.act_fn)
    else:
        stock = experts_internals.gate_of(experts) if experts.has_gate else experts.act_fn
    function = getattr(experts, "act_fn", None)
    is_hooked = isinstance(function, nn.Module) and module_internals.hooks_of(function)
    return stock if is_hooked else activation_of_experts(experts) or stock


def _describe(experts: Any, own: range | None, dtype: torch.dtype) -> Experts:
    first, last = (_stack(experts, name, own, dtype) for name in stack_names(experts))
    if _is_llama4(experts):
        return Experts(first, _activation(experts), last, "input")
    norm = experts_internals.norm_of(experts)
    if norm is None:
        return Experts(first, _activation(experts), last, "middle")
    start = 0 if own is None else own.start
    return Experts(first, _activation(experts), last, "output", lambda x, e: norm(x, e + start))


@torch.compiler.disable
def _run(experts: Any, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    stack, kind = experts.down_proj, tokens.device.type
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    else:  # Mixed precision casts the tokens, but not a stack that FSDP2 never gathers.
        dtype = tokens.dtype if stays(experts) else stack.dtype
    routed = tokens.to(dtype), choices.long(), weights
    with autocast_off(kind):
        if not stays(experts):
            return mix(_describe(experts, None, dtype), *routed).to(tokens.dtype)
        group = stack.device_mesh.get_group(stack.device_mesh.ndim - 1)
        here = _describe(experts, own_experts(len(stack), group.size(), group.rank()), dtype)
        return travel.visit(partial(mix, here), len(stack), group, *routed).to(tokens.dtype)


def _grouped_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The function in transformers' registry."""
    needed = stays(experts) or vars(experts).get(_LENT)
    # Compiled, transformers' code reaches the grouped product too, and breaks no graph.
    ours = needed or (not torch.compiler.is_compiling() and _is_ours(experts))
    run = _run if ours else ALL_EXPERTS_FUNCTIONS["grouped_mm"]
    return run(experts, hidden_states, top_k_index, top_k_weights)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _grouped_forward)


def _llama4_experts(experts: Any, hidden_states: Tensor, *routing: Tensor) -> Tensor:
    if routing:
        return _run(experts, hidden_states, *routing)
    return type(experts).forward(experts, hidden_states)


def _llama4_layer(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The stock layer runs every token through every expert, most of them with a weight of zero."""
    experts = layer.experts
    experts = experts.get_base_layer() if isinstance(experts, ParamWrapper) else experts
    if (torch.compiler.is_compiling() and not stays(experts)) or not _is_ours(experts):
        return type(layer).forward(layer, hidden_states)
    tokens = hidden_states.reshape(-1, layer.hidden_dim)
    scores, logits = layer.router(tokens)
    choices = logits.topk(layer.top_k, 1).indices
    shared = layer.shared_expert(tokens)
    return shared + layer.experts(tokens, choices, scores.gather(1, choices)), logits
