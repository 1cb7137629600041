"""What a model needs and its checkpoint lacks: rows for new tokens, and a new head.

Both enter the catalog as if they were stored, so they start the same on every mesh.
"""

from __future__ import annotations

import copy
import warnings
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from shardq._compat import transformers_internals
from shardq.hf import tree
from shardq.hf.formats.matrices import Computed, as_matrix
from shardq.hf.load.catalog import Entry

_ROWS_AT_ONCE = 4096


def changed_shapes(model: Any, resized: Any) -> dict[str, tuple[int, ...]]:
    before, after = tree.base_state(model), tree.base_state(resized)
    return {name: tuple(t.shape) for name, t in after.items() if t.shape != before[name].shape}


def resize_(entries: dict[str, Entry], shapes: dict[str, tuple[int, ...]]) -> None:
    """Cut entries to `shapes`, or add rows that are the mean of theirs.

    transformers draws its new rows within a hair of that mean.
    """
    for name in shapes.keys() & entries.keys():
        entry, shape = entries[name], shapes[name]
        parts = list(entry.parts)
        if entry.shape[0] == shape[0] == 1:  # BART keeps its head's bias in one row.
            pad = partial(_padded, entry, shape[-1])
            parts = [Computed(shape, pad, quantized=False)]
        elif entry.shape[1:] != shape[1:]:
            continue
        elif shape[0] > entry.shape[0]:
            added = (shape[0] - entry.shape[0], *shape[1:])
            parts.append(Computed(added, cache(partial(_mean_rows, entry, added)), quantized=False))
        entries[name] = Entry(shape, parts)


def _padded(entry: Entry, columns: int) -> torch.Tensor:
    return nn.functional.pad(entry.parts[0].read(), (0, columns - entry.shape[-1]))


def _mean_rows(entry: Entry, shape: tuple[int, ...]) -> torch.Tensor:
    total = torch.zeros(as_matrix(entry.shape)[1], dtype=torch.float64, device="cpu")
    for matrix in entry.parts:
        for start in range(0, matrix.shape[0], _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, matrix.shape[0])
            data = [span.read() for span in matrix.spans(start, stop)]
            total += matrix.values(data, start, stop).sum(0, dtype=torch.float64)
    return (total / entry.shape[0]).float().repeat(shape[0], 1).view(shape)


def new_heads(entries: dict[str, Entry], model: Any) -> list[str]:
    """The modules on top of `model`'s backbone that the checkpoint cannot fill."""
    if model.base_model is model:
        return []
    pooler = getattr(model.base_model, "pooler", None)  # Only some of BERT's heads use it.
    tops = {*model.children(), pooler} - {model.base_model}
    heads = []
    for name, module in model.named_modules():
        if module not in tops or any(end in module.modules() for end in tree.ends(model)):
            continue
        shapes = {key: tuple(t.shape) for key, t in tree.base_state(module, name).items()}
        if any(key not in entries or entries[key].shape != shape for key, shape in shapes.items()):
            heads.append(name)
    return heads


def start_heads_(entries: dict[str, Entry], model: Any, heads: list[str], seed: int) -> None:
    """Draw what `heads` lack as transformers does, but from `seed` alone."""
    for index, head in enumerate(heads):
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed * len(heads) + index)
            module = copy.deepcopy(model.get_submodule(head)).to_empty(device="cpu").float()
            for layer in module.modules():
                getattr(layer, "reset_parameters", lambda: None)()
                transformers_internals.initialise_module(model, layer)
        for name, tensor in tree.base_state(module, head).items():
            if name not in entries or entries[name].shape != tensor.shape:
                shape = tuple(tensor.shape)
                entries[name] = Entry(shape, [Computed(shape, tensor.detach, quantized=False)])


def announce(heads: list[str], model: Any) -> None:
    warnings.warn(
        f"The checkpoint has no {' or '.join(heads)} for this {type(model).__name__}. Random "
        "values stand in, so train the model before you use it.",
        stacklevel=4,
    )
