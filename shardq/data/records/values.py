"""A record's values as text, lists and objects, whichever way their container spelled them."""

from __future__ import annotations

import ast
import json
import re
import warnings
from datetime import date, time
from decimal import Decimal
from typing import Any

_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|(?<=\})\s+(?=\{)""")


def field_name(key: Any) -> str:
    return str(key).strip("\ufeff").strip().lower()


def is_missing(value: Any) -> bool:
    """Whether `value` is null, or the NaN that pandas writes for null."""
    return value is None or (isinstance(value, float) and value != value)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return is_missing(value) or (isinstance(value, list | dict) and not value)


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            near = value[max(error.start - 20, 0) : error.start + 20]
            raise ValueError(
                f"{name} is not valid UTF-8 near {near!a}; save the file as UTF-8"
            ) from None
        return value
    if is_missing(value):
        return ""
    if isinstance(value, int | float):
        try:
            return json.dumps(value)
        except ValueError:
            raise ValueError(f"{name} is a number with too many digits; put it in quotes") from None
    if isinstance(value, date | time | Decimal):
        return str(value)
    raise ValueError(f"{name} must be text, not {value!r:.60}")


def as_fields(value: Any, name: str) -> dict[str, Any]:
    """The fields that hold something, by their names in lower case."""
    if isinstance(value, str):
        value = decoded(value)
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be an object with named fields, not {value!r:.60}")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if not is_missing(item) and fields.setdefault(field_name(key), item) is not item:
            raise ValueError(f"{name} has two fields named {field_name(key)!r}; remove one")
    return fields


def as_list(value: Any, name: str) -> list[Any]:
    if is_blank(value):
        return []
    found = decoded(value)
    if isinstance(found, list | tuple):
        return list(found)
    raise ValueError(f"{name} must be a list, or a list in valid JSON, not {value!r:.60}")


def decoded(value: Any) -> Any:
    """The list or object that a table's cell spells out, or else `value` itself."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for decode in (json.loads, _python_literal):
        try:
            return decode(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue  # Python's parser reports deep nesting as a MemoryError.
    return value


def _python_literal(text: str) -> Any:
    """What pandas writes for a list: its repr. That of an array has no commas between items."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About stray backslashes, in what may be plain text.
        return ast.literal_eval(_STRING_OR_GAP.sub(lambda m: m[1] or ",", text.strip()))


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
