"""Records in JSON: one to a line, in an array, or in the objects that libraries wrap them in."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

from shardq.data.read import files
from shardq.data.read.files import Records
from shardq.data.records.shapes import FIELDS, Columns, find_known_fields
from shardq.data.records.values import field_name
from shardq.data.remarks import Remarks

_OPERATOR = 0  # json-stream's type for brackets, colons and commas.
_READ_CHARS = 1 << 14  # Left to itself, the parser reads one at a time.

_AsObject = Callable[[list[tuple[str, Any]]], dict[str, Any]]


def read(name: str, stream: IO[str], columns: Columns, remarks: Remarks) -> Records:
    previous, same_line = 0, 0
    repeated: list[str] = []

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # Without the braces between two messages, the second silently takes the first one's place.
        if len(found := dict(pairs)) < len(pairs):
            repeated.extend(key for key, item in pairs if item is not found[key])
        return found

    for line, value in _values(name, stream, as_object, {*FIELDS, *columns.values()}):
        if repeated:
            phrase = "with a key given twice, of which the last counts"
            remarks.add("record", phrase, f"{name}, line {line}", repeated)
            repeated.clear()
        for record in _unwrap(value, columns, remarks, f"{name}, line {line}"):
            previous, same_line = line, same_line + 1 if line == previous else 1
            counted = same_line > 1 or record is not value
            yield f"{name}, line {line}{f', record {same_line}' if counted else ''}", record


def _values(
    name: str, stream: IO[str], as_object: _AsObject, fields: set[str]
) -> Iterator[tuple[int, Any]]:
    """Each value with its line. People save JSON Lines and whole documents under either suffix."""
    decode = json.JSONDecoder(object_pairs_hook=as_object).decode
    for number, line in enumerate(iter(lambda: stream.readline(files.MAX_RECORD_CHARS), ""), 1):
        if text := line.strip("\ufeff \t\n"):
            try:
                value = decode(text.removesuffix(","))
            except (ValueError, RecursionError):
                yield from _streamed(name, _Lines(line, stream, number), as_object, fields)
                return
            yield number, value


class _Lines(io.TextIOBase):
    """Hands a parser one line at a time, to know which it has reached."""

    def __init__(self, first: str, rest: IO[str], number: int) -> None:
        self._first, self._rest = io.StringIO(first), rest
        self.number, self._at_start = number - 1, True
        self.pending = 0  # Characters since the parser's last token, an escape counting as one.
        self.overflowed = False  # The parser puts an error of its own in place of ours.

    def read(self, size: int | None = -1) -> str:
        size = -1 if size is None else size
        if not (text := self._first.readline(size) or self._rest.readline(size)):
            return ""
        # The parser holds a whole string, and aborts the process if memory runs out for it.
        if self.pending > 3 * files.MAX_RECORD_CHARS:  # A character may take two escapes.
            self.overflowed = True
            raise ValueError("too long")
        self.pending += max(len(text) - 5 * text.count("\\u"), len(text) // 6)
        starts_line, self._at_start = self._at_start, text.endswith("\n")
        self.number += starts_line
        # Files that were joined keep their byte order marks.
        return (text.lstrip("\ufeff") or " ") if starts_line else text


class _TooLarge(Exception):
    pass


def _streamed(
    name: str, lines: _Lines, as_object: _AsObject, fields: set[str]
) -> Iterator[tuple[int, Any]]:
    import json_stream
    from json_stream.base import StreamingJSONList, StreamingJSONObject
    from json_stream.select_tokenizer import default_tokenizer
    from json_stream.tokenizer import tokenize

    def without_commas(source: _Lines) -> Iterator[tuple[int, Any]]:
        # Where the Rust parser is missing, Python's takes its place, and has no such argument.
        chunks = {} if default_tokenizer is tokenize else {"buffering": _READ_CHARS}
        for token in default_tokenizer(source, **chunks):
            source.pending = 0
            # The parser needs none, and would refuse one that an editor leaves after a last item.
            if token != (_OPERATOR, ","):
                yield token

    size = 0  # Of the record so far, which is refused before it fills the memory.

    def grow(value: Any) -> Any:
        nonlocal size
        size += len(value) if isinstance(value, str) and value else 1
        if size > 1.25 * files.MAX_RECORD_CHARS:  # Unlike the exact limit, this counts keys.
            raise _TooLarge
        return value

    def whole(value: Any) -> Any:
        if isinstance(grow(value), StreamingJSONObject):
            return as_object([(grow(key), whole(item)) for key, item in value.items()])
        return [*map(whole, value)] if isinstance(value, StreamingJSONList) else value

    def record(value: Any) -> Any:
        nonlocal size
        size = 0
        return whole(value)

    def member(key: str, value: Any) -> Any:
        """Of an outermost object, which may be wrapped around any number of records."""
        if isinstance(value, StreamingJSONObject):  # A column or a record of pandas'.
            return as_object([(index, record(item)) for index, item in value.items()])
        if isinstance(value, StreamingJSONList) and field_name(key) not in fields:
            nested = StreamingJSONObject | StreamingJSONList
            counted = (whole, record)[key == "index"]  # pandas' has a number for each record.
            return [(record if isinstance(item, nested) else counted)(item) for item in value]
        return whole(value)

    start = None  # The line of the record that is being read.
    try:
        for document in json_stream.load_many(lines, tokenizer=without_commas):
            for value in document if isinstance(document, StreamingJSONList) else [document]:
                start, size = lines.number, 0
                if value is document and isinstance(value, StreamingJSONObject):
                    yield (
                        start,
                        as_object([(key, member(key, item)) for key, item in value.items()]),
                    )
                else:
                    yield start, whole(value)
                start = None
    except RecursionError:
        raise files.too_deep(f"{name}, line {start}") from None
    except _TooLarge:
        raise files.too_large(f"{name}, line {start}") from None
    except MemoryError:
        raise MemoryError(
            f"{name}, line {start}: the object does not fit in memory; save a record on each line"
        ) from None
    except (ValueError, OSError) as error:
        place, reason = f"{name}, line {start or lines.number}", str(error).partition("\n")[0]
        if lines.overflowed:
            raise files.too_large(place) from None
        remedy = "is the file cut short?" if "end of file" in reason else "correct or remove it"
        if "surrogate" in reason:
            remedy = "save the file as UTF-8"
        detail = f"{reason:.100}, in line {lines.number}"
        raise ValueError(f"{place}: the record is not valid JSON ({detail}); {remedy}") from None


def _unwrap(value: Any, columns: Columns, remarks: Remarks, place: str) -> list[Any]:
    """The records in `value`, which is most often one itself."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        return [value]

    def has_shape(names: Any) -> bool:
        return find_known_fields(map(field_name, names), columns) is not None

    first = next(iter(value.values()), None)
    if isinstance(first, dict) and all(isinstance(item, dict) for item in value.values()):
        if has_shape(value) and all(item.keys() == first.keys() for item in value.values()):
            return [{key: value[key][index] for key in value} for index in first]  # By columns.
        if all(map(has_shape, value.values())):  # By index.
            return list(value.values())
    if has_shape(value):
        return [value]
    if isinstance(names := value.get("columns"), list) and isinstance(value.get("data"), list):
        rows = value["data"]  # pandas' "split".
        if all(isinstance(row, list) and len(row) == len(names) for row in rows):
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
    lists = [
        key
        for key, items in value.items()
        if isinstance(items, list) and items and isinstance(items[0], dict) and has_shape(items[0])
    ]
    if len(lists) != 1 or {"role", "from"} & set(map(field_name, value[lists[0]][0])):
        return [value]
    if others := [key for key in value if key != lists[0]]:
        remarks.add("object", "around the records, with fields that are not used", place, others)
    return value[lists[0]]
