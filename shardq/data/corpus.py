"""Samples tokenized once into a cache folder, which every rank maps rather than reads."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from shardq.data import pairs, workers
from shardq.data.cache import cached
from shardq.data.read import readers, sources
from shardq.data.records import preferences, questions, shapes
from shardq.data.records.shapes import Chat, Columns, PromptColumns
from shardq.data.remarks import Notes, Remarks, blame, note
from shardq.data.rules import Rules
from shardq.data.tokenize.tokens import Encoded, Encoder, Rendered

_BATCH_CHARS = 1 << 17
_TOKEN = np.dtype([("id", "<i4"), ("target", "?")])
_SAMPLE = np.dtype([("start", "<i8"), ("length", "<i4"), ("targets", "<i4")])

_Batch = list[tuple[str, Any]]


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokens = np.memmap(folder / "tokens", _TOKEN, "r")
        self.samples = np.memmap(folder / "samples", _SAMPLE, "r")
        summary = json.loads((folder / "summary.json").read_text())
        self.fingerprint: str = summary["fingerprint"]
        self.largest_id: int = summary["largest_id"]
        self.stop_tokens: list[int] = summary["stop_tokens"]  # Those that end answers and texts.
        self.remarks: list[str] = summary["remarks"]
        self.has_chats: bool = summary["has_chats"]
        self.paired: bool = summary["paired"]  # Each chosen sample is followed by its rejected one.
        self.counts: list[int] = summary["counts"]  # Of the samples from each name, in order.
        self.contents: list[str] = summary["contents"]  # See `sources.content`.
        self.fields: list[str] = summary.get("fields", [])  # Of prompts: their records' columns.

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Encoded:
        start, length, _ = self.samples[index]
        tokens = self.tokens[start : start + length]
        return tokens["id"], tokens["target"]

    def record(self, index: int) -> tuple[str, dict[str, Any]]:
        """Of a prompt: its place in the data, and `Question.fields`."""
        start = np.memmap(self.folder / "record-starts", "<i8", "r")[index]
        with open(self.folder / "records", "rb") as file:
            file.seek(start)
            return json.loads(file.readline()), json.loads(file.readline())

    def origins(self, indices: np.ndarray) -> np.ndarray:
        """For each of these samples, the index of the name that it came from."""
        return np.searchsorted(np.cumsum(self.counts), indices, side="right")


def tokenize(
    names: Sequence[str],
    encoder: Encoder,
    seq_len: int,
    cache: Path,
    columns: Columns | None = None,
    paired: bool = False,
    rules: Rules | None = None,
) -> Corpus:
    remarks, columns, rules = Remarks(), dict(columns or {}), rules or Rules()
    selected = sources.select(names, remarks, rules)
    files = [[(part.name, content) for part, content in parts] for parts in selected]
    key = [files, remarks.lines(), columns, encoder.identity(), seq_len, paired]
    encode = partial(_encode, encoder, seq_len, columns, rules.disliked)
    if paired:
        encode = partial(_encode_pairs, encoder, seq_len, columns)
    if rules.prompts:
        columns = PromptColumns(columns)
        encode = partial(_encode_prompts, encoder, seq_len, columns)
        key.append("prompts")

    def batches() -> Iterator[tuple[int, _Batch]]:
        for index, parts in enumerate(selected):
            records = readers.read((part for part, _ in parts), columns, remarks, rules.documents)
            yield from ((index, batch) for batch in _batches(records))

    def fill(folder: Path) -> None:
        results = workers.map_in_order(lambda item: (item[0], encode(item[1])), batches())
        with closing(results):
            summary = _write(folder, results, remarks, names)
        summary |= {"paired": paired, "contents": [key for parts in files for _, key in parts]}
        (folder / "summary.json").write_text(json.dumps(summary))

    return Corpus(cached(cache, [*key, rules.documents, rules.disliked], fill))


def has_answers(names: Sequence[str], columns: Columns, rules: Rules) -> bool:
    """Whether the first record holds more than a prompt."""
    parts = (part for parts in sources.select(names, Remarks(), rules) for part, _ in parts)
    for place, raw, _ in readers.read(parts, PromptColumns(columns), Remarks(), rules.documents):
        with blame(place):
            return questions.has_answer(raw, columns)
    return True


class Fingerprint:
    """Names a stream of samples, however it was batched. Stored runs hold it: never change it."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self.tokens = self.samples = 0

    def add(self, tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Take in samples that `pack` has joined, and return their entries in the index."""
        entries, starts = np.empty(len(lengths), _SAMPLE), np.cumsum(lengths) - lengths
        entries["start"], entries["length"] = self.tokens + starts, lengths
        raw, raw_entries = tokens.view(np.uint8), entries.view(np.uint8).reshape(len(lengths), -1)
        for index, (start, length) in enumerate(
            zip(starts.tolist(), lengths.tolist(), strict=True)
        ):
            entries["targets"][index] = np.count_nonzero(tokens["target"][start : start + length])
            self._digest.update(
                raw[start * _TOKEN.itemsize : (start + length) * _TOKEN.itemsize].data
            )
            self._digest.update(raw_entries[index].data)
        self.tokens, self.samples = self.tokens + len(tokens), self.samples + len(lengths)
        return entries

    def __str__(self) -> str:
        return self._digest.hexdigest()[:16]


def pack(samples: list[Encoded]) -> tuple[np.ndarray, np.ndarray]:
    """The samples' tokens as they are stored, one after another, and the length of each sample."""
    lengths = np.array([len(ids) for ids, _ in samples], np.int64)
    tokens = np.empty(lengths.sum(), _TOKEN)
    if samples:
        np.concatenate([ids for ids, _ in samples], out=tokens["id"])
        np.concatenate([targets for _, targets in samples], out=tokens["target"])
        # Nothing comes before a sample's first token to predict it from.
        tokens["target"][np.cumsum(lengths) - lengths] = False
    return tokens, lengths


def fit(
    record: Encoded | None, is_text: bool, seq_len: int, bos: int | None, notes: Notes
) -> list[Encoded]:
    """The samples that a record gives."""
    if record is None or len(record[0]) < 2:
        note(notes, "skipped: no text, or no answer")
        return []
    ids, targets = record
    if is_text and len(ids) > seq_len:
        note(notes, "longer than --seq-len, split into several samples")
        # Pieces overlap by one token, so that every token is predicted once.
        starts = range(0, len(ids) - 1, seq_len - 1)
        pieces = [(ids[s : s + seq_len].copy(), targets[s : s + seq_len]) for s in starts]
        if bos is not None:
            for piece, _ in pieces:
                piece[0] = bos  # In place of the overlap, which is a target in the piece before.
        return pieces
    if not targets[1:seq_len].any():
        note(notes, "skipped: the answer starts past --seq-len")
        return []
    if len(ids) > seq_len:
        note(notes, "truncated to --seq-len")
    return [(ids[:seq_len], targets[:seq_len])]


@dataclass
class _Result:
    records: int
    tokens: np.ndarray
    lengths: np.ndarray
    stop_tokens: set[int]
    remarks: Remarks
    has_chats: bool
    questions: list[tuple[str, questions.Question]] = field(default_factory=list)  # With places.


def _batches(found: Iterator[tuple[str, Any, int]]) -> Iterator[_Batch]:
    batch, size = [], 0
    for place, record, length in found:
        batch.append((place, record))
        size += length + 100
        if size > _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(
    encoder: Encoder, seq_len: int, columns: Columns, disliked: str, batch: _Batch
) -> _Result:
    # All are rendered before any is tokenized: taking turns would keep emptying the CPU's cache.
    ready = []
    for place, raw in batch:
        notes: Notes = {}
        with blame(place):
            parsed = shapes.parse(raw, columns, notes, disliked)
            record = encoder.render(parsed, notes) if isinstance(parsed, Chat) else parsed
        ready.append((place, record, notes))

    samples, remarks = [], Remarks()
    encoder.stop_tokens = set()
    for place, record, notes in ready:
        encoded: Encoded | None
        if isinstance(record, Rendered):
            with blame(place):
                encoded = encoder.chat(record, seq_len)
        else:
            encoded = None if record is None else encoder.text(record, notes)
        if shapes.DISLIKED not in notes:
            samples += fit(encoded, isinstance(record, str), seq_len, encoder.bos, notes)
        for phrase, names in notes.items():
            remarks.add("record", phrase, place, names)
    has_chats = any(isinstance(record, Rendered) for _, record, _ in ready)
    return _Result(len(batch), *pack(samples), encoder.stop_tokens, remarks, has_chats)


def _encode_pairs(encoder: Encoder, seq_len: int, columns: Columns, batch: _Batch) -> _Result:
    samples, remarks, has_chats = [], Remarks(), False
    encoder.stop_tokens = set()
    for place, raw in batch:
        notes: Notes = {}
        with blame(place):
            if pair := preferences.parse(raw, columns, notes):
                samples += pairs.encode(pair, encoder, seq_len, notes)
        has_chats |= isinstance(pair, tuple)
        for phrase, names in notes.items():
            remarks.add("record", phrase, place, names)
    return _Result(len(batch), *pack(samples), encoder.stop_tokens, remarks, has_chats)


def _encode_prompts(encoder: Encoder, longest: int, columns: Columns, batch: _Batch) -> _Result:
    samples, kept, remarks, has_chats = [], [], Remarks(), False
    encoder.stop_tokens = set()
    for place, raw in batch:
        notes: Notes = {}
        ids: list[int] = []
        with blame(place):
            question = questions.parse(raw, columns, notes)
            if question and isinstance(question.asked, str):
                ids = encoder.opening(question.asked)
            elif question and isinstance(question.asked, Chat):
                ids = encoder.question(question.asked, notes)
                if not has_chats:
                    encoder.note_end_of_turn(question.asked)
                has_chats = True
        if question is None or not ids:
            note(notes, "skipped: no prompt")
        elif len(ids) > longest:
            note(notes, "skipped: the prompt and --max-new-tokens are more than --seq-len")
        else:
            samples.append((np.array(ids, np.int32), np.zeros(len(ids), bool)))
            kept.append((place, question))
        for phrase, names in notes.items():
            remarks.add("record", phrase, place, names)
    return _Result(len(batch), *pack(samples), encoder.stop_tokens, remarks, has_chats, kept)


class _Records(ExitStack):
    """Writes what `Corpus.record` reads. A corpus without prompts gets no such files."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._paths, self._files = (folder / "records", folder / "record-starts"), list[Any]()
        self.digest, self.fields = hashlib.sha256(), dict[str, Any]()

    def add(self, place: str, question: questions.Question) -> None:
        self._files = self._files or [self.enter_context(p.open("wb")) for p in self._paths]
        (lines, starts), stored = self._files, question.stored()
        starts.write(lines.tell().to_bytes(8, "little"))
        lines.write(b"%s\n%s\n" % (json.dumps(place).encode(), stored))
        self.digest.update(stored)
        self.fields |= question.fields


def _write(
    folder: Path, results: Iterator[tuple[int, _Result]], about_files: Remarks, names: Sequence[str]
) -> dict[str, Any]:
    """Takes each result with the index of its name, and returns a summary of them all."""
    fingerprint, remarks, largest_id, has_chats = Fingerprint(), Remarks(), 0, False
    stop_tokens: set[int] = set()
    counts = [0] * len(names)
    with (
        open(folder / "tokens", "wb") as tokens_file,
        open(folder / "samples", "wb") as index_file,
        _Records(folder) as records,
        tqdm(desc="Tokenizing", unit=" records", disable=None, leave=False) as progress,
    ):
        for index, result in results:
            counts[index] += len(result.lengths)
            if len(result.lengths):
                index_file.write(fingerprint.add(result.tokens, result.lengths).tobytes())
                tokens_file.write(result.tokens.view(np.uint8).data)
                largest_id = max(largest_id, int(result.tokens["id"].max()))
            for place, question in result.questions:
                records.add(place, question)
            stop_tokens |= result.stop_tokens
            has_chats |= result.has_chats
            remarks.merge(result.remarks)
            progress.update(result.records)
    lines = about_files.lines() + remarks.lines()
    if not fingerprint.samples:
        raise ValueError("; ".join([f"{', '.join(names)}: nothing to train on", *lines]))
    return {
        # A reward depends on a prompt's other columns too.
        "fingerprint": str(fingerprint) + records.digest.hexdigest()[:8] * bool(records.fields),
        "fields": [*records.fields],
        "largest_id": largest_id,
        "stop_tokens": sorted(stop_tokens),
        "remarks": lines,
        "has_chats": has_chats,
        "counts": counts,
    }
