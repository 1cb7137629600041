"""Samples tokenized once into a cache folder, which every rank maps rather than reads."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from shardq.data import readers, records
from shardq.data.records import Chat
from shardq.data.tokens import Encoded, Encoder

# Part of every cache key: raise it when the files, or the samples a record gives, change.
_CACHE_VERSION = 2
_BATCH_CHARS = 1 << 18
_TOKEN = np.dtype([("id", "<i4"), ("target", "?")])
_SAMPLE = np.dtype([("start", "<i8"), ("length", "<i4"), ("targets", "<i4")])

_REMARKS = {
    "empty": "skipped: no text, or no answer",
    "unreached": "skipped: the answer starts past --seq-len",
    "truncated": "truncated to --seq-len",
    "split": "longer than --seq-len, split into several samples",
}


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokens = np.memmap(folder / "tokens", _TOKEN, "r")
        self.samples = np.memmap(folder / "samples", _SAMPLE, "r")
        summary = json.loads((folder / "summary.json").read_text())
        self.fingerprint: str = summary["fingerprint"]
        self.largest_id: int = summary["largest_id"]
        self.remarks: list[str] = summary["remarks"]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Encoded:
        start, length, _ = self.samples[index]
        tokens = self.tokens[start : start + length]
        return tokens["id"], tokens["target"]


def cached(root: Path, key: Any, fill: Callable[[Path], None]) -> Path:
    """The folder for `key` under `root`, filled by one process and never seen half written."""
    name = hashlib.sha256(json.dumps([_CACHE_VERSION, key]).encode()).hexdigest()[:24]
    folder, partial = root / name, root / f"{name}.partial"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{name}.lock"):
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def tokenize(sources: Sequence[str], tokenizer: Any, seq_len: int, cache: Path) -> Corpus:
    encoder = Encoder(tokenizer)
    key = [[(s, readers.identity(s)) for s in sources], encoder.identity(), seq_len]
    return Corpus(cached(cache, key, lambda folder: _write(folder, sources, encoder, seq_len)))


def _write(folder: Path, sources: Sequence[str], encoder: Encoder, seq_len: int) -> None:
    counts: Counter[str] = Counter()
    first_places: dict[str, str] = {}
    digest, position, largest_id = hashlib.sha256(), 0, 0
    encoded = _encode(sources, encoder, seq_len)
    with open(folder / "tokens", "wb") as tokens_file, open(folder / "samples", "wb") as index_file:
        for place, is_text, record in tqdm(
            encoded, "Tokenizing", unit=" records", disable=None, leave=False
        ):
            samples, remark = _fit(record, is_text, seq_len, encoder.bos)
            if remark:
                counts[remark] += 1
                first_places.setdefault(remark, place)
            for ids, targets in samples:
                tokens = np.empty(len(ids), _TOKEN)
                tokens["id"], tokens["target"] = ids, targets
                tokens["target"][0] = False  # Nothing comes before it to predict it from.
                entry = np.array((position, len(ids), tokens["target"].sum()), _SAMPLE)
                for file, data in ((tokens_file, tokens.tobytes()), (index_file, entry.tobytes())):
                    file.write(data)
                    digest.update(data)
                position, largest_id = position + len(ids), max(largest_id, int(ids.max()))
    remarks = [
        f"{count:,} record{'s' * (count > 1)} {_REMARKS[kind]} (first: {first_places[kind]})"
        for kind, count in counts.items()
    ]
    if not position:
        raise ValueError("; ".join([f"{', '.join(sources)}: nothing to train on", *remarks]))
    summary = {"fingerprint": digest.hexdigest()[:16], "largest_id": largest_id, "remarks": remarks}
    (folder / "summary.json").write_text(json.dumps(summary))


def _fit(
    record: Encoded | None, is_text: bool, seq_len: int, bos: int | None
) -> tuple[list[Encoded], str | None]:
    """The samples that a record gives, and the remark that it earns."""
    if record is None or len(record[0]) < 2:
        return [], "empty"
    ids, targets = record
    if is_text and len(ids) > seq_len:
        # Pieces overlap by one token, so that every token is predicted once.
        starts = range(0, len(ids) - 1, seq_len - 1)
        pieces = [(ids[s : s + seq_len].copy(), targets[s : s + seq_len]) for s in starts]
        if bos is not None:
            for piece, _ in pieces:
                piece[0] = bos  # In place of the overlap, which is a target in the piece before.
        return pieces, "split"
    if not targets[1:seq_len].any():
        return [], "unreached"
    return [(ids[:seq_len], targets[:seq_len])], "truncated" if len(ids) > seq_len else None


@contextmanager
def _blame(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


def _render(sources: Sequence[str], encoder: Encoder) -> Iterator[list[tuple[str, Any, str]]]:
    """Batches of `(place, parsed record, its text)`, bounded in size."""
    batch, size = [], 0
    for source in sources:
        for place, raw in readers.read(source):
            with _blame(place):
                record = records.parse(raw)
                text = encoder.render(record) if isinstance(record, Chat) else record or ""
            batch.append((place, record, text))
            size += len(text) + 100
            if size > _BATCH_CHARS:
                yield batch
                batch, size = [], 0
    yield batch


def _encode(
    sources: Sequence[str], encoder: Encoder, seq_len: int
) -> Iterator[tuple[str, bool, Encoded | None]]:
    for batch in _render(sources, encoder):
        texts = iter(encoder.texts([text for _, r, text in batch if isinstance(r, str)]))
        chats = iter(encoder.split([text for _, r, text in batch if isinstance(r, Chat)]))
        for place, record, text in batch:
            if isinstance(record, Chat):
                with _blame(place):
                    encoded = encoder.mark(record, text, next(chats), seq_len)
                yield place, False, encoded
            else:
                yield place, True, None if record is None else next(texts)
