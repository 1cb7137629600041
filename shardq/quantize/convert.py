"""`quantize_`: replace a model's weights with NF4 ones, leaving its modules as they are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from shardq._compat.torch_internals import local_part, unwrap
from shardq.format import RowFormat
from shardq.tensor import NF4Tensor, to_nf4

Filter = Callable[[nn.Module, str], bool]
Model = TypeVar("Model", bound=nn.Module)

_HEAD_NAMES = ("lm_head", "embed_out", "output", "head", "score", "classifier", "qa_outputs")
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def _is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def _weight_names(module: nn.Module) -> list[str]:
    """The module's own parameters that are only used in matrix products."""
    own = dict(module.named_parameters(recurse=False))
    if _is_experts(module):
        return [name for name, param in own.items() if param.dim() == 3]
    # By name, since the core does not import transformers.
    is_conv1d = any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)
    return ["weight"] if "weight" in own and (isinstance(module, nn.Linear) or is_conv1d) else []


def default_filter(model: nn.Module) -> Filter:
    """Accepts everything but output heads, tied weights, expert routers and PEFT adapters."""
    uses = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    skipped: list[nn.Module] = []
    root = unwrap(model)
    for module in model.modules():
        children = dict(module.named_children())
        if hasattr(module, "get_output_embeddings") or module is root:
            heads = [children.get(name) for name in _HEAD_NAMES]
            heads.append(getattr(module, "get_output_embeddings", lambda: None)())
            skipped += [head for head in heads if isinstance(head, nn.Module)]
        if "experts" in children or any(_is_experts(child) for child in children.values()):
            skipped += [children[name] for name in _ROUTER_NAMES if name in children]
        adapters = getattr(module, "adapter_layer_names", ())
        skipped += [children[name] for name in adapters if name in children]
    dense = {part for module in skipped for part in module.modules()}

    def accepts(module: nn.Module, name: str) -> bool:
        tied = any(uses[id(getattr(module, weight))] > 1 for weight in _weight_names(module))
        return not tied and module not in dense

    return accepts


def targets(model: nn.Module, filter_fn: Filter | None = None) -> list[tuple[nn.Module, str, str]]:
    """The (module, attribute, qualified name) of each weight that `quantize_` would convert."""
    accepts = filter_fn or default_filter(model)
    return [
        (module, weight, f"{name}.{weight}" if name else weight)
        for name, module in model.named_modules()
        for weight in _weight_names(module)
        if not isinstance(local_part(getattr(module, weight)), NF4Tensor) and accepts(module, name)
    ]


def quantize_(model: Model, *, filter_fn: Filter | None = None, **options: Any) -> Model:
    """Quantize and freeze the weights of `nn.Linear`, GPT-2's `Conv1D` and fused experts.

    Call it before `fully_shard`. It works on the meta device, and skips weights that are NF4.

    Args:
        model: Changed in place, and returned.
        filter_fn: `filter_fn(module, name)` says whether to convert one of those modules. The
            default skips output heads, tied weights, expert routers and PEFT adapters. A tied
            weight that is converted stays tied.
        **options: Passed to `to_nf4`.
    """
    RowFormat(0, **options)  # bad options fail even if there is nothing to convert
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for attribute, param in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(id(param), []).append((module, attribute))
    for module, attribute, name in targets(model, filter_fn):
        dense = getattr(module, attribute)
        if isinstance(dense, NF4Tensor):  # tied to an earlier one
            continue
        try:
            weight = nn.Parameter(to_nf4(dense, **options), requires_grad=False)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        for owner, owned_as in owners[id(dense)]:
            setattr(owner, owned_as, weight)
    return model
