"""Finding held-out samples that are trained on too, whichever files they came from."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from shardq.data.batches import Sequences
from shardq.data.cache import cached
from shardq.data.corpus import Corpus


def count_shared(held_out: Sequences, train: Sequences) -> int:
    """How many held-out samples, or pairs, have the very tokens of one in `train`."""
    group = 2 if train.corpus.paired else 1

    def tokens(corpus: Corpus, first: int) -> int:
        return hash(tuple(corpus[first + side][0].tobytes() for side in range(group)))

    def fill(folder: Path) -> None:
        ours, theirs = held_out.order[::group], np.unique(train.order[::group])
        lengths = held_out.corpus.samples["length"][ours]
        as_long = theirs[np.isin(train.corpus.samples["length"][theirs], lengths)]
        held = [tokens(held_out.corpus, first) for first in ours]
        shared = set(held).intersection(tokens(train.corpus, first) for first in as_long)
        (folder / "count").write_text(str(sum(sample in shared for sample in held)))

    key = [held_out.corpus.fingerprint, held_out.folder.name]
    return int((cached(train.folder, key, fill) / "count").read_text())
