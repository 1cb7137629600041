"""Finding the answers in a rendered chat: from the generation prompt through the turn's stop.

The chat is rendered twice, whatever its length: as it is, and with marks in each message's text.
The marks show where each message went, and what the template left out. Between them lies only
the template's own text and the arguments of calls, where `Turns` knows what to look for.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardq.data.records.messages import Call, Message
from shardq.data.records.shapes import Chat
from shardq.data.records.values import is_blank
from shardq.data.remarks import Notes, note
from shardq.data.tokenize.template import MARK, Template, mark
from shardq.data.tokenize.turns import TAG, Turns

# Templates trim texts and look for tags at their ends, so marks go inside both.
_LEADING = re.compile(rf"(?:\s|{TAG})*")
_TRAILING = re.compile(r"(?:\s|>[^<>\s]{1,40}<|\][A-Z_]{1,40}/?\[)*")  # For reversed text.
_EDGE = 400  # How far from a text's end to look for them.


class Span(NamedTuple):
    start: int
    end: int
    stops: bool  # Whether it ends with the text that stops its turn.


class _Slot(NamedTuple):
    """What a mark stands for."""

    message: int
    part: str  # "text", "reasoning" or "tool call"
    opens: str = ""  # The text up to the next mark, if this is the first of a pair.
    tags: str = ""  # What the message's text has after the second of a pair.


@dataclass
class _Stretch:
    """Marks of one message that follow each other in the rendering."""

    message: Message
    first: int
    last: int
    ends_in_call: bool


@dataclass
class _Marker:
    slots: list[_Slot] = field(default_factory=list)

    def message(self, index: int, message: Message) -> Message:
        content, reasoning, calls = message.content, message.reasoning, message.calls
        if reasoning:
            reasoning = self._text(reasoning, index, "reasoning")
        # Beside a call, templates test whether any text is left once the reasoning is cut off.
        if not calls or _LEADING.match(content).end() < len(content):  # type: ignore[union-attr]
            content = self._text(content, index, "text")
        calls = [Call(self._name(c.name, index), c.arguments, c.others) for c in calls]
        return Message(message.role, content, message.learned, reasoning, calls, message.others)

    def _name(self, name: str, index: int) -> str:
        return name + self._add(_Slot(index, "tool call"))

    def _text(self, text: str, index: int, part: str) -> str:
        start = _LEADING.match(text).end()  # type: ignore[union-attr]
        end = len(text) - _TRAILING.match(text[: -_EDGE - 1 : -1]).end()  # type: ignore[union-attr]
        if start >= end or text[end - 1].isspace():
            end = len(text.rstrip())
            start = min(len(text) - len(text.lstrip()), end)
        body = text[start:end]
        opening = self._add(_Slot(index, part, opens=body))
        closing = self._add(_Slot(index, part, tags=text[end:].rstrip()))
        return f"{text[:start]}{opening}{body}{closing}{text[end:]}"

    def _add(self, slot: _Slot) -> str:
        self.slots.append(slot)
        return mark(len(self.slots) - 1)


def locate(chat: Chat, template: Template, turns: Turns, notes: Notes) -> tuple[str, list[Span]]:
    """The rendered chat, and the parts of it that the model must learn to write."""
    if any(message.calls for message in chat.messages) and not template.knows_calls:
        chat = replace(chat, messages=[_without_calls(m, notes) for m in chat.messages])
    text = template.render(chat.messages, chat.tools)
    slots, places = _place_marks(chat, template, text)
    _note_losses(chat, text, slots, places, notes)
    if _loses_arguments(chat, template, text):
        note(notes, "with parts that the chat template leaves out", "tool arguments")
    stretches = _stretches(chat, text, slots, places)
    if not any(stretch.message.learned for stretch in stretches):
        number = next(n for n, message in enumerate(chat.messages, 1) if message.learned)
        raise ValueError(
            f"the model's chat template leaves out message {number}; "
            "choose another with --chat-template"
        )
    return _spans(text, stretches, turns, notes)


def _without_calls(message: Message, notes: Notes) -> Message:
    if message.calls_as_text:
        note(notes, "with a function_call turn, learned as text: the template knows no tools")
        return replace(message, content=message.calls_as_text, calls=[])
    if message.learned and message.calls and not message.content.strip():
        raise ValueError(
            f"the model's chat template prints nothing for the call of {message.calls[0].name!r}; "
            "a tool call needs a template that knows tools (--chat-template)"
        )
    return message


def _place_marks(chat: Chat, template: Template, text: str) -> tuple[list[_Slot], dict[int, int]]:
    """The slots, and the place in `text` of each that was printed, in the order of printing."""
    messages = chat.messages

    def is_needed(index: int) -> bool:
        message, near = messages[index], messages[max(index - 1, 0) : index + 2]
        has_text = message.role != "system" and not is_blank(message.content)
        return has_text or bool(message.calls) or any(other.learned for other in near)

    # A mark can change what a template does, as in a text that it would have found empty. If one
    # does, make do with those that answers cannot be found without.
    for everywhere in (True, False):
        marker = _Marker()
        marked = [
            marker.message(index, message) if everywhere or is_needed(index) else message
            for index, message in enumerate(messages)
        ]
        parts = MARK.split(template.render(marked, chat.tools))
        if "".join(parts[::2]) == text:
            places: dict[int, int] = {}
            at = 0
            for before, number in zip(parts[::2], parts[1::2], strict=False):
                at += len(before)
                places.setdefault(int(number), at)  # A call's name may head its result too.
            return marker.slots, places
    raise ValueError(
        "the model's chat template rewrites this chat so that its answers cannot be found; "
        "remove the record, or choose another template with --chat-template"
    )


def _note_losses(
    chat: Chat, text: str, slots: list[_Slot], places: dict[int, int], notes: Notes
) -> None:
    for number, slot in enumerate(slots):
        lost = number not in places and bool(slot.opens or slot.part == "tool call")
        if slot.opens and not lost and not text.startswith(slot.opens, places[number]):
            printed = text[places[number] : places.get(number + 1, 0)]
            lost = _letters(printed) < _letters(slot.opens)
        if lost:
            role = chat.messages[slot.message].role
            name = f"{role} text" if slot.part == "text" else slot.part
            note(notes, "with parts that the chat template leaves out", name)


def _loses_arguments(chat: Chat, template: Template, text: str) -> bool:
    """Whether arguments that are not an object were printed as if there were none."""
    if all(isinstance(call.arguments, dict) for m in chat.messages for call in m.calls):
        return False

    def emptied(call: Call) -> Call:
        return call if isinstance(call.arguments, dict) else replace(call, arguments={})

    messages = [replace(m, calls=[*map(emptied, m.calls)]) for m in chat.messages]
    return template.render(messages, chat.tools) == text


def _letters(text: str) -> int:
    return len("".join(text.split()))


def _stretches(chat: Chat, text: str, slots: list[_Slot], places: dict[int, int]) -> list[_Stretch]:
    stretches: list[_Stretch] = []
    for number, at in places.items():
        slot = slots[number]
        message, is_call = chat.messages[slot.message], slot.part == "tool call"
        last = at + len(slot.tags) if text.startswith(slot.tags, at) else at
        if stretches and stretches[-1].message is message:
            stretches[-1].last, stretches[-1].ends_in_call = last, is_call
        else:
            stretches.append(_Stretch(message, at, last, is_call))
    return stretches


def _spans(
    text: str, stretches: list[_Stretch], turns: Turns, notes: Notes
) -> tuple[str, list[Span]]:
    spans = []
    role, done = "assistant", 0  # The message before, and where it ends.
    for index, stretch in enumerate(stretches):
        following = stretches[index + 1] if index + 1 < len(stretches) else None
        before, role = role, stretch.message.role
        if role != "assistant":
            done = stretch.last
            continue
        start = _after_prompt(text, turns, before, done, stretch.first)
        if start is None:
            start = _start_unprompted(text, stretch, done) if index else stretch.first
            if before != "assistant" and stretch.message.learned:
                note(notes, "with an answer that the chat template prints with no heading")
        endings = turns.call_stops if stretch.ends_in_call else turns.text_endings
        if following is None and endings.implied:
            text += endings.last
        done, stop = _end(text, stretch, following, turns)
        if stretch.message.learned:
            goes_on = following is not None and following.message.role == "assistant"
            if stop is None and endings.earlier and not goes_on:
                note(notes, "with an answer that the chat template prints with no stop")
            if stop == turns.text_endings.earlier and not turns.earlier_ending_stops:
                spans.append(Span(start, done - len(stop), False))
            else:
                spans.append(Span(start, done, stop is not None))
    return text, spans


def _after_prompt(text: str, turns: Turns, role: str, start: int, end: int) -> int | None:
    """Where the generation prompt ends, or as much of it as the template printed."""
    prompts = turns.prompts(role)
    for prompt in prompts:
        if prompt and (at := text.find(prompt, start, end)) >= 0:
            return at + len(prompt)
    # The prompt may open a block of reasoning that this answer lacks.
    pieces = turns.pieces(prompts[0])
    for count in range(len(pieces) - 1, 0, -1):
        prompt = "".join(pieces[:count])
        if (at := text.find(prompt, start, end)) >= 0:
            return at + len(prompt)
    return None


def _start_unprompted(text: str, stretch: _Stretch, done: int) -> int:
    return stretch.first - len(text[done : stretch.first].lstrip())


def _end(
    text: str, stretch: _Stretch, following: _Stretch | None, turns: Turns
) -> tuple[int, str | None]:
    """Where an answer ends, and the ending that was found there."""
    limit = following.first if following else len(text)
    endings = [*turns.call_stops[:2]] if stretch.ends_in_call else []
    endings += turns.text_endings[:2]
    # A call's arguments may spell out an ending that is not a token, so there the last one counts.
    find = text.rfind if stretch.ends_in_call else text.find
    found = [(at, e) for e in endings if e and (at := find(e, stretch.last, limit)) >= 0]
    if not found and turns.text_endings.implied:  # Any next heading stops the turn.
        ending = turns.through_first_tag(text[stretch.last : limit])
        found = [(stretch.last, ending)] if ending and not stretch.ends_in_call else []
    if found:
        at, ending = min(found)
        return at + len(ending), ending
    if not stretch.ends_in_call:
        content = stretch.message.content
        space = content[len(content.rstrip()) :]
        return stretch.last + len(space) * text.startswith(space, stretch.last), None
    if following is None:
        return limit, None
    if following.message.role == "assistant":  # The turn goes on.
        at = text.rfind(turns.prompts("assistant")[0], stretch.last, limit)
        return (at if at >= 0 else limit), None
    raise ValueError(
        "the model's chat template ends a tool call with nothing that would stop the model; "
        "choose another template with --chat-template"
    )
