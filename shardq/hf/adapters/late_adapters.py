"""Letting PEFT and TRL copy from a sharded model when they add an adapter to it."""

from __future__ import annotations

import copy
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from shardq.hf import tree
from shardq.parallel import shards
from shardq.tensor.nf4 import NF4Tensor


def allow_copies(base: Any) -> None:
    """Have `deepcopy`, as in `modules_to_save`, give whole copies. Call it before sharding.

    That goes for the heads, and for dense layers such as norms and embeddings.
    """
    ends = {base.get_input_embeddings(), base.get_output_embeddings()}
    heads = set(base.children()) - {base.base_model} if base.base_model is not base else set()
    for module in base.modules():  # Parents first, so that their blanks have plain children.
        own = list(module.parameters(recurse=False))
        is_dense_layer = own and not any(module.children()) and NF4Tensor not in map(type, own)
        if is_dense_layer or module in ends or module in heads:
            vars(module)["__deepcopy__"] = partial(_whole_copy, module, copy.deepcopy(module))


def _whole_copy(module: nn.Module, blank: nn.Module, memo: dict[int, Any]) -> nn.Module:
    tensors = zip(
        (*blank.parameters(), *blank.buffers()),
        (*module.parameters(), *module.buffers()),
        strict=True,
    )
    replacements: dict[int, Any] = {}
    for placeholder, tensor in tensors:
        whole = shards.whole(tensor).clone()
        is_parameter = isinstance(tensor, nn.Parameter)
        replacements[id(placeholder)] = (
            nn.Parameter(whole, tensor.requires_grad) if is_parameter else whole
        )
    return copy.deepcopy(blank, replacements)


def allow_filling(model: Any) -> None:
    """Let adapters that `add_adapter` makes be filled from the sharded one of this PeftModel.

    TRL makes its reference adapter with `new.data.copy_(old.data)`, which torch refuses to do from
    a DTensor to a plain tensor. Until the next forward, that copy gathers its source.
    """
    add_adapter = model.add_adapter
    model.add_adapter = update_wrapper(partial(_add_fillable, model, add_adapter), add_adapter)


def _add_fillable(model: Any, add_adapter: Any, *args: Any, **kwargs: Any) -> None:
    shards.reshard(model)
    before = set(model.parameters())
    add_adapter(*args, **kwargs)
    added: list[Any] = [
        p for p in model.parameters() if p not in before and type(p) is nn.Parameter
    ]
    for parameter in added:
        parameter.__class__ = _Fillable

    def restore(*_: Any) -> None:
        hook.remove()
        for parameter in added:
            if type(parameter) is _Fillable:
                parameter.__class__ = nn.Parameter  # type: ignore[assignment]

    hook = tree.base_model(model).register_forward_pre_hook(torch.compiler.disable(restore))


class _GatheringData(torch.Tensor):
    __torch_function__ = nn.Parameter.__torch_function__  # Results are plain tensors.

    def copy_(self, other: Any, non_blocking: bool = False) -> torch.Tensor:
        return super().copy_(shards.whole(other), non_blocking)


class _Fillable(nn.Parameter):
    @property
    def data(self) -> torch.Tensor:
        return super().data.as_subclass(_GatheringData)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
