"""The ways in which people write a chat's messages, reduced to the one that templates take."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from shardq.data.records.values import as_fields, as_list, as_text, decoded, field_name, is_blank
from shardq.data.remarks import UNUSED, Notes, note

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_LOSS_FIELDS = ("weight", "loss", "train")
_ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
_LIKE_CONTENT = frozenset(("text", "message", "parts", "body"))
_SWITCHES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_MEDIA = frozenset(
    kind + ending
    for kind in ("image", "audio", "video")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths")
)


@dataclass
class Call:
    name: str
    arguments: Any  # An object, unless the data holds something that is not JSON.
    others: dict[str, Any] = field(default_factory=dict)  # Such as its id.


@dataclass
class Message:
    role: str
    content: str
    learned: bool = False
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    others: dict[str, Any] = field(default_factory=dict)  # For templates that know them.
    # A ShareGPT call as the data spells it, for templates that have no syntax for calls.
    calls_as_text: str = ""


def refuse_media(fields: dict[str, Any], what: str) -> None:
    for name in sorted(_MEDIA.intersection(fields)):
        if not is_blank(decoded(fields[name])):
            raise ValueError(
                f"{what} has the field {name!r}; images, audio and video cannot be trained on. "
                "Remove the field to train on the text alone"
            )


def parse_messages(value: Any, name: str, notes: Notes) -> list[Message]:
    messages = []
    for number, item in enumerate(as_list(value, name), 1):
        what = f"message {number} of {name}"
        messages += _parse(as_fields(item, what), what, notes)
    return messages


def _parse(fields: dict[str, Any], what: str, notes: Notes) -> list[Message]:
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if (role := ROLES.get(field_name(speaker))) is None:
        raise ValueError(f"{what} has the role {speaker!r}; use system, user, assistant or tool")
    refuse_media(fields, what)
    content = fields.pop("content" if "content" in fields else "value", None)
    message = Message(role, _content(content, role, what, notes), others=fields)
    results = []
    if role == "assistant":
        results = as_list(fields.pop("tool_responses", None), f"tool_responses of {what}")
        _read_answer(message, field_name(speaker) == "function_call", what, notes)
    if content is None and (names := sorted(_LIKE_CONTENT.intersection(fields))):
        raise ValueError(f"{what} has no content; if {names[0]!r} holds its text, rename that")
    return _with_results(message, results, what, notes) if results else [message]


def _content(value: Any, role: str, what: str, notes: Notes) -> str:
    if isinstance(value, str):
        return as_text(value, f"the content of {what}")
    if role == "tool" and isinstance(value, dict | list) and not _are_parts(value):
        value = json.dumps(value, ensure_ascii=False, default=str)
    elif isinstance(value, list):
        return "".join(_part(part, f"a part of {what}", notes) for part in value)
    return as_text(value, f"the content of {what}")


def _are_parts(value: Any) -> bool:
    kinds = ("text", "input_text", "output_text", *_MEDIA)
    return (
        bool(value)
        and isinstance(value, list)
        and all(isinstance(p, dict) and (p.get("type") in kinds or [*p] == ["text"]) for p in value)
    )


def _part(part: Any, what: str, notes: Notes) -> str:
    if isinstance(part, str) and not isinstance(decoded(part), dict):
        return as_text(part, what)
    fields = as_fields(part, what)
    refuse_media(fields, what)
    kind = str(fields.get("type", "text"))
    if "text" not in fields or any(word in kind for word in _MEDIA):
        raise ValueError(
            f"{what} is not text but {kind!r:.40}; images, audio and video cannot be trained on, "
            "reasoning belongs in reasoning_content and calls in tool_calls"
        )
    if unused := [n for n, v in fields.items() if n not in ("type", "text") and not is_blank(v)]:
        note(notes, UNUSED, *(f"{name} in a part of a message" for name in unused))
    return as_text(fields["text"], what)


def _read_answer(message: Message, is_call: bool, what: str, notes: Notes) -> None:
    """Take an assistant's reasoning, calls and weight out of its other fields."""
    fields = message.others
    for name in REASONING_FIELDS:
        if name in fields and message.reasoning in ("", fields[name]):
            reasoning = as_text(fields.pop(name), f"{name} of {what}")
            message.reasoning = "" if is_blank(reasoning) else reasoning
    calls = as_list(fields.pop("tool_calls", None), f"tool_calls of {what}")
    if not is_blank(single := fields.pop("function_call", None)):
        calls.append(single)
    if is_call and not calls:
        spelled = decoded(message.content)
        spelled = spelled if isinstance(spelled, list) else [spelled]
        if all(isinstance(call, dict) and {"name", "function"} & set(call) for call in spelled):
            calls, message.calls_as_text, message.content = spelled, message.content, ""
        else:
            note(notes, "with a function_call turn that is not a call in JSON, learned as text")
    message.calls = [_call(call, f"a tool call of {what}", notes) for call in calls]

    weights = [_weight(fields.pop(n), f"{n} of {what}") for n in _LOSS_FIELDS if n in fields]
    if any(weight not in (0, 1) for weight in weights):
        note(notes, "with a weight other than 0 or 1, taken as 1")
    message.learned = all(weights) and bool(message.calls or not is_blank(message.content))
    if all(weights) and not message.learned:
        note(notes, "with an empty answer, which has no loss")


def _weight(value: Any, name: str) -> float:
    word = field_name(value) or "1"
    try:
        return _SWITCHES[word] if word in _SWITCHES else float(word)
    except ValueError:
        raise ValueError(f"{name} is {value!r:.40}; use 0 or 1, or false or true") from None


def _call(value: Any, what: str, notes: Notes) -> Call:
    fields = as_fields(value, what)
    fields.update(as_fields(fields.pop("function", {}), what))
    name = as_text(fields.pop("name", None), f"the name in {what}")
    if is_blank(name):
        raise ValueError(f"{what} has no name; write it as {{'name': ..., 'arguments': ...}}")
    arguments = next((fields.pop(key) for key in _ARGUMENT_FIELDS if key in fields), None)
    arguments = {} if is_blank(arguments) else decoded(arguments)
    if not isinstance(arguments, dict):
        note(notes, "with tool arguments that are not a JSON object, passed on as they are")
    return Call(name, arguments, fields)


def _with_results(message: Message, results: list[Any], what: str, notes: Notes) -> list[Message]:
    """Gemma's own format keeps a call, its results and the answer in one message."""
    replies = []
    for result in results:
        fields = as_fields(result, f"a tool response of {what}")
        content = _content(fields.pop("response", None), "tool", what, notes)
        replies.append(Message("tool", content, others=fields))
    if not message.calls:
        return [*replies, message] if message.reasoning or message.content.strip() else replies
    if not is_blank(message.content):
        replies.append(Message("assistant", message.content, message.learned))
    message.content = ""
    return [message, *replies]
