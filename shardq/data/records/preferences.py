"""Records with a chosen and a rejected answer, reduced to two texts or two chats."""

from __future__ import annotations

from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from shardq.data.records import shapes
from shardq.data.records.messages import Message, parse_messages, refuse_media
from shardq.data.records.shapes import PAIR, Chat, Columns
from shardq.data.records.values import as_text, decoded, is_blank
from shardq.data.remarks import Notes, note

# In order of preference: files with a `question` often carry a rendered `prompt` as well.
_QUESTIONS = ("instruction", "question", "prompt", "input")
_CHATS = ("messages", "conversations")
_NO_PROMPT = "with a pair of answers to no prompt"
_NO_ANSWER = "skipped: chosen or rejected holds no answer"
SAME = "skipped: chosen and rejected are the same"


@dataclass
class TextPair:
    """Two ways for a text to go on."""

    prompt: str
    endings: tuple[str, str]


Pair = TextPair | tuple[Chat, Chat]


def parse(record: Any, columns: Columns, notes: Notes) -> Pair | None:
    """The chosen side comes first. None, with a note, if there is nothing to prefer."""
    names, filled = shapes.read_fields(record)
    if not shapes.has_pair(names, columns):
        found = ", ".join(names)[:200] or "no fields"
        remedy = "leave out --dpo-beta, or " * bool(shapes.find_shape(names, columns))
        raise ValueError(
            f"--dpo-beta needs chosen and rejected in each record; found {found}; {remedy}"
            "name your own with --columns chosen=NAME rejected=NAME"
        )
    fields = shapes.rename_fields(filled, names, columns, notes)
    refuse_media(fields, "the record")
    sides = [_side(fields.pop(name, None), name, notes) for name in PAIR]
    if any(map(is_blank, sides)):
        note(notes, _NO_ANSWER)
        return None
    given = [name for name in (*_QUESTIONS, *_CHATS) if name in fields]
    source = max(given, key=columns.__contains__, default=None)
    pair: Pair | None
    if all(isinstance(side, str) for side in sides) and (
        source is None or (source == "prompt" and not _is_chat(fields[source]))
    ):
        pair = _texts(as_text(fields.pop("prompt", None), "prompt"), sides, notes)
    else:
        pair = _chats(fields, source, sides, notes)
    if pair is not None:
        shapes.note_unused(fields, notes)
    return pair


def _side(value: Any, name: str, notes: Notes) -> Any:
    """Messages or text. A single message may stand alone, as in ShareGPT."""
    found = decoded(value)
    listed = [found] if isinstance(found, dict) else found
    if isinstance(value, dict | list) or shapes.holds_messages(listed):
        if isinstance(value, str):
            note(notes, shapes.SPELLED_OUT, name)
        return parse_messages(listed, name, notes)
    return as_text(value, name)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) or shapes.holds_messages(value)


def _texts(prompt: str, sides: list[str], notes: Notes) -> TextPair | None:
    if sides[0] == sides[1]:
        note(notes, SAME)
        return None
    if prompt:
        note(
            notes,
            "with a prompt in plain text, continued with no chat template "
            "(--columns question=prompt makes it a chat)",
        )
    else:
        prompt = commonprefix(sides).removesuffix(" ")  # noqa: RUF071 (these are no paths)
        sides = [side[len(prompt) :] for side in sides]
        if is_blank(prompt):
            note(notes, _NO_PROMPT)
    return TextPair(prompt, (sides[0], sides[1]))


def _chats(
    fields: dict[str, Any], source: str | None, sides: list[Any], notes: Notes
) -> tuple[Chat, Chat] | None:
    chosen, rejected = (
        [Message("assistant", side, True)] if isinstance(side, str) else side for side in sides
    )
    if chosen == rejected:
        note(notes, SAME)
        return None
    if source and "assistant" in (chosen[0].role, rejected[0].role):
        prompt = _prompt(fields, source, notes)
        # One side may be a whole chat beside a bare answer.
        chosen, rejected = (_after(prompt, side) for side in (chosen, rejected))
    else:
        prompt = _implicit_prompt(fields, source, chosen, rejected)
        common = _common_length(chosen, rejected)
        prompt, chosen, rejected = prompt + chosen[:common], chosen[common:], rejected[common:]
    if not all(any(message.learned for message in side) for side in (chosen, rejected)):
        note(notes, _NO_ANSWER)
        return None
    if chosen[0].role in ("system", "user") or rejected[0].role in ("system", "user"):
        note(notes, "whose chosen and rejected chats differ before the answer")
    elif all(is_blank(message.content) for message in prompt):
        note(notes, _NO_PROMPT)
    prompt = [replace(message, learned=False) for message in prompt]
    first, second = (shapes.frame(prompt + side, dict(fields)) for side in (chosen, rejected))
    shapes.frame(prompt + chosen, fields)  # Takes out the fields that both have used.
    return first, second


def _prompt(fields: dict[str, Any], source: str, notes: Notes) -> list[Message]:
    if source in _CHATS:
        return parse_messages(fields.pop(source), source, notes)
    return shapes.with_history(shapes.question(fields, source, notes), fields, notes)


def _implicit_prompt(
    fields: dict[str, Any], source: str | None, chosen: list[Message], rejected: list[Message]
) -> list[Message]:
    """What comes before two chats that open with no answer. Mostly they repeat the prompt."""
    if source is None or not _is_chat(fields[source]):
        if source and any(message.content == fields[source] for message in chosen):
            del fields[source]
        return []
    prompt = parse_messages(fields[source], source, {})
    if any(_common_length(prompt, side) for side in (chosen, rejected)):
        if _common_length(prompt, chosen) == len(prompt):
            del fields[source]
        return []
    del fields[source]
    return prompt


def _after(prompt: list[Message], side: list[Message]) -> list[Message]:
    return side[len(prompt) :] if _common_length(prompt, side) == len(prompt) else side


def _common_length(first: list[Message], second: list[Message]) -> int:
    same = [
        replace(a, learned=False) == replace(b, learned=False)
        for a, b in zip(first, second, strict=False)
    ]
    return [*same, False].index(False)
