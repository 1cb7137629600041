"""Pairing each tensor of a model with the stored one that fills it."""

from __future__ import annotations

import warnings
from collections import defaultdict

import torch
from torch import nn

from shardq.hf import tree
from shardq.hf.adapters import lora_weights
from shardq.hf.load.as_stored import is_exact
from shardq.hf.load.catalog import Catalog, Entry
from shardq.parallel import shards

Match = tuple[str, Entry, torch.Tensor]


def match(catalog: Catalog, model: nn.Module, with_copies: bool, source: str) -> list[Match]:
    """Each distinct tensor of the model, with the entry that fills it."""
    state = list(tree.base_state(model).items())
    for prefix, module in lora_weights.trained_copies(model) if with_copies else ():
        state += tree.base_state(module, prefix).items()
    tied = defaultdict(list)
    for name, tensor in state:
        tied[id(tensor)].append(name)
    # A trained copy of a tied head is filled from the embedding, like the head itself.
    aliases: dict[str, list[str]] = {}
    for names in tied.values():
        aliases.update({name: names for name in names if name not in aliases})

    matches, missing = [], []
    for tensor in {id(tensor): tensor for _, tensor in state}.values():
        name = tied[id(tensor)][0]
        stored = [alias for alias in aliases[name] if alias in catalog.entries]
        if not stored:
            missing.append(name)
            continue
        entry, *others = (catalog.entries[alias] for alias in stored)
        if entry.shape != tuple(tensor.shape):
            raise ValueError(
                f"{name} has shape {entry.shape} in {source}, but {tuple(tensor.shape)} in the "
                "model. Build the model from the config saved with these weights."
            )
        if any(not _same_start(entry, other) for other in others):
            raise ValueError(
                f"The model ties {' and '.join(stored)}, but they differ in {source}. "
                "Set tie_word_embeddings to false in its config."
            )
        shards.first_index(tensor)
        matches.append((name, entry, tensor))
    if missing:
        raise ValueError(
            f"{source} has no tensor for {some(missing)}. "
            "Check that the download is whole and that the model has the same architecture."
        )
    return matches


def _same_start(a: Entry, b: Entry) -> bool:
    return torch.equal(a.parts[0].read(limit=256).float(), b.parts[0].read(limit=256).float())


def report(catalog: Catalog, matches: list[Match]) -> None:
    requantized = [name for name, entry, tensor in matches if not is_exact(entry, tensor)]
    if requantized:
        warnings.warn(
            f"Quantizing {some(requantized)} a second time, which adds error: the stored blocks "
            "cross or transpose rows, or the model has another block_size or double_quant. "
            "A 16-bit checkpoint avoids this.",
            stacklevel=3,
        )
    if catalog.unused:
        warnings.warn(f"The model has no place for {some(catalog.unused)}.", stacklevel=3)


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
