"""Which weights a server's format gets in 4 bits, and where their values come from."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, cast

from torch import Tensor

from shardq import _world
from shardq._exports import EXACT_TABLES
from shardq.hf import tree
from shardq.hf.adapters import lora_weights
from shardq.hf.exports import merging, rounding
from shardq.hf.exports.original import Original, folder_of
from shardq.hf.formats import served
from shardq.hf.load.as_stored import source_format
from shardq.parallel import shards
from shardq.quantize.batches import Batch
from shardq.quantize.convert import is_inputs_first
from shardq.tensor.nf4 import NF4Tensor
from shardq.tensor.packing import Packing


class Tables:
    """`held` has the table and the block size of each weight that can be written packed.

    A base in one of the format's tables keeps its bytes. A merged format quantizes the original
    weights plus the adapter. Such a base can do without those, and take the adapter into its codes.
    """

    def __init__(self, base: Any, format: str, keys: Iterable[str]) -> None:
        """`keys` are the weights that the format could hold packed."""
        self._base, self.merges = base, format.startswith("merged-")
        self._name = format.removeprefix("merged-")
        tables, layers = EXACT_TABLES[self._name], dict(tree.base_layers(base))
        state = {key: shards.local(tensor) for key, tensor in tree.base_state(base).items()}
        self.packed = {key: t for key, t in state.items() if isinstance(t, NF4Tensor)}
        own = {key: served.table_of(weight.row_format) for key, weight in self.packed.items()}
        self._original: Original | None = None
        if own and not set(own.values()) & set(tables):
            if not self.merges:
                first = next(iter(self.packed.values())).row_format
                raise ValueError(
                    f"format={format!r} writes the base exactly, and holds the tables "
                    f"{', '.join(tables)}, not {first.served_as or first.encoding}. Use "
                    f"format='merged-{format}', or train with table={tables[0]!r}."
                )
            self._original = Original(base, format)

        copies = tuple(f"{name}." for name, _ in lora_weights.trained_copies(base))
        self.held: dict[str, tuple[str, int]] = {}
        self._packings: dict[str, Packing] = {}
        for key in keys:
            if key not in self.packed or (self.merges and key.startswith(copies)):
                continue
            path, _, attribute = key.rpartition(".")
            weight, inputs_first = self.packed[key], is_inputs_first(layers[path], attribute)
            if self._original:
                self._packings[key] = packing = Packing.chosen_by(inputs_first, table=tables[0])
                if weight.shape[-2 if inputs_first else -1] % packing.block_size == 0:
                    self.held[key] = tables[0], packing.block_size
            elif (table := own[key]) in tables and served.in_whole_blocks(weight, inputs_first):
                self.held[key] = str(table), weight.block_size
                self._packings[key] = cast(Packing, Packing.of(weight))

    def commonest(self) -> tuple[str, int] | None:
        return next((kind for kind, _ in Counter(self.held.values()).most_common(1)), None)

    def layers(
        self, batches: list[Batch] | None, merge: bool, unmerged: Iterable[str] = ()
    ) -> Iterator[tuple[str, Callable[[], dict[str, Tensor]]]]:
        """As `merging.gathered`. The weights `unmerged` stay without the adapter in any case."""
        base, state = self._base, tree.base_state(self._base)
        replaced = {key: state[key] for key in unmerged}
        original = None if batches is None else self._original or self._unrounded_original()
        if batches is not None and original:
            packings = {key: self._packings[key] for key in self.held}
            replaced = rounding.quantize(base, packings, batches, original)
        elif batches is not None:
            replaced = rounding.update(base, self.held, batches)
        untie = merge and merging.ends_differ(base)
        return merging.gathered(base, merge, untie, replaced, original)

    def _unrounded_original(self) -> Original | None:
        """For a base in the format's own table, if it is the better start. A collective."""
        folder, original = folder_of(self._base), None
        suits = not (folder and source_format(folder))  # 4-bit files hold nothing finer.
        if suits:
            with suppress(FileNotFoundError, ValueError):
                original = Original(self._base, f"merged-{self._name}")
        found = original is not None
        if all(_world.gather(found) if shards.reshard(self._base) else [found]):
            return original
        cause = "the original weights are not on this disk, or the base no longer equals them"
        warnings.warn(
            "The adapter is rounded into the base's own codes, which can lose much of its gain: "
            f"{cause if suits else 'the base was published in 4 bits'}. "
            f"format={self._name!r} keeps the base and the adapter apart, and loses nothing.",
            stacklevel=1,
        )
        return None

    def warn_of_dense(self, keys: list[str]) -> None:
        if keys:
            warnings.warn(
                f"{len(keys)} packed weights, such as {keys[0]}, are written dense, since "
                f"{self._name} cannot hold them exactly in 4 bits. docs/export.md says which.",
                stacklevel=4,
            )
