"""`quantize_`: replace a model's weights with NF4 ones, leaving its modules as they are."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shardq._compat.torch_internals import local_part, unwrap
from shardq.format import RowFormat, format_for
from shardq.quantize import loading, tensor_scales
from shardq.quantize.batches import Calibration
from shardq.quantize.calibration import recode_
from shardq.tensor import NF4Tensor, to_nf4
from shardq.tensor.nf4 import as_swapped

Filter = Callable[[nn.Module, str], bool]
Target = tuple[nn.Module, str, str]
Model = TypeVar("Model", bound=nn.Module)

_HEAD_NAMES = ("lm_head", "embed_out", "output", "head", "score", "classifier", "qa_outputs")
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def _is_experts(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def _is_conv1d(module: nn.Module) -> bool:
    # By name, since the core does not import transformers.
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)


def is_inputs_first(module: nn.Module, attribute: str) -> bool:
    """Whether this weight is a stack shaped (experts, inputs, outputs)."""
    # transformers marks such modules, except Llama 4's.
    is_llama4 = any(kind.__name__ == "Llama4TextExperts" for kind in type(module).__mro__)
    is_marked = getattr(module, "is_transposed", False) is True
    return (is_llama4 or is_marked) and getattr(module, attribute).dim() == 3


def token_tables(model: nn.Module) -> list[nn.Module]:
    """The largest embeddings. The rest hold positions, which models reshape as they please."""
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding) and m.max_norm is None]
    most = max((table.num_embeddings for table in tables), default=0)
    return [table for table in tables if 2 * table.num_embeddings > most]


def _weight_names(module: nn.Module) -> list[str]:
    """The module's own parameters that are only used in matrix products."""
    own = dict(module.named_parameters(recurse=False))
    if _is_experts(module):
        return [name for name, param in own.items() if param.dim() == 3]
    is_linear = isinstance(module, nn.Linear) or _is_conv1d(module)
    return ["weight"] if "weight" in own and is_linear else []


def default_filter(model: nn.Module) -> Filter:
    """Accepts everything but output heads, tied weights, routers, AltUp and PEFT adapters."""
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
        if type(module).__name__.endswith("AltUp"):  # Gemma 3n clamps these tiny weights in place.
            skipped.append(module)
        adapters = getattr(module, "adapter_layer_names", ())
        skipped += [children[name] for name in adapters if name in children]
    dense = {part for module in skipped for part in module.modules()}

    def accepts(module: nn.Module, name: str) -> bool:
        tied = any(uses[id(getattr(module, weight))] > 1 for weight in _weight_names(module))
        return not tied and module not in dense

    return accepts


def targets(
    model: nn.Module, filter_fn: Filter | None = None, quantize_embeddings: bool = False
) -> list[Target]:
    """The (module, attribute, qualified name) of each weight that `quantize_` would convert."""
    accepts = filter_fn or default_filter(model)
    tables = token_tables(model) if quantize_embeddings else []
    return [
        (module, weight, f"{name}.{weight}" if name else weight)
        for name, module in model.named_modules()
        for weight in (["weight"] if module in tables else _weight_names(module))
        if not isinstance(local_part(getattr(module, weight)), NF4Tensor) and accepts(module, name)
    ]


def servable(chosen: list[Target], fmt: RowFormat, experts_along_inputs: bool) -> list[Target]:
    """Those of `chosen` whose rows a server can hold in `fmt`. A warning names the others."""
    if not fmt.served_as:
        return chosen
    kept, ragged, crosswise = [], [], []
    for module, attribute, name in chosen:
        inputs_first = is_inputs_first(module, attribute)
        swapped = inputs_first and experts_along_inputs
        if getattr(module, attribute).shape[-2 if swapped else -1] % fmt.block_size:
            ragged.append(name)
            continue
        kept.append((module, attribute, name))
        if _is_conv1d(module) or inputs_first != swapped:
            crosswise.append(name)
    if ragged:
        warnings.warn(
            f"These weights stay dense, since {fmt.served_as} needs rows that are a multiple of "
            f"{fmt.block_size} long: {_listed(ragged)}. table='nf4' holds any shape.",
            stacklevel=3,
        )
    if crosswise:
        warnings.warn(
            f"These weights have their {fmt.served_as} blocks along the outputs, where servers "
            f"need them along the inputs, so no export keeps their bytes: {_listed(crosswise)}.",
            stacklevel=3,
        )
    return kept


def _listed(names: list[str]) -> str:
    """Names that differ only in the number of a layer are given once."""
    alike = defaultdict(list)
    for name in names:
        alike[tuple("*" if part.isdigit() else part for part in name.split("."))].append(name)
    return ", ".join(
        first + (f" (and {len(rest)} like it)" if rest else "") for first, *rest in alike.values()
    )


def pack(dense: Tensor, swapped: bool, **options: Any) -> NF4Tensor:
    return as_swapped(to_nf4(dense.mT, **options)) if swapped else to_nf4(dense, **options)


def owners_of(model: nn.Module) -> dict[int, list[tuple[nn.Module, str]]]:
    """For each parameter's id, every (module, attribute) that holds it."""
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for attribute, param in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(id(param), []).append((module, attribute))
    return owners


def install(packed: NF4Tensor, owners: list[tuple[nn.Module, str]]) -> None:
    weight = nn.Parameter(packed, requires_grad=False)
    for module, attribute in owners:
        setattr(module, attribute, weight)
        loading.watch(module)


def quantize_(
    model: Model,
    *,
    filter_fn: Filter | None = None,
    calibration: Calibration | None = None,
    quantize_embeddings: bool = False,
    experts_along_inputs: bool = True,
    **options: Any,
) -> Model:
    """Quantize and freeze the weights of `nn.Linear`, GPT-2's `Conv1D` and fused experts.

    Call it before `fully_shard`. It works on the meta device, and skips weights that are NF4.

    Args:
        model: Changed in place, and returned.
        filter_fn: `filter_fn(module, name)` says whether to convert one of those modules. The
            default skips output heads, tied weights, expert routers and PEFT adapters. A tied
            weight that is converted stays tied.
        calibration: Batches, each a tensor of token ids or a dict of the model's inputs. Codes are
            then chosen to keep the outputs for such inputs; see docs/calibration.md.
        quantize_embeddings: Also convert the tables of token embeddings, and so a head that is
            tied to one. A `filter_fn` is asked about them too.
        experts_along_inputs: Block the experts that a model holds transposed along their inputs,
            as all others are. False blocks them along their outputs, for an adapter that was
            checkpointed on such a base.
        **options: Passed to `to_nf4`. With a server's `table`, weights whose rows are not whole
            blocks stay dense.
    """
    to_nf4(torch.empty(0, device="meta"), **options)  # Bad options fail even with no weights.

    def packed(module: nn.Module, attribute: str, name: str) -> NF4Tensor:
        swapped = experts_along_inputs and is_inputs_first(module, attribute)
        try:
            return pack(getattr(module, attribute), swapped, **options)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    owners, chosen, ready = owners_of(model), targets(model, filter_fn, quantize_embeddings), {}
    chosen = servable(chosen, format_for(1, **options), experts_along_inputs)
    if calibration is not None:  # It runs the dense model, so nothing is replaced until the end.
        ready = {name: packed(module, attribute, name) for module, attribute, name in chosen}
        tensor_scales.share_(ready)
        recode_(model, ready, calibration)
    for module, attribute, name in chosen:
        dense = getattr(module, attribute)
        if not isinstance(dense, NF4Tensor):  # Otherwise it is tied to an earlier one.
            install(ready[name] if ready else packed(module, attribute, name), owners[id(dense)])
    tensor_scales.share_({name: getattr(module, attribute) for module, attribute, name in chosen})
    return model
