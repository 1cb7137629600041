"""A data file: its kind, its text and how large a record in it may be."""

from __future__ import annotations

import bz2
import gzip
import hashlib
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

MAX_RECORD_CHARS = 4_000_000
_MAX_DEPTH = 200  # Python runs out of stack not far beyond.
KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow")
_COMPRESSIONS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

Records = Iterator[tuple[str, Any]]  # Each with the place that it came from.


def kind_of(name: str) -> str:
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in _COMPRESSIONS else path.suffix


@dataclass(frozen=True)
class File:
    name: str  # As the user knows it. A download has another in the cache.
    path: Path

    @property
    def kind(self) -> str:
        return kind_of(self.name)

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        opener = _COMPRESSIONS.get(Path(self.name.lower()).suffix, open)
        try:
            with opener(self.path, "rb") as stream:
                # Stray bytes pass as surrogates, so that the record holding them is reported.
                encoding = json.detect_encoding(stream.peek(4)[:4])
                yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        except (UnicodeError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if getattr(error, "errno", None):
                raise  # The system's, rather than a complaint about the bytes.
            raise ValueError(f"{self.name} is damaged or cut short: {error}") from error


def digest(path: Path) -> str:
    total = hashlib.sha256()
    with open(path, "rb") as stream:
        while block := stream.read(1 << 20):
            total.update(block)
    return total.hexdigest()


def too_large(place: str) -> ValueError:
    return ValueError(
        f"{place}: the record is longer than {MAX_RECORD_CHARS:,} characters; "
        "split it into several records"
    )


def too_deep(place: str) -> ValueError:
    return ValueError(f"{place}: the record is nested more than {_MAX_DEPTH} deep; flatten it")


def bounded_lines(name: str, stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise too_large(f"{name}, line {number}")
        yield line


def measure(record: Any, place: str) -> int:
    """The length of all the text in `record`, which is refused if it is too long or too deep."""
    length, level = 0, [record]
    for _ in range(_MAX_DEPTH):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                length += len(item)
            elif isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, list):
                inner += item
        if length > MAX_RECORD_CHARS:
            raise too_large(place)
        if not (level := inner):
            return length
    raise too_deep(place)
