"""Turning text and chats into token ids, and marking the tokens that carry loss."""

from __future__ import annotations

import hashlib
import json
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer

from shardq.data.read.files import File
from shardq.data.records.messages import Message
from shardq.data.records.shapes import Chat
from shardq.data.records.values import as_text, is_blank
from shardq.data.remarks import UNUSED, Notes, note
from shardq.data.tokenize import answers, control, windows, words
from shardq.data.tokenize.template import Template
from shardq.data.tokenize.turns import Turns

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)

Encoded = tuple[np.ndarray, np.ndarray]  # Token ids, and whether each is a target.


class Rendered(NamedTuple):
    text: str
    spans: list[answers.Span]


def load_tokenizer(model: str, chat_template: Path | None = None) -> Any:
    try:
        tokenizer = _without_remote_code(model)
    except Exception as error:  # The Rust library raises the base class itself.
        raise unreadable_tokenizer(model, error) from error
    fast = getattr(tokenizer, "is_fast", False)
    if not fast or tokenizer.eos_token_id is None or tokenizer.vocab_size < 8:
        raise ValueError(f"{model} needs a tokenizer.json and an end-of-sequence token")
    if chat_template:
        with File(str(chat_template), chat_template).text() as stream:
            tokenizer.chat_template = as_text(stream.read(), str(chat_template))
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    return tokenizer


def _without_remote_code(model: str) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.utils import cached_file

    try:
        # Mistral's own format gives neither a Jinja template nor the places of tokens in the text.
        return AutoTokenizer.from_pretrained(model, mistral_format=False, trust_remote_code=False)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
    try:
        cached_file(model, "tokenizer.json")  # It describes a tokenizer whole, whatever its class.
    except OSError:
        raise ValueError("it needs code from its repository, which shardq never runs") from None
    return PreTrainedTokenizerFast.from_pretrained(model)


def unreadable_tokenizer(model: str, error: Exception) -> ValueError:
    """transformers' errors name no file."""
    for name in ("tokenizer_config", "tokenizer", "special_tokens_map", "added_tokens", "vocab"):
        if (path := Path(model, f"{name}.json")).is_file():
            try:
                json.loads(path.read_bytes())
            except ValueError as reason:
                return ValueError(f"{path} is damaged or cut short ({reason}); copy it again")
    return ValueError(
        f"cannot read the tokenizer of {model}; check that its tokenizer.json and "
        f"tokenizer_config.json are there and whole ({type(error).__name__}: {error})"
    )


def add_tokens_(tokenizer: Any, tokens: Sequence[str]) -> list[int]:
    """The ids of `tokens`. Those that are not yet one token are added to the tokenizer."""
    templates = tokenizer.chat_template
    template = " ".join(templates.values()) if isinstance(templates, dict) else templates
    ids = []
    for token in dict.fromkeys(tokens):
        if not as_text(token, "a token of --add-tokens"):
            raise ValueError("--add-tokens holds an empty token; remove it")
        if tokenizer.tokenize(token) != [token] and token not in tokenizer.get_added_vocab():
            # In a chat's own text, a special token would be spelled out and so never learned.
            special = token in template and not control.MARKUP.search(token)
            tokenizer.add_tokens([AddedToken(token, special=special, normalized=False)])
        ids.append(tokenizer.convert_tokens_to_ids(token))
    return ids


class Encoder:
    """`end_tokens` are those at which the base model stops generating.

    A chat that the template ends with another token gets one of them after it, since an adapter
    cannot bring generation settings of its own. Without `end_tokens`, chats are left as they are.
    """

    def __init__(self, tokenizer: Any, end_tokens: Sequence[int] = ()) -> None:
        self.tokenizer, self._end_tokens = tokenizer, tuple(end_tokens)
        known = not end_tokens or tokenizer.eos_token_id in end_tokens
        self.eos: int = tokenizer.eos_token_id if known else end_tokens[0]
        self.stop_tokens: set[int] = set()  # Those that have ended an answer or a text so far.

        self._added = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items()}
        self._special = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        self._special_pattern = control.any_of(self._special)
        framed, bare = (
            tokenizer("a", add_special_tokens=add)["input_ids"] for add in (True, False)
        )
        at = framed.index(bare[0])
        self._before_text, self._after_text = framed[:at], framed[at + len(bare) :]
        # Having a BOS token does not mean using it: GPT-2 puts none before a text.
        self.bos: int | None = framed[0] if framed[0] == tokenizer.bos_token_id else None
        self._style = lru_cache(64)(self._find_style)

    def identity(self) -> str:
        """A string that changes whenever the tokens would."""
        tokenizer = self.tokenizer
        parts = [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template]
        parts += [tokenizer.special_tokens_map, self._end_tokens]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def text(self, text: str, notes: Notes) -> Encoded:
        """Control tokens in `text` become real ones, since it may be a chat rendered elsewhere."""
        if found := set(self._special_pattern.findall(text)):
            note(notes, "of text with control tokens, kept as tokens", *sorted(found))
        body: list[Any]
        if len(text) <= windows.WINDOW:
            body = [self._tokenize(self._backend, text)[0]]
        else:
            body = [ids for ids, _ in windows.tokenize(self._backend, text)]
        parts = [self._before_text, *body, self._after_text]
        ids = np.concatenate([np.asarray(part, np.int32) for part in parts])
        # The text may spell out a token that the tokenizer adds too.
        ids = ids[1:] if ids[:2].tolist() == [self.bos, self.bos] else ids
        ids = ids[:-1] if ids[-2:].tolist() == [self.tokenizer.eos_token_id] * 2 else ids
        if not len(ids) or ids[-1] not in (self.eos, *self._end_tokens):
            ids = np.append(ids, np.int32(self.eos))
        self.stop_tokens.add(int(ids[-1]))
        return ids, np.ones(len(ids), bool)

    def opening(self, text: str) -> list[int]:
        """The tokens of a text that is to be continued."""
        ids = [*self._before_text, *self._tokenize(self._backend, text)[0]]
        return ids[1:] if ids[:2] == [self.bos, self.bos] else ids

    def question(self, chat: Chat, notes: Notes) -> list[int]:
        """The tokens of a chat that waits for an answer."""
        guarded, template, _ = self._guarded(chat, notes)
        text = template.render(guarded.messages, guarded.tools, add_generation_prompt=True)
        return self._split(as_text(text, "the chat"), sys.maxsize)[0]

    def note_end_of_turn(self, chat: Chat) -> None:
        """Add to `stop_tokens` what the template would end an answer to `chat` with."""
        answered = replace(chat, messages=[*chat.messages, Message("assistant", "Yes", True)])
        self.chat(self.render(answered, {}), sys.maxsize)

    def render(self, chat: Chat, notes: Notes) -> Rendered:
        text, spans = answers.locate(*self._guarded(chat, notes), notes)
        return Rendered(as_text(text, "the chat"), spans)

    def _guarded(self, chat: Chat, notes: Notes) -> tuple[Chat, Template, Turns]:
        template, turns, guard = self._style_of(chat)
        _note_unused(chat, template, notes)
        guarded = guard.protect(chat, notes)
        if guarded.settings != chat.settings:
            template, turns, _ = self._style_of(guarded)
        return guarded, template, turns

    def chat(self, rendered: Rendered, limit: int) -> Encoded:
        """A chat of more than `limit` tokens may be cut anywhere after them."""
        text, spans = rendered
        ids, extent, whole = self._split(text, limit)
        targets, tokens = np.zeros(len(ids), bool), range(len(ids))
        first = end = 0
        for span in spans:
            first = bisect_right(tokens, span.start, end, key=lambda i: extent(i)[1])
            # A heading's token can take in the white space after it.
            if first < len(ids) and extent(first)[0] < span.start and ids[first] in self._added:
                first += bool(self._added[ids[first]].strip())
            end = bisect_left(tokens, span.end, first, key=lambda i: extent(i)[0])
            targets[first:end] = True
            if span.stops and first < end and (whole or end < len(ids)):
                self._note_stop(ids[end - 1])
        if whole and first < end and (spans[-1].stops or not text[spans[-1].end :].strip()):
            return self._with_end_token(ids, targets, end, text, extent)
        return np.array(ids, np.int32), targets

    def _with_end_token(
        self, ids: list[int], targets: np.ndarray, end: int, text: str, extent: words.Extent
    ) -> Encoded:
        """Make sure that the model stops after the last answer, which ends at `end`."""
        if ids[end - 1] not in (self._end_tokens or self._added):
            after = end
            while after < len(ids) and not text[slice(*extent(after))].strip():
                after += 1
            if after < len(ids) and ids[after] in (self.eos, *self._end_tokens):
                targets[end : after + 1] = True  # The template has one there.
                self._note_stop(ids[after])
            elif self._end_tokens:
                ids, targets = [*ids[:end], self.eos], np.append(targets[:end], True)
                self._note_stop(self.eos)
        return np.array(ids, np.int32), targets

    def _note_stop(self, token: int) -> None:
        if self._added.get(token, "").strip():
            self.stop_tokens.add(token)

    def _split(self, text: str, limit: int) -> tuple[list[int], words.Extent, bool]:
        """The tokens, their places, and whether they are all that `text` has."""
        guarded = control.GUARD in text
        backend = self._guarded_backend if guarded else self._backend
        extent: Any
        whole = True
        if len(text) <= windows.WINDOW:
            ids, extent = self._tokenize(backend, text)
        else:
            ids, places = [], []
            for more_ids, more_places in windows.tokenize(backend, text):
                if len(ids) > limit:
                    whole = False
                    break
                ids += more_ids.tolist()
                places += more_places.tolist()
            extent = places.__getitem__
        for index, id_ in enumerate(ids if guarded else ()):
            # A Unigram model can have the token in its vocabulary, and find it there.
            token = self._added.get(id_, "")
            if len(token) > 1 and control.GUARD.join(token) in text[slice(*extent(index))]:
                raise ValueError(
                    f"the tokenizer cannot spell {token!r} as text; remove it from the data"
                )
        return ids, extent, whole

    def _tokenize(self, backend: Tokenizer, text: str) -> tuple[list[int], words.Extent]:
        if self._words and (found := self._words.tokenize(text)):  # Never a text with guards.
            return found[0].tolist(), found[1]
        encoding: Any = backend.encode(text)
        return encoding.ids, encoding.token_to_chars

    def _style_of(self, chat: Chat) -> tuple[Template, Turns, control.Guard]:
        settings = json.dumps(chat.settings, sort_keys=True, default=str) if chat.settings else "{}"
        with_calls = any(message.calls for message in chat.messages)
        return self._style(bool(chat.tools), with_calls, settings)

    def _find_style(
        self, with_tools: bool, with_calls: bool, settings: str
    ) -> tuple[Template, Turns, control.Guard]:
        source = self.tokenizer.get_chat_template(tools=[] if with_tools else None)
        template = Template(self.tokenizer, source, with_tools, json.loads(settings))
        added = set(self._added.values())
        turns = Turns(template, added)
        return template, turns, control.Guard(self._special, added, turns, with_calls)

    @cached_property
    def _backend(self) -> Tokenizer:
        backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        backend.post_processor = None  # It would trim white space off the tokens' places.
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _words(self) -> words.Words | None:
        return words.for_tokenizer(self._backend)

    @cached_property
    def _guarded_backend(self) -> Tokenizer:
        return control.dropping_guards(self._backend)


def _note_unused(chat: Chat, template: Template, notes: Notes) -> None:
    """Count the fields that the template never mentions. Ids only tie results to their calls."""
    if chat.tools and not template.knows_tools:
        note(notes, "with parts that the chat template leaves out", "tools")
    for name in chat.settings:
        if not template.mentions(name):
            note(notes, UNUSED, f"{name} in chat_template_kwargs")
    for message in chat.messages:
        for name, value in message.others.items():
            ties = message.role == "tool" and name in ("name", "tool_call_id")
            if not (ties or is_blank(value) or template.reads(message.role, name)):
                note(notes, UNUSED, f"{name} in a message")
        for name, value in (item for call in message.calls for item in call.others.items()):
            if not (name in ("id", "type", "index") or is_blank(value) or template.looks_up(name)):
                note(notes, UNUSED, f"{name} in a tool call")
