"""What `from_pretrained` makes of a checkpoint, settled before anything is built or read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardq.hf.adapters import lora_weights, targets
from shardq.hf.adapters.stored_adapter import StoredAdapter
from shardq.hf.formats.schemes import saved_format
from shardq.hf.load import classes, new_weights
from shardq.hf.load.build import dense_model
from shardq.hf.load.catalog import Catalog, Entry


@dataclass(frozen=True)
class Blueprint:
    stock: Any  # The model on the meta device: dense, unadapted, with the stored vocabulary.
    auto_class: Any
    vocab_size: int | None
    peft_config: Any
    adapter: StoredAdapter | None
    new_heads: list[str]
    resized: dict[str, tuple[int, ...]]
    seed: int

    def amend(self, entries: dict[str, Entry]) -> None:
        """Add what the checkpoint lacks to its `entries`."""
        new_weights.resize_(entries, self.resized)
        new_weights.start_heads_(entries, self.stock, self.new_heads, self.seed)


def draw_up(
    folder: str,
    config: Any,
    dtype: torch.dtype,
    *,
    attn_implementation: str | None,
    auto_class: Any,
    vocab_size: int | None,
    peft_config: Any,
    adapter_folder: str | None,
    relabelled: bool,
    seed: int,
) -> Blueprint:
    """`relabelled` says that the user changed the labels of `config`, and so perhaps the head."""
    adapter = StoredAdapter(adapter_folder, peft_config) if adapter_folder else None
    peft_config = adapter.config if adapter else peft_config
    if peft_config is not None:
        lora_weights.check_config(peft_config)
    auto_class = auto_class or classes.default_class(config, peft_config)
    make = partial(dense_model, config, dtype, attn_implementation, auto_class=auto_class)
    stock = make()
    if adapter:
        adapter.fit_(stock)
        vocab_size = adapter.vocab_size(stock) if vocab_size is None else vocab_size
    elif peft_config is not None:
        peft_config = targets.completed(stock, peft_config)

    heads, resized = [], {}
    # A language model's head is never new: it would have to learn the language again.
    if not stock.can_generate() and (relabelled or type(stock) is not classes.named_class(config)):
        heads = new_weights.new_heads(Catalog(folder, stock, saved_format(config)).entries, stock)
    if heads and peft_config is not None:  # Otherwise they would stay random, and not be saved.
        trained = [*(peft_config.modules_to_save or ()), *heads]
        peft_config.modules_to_save = list(dict.fromkeys(trained))
    if heads and not adapter:
        new_weights.announce(heads, stock)
    if vocab_size is not None:
        resized = new_weights.changed_shapes(stock, make(vocab_size=vocab_size))
    return Blueprint(stock, auto_class, vocab_size, peft_config, adapter, heads, resized, seed)
