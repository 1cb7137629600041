"""A layer's MLP or mixture of experts as a spec."""

from __future__ import annotations

from typing import Any

from peft.tuners.lora import ParamWrapper

from shardq._compat import experts_internals
from shardq._compat.torch_internals import children_of, local_part, parameters_of
from shardq.hf.families.activations import activation_of, activation_of_experts
from shardq.hf.families.layers import Reader, adapter_of, is_plain_matrix
from shardq.hf.families.table import Family
from shardq.nn.block.spec import MLP, Experts, Foreign, Linear, Mixture, Router
from shardq.parallel.experts import stays
from shardq.tensor.grouped import is_stack

_STACKS = ("gate_up_proj", "down_proj")
_GEMMA_NORMS = (
    "post_feedforward_layernorm_1",
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_2",
)


def describe(family: Family, block: Reader) -> MLP | Mixture | Foreign:
    name = family.feed_forward
    if block.find("experts"):  # Gemma 4 has them beside its MLP.
        norms: Any = tuple(map(block.norm, _GEMMA_NORMS))
        return Mixture(
            _router(family, block), _experts(family, block), _mlp(block, name), None, norms
        )
    at = block.enter(name)
    if not at.find("experts"):
        return _mlp(block, name)
    if reason := block.obstacle(at.module):
        return Foreign(block.call(name, reason))
    router, experts = _router(family, at), _experts(family, at)
    # Routers differ in what they return, and Llama 4's experts in what they take.
    for part in (router, experts) if family.experts_weigh_input else (router,):
        if part.name in block.called and (reason := block.called[part.name].reason):
            return Foreign(block.call(name, reason))
    shared = at.find("shared_expert", "shared_experts")
    gate = at.linear("shared_expert_gate") if at.find("shared_expert_gate") else None
    return Mixture(router, experts, _mlp(at, shared) if shared else None, gate)


def _mlp(parent: Reader, name: str) -> MLP | Foreign:
    at = parent.enter(name)
    if reason := at.obstacle(at.module):
        return Foreign(parent.call(name, reason))
    function = children_of(at.module)[at.find("act_fn", "activation_fn")]  # type: ignore[index]
    if (reason := at.obstacle(function)) or (activation := activation_of(function)) is None:
        return Foreign(parent.call(name, reason or f"no kernel has its {type(function).__name__}"))
    names = ("gate_up_proj",) if at.find("gate_up_proj") else ("gate_proj", "up_proj")
    return MLP(tuple(map(at.linear, names)), activation, at.linear("down_proj"))


def _unwrapped(at: Reader, name: str, adaptable: tuple[str, ...]) -> tuple[Any, Any, str | None]:
    """The module inside PEFT's wrappers, its parameters' adapters, and why it has to be called."""
    module, adapters, reason = children_of(at.module)[name], {}, None
    while type(module) is ParamWrapper:
        found = adapters[module.parameter_name] = adapter_of(module)
        if isinstance(found, str):
            reason = found
        elif found and not (
            module.parameter_name in adaptable and experts_internals.has_usual_factors(module)
        ):
            reason = f"no kernel has PEFT's adapter on its {module.parameter_name}"
        module = module.base_layer
    return module, adapters, reason or at.obstacle(module)


def _router(family: Family, parent: Reader) -> Router:
    name: Any = parent.find("gate", "router")
    router, adapters, reason = _unwrapped(parent, name, ("weight",))
    at, own = parent.enter(name, router), vars(router)
    if not (reason or at.find("proj") or is_plain_matrix(router.weight)):
        reason = "its weight is neither dense nor packed by rows"
    if reason:
        path = parent.call(name, reason)
        return Router(path, Linear(path, 0, 0), own.get("top_k", 0), family.scoring)
    if at.find("proj"):  # Gemma 4's.
        at.tensor("input_scale", router.scale)
        at.tensor("expert_scales", router.per_expert_scale)
        top_k = router.config.top_k_experts
        return Router(at.path, at.linear("proj"), top_k, "softmax", True, norm=at.norm("norm"))
    groups = (router.num_group, router.topk_group) if "num_group" in own else None
    if groups:
        at.tensor("choice_bias", router.e_score_correction_bias)
    return Router(
        at.path,
        parent.matrix(name, router, adapters.get("weight")),
        router.top_k,
        family.scoring,
        own.get("norm_topk_prob", True),
        own.get("routed_scaling_factor", 1.0),
        groups,
    )


def _experts(family: Family, parent: Reader) -> Experts:
    experts, adapters, reason = _unwrapped(parent, "experts", _STACKS)
    at, own = parent.enter("experts", experts), parameters_of(experts)
    inputs_first = vars(experts).get("is_transposed", True)  # Llama 4 does not say so.
    stacks: list[Any] = [local_part(own.get(name)) for name in _STACKS]  # type: ignore[arg-type]
    width = 0 if stacks[1] is None else stacks[1].shape[1 if inputs_first else 2]
    if stays(experts):  # Their own forward sends the tokens to the other ranks.
        return Experts(parent.call("experts", None), width, None)
    function = children_of(experts).get("act_fn")
    activation = None if reason else activation_of_experts(experts)
    reason = reason or (None if function is None else at.obstacle(function))
    if not reason and activation is None:
        reason = "no kernel has its activation"
    if reason or not all(map(is_stack, stacks)):
        return Experts(parent.call("experts", reason or "it is not quantized"), width, None)
    found = []
    for name in _STACKS:
        found.append(at.adapter(at.tensor(name, own[name]), adapters.get(name)))
        if (bias := own.get(f"{name}_bias")) is not None:
            at.tensor(f"{name}.bias", bias)
    return Experts(
        at.path, width, activation, inputs_first, tuple(found), family.experts_weigh_input
    )
