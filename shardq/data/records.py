"""The record shapes people use, reduced to two: plain text and a chat."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardq.data.messages import Message, parse_messages, refuse_media
from shardq.data.remarks import UNUSED, Notes, note
from shardq.data.values import (
    as_fields,
    as_list,
    as_text,
    decoded,
    field_name,
    is_blank,
    without_nulls,
)

# In order of preference: Alpaca files often carry a rendered `text` column as well.
SHAPES = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "answer"),
    ("text",),
)
FIELDS = (
    *dict.fromkeys(name for shape in SHAPES for name in shape),
    *("input", "context", "system", "history", "tools"),
)
EXPECTED = "text, messages, conversations, prompt and completion, or instruction and output"
COLUMNS_HINT = "name your own with --columns, as in --columns prompt=NAME completion=NAME"

Columns = Mapping[str, str]  # The user's own name for each of some of FIELDS.


class ArrowRecord(dict[str, Any]):
    """A record from Arrow, which gives each object the keys of all the others, as nulls."""


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # Variables for the template.


def find_shape(names: Iterable[str], columns: Columns) -> tuple[str, ...] | None:
    """The shape of a record with these fields. One that the user's `columns` point to is first."""
    present = set(_renamed(dict.fromkeys(names), columns))
    shapes = [shape for shape in SHAPES if present.issuperset(shape)]
    return max(shapes, key=lambda shape: len(columns.keys() & shape), default=None)


def _renamed(fields: dict[str, Any], columns: Columns) -> dict[str, Any]:
    if not columns:
        return fields
    mapped = {ours: fields[theirs] for ours, theirs in columns.items() if theirs in fields}
    rest = {name: value for name, value in fields.items() if name not in columns.values()}
    return {f"{n} (replaced)" if n in mapped else n: v for n, v in rest.items()} | mapped


def parse(record: Any, columns: Columns, notes: Notes) -> str | Chat | None:
    """The text or chat in `record`, or None if it has nothing to learn. Raises ValueError."""
    if not isinstance(record, dict):
        raise ValueError(f"the record must be an object with named fields, not {record!r:.60}")
    names = [field_name(key) for key in record]
    if isinstance(record, ArrowRecord):
        record = without_nulls(record)
    fields = as_fields(record, "the record")
    # A table that mixes shapes leaves the other shapes' cells empty.
    filled = {name: value for name, value in fields.items() if value not in ("", [])}
    shape = find_shape(filled, columns) or _best_filled(names, filled, columns)
    if shape is None:
        found = ", ".join(names)[:200] or "no fields"
        raise ValueError(f"expected {EXPECTED}; found {found}; {COLUMNS_HINT}")
    if absent := [name for name in columns.values() if name not in names]:
        note(notes, "without a field that --columns names", *absent)
    fields = _renamed(filled, columns)
    refuse_media(fields, "the record")

    parsed: str | Chat | None
    if shape == ("text",):
        # Beside a question whose answer is null or empty, `text` is only that question rendered.
        pairs = (pair for pair in SHAPES if len(pair) == 2 and "text" not in columns)
        if any(pair[0] in fields and columns.get(pair[1], pair[1]) in names for pair in pairs):
            return None
        text = as_text(fields.pop("text", None), "text")
        parsed = None if is_blank(text) else text
    else:
        parsed = _chat(fields, shape, notes)
    if unused := [name or "(unnamed)" for name, value in fields.items() if not is_blank(value)]:
        note(notes, UNUSED, *unused)
    return parsed


def _best_filled(
    names: list[str], filled: dict[str, Any], columns: Columns
) -> tuple[str, ...] | None:
    """The shape of a record that leaves some of its fields null or empty."""
    present, given = _renamed(dict.fromkeys(names), columns), _renamed(filled, columns)
    shapes = [shape for shape in SHAPES if all(name in present for name in shape)]
    return max(shapes, key=lambda shape: len(given.keys() & shape), default=None)


def _chat(fields: dict[str, Any], shape: tuple[str, ...], notes: Notes) -> Chat | None:
    """Takes the fields that it uses out of `fields`."""
    if len(shape) == 1:
        messages = parse_messages(fields.pop(shape[0], None), shape[0], notes)
    else:
        question = _turns(fields.pop(shape[0], None), shape[0], "user", notes)
        for message in question:
            message.learned = False
        for name in ("input", "context") if question else ():
            if not is_blank(extra := as_text(fields.pop(name, None), name)):
                question[-1].content = f"{question[-1].content}\n\n{extra}".lstrip("\n")
        answer = _turns(fields.pop(shape[1], None), shape[1], "assistant", notes)
        if not any(message.learned for message in answer):
            return None
        if all(is_blank(message.content) for message in question):
            note(notes, "with an answer to an empty question")
        opening = question[:1] if question and question[0].role == "system" else []
        history = _history(fields.pop("history", None), notes)
        messages = opening + history + question[len(opening) :] + answer
    if not any(message.learned for message in messages):
        return None
    if not is_blank(system := as_text(fields.get("system"), "system")):
        if all(message.role != "system" for message in messages):
            messages.insert(0, Message("system", system))
        if messages[0].content == system:
            del fields["system"]
    tools = as_list(fields.pop("tools" if "tools" in fields else "functions", None), "tools")
    settings = decoded(fields.pop("chat_template_kwargs", {}))
    if not isinstance(settings, dict):
        raise ValueError(f"chat_template_kwargs must be an object, not {settings!r:.60}")
    return Chat(messages, [_tool(tool) for tool in tools] or None, settings)


def _turns(value: Any, name: str, role: str, notes: Notes) -> list[Message]:
    if isinstance(value, str) and _are_messages(listed := decoded(value), role):
        note(notes, "with a list of messages spelled out in a string, read as messages", name)
        value = listed
    if isinstance(value, list):
        return parse_messages(value, name, notes)
    text = as_text(value, name)
    return [Message(role, text, role == "assistant" and not is_blank(text))]


def _are_messages(value: Any, role: str) -> bool:
    """Other JSON is text to learn, and so is an answer that writes out a whole dialogue."""
    if not isinstance(value, list) or not value or not all(isinstance(v, dict) for v in value):
        return False
    try:
        messages = parse_messages(value, "", {})
    except ValueError:
        keys = [set(map(field_name, item)) for item in value]
        # Broken messages, such as those with images, must be refused rather than learned as text.
        return all(found == {"role", "content"} for found in keys)
    return role == "user" or messages[0].role == "assistant"


def _history(value: Any, notes: Notes) -> list[Message]:
    """Alpaca's earlier exchanges, as pairs of a question and its answer, or as messages."""
    items = as_list(value, "history")
    if not any(isinstance(item, list | tuple) for item in items):
        return parse_messages(items, "history", notes)
    messages = []
    for pair in items:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ValueError(f"history must hold [question, answer] pairs, not {pair!r:.60}")
        messages += [{"role": "user", "content": pair[0]}, {"role": "gpt", "content": pair[1]}]
    return parse_messages(messages, "history", notes)


def _tool(value: Any) -> dict[str, Any]:
    tool = decoded(value)
    if not isinstance(tool, dict):
        raise ValueError(f"each of tools must be an object with a name, not {value!r:.60}")
    bare = "name" in tool and "function" not in tool
    if bare:  # As ShareGPT writes it.
        return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    return tool
