"""Streams of raw records from files and data sets, each with the place it came from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from shardq.data.read import files, json_files, tables
from shardq.data.read.files import File, Records
from shardq.data.read.sources import DataSet, Part
from shardq.data.records.shapes import ArrowRecord, Columns
from shardq.data.remarks import Remarks


def read(
    parts: Iterable[Part], columns: Columns, remarks: Remarks, documents: bool = False
) -> Iterator[tuple[str, Any, int]]:
    """Yield each record's place, the record, and the length of its text."""
    for part in parts:
        place = None
        for place, record in _records(part, columns, remarks, documents):
            yield place, record, files.measure(record, place)
        if place is None:
            remarks.add("file", "with no records", part.name)


def _records(part: Part, columns: Columns, remarks: Remarks, documents: bool) -> Records:
    if isinstance(part, DataSet):
        yield from _numbered(part.name, part.records)
    elif part.kind in (".parquet", ".arrow"):
        yield from _numbered(part.name, _arrow(part))
    else:
        with part.text() as stream:
            if part.kind == ".txt" and documents:
                if len(text := stream.read(files.MAX_RECORD_CHARS + 1)) > files.MAX_RECORD_CHARS:
                    raise files.too_large(part.name)
                yield part.name, {"text": text.lstrip("\n").rstrip()}
            elif part.kind == ".txt":
                for number, line in enumerate(files.bounded_lines(part.name, stream), 1):
                    if text := line.strip():
                        place = f"{part.name}, line {number}"
                        if text != line.removesuffix("\n"):
                            remarks.add("line", "with spaces around the text, trimmed", place)
                        yield place, {"text": text}
            elif part.kind in (".csv", ".tsv"):
                yield from tables.read(part.name, stream, part.kind == ".tsv", columns, remarks)
            else:
                yield from json_files.read(part.name, stream, columns, remarks)


def _numbered(name: str, records: Iterable[dict[str, Any]]) -> Records:
    for number, record in enumerate(records, 1):
        yield f"{name}, row {number}", ArrowRecord(record)


def _arrow(file: File) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open(file.path, "rb") as stream:
            if file.kind == ".parquet":
                table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                batches = table.iter_batches(64)
            else:
                batches = pyarrow.ipc.open_stream(stream)
            for batch in batches:
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        kind = file.kind[1:].capitalize()
        raise ValueError(f"{file.name} is not a readable {kind} file: {error}") from error
