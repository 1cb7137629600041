"""How each weight of a model is packed, from its config alone."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardq.hf import quantizer
from shardq.hf.config import NF4Config
from shardq.hf.formats.schemes import Published, saved_format
from shardq.quantize import convert
from shardq.quantize.convert import Filter
from shardq.tensor.packing import Packing


def packings(
    config: Any, model: nn.Module, filter_fn: Filter | None = None, **options: Any
) -> dict[str, Packing]:
    """The weights of the dense `model` to hold in 4 bits. Refuses a format that cannot be read.

    `config` is the checkpoint's, and `options` are `NF4Config`'s.
    """
    scheme, nf4 = saved_format(config), _nf4_config(config, options)
    chosen, to_quantize = {}, []
    for module, attribute, name in convert.targets(
        model, filter_fn or default_filter(config, model), nf4.quantize_embeddings
    ):
        packing = nf4.packing_for(module, attribute)
        module_name = name.rpartition(".")[0]
        group = scheme.group_of(module, module_name) if isinstance(scheme, Published) else None
        if isinstance(scheme, NF4Config):
            saved = scheme.stored_packing(name, getattr(model, "base_model_prefix", ""))
            both_nf4 = saved.table == packing.table == "nf4"
            packing = replace(packing, swapped=saved.swapped) if both_nf4 else saved
        elif group and group.packing:
            packing = replace(
                group.packing,
                double_quant=group.packing.double_quant and nf4.double_quant,
                swapped=convert.is_inputs_first(module, attribute),
            )
        else:
            to_quantize.append((module, attribute, name))
        chosen[name] = packing
    for _, _, name in set(to_quantize) - set(nf4.servable(to_quantize)):
        del chosen[name]
    return chosen


def default_filter(config: Any, model: nn.Module) -> Filter:
    """`quantize_`'s, but what a checkpoint in 4 bits has left dense stays so, experts aside."""
    scheme, usual = saved_format(config), convert.default_filter(model)
    if not (isinstance(scheme, Published) and scheme.has_four_bits):
        return usual

    def accepts(module: nn.Module, name: str) -> bool:
        is_linear = hasattr(module, "weight") and not isinstance(module, nn.Embedding)
        return usual(module, name) and (not is_linear or bool(scheme.group_of(module, name)))

    return accepts


def quantize_blank_(
    model: Any, config: Any, filter_fn: Filter | None, trained: Any = (), **options: Any
) -> None:
    """Pack a model on the meta device as `packings` says, except the modules in `trained`."""
    learning = {
        id(parameter)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if any(f"{suffix}." in name for suffix in trained)
    }
    chosen = packings(config, model, filter_fn, **options)
    owners = convert.owners_of(model)
    for name, dense in [(name, model.get_parameter(name)) for name in chosen]:
        if id(dense) not in learning:
            rows = dense.new_empty(chosen[name].rows_shape(dense.shape), dtype=torch.uint8)
            convert.install(chosen[name].wrap(rows, dense.shape, dense.dtype), owners[id(dense)])
    quantizer.attach(model, _nf4_config(config, options))


def _nf4_config(config: Any, options: dict[str, Any]) -> NF4Config:
    if isinstance(saved := saved_format(config), NF4Config):
        options = {**saved.options(), **options, "table": saved.table}
    return NF4Config(**options)
