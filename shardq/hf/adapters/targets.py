"""Choosing the weights that LoRA adapts, and writing the choice so that stock PEFT repeats it.

Each function takes the stock model, before it is quantized; the meta device will do.
"""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from peft import LoraConfig
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as PEFT_DEFAULTS
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardq._compat import peft_internals
from shardq.hf import tree
from shardq.hf.towers import towers
from shardq.quantize import convert

ALL_LINEAR = "all-linear"
_ADAPTABLE = (nn.Linear, Conv1D, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
# What each stack of experts was called while the experts were modules of their own.
_FORMER_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}
# A Mamba mixer hands these layers' weights to its kernels, so an adapter on them would not run.
_READ_BY_MIXERS = ("out_proj", "dt_proj", "x_proj", "conv1d")


def lora_config(
    model: Any,
    names: Sequence[str] | None = None,
    *,
    expert_rank: int | None = None,
    tokens: Sequence[int] = (),
    modules: Sequence[str] = (),
    **fields: Any,
) -> LoraConfig:
    """An adapter for the parts of `model` that run on text.

    Args:
        names: Ends of layers' dotted names. None and "all-linear" stand for every linear layer
            and all experts, without heads and routers. One that matches nothing is an error.
        expert_rank: The experts' own rank; 0 leaves them out. Their scale stays the others'.
        tokens: Ids whose rows of the embeddings and the head are trained.
        modules: Ends of the names of modules that are trained whole. Tied ones stay tied.
        **fields: Keywords for `LoraConfig`.
    """
    config = LoraConfig(**fields)
    aside = list(towers(model))
    whole = _train_whole(model, config, modules, aside)
    _train_tokens(model, config, tokens, whole)
    layers, parameters = _choose(model, names or [ALL_LINEAR], aside)
    layers, parameters = ([n for n in ns if not _inside(n, whole)] for ns in (layers, parameters))
    stacks = [name for name in parameters if model.get_parameter(name).dim() == 3]
    if expert_rank and not stacks:
        raise ValueError(
            f"The experts' rank is {expert_rank}, but no experts of this {model.config.model_type} "
            "model are among the adapter's targets. Leave that rank out."
        )
    by_default = not expert_rank and ALL_LINEAR in (names or [ALL_LINEAR])
    if stacks and (expert_rank == 0 or (by_default and not _suits_experts(config))):
        parameters, stacks = [name for name in parameters if name not in stacks], []
    if parameters and config.use_dora:
        raise ValueError(
            f"PEFT has no DoRA for experts and routers, such as {parameters[0]}. "
            "Use plain LoRA, or give the experts rank 0 and name no router."
        )
    if not layers and not parameters:
        raise ValueError("No layer is left for the adapter. Name others, or none for all.")

    config.target_modules = _spell_layers(model, layers, aside)
    config.target_parameters = _spell_parameters(model, parameters) or None
    config.exclude_modules = "|".join(rf"{re.escape(name)}(\..*)?" for name in aside) or None
    config.fan_in_fan_out = any(isinstance(model.get_submodule(n), Conv1D) for n in layers)
    if expert_rank and expert_rank != config.r:
        # Servers such as vLLM take one scale for the whole adapter.
        alpha = config.lora_alpha * (expert_rank / config.r) ** (0.5 if config.use_rslora else 1)
        for name in _spell_parameters(model, stacks):
            config.rank_pattern[name], config.alpha_pattern[name] = expert_rank, alpha
    return config


def completed(model: Any, config: LoraConfig) -> LoraConfig:
    """A copy of a user's `config`, changed only where PEFT would fail or miss the experts."""
    config = copy.deepcopy(config)
    if config.target_modules is None and not config.target_parameters:
        kinds = (model.config.model_type, model.config.get_text_config().model_type)
        known = next((PEFT_DEFAULTS[kind] for kind in kinds if kind in PEFT_DEFAULTS), None)
        if known is None:
            layers, stacks = _choose(model, [ALL_LINEAR], list(towers(model)))
            config.target_modules = _spell_layers(model, layers)
            _add_experts(model, config, stacks)
            return config
        config.target_modules = known if isinstance(known, str) else set(known)
    elif isinstance(config.target_modules, set):
        _warn_of_strays(model, config.target_modules)
    if not config.target_modules:
        return config

    modules = dict(model.named_modules())
    if str(config.target_modules).lower() == ALL_LINEAR:
        head = model.get_output_embeddings()  # PEFT leaves out only this.
        found = [
            n for n, m in modules.items() if isinstance(m, nn.Linear | Conv1D) and m is not head
        ]
        fit = [
            name
            for name in found
            if not (peft_internals.refuses(config, model, name) or _is_router(modules[name]))
        ]
        if not peft_internals.targeted_parameters(config, model):
            _add_experts(model, config, _choose(model, [ALL_LINEAR], [])[1])
    else:
        found = [name for name in modules if name and peft_internals.is_target(config, name)]
        fit = [_layer_in(name, modules[name]) or name for name in found]
        _warn_of_missed_experts(model, config)
    if fit != found:
        config.target_modules = _spell_layers(model, fit)
    return config


def _add_experts(model: Any, config: LoraConfig, stacks: list[str]) -> None:
    probe = copy.copy(config)
    probe.target_modules = ".*"  # Leaves what `exclude_modules` and `modules_to_save` spare.
    stacks = [n for n in stacks if peft_internals.is_target(probe, n.rpartition(".")[0])]
    if stacks and _suits_experts(config):
        config.target_parameters = _spell_parameters(model, stacks)


def _suits_experts(config: LoraConfig) -> bool:
    if unsuited := [name for name in ("use_dora", "lora_bias") if getattr(config, name)]:
        warnings.warn(f"The experts stay frozen: PEFT has no {unsuited[0]} for them.", stacklevel=2)
    return not unsuited


def _warn_of_strays(model: Any, names: Iterable[str]) -> None:
    """Not an error: scripts often list the names of several families."""
    known = [*dict(model.named_modules()), *dict(_spellings(model))]
    for name in sorted(names):
        if not any(_ends_with(other, name) for other in known):
            warnings.warn(f"target_modules: {_no_such('layer', name, known)}", stacklevel=2)


def _warn_of_missed_experts(model: Any, config: LoraConfig) -> None:
    """In some families PEFT takes "up_proj" to mean the experts too, and in others it does not."""
    if isinstance(config.target_modules, str) or peft_internals.targeted_parameters(config, model):
        return
    parameters = dict(model.named_parameters())
    missed = [
        name
        for key, name in _spellings(model)
        if name in parameters and parameters[name].dim() == 3
        if any(_ends_with(key, target) for target in config.target_modules or ())
    ]
    if missed and config.target_parameters is None:
        warnings.warn(
            "The experts stay frozen: in this model, PEFT does not reach them by target_modules. "
            f"Add target_parameters={_spell_parameters(model, missed)}, or [] to leave them.",
            stacklevel=2,
        )


def _choose(model: Any, names: Sequence[str], aside: list[str]) -> tuple[list[str], list[str]]:
    """The full names of the layers, and of the bare parameters, that `names` stand for."""
    everywhere, modules = _spellings(model), dict(model.named_modules())
    spellings = [(key, name) for key, name in everywhere if not _inside(name, aside)]
    chosen: list[str] = []
    for name in names:
        if name == ALL_LINEAR:
            found = [n for n in _linear_and_experts(model) if not _inside(n, aside)]
        else:
            found = [full for key, full in spellings if _ends_with(key, name)]
        if not found and any(_ends_with(key, name) for key, _ in everywhere):
            raise ValueError(f"{name!r} is only in a part of the model that text does not reach.")
        if not found:
            raise ValueError(_no_such("layer", name, dict(spellings)))
        if name != ALL_LINEAR:
            found = [n for n in found if not _is_read_by_mixer(model, n)]
        if not found:
            raise ValueError(
                f"An adapter on {name!r} would not run: Mamba's kernels read that layer's weight "
                "directly. Adapt in_proj."
            )
        chosen += found
    chosen = list(dict.fromkeys(chosen))
    return [n for n in chosen if n in modules], [n for n in chosen if n not in modules]


def _linear_and_experts(model: Any) -> list[str]:
    names = (
        name if getattr(module, key).dim() == 3 else name.rpartition(".")[0]
        for module, key, name in convert.targets(model)
    )
    return [name for name in names if not _is_read_by_mixer(model, name)]


def _spellings(model: Any) -> list[tuple[str, str]]:
    """Every name that a user may give, with a layer or parameter that it stands for."""
    spellings = []
    for name, module in model.named_modules():
        if _is_router(module):
            spellings += [(key, f"{name}.weight") for key in (name, f"{name}.weight")]
        elif layer := _layer_in(name, module):
            spellings.append((name, layer))
    for module, key, name in convert.targets(model, lambda *_: True):
        if getattr(module, key).dim() == 3:
            experts = name.rpartition(".")[0]
            former = (f"{experts}.{old}" for old in _FORMER_NAMES.get(key, ()))
            spellings += [(spelling, name) for spelling in (name, experts, *former)]
    return spellings


def _layer_in(name: str, module: nn.Module) -> str | None:
    """`name`, or that of the layer which it wraps, as Gemma 4's clippable linears do."""
    if isinstance(module, _ADAPTABLE):
        return name
    children = dict(module.named_children())
    is_wrapper = list(children) == ["linear"] and isinstance(children["linear"], nn.Linear)
    return f"{name}.linear" if is_wrapper else None


def _is_router(module: nn.Module) -> bool:
    """One that uses its weight in a forward of its own, so that PEFT cannot wrap it as a layer."""
    own = dict(module.named_parameters(recurse=False))
    is_named = re.search("Router|Gat(e|ing)$", type(module).__name__) is not None
    return is_named and "weight" in own and own["weight"].dim() == 2


def _is_read_by_mixer(model: Any, name: str) -> bool:
    parent, _, own = name.rpartition(".")
    return own in _READ_BY_MIXERS and all(
        hasattr(model.get_submodule(parent), part) for part in ("A_log", "D")
    )


def _train_whole(
    model: Any, config: LoraConfig, names: Sequence[str], aside: list[str]
) -> list[str]:
    known = [
        name
        for name, module in model.named_modules()
        if next(module.parameters(), None) is not None and name and not _inside(name, aside)
    ]
    for name in names:
        if not any(_ends_with(full, name) for full in known):
            raise ValueError(_no_such("module", name, known))
    whole = [full for full in known if any(_ends_with(full, name) for name in names)]
    ends, tied = _ends(model)
    if tied and set(ends) & set(whole):
        whole, config.ensure_weight_tying = list(dict.fromkeys([*whole, *ends])), True
    if whole:
        config.modules_to_save = _spell(whole, dict(model.named_modules()))
    return whole


def _train_tokens(model: Any, config: LoraConfig, tokens: Sequence[int], whole: list[str]) -> None:
    ends, tied = _ends(model)
    # PEFT gives a tied head the embeddings' rows by itself.
    frozen = [name for name in (ends[:1] if tied else ends) if not _inside(name, whole)]
    if tokens and frozen:
        config.trainable_token_indices = {name: list(tokens) for name in frozen}


def _ends(model: Any) -> tuple[list[str], bool]:
    """The names of the embeddings and the head, and whether they are tied."""
    ends = tree.ends(model)
    return tree.end_names(model), len(ends) == 2 and ends[0].weight is ends[1].weight


def _spell_layers(model: Any, layers: list[str], aside: Sequence[str] = ()) -> set[str]:
    # The experts' names count too: PEFT takes a bare "up_proj" to mean them as well.
    known = (*dict(model.named_modules()), *dict(_spellings(model)))
    return set(_spell(layers, [name for name in known if not _inside(name, aside)]))


def _spell_parameters(model: Any, parameters: list[str]) -> list[str]:
    return _spell(parameters, dict(model.named_parameters()), fewest_parts=2)


def _spell(chosen: list[str], known: Iterable[str], fewest_parts: int = 1) -> list[str]:
    """The shortest ends of `chosen` that match nothing else of `known`."""
    taken = {end for name in set(known) - set(chosen) for end in _name_ends(name)}
    spelled = set()
    for name in chosen:
        ends = _name_ends(name)[fewest_parts - 1 :]
        spelled.add(next((end for end in ends if end not in taken), name))
    return sorted(spelled)


def _name_ends(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _ends_with(name: str, end: str) -> bool:
    return f".{name}".endswith(f".{end}")


def _inside(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def _no_such(kind: str, name: str, known: Collection[str]) -> str:
    parts = name.count(".") + 1
    ends = sorted({".".join(other.split(".")[-parts:]) for other in known})
    (nearest,) = get_close_matches(name, ends, 1, cutoff=0)
    return f"The model has no {kind} named {name!r}. The nearest name is {nearest!r}."
