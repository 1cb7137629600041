"""A model's modules under their plain names, whatever has wrapped them."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardq._compat import transformers_internals
from shardq._compat.torch_internals import WRAPPED_AS, transient_buffers, unwrap


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def plain_class(module: nn.Module) -> Any:
    """The class that `module` had before `fully_shard`."""
    return next(cls for cls in type(module).__mro__ if not issubclass(cls, FSDPModule))


def base_model(model: Any) -> Any:
    """`model` without what PEFT, DDP or torch.compile put around it."""
    model = unwrap(model)
    return base_model(model.get_base_model()) if isinstance(model, PeftModel) else model


def is_adapted(module: nn.Module) -> bool:
    """Whether `module` is one of PEFT's stand-ins for a layer."""
    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every module by its plain name, without going into PEFT's stand-ins."""
    yield prefix, module
    if not is_adapted(module):
        for name, child in module.named_children():
            yield from layers(child, prefix if name in WRAPPED_AS else join(prefix, name))


def base_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every module by its plain name, as if there were no adapter."""
    for name, layer in layers(module, prefix):
        if isinstance(layer, BaseTunerLayer):
            yield from base_layers(layer.get_base_layer(), name)
        elif isinstance(layer, AuxiliaryTrainingWrapper):
            yield from base_layers(layer.original_module, name)
        else:
            yield name, layer


def own_state(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's own parameters and persistent buffers."""
    transient = transient_buffers(module)
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **{name: value for name, value in buffers if name not in transient},
    }


def base_state(module: nn.Module, prefix: str = "") -> dict[str, torch.Tensor]:
    """The state dict that `module` would have with no adapter and no wrappers."""
    return {
        join(name, attribute): tensor
        for name, layer in base_layers(module, prefix)
        for attribute, tensor in own_state(layer).items()
    }


def ends(model: Any) -> list[Any]:
    """The embeddings and the head, those of them that `model` has."""
    try:
        found = (model.get_input_embeddings(), model.get_output_embeddings())
    except (AttributeError, NotImplementedError):  # Models of images have neither.
        return []
    return [end for end in found if end is not None]


def end_names(model: Any) -> list[str]:
    names = {id(layer): name for name, layer in reversed(list(layers(model)))}
    return [names[id(end)] for end in ends(model)]


def block_of(name: str) -> str:
    """The start of a dotted name, up to its first index."""
    match = re.match(r".*?\.\d+(?=\.|$)", name)
    return match[0] if match else ""


def blank_copy(model: Any) -> Any:
    """A stock model like the transformers model `model`, on the meta device."""
    with torch.device("meta"):
        return transformers_internals.from_config(plain_class(model), copy.deepcopy(model.config))
