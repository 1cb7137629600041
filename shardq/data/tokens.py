"""Turning text and chats into token ids, and marking the tokens that carry loss."""

from __future__ import annotations

import hashlib
import json
import re
from bisect import bisect_left
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from shardq.data.records import Chat

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)
# A private-use character, so that no answer starts or ends like it.
_STAND_IN = {"role": "assistant", "content": "\U0010fffd"}
# Some templates print today's date, which would change a run's data overnight.
_TODAY = date(2025, 1, 1)
_FIRST_LINE = re.compile(r"\s*.*")

Encoded = tuple[np.ndarray, np.ndarray]  # Token ids, and whether each is a target.


def load_tokenizer(model: str, chat_template: Path | None = None) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    if not tokenizer.is_fast or tokenizer.eos_token_id is None or tokenizer.vocab_size < 8:
        raise ValueError(f"{model} needs a tokenizer.json and an end-of-sequence token")
    if chat_template:
        tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    return tokenizer


def _common_length(a: str, b: str) -> int:
    return bisect_left(range(len(a)), True, key=lambda i: not b.startswith(a[: i + 1]))


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._added = set(tokenizer.added_tokens_decoder)
        # Having a BOS token does not mean using it: GPT-2 puts none before a text.
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self.bos: int | None = tokenizer.bos_token_id if adds_bos else None

    def identity(self) -> str:
        """A string that changes whenever the tokens would."""
        tokenizer = self.tokenizer
        parts = [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template]
        parts.append(tokenizer.special_tokens_map)
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def render(self, chat: Chat, messages: list[dict[str, Any]] | None = None) -> str:
        from jinja2 import TemplateError

        try:
            return self.tokenizer.apply_chat_template(
                messages or chat.messages,
                tools=chat.tools,
                tokenize=False,
                strftime_now=_TODAY.strftime,
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template refuses this chat: {error}") from error

    def texts(self, texts: list[str]) -> list[Encoded]:
        encoded, end = [], self.tokenizer.eos_token_id
        for ids in self.tokenizer(texts, verbose=False)["input_ids"] if texts else []:
            # The text may spell out a token that the tokenizer adds too.
            ids = ids[1:] if ids[:2] == [self.bos, self.bos] else ids
            ids = ids[:-1] if ids[-2:] == [end, end] else ids
            ids = ids if ids[-1:] == [end] else [*ids, end]
            encoded.append((np.array(ids), np.ones(len(ids), bool)))
        return encoded

    def split(self, rendered: list[str]) -> list[Any]:
        """Tokenize rendered chats in one call, which uses several cores."""
        if not rendered:
            return []
        return self.tokenizer(rendered, add_special_tokens=False, verbose=False).encodings

    def mark(self, chat: Chat, text: str, encoding: Any, limit: int) -> Encoded:
        """Mark the answers among the first `limit` tokens, each with the text that ends its turn.

        An answer is the part of `text` that changes when a stand-in takes its place. That needs
        no generation markers, and holds for templates that trim answers or rewrite earlier turns.
        """
        ids = encoding.ids
        starts, ends = np.array(encoding.offsets[:limit], dtype=np.int64).reshape(-1, 2).T
        targets = np.zeros(len(ids), bool)

        def skip_blanks(at: int) -> int:
            while at < len(starts) and not text[starts[at] : ends[at]].strip():
                at += 1
            return at

        for index in chat.answers:
            other = self.render(
                chat, [*chat.messages[:index], _STAND_IN, *chat.messages[index + 1 :]]
            )
            if other == text:
                raise ValueError(f"the model's chat template leaves out message {index + 1}")
            start = _common_length(text, other)
            end = len(text) - _common_length(text[start:][::-1], other[start:][::-1])
            if start == end:
                raise ValueError(
                    f"the model's chat template prints nothing for message {index + 1}; "
                    "a tool call needs a template that knows tools (--chat-template)"
                )
            inside = np.flatnonzero((ends > start) & (starts < end))
            if not len(inside):
                break
            last = skip_blanks(inside[-1] + 1)
            if last < len(starts) and ids[last] in self._added:
                last += 1
            else:
                stop = len(text) - len(self._after_turn(chat, index, other[start:]))
                while last < len(starts) and starts[last] < stop:
                    last += 1
                    if ids[last - 1] in self._added:
                        break
                after = skip_blanks(last)
                if after < len(starts) and ids[after] == self.tokenizer.eos_token_id:
                    last = after + 1
            targets[inside[0] : last] = True
        return np.array(ids), targets

    def _after_turn(self, chat: Chat, index: int, rendered: str) -> str:
        """What follows the stand-in in `rendered`, less the text that ends its turn.

        That text follows it also when the chat stops there, unlike the next turn's heading. Only
        its first line counts, as templates may add more at the end of a chat.
        """
        mark = _STAND_IN["content"]
        rest = rendered.partition(mark)[2]
        closing = self.render(chat, [*chat.messages[:index], _STAND_IN]).rpartition(mark)[2]
        shared = rest[: _common_length(closing, rest)]
        return rest[len(_FIRST_LINE.findall(shared)[0].rstrip()) :]
