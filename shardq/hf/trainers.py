"""What `Trainer`, TRL and accelerate need from a model that shardq quantized or sharded.

[Note: the handover] `Trainer` asks a model's quantizer whether it `is_trainable` after it has set
up accelerate, and before it makes an optimizer or wraps the model. That is when `hand_over` runs.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState, is_initialized
from packaging.version import Version
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from shardq._compat import torch_internals, transformers_internals
from shardq.hf import sharding, tree
from shardq.hf.adapters import peft_models
from shardq.hf.optimize import split
from shardq.parallel import precision, shards
from shardq.parallel.replicas import release

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def declare_4bit(base: Any) -> None:
    """With this flag `Trainer` avoids `DataParallel`, and TRL and PEFT follow QLoRA's recipe."""
    base.is_loaded_in_4bit = True
    # transformers' own count would now import bitsandbytes.
    base.num_parameters = partial(_count_parameters, base)
    peft_models.follow()


def withdraw_4bit(base: Any) -> None:
    for name in ("is_loaded_in_4bit", "num_parameters"):
        vars(base).pop(name, None)


def _count_parameters(
    base: nn.Module, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    embeddings = {m.weight for m in base.modules() if isinstance(m, nn.Embedding)}
    return sum(
        p.numel()
        for p in base.parameters()
        if (p.requires_grad or not only_trainable) and not (exclude_embeddings and p in embeddings)
    )


def hand_over(model: Any, compute: torch.dtype | None) -> None:
    """Fit `model`, as shardq built it, to the trainer that takes it. See [Note: the handover].

    `compute` is the dtype that FSDP2 casts to, if it casts.
    """
    if not is_initialized():
        return
    if (mesh := split.mesh_of(model)) is not None:
        raise ValueError(
            f"The model has context_parallel={mesh.size(1)}, so that many ranks must pass the same "
            "batch, but Trainer and TRL give each rank its own. Leave context_parallel out, or "
            "train with the shardq command or a loop of your own."
        )
    _undo_casts_of_shards(model)
    state = AcceleratorState()
    if state.distributed_type != DistributedType.FSDP:
        _warn_of_partial_resume(model)
        if isinstance(model, FSDPModule):
            _stand_in_for_ddp(model, compute or tree.base_model(model).config.dtype, state)
    elif isinstance(model, FSDPModule):
        _fit_into_fsdp(model)


def _warn_of_partial_resume(model: Any) -> None:
    names = set(getattr(model, "peft_config", ()))
    if {"default"} < names and Version(transformers.__version__) < Version("5.23"):
        warnings.warn(
            f"When it resumes without FSDP, the Trainer of transformers {transformers.__version__} "
            f"reloads the adapter {min(names - {'default'})!r} but not 'default', so what that one "
            "learned is lost. Install transformers 5.23 or later before you resume.",
            stacklevel=2,
        )


def _undo_casts_of_shards(model: nn.Module) -> None:
    """TRL casts a 4-bit model's adapter through `data`, which only relabels a DTensor."""
    for parameter in model.parameters():
        shard = torch_internals.local_part(parameter)
        if isinstance(parameter, DTensor) and shard.dtype != parameter.dtype:
            parameter.data = DTensor.from_local(
                shard.detach(),
                parameter.device_mesh,
                parameter.placements,
                shape=parameter.shape,
                stride=parameter.stride(),
            )


def _stand_in_for_ddp(model: Any, compute: torch.dtype, state: Any) -> None:
    """Without an FSDP config, `Trainer` saves on rank 0 alone and accelerate would add DDP."""
    base = tree.base_model(model)
    released = release.replicate_trained_(model)
    sharding.cast_trained_base_layers(base, released, compute)
    if not transformers_internals.is_prepared(base):
        transformers_internals.mark_prepared(base)
        base.no_sync = partial(_no_sync, model)
        if dtype := _AUTOCAST.get(state.mixed_precision):
            precision.autocast_forward(base, state.device.type, dtype)


@contextmanager
def _no_sync(model: FSDPModule) -> Iterator[None]:
    model.set_requires_gradient_sync(False)
    try:
        yield
    finally:
        model.set_requires_gradient_sync(True)


def _fit_into_fsdp(model: Any) -> None:
    base = tree.base_model(model)
    shards.reshard(model)
    # accelerate looks blocks up by class name, and sharding renamed their classes.
    lists = (module for module in base.modules() if isinstance(module, nn.ModuleList))
    blocks = {type(b).__name__ for blocks in lists for b in blocks if isinstance(b, FSDPModule)}
    transformers_internals.set_block_class_names(base, blocks)
    head = base.get_output_embeddings()
    weight = getattr(head, "weight", None)
    if isinstance(weight, DTensor) and weight.requires_grad:
        weight.register_hook(_refuse_direct_gradient)
    if base is not model:
        return
    # accelerate will shard the PeftModel around this one, and with it these, unless they are FSDP
    # modules. So each becomes one that manages nothing, and its parameters stay with the root.
    mesh = next(p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
    for module in (base.get_input_embeddings(), head, *base.base_model.children()):
        if module is None or isinstance(module, FSDPModule | nn.ModuleList | nn.ModuleDict):
            continue
        if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            fully_shard(module, mesh=mesh, ignored_params=set(module.parameters()))


def _refuse_direct_gradient(grad: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        "The trainer read the sharded output head without calling it, so FSDP2 cannot average "
        "the head's gradient. Load the model with replicate_adapter=True."
    )
