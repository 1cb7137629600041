"""The record shapes people use, reduced to two: plain text and a chat."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# In order of preference: Alpaca files often carry a rendered `text` column as well.
_SHAPES = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "answer"),
    ("text",),
)
EXPECTED = "text, messages, conversations, prompt and completion, or instruction and output"

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}


@dataclass
class Chat:
    messages: list[dict[str, Any]]
    answers: list[int]  # Indices of the messages to learn.
    tools: list[Any] | None = None


def field_name(key: str) -> str:
    return key.strip("\ufeff").strip().lower()


def find_shape(names: Iterable[str]) -> tuple[str, ...] | None:
    present = set(names)
    return next((shape for shape in _SHAPES if present.issuperset(shape)), None)


def parse(record: Any) -> str | Chat | None:
    """The text or chat in `record`, or None if it has nothing to learn. Raises ValueError."""
    fields = _fields(record, "the record")
    # A table that mixes shapes leaves the other shapes' cells empty.
    shape = find_shape(name for name, value in fields.items() if value != "") or find_shape(fields)
    if shape is None:
        found = ", ".join(
            key if value is not None else f"{key} (null)" for key, value in record.items()
        )
        raise ValueError(f"expected {EXPECTED}; found {found[:200] or 'no fields'}")
    if shape == ("text",):
        # Beside a question whose answer is null or empty, `text` is only that question rendered.
        names = set(map(field_name, record))
        if any(len(pair) == 2 and fields.get(pair[0]) and pair[1] in names for pair in _SHAPES):
            return None
        text = _text(fields["text"], "text")
        return text if text.strip() else None

    if len(shape) == 1:
        context, reply = [], _messages(fields[shape[0]], shape[0])
    else:
        context = _turns(fields[shape[0]], shape[0], "user")
        reply = _turns(fields[shape[1]], shape[1], "assistant")
        extra = _text(fields.get("input") or fields.get("context") or "", "input")
        if context and extra.strip():
            context[-1]["content"] = f"{context[-1]['content']}\n\n{extra}".lstrip("\n")
    system = _text(fields.get("system", ""), "system")
    if system.strip() and all(message["role"] != "system" for message in context + reply):
        context.insert(0, {"role": "system", "content": system})
    answers = [
        index
        for index, message in enumerate(reply, len(context))
        if message["role"] == "assistant"
        and message.get("weight") != 0
        and (message["content"].strip() or message.get("tool_calls"))
    ]
    tools = _list(fields["tools"], "tools") if fields.get("tools") else None
    return Chat(context + reply, answers, tools) if answers else None


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be an object with named fields, not {value!r:.60}")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is not None and fields.setdefault(field_name(key), item) is not item:
            raise ValueError(f"{what} has two fields named {field_name(key)!r}; remove one")
    return fields


def _text(value: Any, name: str) -> str:
    if isinstance(value, int | float) and value == value:
        return json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, not {value!r:.60}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        near = value[max(error.start - 20, 0) : error.start + 20]
        raise ValueError(
            f"{name} is not valid UTF-8 near {near!a}; save the file as UTF-8"
        ) from None
    return value


def _list(value: Any, name: str) -> list[Any]:
    if isinstance(value, str):  # Tables hold lists as JSON.
        try:
            value = json.loads(value or "[]")
        except json.JSONDecodeError as error:
            raise ValueError(f"{name} must be a list, or a list in JSON ({error.msg})") from None
    if not isinstance(value, list):
        raise ValueError(f"{name} must be a list, not {value!r:.60}")
    return value


def _turns(value: Any, name: str, role: str) -> list[dict[str, Any]]:
    if isinstance(value, list):
        return _messages(value, name)
    return [{"role": role, "content": _text(value, name)}]


def _messages(value: Any, name: str) -> list[dict[str, Any]]:
    messages = []
    for number, item in enumerate(_list(value, name), 1):
        what = f"message {number} of {name}"
        fields = _fields(item, what)
        role = fields.pop("role", None) or fields.pop("from", None)
        if field_name(str(role)) not in _ROLES:
            raise ValueError(f"{what} has the role {role!r}; use system, user, assistant or tool")
        content = fields.pop("content", fields.pop("value", "" if "tool_calls" in fields else None))
        if isinstance(content, list):
            parts = [_fields(part, f"a part of {what}") for part in content]
            if any("text" not in part for part in parts):
                raise ValueError(f"{what} has a part that is not text; only text can be trained on")
            content = "".join(_text(part["text"], what) for part in parts)
        content = _text(content, f"the content of {what}")
        messages.append({**fields, "role": _ROLES[field_name(role)], "content": content})
    return messages
