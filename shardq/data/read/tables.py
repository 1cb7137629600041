"""Records in CSV and TSV files, as programs write them and as people type them."""

from __future__ import annotations

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import IO

from shardq.data.read import files
from shardq.data.read.files import Records
from shardq.data.records.shapes import COLUMNS_HINT, EXPECTED, Columns, find_known_fields
from shardq.data.records.values import field_name
from shardq.data.remarks import Remarks

_TITLE_LINES = 50
_NO_DELIMITER = "\x1f"  # With one column nothing is delimited, and commas may be left bare.
# A doubled quote, a line of code indented with a tab, or a quote with no word beside it.
_SIGNS_OF_QUOTING = re.compile(r'""|\n\t|(^|\s)"(\s|$)')


def read(name: str, stream: IO[str], tabs: bool, columns: Columns, remarks: Remarks) -> Records:
    csv.field_size_limit(files.MAX_RECORD_CHARS)
    lines = files.bounded_lines(name, stream)
    top = list(islice(lines, _TITLE_LINES))
    if not any(map(str.strip, top)) and len(top) < _TITLE_LINES:
        return
    index, delimiter = _find_header(name, top, "\t,;|" if tabs else ",;\t|", columns)
    for number, line in enumerate(top[:index], 1):
        if line.strip(",;|\t\n "):
            remarks.add("line", "above a table's header, skipped", f"{name}, line {number}")

    header = _names(top[index], delimiter)
    width = len(header)
    while not header[-1]:
        header.pop()
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise ValueError(
            f"{name}, line {index + 1}: two columns are named {repeated[0]!r}; rename one"
        )
    body = _Body(name, deque(top[index + 1 :]), lines, index + 2, delimiter, width, remarks)
    body.known_quoted = '"' in top[index]
    for place, cells in body:
        names = [field_name(cell[:100]) for cell in cells]
        if names[: len(header)] == header:  # As in files that were joined.
            remarks.add("line", "like the table's header, skipped", place)
        elif any(map(str.strip, cells)):
            if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
                raise ValueError(
                    f"{place}: {len(cells)} cells under a header of {len(header)}; "
                    f"a cell that holds {delimiter!r} or a line break needs double quotes"
                )
            yield place, dict(zip(header, cells, strict=False))


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _names(line: str, delimiter: str) -> list[str]:
    return [field_name(cell) for cell in _cells(line, delimiter)]


def _find_header(name: str, top: list[str], delimiters: str, columns: Columns) -> tuple[int, str]:
    """The index of the line that names the columns, and the delimiter that it uses."""
    candidates = []
    for index, line in enumerate(top):
        for delimiter in delimiters:
            if shape := find_known_fields(names := _names(line, delimiter), columns):
                if not _is_data(top, index, delimiters, one_word=len(shape) == 1):
                    candidates.append((index, delimiter if len(names) > 1 else _NO_DELIMITER))
                break
    if not candidates:
        found = _unknown_columns(top, delimiters)
        raise ValueError(
            f"{name}: none of the first {_TITLE_LINES} lines is a header with {EXPECTED}; "
            f"found the columns {found:.200}; {COLUMNS_HINT}"
        )
    index, delimiter = candidates[0]
    if sum(map(bool, _names(top[index], delimiter))) == 1:  # A lone "Text" may be a title.
        return next((c for c in candidates if _heads_table(top, *c, columns)), candidates[0])
    return index, delimiter


def _unknown_columns(top: list[str], delimiters: str) -> str:
    """The first line that is as wide as the table."""
    first = [line for line in top if line.strip()] or [""]
    delimiter = max(delimiters, key=lambda d: sum(len(_cells(line, d)) > 1 for line in first))
    split = [_cells(line, delimiter) for line in first]
    widths = [len(cells) for cells in split]
    usual = max(widths, key=widths.count)
    return ", ".join(cell.strip() for cell in split[widths.index(usual)])


def _is_data(top: list[str], index: int, delimiters: str, one_word: bool) -> bool:
    """Whether the known words in a line are only cells, below a header with unknown names."""
    for delimiter in delimiters:
        *lines_above, cells = (
            next(csv.reader([s], delimiter=delimiter), []) for s in top[: index + 1]
        )
        for above in lines_above:
            # Only the first column may be unnamed, as pandas' index is.
            if len(above) == len(cells) > 1 and all(map(str.strip, above[1:])):
                # A title with a comma in it has a space after that, or a date.
                is_title = _has_values(above) or _is_padded(above) > _is_padded(cells)
                if _has_values(cells) or (one_word and not is_title):
                    return True
    text = "".join(top[:index])
    in_quotes = text.count('"') % 2 and re.search(r'(^|[,;\t|])"[^"]*\Z', text, re.MULTILINE)
    return one_word and bool(in_quotes)


def _has_values(cells: list[str]) -> bool:
    return any(cell.strip()[:1].isdigit() or len(cell.split()) > 4 for cell in cells)


def _is_padded(cells: list[str]) -> bool:
    return any(cell.startswith(" ") for cell in cells)


def _heads_table(top: list[str], index: int, delimiter: str, columns: Columns) -> bool:
    """Whether a line is a header of several columns, rather than a sample that reads like one."""
    names = _names(top[index], delimiter)
    if sum(map(bool, names)) < 2 or "".join(top[:index]).count('"') % 2:  # Inside a quoted cell.
        return False
    below = csv.reader(top[index + 1 :], delimiter=delimiter, skipinitialspace=True)
    as_wide = len(next(filter(None, below), [])) == len(names)
    return as_wide or find_known_fields(names, columns) != ("text",)


class _Body:
    """The cells of each record below the header."""

    def __init__(
        self,
        name: str,
        ahead: deque[str],
        lines: Iterator[str],
        number: int,
        delimiter: str,
        width: int,
        remarks: Remarks,
    ) -> None:
        self._name, self._ahead, self._lines, self._number = name, ahead, lines, number
        self._delimiter, self._width, self._remarks = delimiter, width, remarks
        self.known_quoted = False  # Whether the program that wrote the file quotes cells.
        edge = re.escape(delimiter)
        self._padding = re.compile(rf'(^|{edge}) +[^\s"{edge}]|[^\s"{edge}] +($|{edge})')

    def __iter__(self) -> Iterator[tuple[str, list[str]]]:
        # Programs that write tabs, or a single column, often quote nothing.
        may_be_unquoted = self._delimiter in ("\t", _NO_DELIMITER)
        while True:
            place = f"{self._name}, line {self._number}"
            taken: list[str] = []
            reader = csv.reader(
                self._take(taken), delimiter=self._delimiter, skipinitialspace=True, strict=True
            )
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise files.too_large(place) from None
                if not may_be_unquoted or not self._is_whole(taken[0]):
                    raise ValueError(
                        f"{place}: broken quoting ({error}); "
                        "put the cell in double quotes and double the quotes inside it"
                    ) from None
                cells = None
            if not taken:
                return
            if cells is None or self._swallows_records(cells, taken):
                self._ahead.extendleft(reversed(taken[1:]))
                del taken[1:]
                cells = [cell.strip() for cell in taken[0].split(self._delimiter)]
                self._remarks.add("line", "with a quote that opens no cell, read as text", place)
            self.known_quoted |= len(taken) > 1
            self._number += len(taken)
            yield place, self._trimmed(cells, "".join(taken), place)

    def _take(self, taken: list[str]) -> Iterator[str]:
        while line := self._ahead.popleft() if self._ahead else next(self._lines, ""):
            taken.append(line)
            yield line

    def _is_whole(self, line: str) -> bool:
        return line.count(self._delimiter) + 1 == self._width

    def _swallows_records(self, cells: list[str], taken: list[str]) -> bool:
        """Whether quotes joined lines, or cells, that are whole records without them."""
        as_expected = len(taken) == 1 and len(cells) == self._width
        if as_expected or self.known_quoted or self._delimiter != "\t":
            return False
        whole = all(self._is_whole(line) for line in taken if line != "\n")
        return whole and not _SIGNS_OF_QUOTING.search("".join(taken))

    def _trimmed(self, cells: list[str], raw: str, place: str) -> list[str]:
        """White space around a cell is padding, unless quotes enclose it."""
        if self._padding.search(re.sub(r'"[^"]*"', '""', raw)):
            self._remarks.add("line", "with spaces around an unquoted cell, trimmed", place)
        return [
            cell if (bare := cell.strip()) == cell or _quoted(cell) in raw else bare
            for cell in cells
        ]


def _quoted(cell: str) -> str:
    return '"{}"'.format(cell.replace('"', '""'))
