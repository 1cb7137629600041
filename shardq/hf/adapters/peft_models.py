"""Methods of a `PeftModel` that would mishandle packed or sharded weights, replaced on it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.modules.module import register_module_module_registration_hook

from shardq._compat import trl_internals
from shardq.hf import tree
from shardq.hf.config import NF4Config
from shardq.hf.exports import merging, original
from shardq.parallel import shards
from shardq.tensor.nf4 import NF4Tensor


@cache
def follow() -> None:
    """Fit each `PeftModel` that is made around a shardq model from now on.

    Trainers make theirs out of our sight, so this listens for new submodules.
    """
    register_module_module_registration_hook(_fit)


def _fit(model: nn.Module, name: str, tuner: Any) -> None:
    if not (isinstance(model, PeftModel) and isinstance(tuner, BaseTuner)):
        return
    quantizer = getattr(tuner.model, "hf_quantizer", None)
    if isinstance(getattr(quantizer, "quantization_config", None), NF4Config):
        for config in tuner.peft_config.values():
            _check_method(config, tuner)
        vars(model)["named_parameters"] = partial(_named_parameters, model)
        for method in ("merge_adapter", "merge_and_unload"):
            vars(tuner)[method] = partial(_checked_merge, tuner, method)
        vars(tuner)["unload"] = partial(_unload, tuner)


def _check_method(config: Any, tuner: Any) -> None:
    layers = (m.get_base_layer() for m in tuner.modules() if isinstance(m, BaseTunerLayer))
    weights = (shards.local(p) for layer in layers for p in layer.parameters())
    if config.peft_type == "PACA" and any(isinstance(weight, NF4Tensor) for weight in weights):
        raise ValueError(
            "PaCA writes into the base's weights in every forward, which 4 bits cannot hold. "
            "Use LoRA, or SHiRA to train single weights."
        )
    if config.peft_type == "SHIRA" and config.random_seed is None and shards.reshard(tuner):
        raise ValueError(
            "Each rank would draw its own SHiRA mask. Give the ShiraConfig a random_seed."
        )


def _checked_merge(tuner: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    shards.reshard(tuner)
    layers = (layer for layer in tuner.modules() if isinstance(layer, BaseTunerLayer))
    if any(len({isinstance(p, DTensor) for p in layer.parameters()}) > 1 for layer in layers):
        raise ValueError(
            f"PEFT's {method} cannot merge a replicated adapter into sharded weights. Call "
            "shardq.export(model, path, 'merged') on every rank, which writes a dense model and "
            "leaves this one as it is."
        )
    result = getattr(type(tuner), method)(tuner, *args, **kwargs)
    if method == "merge_and_unload":
        vars(result)[original.EARLIER_MERGE] = True
    return result


def _unload(tuner: Any) -> Any:
    if original.has_merged_layers(tuner):
        vars(tuner.model)[original.EARLIER_MERGE] = True
    return type(tuner).unload(tuner)


def _named_parameters(model: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    """With `use_vllm=True`, TRL sends vLLM what this gives it, and would send packed shards."""
    if loop := trl_internals.weight_sync_calling():
        return _merged_weights(model, as_dtensors=loop == "fsdp")
    return type(model).named_parameters(model, *args, **kwargs)


@torch.no_grad()
def _merged_weights(model: Any, as_dtensors: bool) -> Iterator[tuple[str, Tensor]]:
    """The weights of a merged export, whole and dense, one layer at a time. A collective."""
    shards.reshard(model)
    base = tree.base_model(model)
    state = {n: t for n, t in tree.base_state(base).items() if isinstance(t, nn.Parameter)}
    tables = {id(state.get(f"{name}.weight")) for name in tree.end_names(base)}
    if len(tables) == 1 and merging.ends_differ(base):
        raise ValueError(
            "The adapter unties the embeddings from the head, but vLLM holds them as one tensor. "
            "Take both out of the adapter's targets, or generate with use_vllm=False."
        )
    mesh = next((p.device_mesh for p in state.values() if isinstance(p, DTensor)), None)
    for _, make in merging.gathered(base, merge=True, untie=False):
        for name, tensor in make().items():
            if name in state:
                dense = merging.decoded(tensor.to(shards.compute_device(state[name])))
                if as_dtensors and mesh is not None:
                    dense = DTensor.from_local(dense, mesh, [Replicate()] * mesh.ndim)
                yield name, dense
