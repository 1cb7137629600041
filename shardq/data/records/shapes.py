"""The record shapes people use, reduced to two: plain text and a chat."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardq.data.records.messages import Message, parse_messages, refuse_media
from shardq.data.records.values import (
    as_fields,
    as_list,
    as_text,
    decoded,
    field_name,
    is_blank,
    without_nulls,
)
from shardq.data.remarks import UNUSED, Notes, note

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
PAIR = ("chosen", "rejected")
# Where a prompt alone may be, in order of preference. TRL reads the first.
PROMPTS = ("prompt", "messages", "conversations", "instruction", "question", "text")
FIELDS = (
    *dict.fromkeys(name for shape in (*SHAPES, PAIR) for name in shape),
    *("input", "context", "system", "history", "tools", "label"),
)
EXPECTED = "text, messages, conversations, prompt and completion, or instruction and output"
COLUMNS_HINT = "name your own with --columns, as in --columns prompt=NAME completion=NAME"
_LABELS = ("label", "kto_tag")
DISLIKED = "skipped: the label is false"
_FALSE = ("false", "no", "0", "0.0")
SPELLED_OUT = "with a list of messages spelled out in a string, read as messages"

Columns = Mapping[str, str]  # The user's own name for each of some of FIELDS.


class PromptColumns(dict[str, str]):
    """`Columns` of data in which a prompt alone is a whole record."""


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


def has_pair(names: Iterable[str], columns: Columns) -> bool:
    return _renamed(dict.fromkeys(names), columns).keys() >= set(PAIR)


def find_known_fields(names: Iterable[str], columns: Columns) -> tuple[str, ...] | None:
    """What shows that `names` are those of a record."""
    names = list(names)
    found = find_shape(names, columns) or (PAIR if has_pair(names, columns) else None)
    if found is None and isinstance(columns, PromptColumns):
        present = _renamed(dict.fromkeys(names), columns)
        return ("text",) if any(name in present for name in PROMPTS) else None
    return found


def _renamed(fields: dict[str, Any], columns: Columns) -> dict[str, Any]:
    if not columns:
        return fields
    mapped = {ours: fields[theirs] for ours, theirs in columns.items() if theirs in fields}
    rest = {name: value for name, value in fields.items() if name not in columns.values()}
    return {f"{n} (replaced)" if n in mapped else n: v for n, v in rest.items()} | mapped


def read_fields(record: Any) -> tuple[list[str], dict[str, Any]]:
    """The names of all of a record's fields, and the fields that hold something."""
    if not isinstance(record, dict):
        raise ValueError(f"the record must be an object with named fields, not {record!r:.60}")
    names = [field_name(key) for key in record]
    if isinstance(record, ArrowRecord):
        record = without_nulls(record)
    fields = as_fields(record, "the record")
    # A table that mixes shapes leaves the other shapes' cells empty.
    return names, {name: value for name, value in fields.items() if value not in ("", [])}


def rename_fields(
    filled: dict[str, Any], names: list[str], columns: Columns, notes: Notes
) -> dict[str, Any]:
    if absent := [name for name in columns.values() if name not in names]:
        note(notes, "without a field that --columns names", *absent)
    return _renamed(filled, columns)


def note_unused(fields: dict[str, Any], notes: Notes) -> None:
    if unused := [name or "(unnamed)" for name, value in fields.items() if not is_blank(value)]:
        note(notes, UNUSED, *unused)


def parse(
    record: Any, columns: Columns, notes: Notes, disliked: str = "refuse"
) -> str | Chat | None:
    """The text or chat in `record`, or None if it has nothing to learn. Raises ValueError."""
    names, filled = read_fields(record)
    shape = find_shape(filled, columns) or _best_filled(names, filled, columns)
    if shape is None and has_pair(names, columns):
        raise ValueError(
            "the record holds a chosen and a rejected answer; pass --dpo-beta 0.1 to learn the "
            "preference, or --columns completion=chosen to learn only the chosen answers"
        )
    if shape is None:
        found = ", ".join(names)[:200] or "no fields"
        raise ValueError(f"expected {EXPECTED}; found {found}; {COLUMNS_HINT}")
    fields = rename_fields(filled, names, columns, notes)
    if fields.keys() >= set(PAIR):
        note(notes, "with chosen and rejected answers, which only --dpo-beta learns from")
    refuse_media(fields, "the record")
    # Beside a plain text, a label is its class rather than a verdict on an answer.
    if (shape != ("text",) or "label" in columns) and _is_disliked(fields, disliked, notes):
        return None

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
    note_unused(fields, notes)
    return parsed


def _is_disliked(fields: dict[str, Any], treatment: str, notes: Notes) -> bool:
    """Whether to skip the record for its label."""
    for name in (name for name in _LABELS if name in fields):
        if field_name(fields[name]) not in _FALSE:
            if treatment == "skip":
                del fields[name]  # It has been used.
        elif treatment == "refuse":
            raise ValueError(
                f"{name} is {fields[name]!r}, which marks a disliked answer, as in KTO's data; "
                "pass --disliked skip to learn only the liked ones, or --disliked learn if the "
                "label means something else"
            )
        else:
            note(notes, DISLIKED if treatment == "skip" else "learned although the label is false")
            return treatment == "skip"
    return False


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
        asked = question(fields, shape[0], notes)
        answer = _turns(fields.pop(shape[1], None), shape[1], "assistant", notes)
        if not any(message.learned for message in answer):
            return None
        if all(is_blank(message.content) for message in asked):
            note(notes, "with an answer to an empty question")
        messages = with_history(asked, fields, notes) + answer
    return frame(messages, fields) if any(message.learned for message in messages) else None


def question(fields: dict[str, Any], name: str, notes: Notes) -> list[Message]:
    """The messages in the field `name`, with any input and context. Takes those out of `fields`."""
    asked = _turns(fields.pop(name, None), name, "user", notes)
    for message in asked:
        message.learned = False
    for other in ("input", "context") if asked else ():
        if not is_blank(extra := as_text(fields.pop(other, None), other)):
            asked[-1].content = f"{asked[-1].content}\n\n{extra}".lstrip("\n")
    return asked


def with_history(asked: list[Message], fields: dict[str, Any], notes: Notes) -> list[Message]:
    opening = asked[:1] if asked and asked[0].role == "system" else []
    return opening + _history(fields.pop("history", None), notes) + asked[len(opening) :]


def frame(messages: list[Message], fields: dict[str, Any]) -> Chat:
    """The chat, with the system message, tools and settings that it takes out of `fields`."""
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
        note(notes, SPELLED_OUT, name)
        value = listed
    if isinstance(value, list):
        return parse_messages(value, name, notes)
    text = as_text(value, name)
    return [Message(role, text, role == "assistant" and not is_blank(text))]


def holds_messages(value: Any) -> bool:
    """Whether `value` is a list of messages, or a table's cell that spells one out."""
    return _are_messages(decoded(value), "user")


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
