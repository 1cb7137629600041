"""Which share of the data is this rank's. Nothing else reads that from the world's size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from shardq import _world

if TYPE_CHECKING:
    from shardq.finetune.settings.options import Options

T = TypeVar("T")


@dataclass(frozen=True)
class DataShare:
    rank: int  # The data-parallel rank and size.
    size: int
    copies: int  # How many neighbouring ranks hold each share.

    @classmethod
    def of(cls, options: Options, ranks: int | None = None) -> DataShare:
        """In this job, or in one of so many `ranks`."""
        copies = options.context_parallel
        return cls(_world.rank() // copies, (ranks or _world.size()) // copies, copies)

    def gather(self, value: T) -> list[T]:
        """Each share's `value`, in order. A collective of all ranks."""
        return _world.gather(value)[:: self.copies]
