"""Streams of raw records from files and hub data sets, each with the place it came from."""

from __future__ import annotations

import csv
import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import IO, Any

from shardq.data.records import EXPECTED, field_name, find_shape

MAX_RECORD_CHARS = 4_000_000
_TITLE_LINES = 50
_JSON_GAP = re.compile(r"[\s\ufeff]*")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[^:]+){0,2}")

Records = Iterator[tuple[str, Any]]


def read(source: str) -> Records:
    """Yield `(place, record)`, holding only a bounded part of `source` in memory."""
    if _is_dataset(source):
        for number, row in enumerate(_load_dataset(source), 1):
            yield f"{source}, row {number}", row
    elif _kind(source) == ".parquet":
        yield from _parquet(source)
    else:
        try:
            with _open_text(source) as stream:
                yield from _TEXT_READERS[_kind(source)](source, stream)
        except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{source} is damaged or cut short: {error}") from error


def identity(source: str) -> str:
    """A string that changes whenever the records of `source` do."""
    if _is_dataset(source):
        # `datasets` names its cache files by a hash of the revision and the loading options.
        return json.dumps([source, _load_dataset(source).cache_files])
    digest = hashlib.sha256(_kind(source).encode())
    with open(source, "rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _kind(source: str) -> str:
    return Path(source.lower().removesuffix(".gz")).suffix


def _is_dataset(source: str) -> bool:
    path, known = Path(source), _kind(source) in (*_TEXT_READERS, ".parquet")
    if path.is_dir() or (not known and not path.exists() and _HUB_NAME.fullmatch(source)):
        return True
    if not path.exists():
        raise FileNotFoundError(f"{source}: no such file (a hub data set is named OWNER/NAME)")
    if not known:
        raise ValueError(
            f"{source}: unknown file type; save it as {', '.join(_TEXT_READERS)} or .parquet"
        )
    return False


def _load_dataset(source: str) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise ImportError(
            f"{source} is not a file; to read it as a data set, run `pip install datasets`"
        ) from error
    name, *rest = [source] if Path(source).is_dir() else source.split(":")
    return datasets.load_dataset(name, *rest[:-1], split=rest[-1] if rest else "train")


def _open_text(source: str) -> IO[str]:
    opener: Any = gzip.open if source.lower().endswith(".gz") else open
    with opener(source, "rb") as stream:
        encoding = json.detect_encoding(stream.read(4))
    # Stray bytes pass as surrogates, so that the record holding them is the one reported.
    return opener(source, "rt", encoding=encoding, errors="surrogateescape")


def _too_large(place: str) -> ValueError:
    return ValueError(
        f"{place}: the record is longer than {MAX_RECORD_CHARS:,} characters; "
        "split it into several records"
    )


def _lines(source: str, stream: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise _too_large(f"{source}, line {number}")
        yield line


def _plain(source: str, stream: IO[str]) -> Records:
    for number, line in enumerate(_lines(source, stream), 1):
        if line.strip():
            yield f"{source}, line {number}", {"text": line.strip()}


def _json(source: str, stream: IO[str]) -> Records:
    """Objects one after another or in one array: people save both under either suffix."""
    decode = json.JSONDecoder().raw_decode
    text, at, line, more = "", 0, 1, True
    in_array = started = False
    while True:
        if more and len(text) - at <= MAX_RECORD_CHARS:
            block = stream.read(2 * MAX_RECORD_CHARS)
            text, at, more = text[at:] + block, 0, bool(block)
            continue
        place = f"{source}, line {line}"
        if at == len(text):
            if in_array:
                raise ValueError(f"{place}: the file ends before its closing ']'; is it cut short?")
            return
        end = _JSON_GAP.match(text, at).end()  # type: ignore[union-attr]
        if end > at:
            pass
        elif text[at] in (",]" if in_array else "," if started else "["):
            in_array = text[at] == "[" or (in_array and text[at] != "]")
            started, end = True, at + 1
        else:
            try:
                record, end = decode(text, at)
            except json.JSONDecodeError as error:
                open_string = error.msg.startswith("Unterminated")
                if (len(text) if open_string else error.pos) - at > MAX_RECORD_CHARS:
                    raise _too_large(place) from None
                seen = line + text.count("\n", at, error.pos)
                raise ValueError(
                    f"{place}: the record is not valid JSON "
                    f"({error.msg.removesuffix(' at')} at line {seen}, column {error.colno})"
                ) from None
            except RecursionError:
                raise ValueError(f"{place}: the record is nested too deeply") from None
            if end - at > MAX_RECORD_CHARS:
                raise _too_large(place)
            started = True
            yield place, record
        line += text.count("\n", at, end)
        at = end


def _headers(source: str, top: list[str]) -> Iterator[tuple[int, str, list[str]]]:
    """The lines that could name the columns, as `(index, delimiter, names)`."""
    for index, line in enumerate(top):
        for delimiter in "\t,;|" if _kind(source) == ".tsv" else ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if find_shape(names := [field_name(cell) for cell in cells]):
                yield index, delimiter, names
                break


def _heads_table(top: list[str], index: int, delimiter: str, names: list[str]) -> bool:
    """Whether a line is a header of several columns, rather than a sample that reads like one."""
    if sum(map(bool, names)) < 2 or "".join(top[:index]).count('"') % 2:  # Inside a quoted cell.
        return False
    below = csv.reader(top[index + 1 :], delimiter=delimiter, skipinitialspace=True)
    return find_shape(names) != ("text",) or len(next(filter(None, below), [])) == len(names)


def _find_header(source: str, top: list[str]) -> tuple[int, str]:
    """The index of the line that names the columns, and the delimiter that it uses."""
    if headers := list(_headers(source, top)):
        index, delimiter, names = headers[0]
        if sum(map(bool, names)) == 1:  # A lone "Text" may be the title above the real header.
            index, delimiter, names = next(
                (header for header in headers if _heads_table(top, *header)), headers[0]
            )
        # With one column nothing is delimited, and spreadsheets may leave commas bare.
        return index, delimiter if len(names) > 1 else "\x1f"
    first = next((line.strip() for line in top if line.strip()), "")
    raise ValueError(
        f"{source}: none of the first {_TITLE_LINES} lines is a header with {EXPECTED}; "
        f"the file starts with {first[:80]!r}"
    )


def _trim_unquoted(cells: list[str], raw: str) -> list[str]:
    """`csv` does not say which cells were quoted, so follow them through the row's `raw` text."""
    trimmed, at = [], 0
    for cell in cells:
        while raw.startswith(" ", at):
            at += 1
        quoted = raw.startswith('"', at)
        trimmed.append(cell if quoted else cell.strip())
        at += len(cell) + (cell.count('"') + 2 if quoted else 0) + 1
    return trimmed


def _table(source: str, stream: IO[str]) -> Records:
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = _lines(source, stream)
    top = list(islice(lines, _TITLE_LINES))
    skipped, delimiter = _find_header(source, top)
    lines, raw_lines = tee(chain(top[skipped:], lines))
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    while True:
        done = rows.line_num
        place = f"{source}, line {skipped + done + 1}"
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_large(place) from None
            raise ValueError(
                f"{place}: broken quoting ({error}); "
                "put the cell in double quotes and double the quotes inside it"
            ) from None
        cells = _trim_unquoted(cells, "".join(islice(raw_lines, rows.line_num - done)))
        names = [field_name(cell) for cell in cells]
        if not header:
            header = names
            while not header[-1]:
                header.pop()
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise ValueError(f"{place}: two columns are named {repeated[0]!r}; rename one")
        elif any(names) and names[: len(header)] != header:  # Joined files repeat their header.
            if len(cells) < len(header) or any(names[len(header) :]):
                raise ValueError(
                    f"{place}: {len(cells)} cells under a header of {len(header)}; "
                    f"a cell that holds {delimiter!r} or a line break needs double quotes"
                )
            yield place, dict(zip(header, cells, strict=False))


def _parquet(source: str) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(64) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                place = f"{source}, row {number}"
                if _characters(row) > MAX_RECORD_CHARS:
                    raise _too_large(place)
                yield place, row
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{source} is not a readable Parquet file: {error}") from error


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


_TEXT_READERS = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".txt": _plain,
}
