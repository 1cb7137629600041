"""The text with which a template opens and ends an answer, read from rendered probes."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from shardq.data.records.messages import Message
from shardq.data.tokenize.template import (
    ANSWER,
    CALL,
    MARK,
    QUESTION,
    RESULT,
    SYSTEM,
    THOUGHT,
    Template,
)

TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]"
_UP_TO = {
    "system": [SYSTEM],
    "user": [QUESTION],
    "assistant": [QUESTION, ANSWER],
    "tool": [QUESTION, CALL, RESULT],
}


class Endings(NamedTuple):
    """What follows an answer, up to and including the token that stops its turn."""

    last: str  # At the end of a chat.
    earlier: str  # Before another message.
    # The template prints `last` only as the heading of a next message, so it has to be added.
    implied: bool = False


class Turns:
    def __init__(self, template: Template, added_tokens: Collection[str]) -> None:
        self._template = template
        self._tokens = {token for token in added_tokens if token.strip()}
        odd = sorted((t for t in self._tokens if not re.fullmatch(TAG, t)), key=len, reverse=True)
        self._piece = re.compile("|".join([*map(re.escape, odd), TAG, r"\w+", "."]), re.DOTALL)
        self._prompts: dict[str, list[str]] = {}

    def pieces(self, text: str) -> list[str]:
        """`text` cut into tokens, tags, words and single characters."""
        return self._piece.findall(text)

    def prompts(self, role: str) -> list[str]:
        """What stands between a message of `role` and an answer: the generation prompt.

        The default comes first, then those for thinking switched on and off.
        """
        if role not in self._prompts:
            before = _UP_TO[role]
            if self._has_generation_prompt:
                switches = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
                found = [self._tail(before, add_generation_prompt=True, **s) for s in switches]
            else:
                chats = ([*before, ANSWER], [*before, ANSWER, QUESTION, ANSWER])
                # A space there is part of the answer's first token.
                found = [self._gap(chats[0], -2).rstrip(" "), self._gap(chats[1], -4).rstrip(" ")]
            if role == "assistant":  # The stop belongs to the answer before.
                last, earlier, _ = self.text_endings
                found = [t.removeprefix(last if t.startswith(last) else earlier) for t in found]
            self._prompts[role] = list(dict.fromkeys(text.lstrip() for text in found))
        return self._prompts[role]

    @cached_property
    def text_endings(self) -> Endings:
        tail, gap = self._tail([QUESTION, ANSWER]), self._after_answer
        if tail.strip() and tail == self._gap([QUESTION, ANSWER], -2):
            # The template prints the generation prompt after every chat, asked for or not.
            tail = self.through_first_tag(tail) or tail
        shared = self._shared(tail, gap)
        if shared.strip():
            # Only the first line: a template may go on to the next heading, whatever follows.
            ending = re.findall(r"\s*.*", shared)[0].rstrip()
            return Endings(ending, ending)
        last, earlier = self.through_first_tag(tail), self.through_first_tag(gap)
        implied = bool(earlier) and not last
        return Endings(last or earlier or shared, earlier or shared, implied)

    @cached_property
    def call_stops(self) -> Endings:
        """Only the stop itself, since the text before it depends on the call's arguments."""
        tail, text = self._tail([QUESTION, CALL]), self.text_endings
        if text.implied:
            alone = self._template.probe([QUESTION, CALL]) or ""
            answered = self._template.probe([QUESTION, CALL, RESULT]) or ""
            stop = self.through_first_tag(answered.removeprefix(self._shared(alone, answered)))
            return Endings(stop or text.last, stop or text.earlier, True)
        if text.last.strip() in tail:
            return Endings(text.last.strip() or text.last, text.earlier.strip() or text.earlier)
        stop = next(filter(self._is_tag, reversed(self.pieces(tail))), text.last)
        return Endings(stop, stop)

    @cached_property
    def earlier_ending_stops(self) -> bool:
        """Whether the model may write the ending of an earlier answer, to stop.

        gpt-oss ends earlier answers as it ends its reasoning, and would go on writing after it.
        """
        last, earlier, _ = self.text_endings
        rest = (self._template.probe([QUESTION, THOUGHT]) or "").partition(THOUGHT.reasoning)[2]
        return last == earlier or earlier not in rest.partition(THOUGHT.content)[0]

    @cached_property
    def between_turns(self) -> set[str]:
        """The pieces that open and close turns."""
        chat = [QUESTION, ANSWER, QUESTION, ANSWER]
        texts = [self._gap(chat, -4), self._after_answer, self._tail(chat)]
        texts += MARK.split(self._template.probe([SYSTEM, *chat]) or "")[:4:2]
        return set(self.pieces(" ".join(texts)))

    @cached_property
    def inside_answers(self) -> set[str]:
        """The pieces with which the template spells reasoning and calls."""
        reasoned_call = replace(CALL, reasoning=THOUGHT.reasoning)
        chats = [[QUESTION, answer] for answer in (THOUGHT, CALL, reasoned_call)]
        texts = [
            (self._template.probe(chat) or "").partition(QUESTION.content)[2] for chat in chats
        ]
        return set(self.pieces(MARK.sub(" ", " ".join(texts))))

    @cached_property
    def _has_generation_prompt(self) -> bool:
        return self._tail([QUESTION], add_generation_prompt=True) != self._tail([QUESTION])

    @cached_property
    def _after_answer(self) -> str:
        return self._gap([QUESTION, ANSWER, QUESTION, ANSWER], -3)

    def _tail(self, messages: list[Message], **settings: bool) -> str:
        return MARK.split(self._template.probe(messages, **settings) or "")[-1]

    def _gap(self, messages: list[Message], index: int) -> str:
        """One of the stretches of text between marks, counted back from the tail, which is -1."""
        gaps = MARK.split(self._template.probe(messages) or "")[::2]
        return gaps[index] if len(gaps) > -index else ""

    def _shared(self, a: str, b: str) -> str:
        shared = ""
        for ours, theirs in zip(self.pieces(a), self.pieces(b), strict=False):
            if ours != theirs:
                break
            shared += ours
        return shared

    def _is_tag(self, piece: str) -> bool:
        return piece in self._tokens or bool(re.fullmatch(TAG, piece))

    def through_first_tag(self, text: str) -> str:
        """The tag that `text` starts with, and the white space before it."""
        first = next(iter(self.pieces(text.lstrip())), "")
        return text[: text.index(first) + len(first)] if self._is_tag(first) else ""
