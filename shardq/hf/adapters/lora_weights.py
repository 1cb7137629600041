"""Initialising a LoRA adapter that was built on the meta device, the same on any mesh."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

from shardq._compat import peft_internals
from shardq.hf import tree
from shardq.parallel import shards
from shardq.tensor.nf4 import NF4Tensor

_ROWS_AT_ONCE = 2048


def check_config(config: Any) -> None:
    remedy = "Load the model unsharded and without it, then call get_peft_model and fully_shard."
    if type(config) is not LoraConfig:
        raise ValueError(
            f"Only a LoraConfig can be set up before loading, not {config!r}. {remedy}"
        )
    if str(config.init_lora_weights).lower() == "loftq":
        raise ValueError(
            "init_lora_weights='loftq' is not supported. Pass calibration=batches instead, which "
            "mends more of what 4 bits lose; on top of that, LoftQ's start trains to a worse loss."
        )
    if config.init_lora_weights not in (True, False, "gaussian"):
        raise ValueError(
            f"init_lora_weights={config.init_lora_weights!r} cannot be set up before loading; "
            f"True, False and 'gaussian' can. {remedy}"
        )
    if config.layer_replication is not None:
        raise ValueError(f"layer_replication needs the loaded weights. {remedy}")


def add(base: Any, config: LoraConfig) -> Any:
    """`get_peft_model` on the meta device. `config` becomes the model's own."""
    _check_tokens(base, config)
    dropout = config.lora_dropout if peft_internals.targeted_parameters(config, base) else 0
    if dropout:  # PEFT would refuse it for the experts, also when it loads the adapter again.
        config.lora_dropout = 0.0
    with torch.device("meta"):
        model = get_peft_model(base, config)
    if getattr(config, "target_modules_to_tie", None):
        raise ValueError(
            "ensure_weight_tying cannot tie LoRA on the embeddings to LoRA on the head before "
            "loading. Train them with modules_to_save or trainable_token_indices, or turn it off."
        )
    for _, layer in tree.layers(base) if dropout else ():
        if isinstance(layer, LoraLayer) and not hasattr(layer, "parameter_name"):
            layer.lora_dropout[model.active_adapter] = nn.Dropout(dropout)
    return model


def _check_tokens(base: Any, config: LoraConfig) -> None:
    indices = config.trainable_token_indices
    for name in _token_tables(base, indices) if indices else ():
        if config.target_modules and peft_internals.is_target(config, name):
            raise ValueError(
                f"PEFT cannot both put LoRA on {name} and train its rows for single tokens "
                "(trainable_token_indices). Take that layer out of the adapter's targets, or "
                "train it whole (modules_to_save)."
            )
    for ids in indices.values() if isinstance(indices, dict) else filter(None, [indices]):
        size = base.config.get_text_config().vocab_size
        if outside := [i for i in ids if not 0 <= i < size]:
            raise ValueError(
                f"trainable_token_indices has {outside[0]}, but the vocabulary has {size} tokens. "
                "Pass vocab_size=len(tokenizer) to add rows for new ones."
            )
        if len(set(ids)) < len(ids):
            raise ValueError(f"trainable_token_indices names a token twice: {ids}.")


def _token_tables(base: Any, indices: list[int] | dict[str, list[int]]) -> list[str]:
    """The layers whose rows PEFT trains. A tied head goes with the embeddings."""
    ends, names = tree.ends(base), tree.end_names(base)
    wanted = tuple(indices) if isinstance(indices, dict) else tuple(names[:1])
    chosen = {id(end.weight) for end, n in zip(ends, names, strict=True) if n.endswith(wanted)}
    return [name for end, name in zip(ends, names, strict=True) if id(end.weight) in chosen]


def trained_copies(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """PEFT's `modules_to_save`, each under the name of the module it copies."""
    return [
        (name, module)
        for name, layer in tree.layers(model)
        if isinstance(layer, ModulesToSaveWrapper)
        for module in layer.modules_to_save.values()
    ]


def initialise(model: Any, seed: int) -> set[int]:
    """Give each LoRA layer PEFT's starting values; return the ids of the tensors that were set.

    Every rank draws each whole matrix from a generator seeded by its name, and keeps its own rows.
    """
    done: set[int] = set()
    for name, layer in tree.layers(model):
        # Adapters on two parameters of one module are nested.
        while isinstance(layer, LoraLayer):
            for adapter in layer.r:
                key = f"{seed} {name} {getattr(layer, 'parameter_name', '')} {adapter}"
                digest = hashlib.sha256(key.encode()).digest()
                generator = torch.Generator().manual_seed(int.from_bytes(digest[:7], "little"))
                method = model.peft_config[adapter].init_lora_weights
                for parameter, value in _starting_values(layer, adapter, method, generator):
                    _keep_own_rows(parameter, value)
                    done.add(id(parameter))
            layer = layer.base_layer
    return done


def start_tokens(model: nn.Module, trained_too: bool) -> set[int]:
    """Copy the rows of `trainable_token_indices` from the base; return the ids of what was set."""
    done = set()
    for layer in model.modules():
        if isinstance(layer, TrainableTokensLayer) and not layer.tied_adapter:
            for adapter, ids in layer.token_indices.items():
                rows = shards.whole(layer.base_layer.weight)[list(ids)]
                rows = rows.dequantize() if isinstance(rows, NF4Tensor) else rows
                layer.trainable_tokens_original[adapter].copy_(rows)  # For `unmerge`.
                if trained_too:
                    _keep_own_rows(layer.trainable_tokens_delta[adapter], rows)
                    done.add(id(layer.trainable_tokens_delta[adapter]))
    return done


def _keep_own_rows(parameter: torch.Tensor, value: torch.Tensor) -> None:
    if (shard := shards.local(parameter)).numel():
        starts = zip(shards.offsets(parameter), shard.shape, strict=True)
        shard.copy_(value[tuple(slice(start, start + length) for start, length in starts)])


def _starting_values(
    layer: Any, adapter: str, method: bool | str, generator: torch.Generator
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    is_embedding = adapter in layer.lora_embedding_A
    if is_embedding:
        down, up = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
    else:
        down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    a, b = (torch.zeros(p.shape, dtype=torch.float32, device="cpu") for p in (down, up))
    if is_embedding:
        for matrix in (b,) if method else (a, b):
            matrix.normal_(generator=generator)
    elif method == "gaussian":
        a.normal_(std=1 / layer.r[adapter], generator=generator)
    else:
        for matrix in (a,) if method else (a, b):
            nn.init.kaiming_uniform_(matrix, a=math.sqrt(5), generator=generator)
    values = [(down, a), (up, b)]
    if layer.lora_bias[adapter]:
        values.append((layer.lora_B[adapter].bias, b.new_zeros(len(b))))
    if adapter in layer.lora_magnitude_vector:
        magnitude = layer.lora_magnitude_vector[adapter]
        weight = shards.whole(layer.get_base_layer().weight)
        factors = a.flatten(1), b.flatten(1) * layer.scaling[adapter]
        norms = _output_norms(weight, *factors, transposed=magnitude.fan_in_fan_out)
        values.append((magnitude.weight, norms.view(magnitude.weight.shape)))
    return values


def _output_norms(
    weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, transposed: bool
) -> torch.Tensor:
    """DoRA's magnitude: the norm of `weight + b @ a` for each output, a few rows at a time."""
    left, right = (f.to(weight.device) for f in ((a.t(), b.t()) if transposed else (b, a)))
    squares = []
    for rows, factor in zip(weight.split(_ROWS_AT_ONCE), left.split(_ROWS_AT_ONCE), strict=True):
        dense = rows.dequantize(torch.float32) if isinstance(rows, NF4Tensor) else rows.float()
        squares.append((dense.flatten(1) + factor @ right).square().sum(0 if transposed else 1))
    return (torch.stack(squares).sum(0) if transposed else torch.cat(squares)).sqrt()
