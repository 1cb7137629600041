"""Keeping text that spells a control token from becoming that token.

A guard is put inside each such spelling before the chat is rendered. The tokenizer then fails to
match the token, and a normalizer takes the guard out again before the text is split.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from shardq.data.records.messages import Call, Message
from shardq.data.records.shapes import Chat
from shardq.data.remarks import Notes, note
from shardq.data.tokenize.turns import Turns

GUARD = "\ufdd0\ufdef"  # Two noncharacters, which Unicode keeps for a program's own use.
MARKUP = re.compile("think|thought|reason|tool|function", re.IGNORECASE)


def dropping_guards(backend: Tokenizer) -> Tokenizer:
    spec = json.loads(backend.to_str())
    drop = {"type": "Replace", "pattern": {"String": GUARD}, "content": ""}
    steps = [drop, *filter(None, [spec["normalizer"]])]
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    for token in spec["added_tokens"]:
        token["normalized"] = False  # Or it would be looked for once the guard is gone.
    return Tokenizer.from_str(json.dumps(spec))


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class Guard:
    def __init__(self, special: set[str], added: set[str], turns: Turns, with_calls: bool) -> None:
        endings = [*turns.text_endings[:2], *(turns.call_stops[:2] if with_calls else ())]
        stops = set(turns.pieces(" ".join(endings)))
        named_markup = {token for token in added if MARKUP.search(token)}
        # Not every tokenizer declares the tokens that make up its turns as special.
        structure = added & ((turns.between_turns - named_markup) | stops)
        self._control = {token for token in special | structure if len(token.strip()) > 1}
        self._markup = (named_markup | (added & turns.inside_answers)) - structure
        self._pattern = any_of(self._control | self._markup)

    def protect(self, chat: Chat, notes: Notes) -> Chat:
        messages = [self._message(message, notes) for message in chat.messages]
        return Chat(messages, self._value(chat.tools, notes), self._value(chat.settings, notes))

    def _message(self, message: Message, notes: Notes) -> Message:
        content = self._text(message.content, notes, message.role == "assistant")
        if content is message.content and not (
            message.reasoning or message.calls or message.others
        ):
            return message
        calls = [
            Call(*self._value([call.name, call.arguments, call.others], notes))
            for call in message.calls
        ]
        return replace(
            message,
            content=content,
            reasoning=self._text(message.reasoning, notes),
            calls=calls,
            others=self._value(message.others, notes),
            calls_as_text=self._text(message.calls_as_text, notes),
        )

    def _value(self, value: Any, notes: Notes) -> Any:
        if isinstance(value, dict):
            return {self._value(k, notes): self._value(v, notes) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._value(item, notes) for item in value]
        return self._text(value, notes) if isinstance(value, str) else value

    def _text(self, text: str, notes: Notes, is_answer: bool = False) -> str:
        if not self._pattern.search(text):
            return text

        def guard(match: re.Match[str]) -> str:
            token = match[0]
            if token not in self._control or (is_answer and token in self._markup):
                note(notes, "with markup, kept as its tokens", token)
                return token
            note(notes, "with the text of a control token, kept as text", token)
            return GUARD.join(token)

        return self._pattern.sub(guard, text)
