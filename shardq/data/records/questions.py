"""Records as prompts for the model to answer, and as the arguments of a reward function."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from shardq.data.records import shapes
from shardq.data.records.messages import parse_messages, refuse_media
from shardq.data.records.shapes import PROMPTS, Chat, Columns
from shardq.data.records.values import as_text, decoded, field_name, is_blank, is_missing
from shardq.data.remarks import Notes, note

_CHATS = ("messages", "conversations")
_PLAIN = (
    "with a prompt in plain text, continued with no chat template "
    "(--columns question=NAME makes it a chat)"
)


@dataclass
class Question:
    asked: str | Chat  # A text to continue, or a chat that waits for an answer.
    fields: dict[str, Any]  # `prompt` as TRL would pass it, and the record's other columns.

    def stored(self) -> bytes:
        """The columns in any order are the same record, but their values keep their own."""
        return json.dumps(dict(sorted(self.fields.items())), default=str).encode()


def parse(record: Any, columns: Columns, notes: Notes) -> Question | None:
    """None if the prompt is empty."""
    names, filled = shapes.read_fields(record)
    fields = shapes.rename_fields(filled, names, columns, notes)
    present = [name for name in PROMPTS if name in fields]
    if (name := max(present, key=columns.__contains__, default=None)) is None:
        if any(columns.get(known, known) in names for known in PROMPTS):
            return None
        raise ValueError(
            f"expected a prompt, question or messages; found {', '.join(names)[:200] or 'none'}; "
            "name your own with --columns question=NAME"
        )
    refuse_media(fields, "the record")
    given, others = fields[name], _columns(record, columns)
    if name in ("prompt", "text") and not (isinstance(given, list) or shapes.holds_messages(given)):
        if is_blank(text := as_text(given, name)):
            return None
        note(notes, _PLAIN)
        for unused in filter(fields.__contains__, ("system", "input", "context", "history")):
            note(notes, f"with {unused}, which a prompt in plain text leaves out")
        return Question(text, others | {"prompt": text})
    if name in _CHATS:
        asked = parse_messages(given, name, notes)
    else:
        asked = shapes.with_history(shapes.question(fields, name, notes), fields, notes)
    while asked and asked[-1].role == "assistant":
        note(notes, "with a last answer, which is left out of the prompt")
        asked.pop()
    if all(is_blank(message.content) for message in asked):
        return None
    chat = shapes.frame(asked, fields)
    shown = [{"role": m.role, "content": m.content, **m.others} for m in chat.messages]
    return Question(chat, others | {"prompt": shown})


def _columns(record: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Each under its own name, that name in lower case, and the one that --columns gives it."""
    values = {str(key): None if is_missing(value) else value for key, value in record.items()}
    lower = {field_name(key): value for key, value in values.items()}
    return values | lower | {ours: lower.get(theirs) for ours, theirs in columns.items()}


def has_answer(record: Any, columns: Columns) -> bool:
    """Whether supervised training would find a text or an answer in `record`."""
    names, filled = shapes.read_fields(record)
    shape = shapes.find_shape(filled, columns)
    if shape is None or shape[0] not in _CHATS:
        return shape is not None and (
            shape != ("text",) or not set(PROMPTS[:-1]) & {*names, *columns}
        )
    chat = shapes.rename_fields(filled, names, columns, {})[shape[0]]
    messages = parse_messages(decoded(chat), shape[0], {})
    return bool(messages) and messages[-1].role == "assistant"
