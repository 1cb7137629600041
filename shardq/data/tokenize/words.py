"""Tokenizing word by word, for the byte-level BPE tokenizers that most models have.

Most of such a tokenizer's time goes on cutting the text into words and keeping track of each
byte's place. Here its own pattern cuts the text, and its own model is asked once for each word.
"""

from __future__ import annotations

import json
import re
import unicodedata
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import regex
from tokenizers import Tokenizer

from shardq.data.tokenize.control import any_of

Extent = Callable[[int], tuple[int, int]]  # Where in the text a token starts and ends.

_MOST_WORDS, _LONGEST_WORD = 1 << 18, 20  # Remembered in each process: about 35 MiB of English.
# What the ByteLevel step cuts by, unless a step before it brings a pattern.
_BYTE_LEVEL = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# The syntax that means the same to `regex` as to the tokenizer's engine, Oniguruma.
_PORTABLE = re.compile(
    r"(\\[sSrn]|\\p\{[LMN][a-z]?\}|\(\?(i?:|!)|\{\d,\d\}(?![+?])|\[\^?(?![^]]*\[)|[a-z'/ |?*+)\]])+"
)
_DIGITS = regex.compile(r"(\p{N}+)")
# A vocabulary spells the bytes that print as nothing with the characters from 256 on.
_UNPRINTED = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_SPELLING = "".join(chr(256 + _UNPRINTED.index(b) if b in _UNPRINTED else b) for b in range(256))


def for_tokenizer(backend: Tokenizer) -> Words | None:
    """None unless `backend` does no more than `Words` does."""
    spec = json.loads(backend.to_str())
    model, added = spec["model"], spec["added_tokens"]
    extras = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix")
    if (
        model["type"] != "BPE"
        or any(model[name] for name in (*extras, "byte_fallback"))
        or spec["normalizer"] not in (None, {"type": "NFC"})
        or any(token[name] for token in added for name in ("lstrip", "rstrip", "single_word"))
        or len({token["normalized"] for token in added}) > 1  # Each kind is matched in its turn.
    ):
        return None
    steps = spec["pre_tokenizer"] or {}
    *before, last = steps.get("pretokenizers") or [steps]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return None
    match before, last["use_regex"]:
        case [], True:
            return Words(backend, _BYTE_LEVEL, digits_apart=False)
        case [{"type": "Digits", "individual_digits": True}], True:
            return Words(backend, _BYTE_LEVEL, digits_apart=True)
        case [{"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}], False:
            if _PORTABLE.fullmatch(pattern):
                return Words(backend, pattern, digits_apart=False)
    return None


class _Known(dict[str, bytes]):
    """The ids of each word, packed."""

    def __init__(self, model: Any, added: dict[str, int]) -> None:
        self._tokenize, self._added = model.tokenize, added

    def __missing__(self, word: str) -> bytes:
        if word in self._added:
            ids = [self._added[word]]
        else:
            spelled = word.encode().decode("latin-1").translate(_SPELLING)
            ids = [token.id for token in self._tokenize(spelled)]
        packed = array("i", ids).tobytes()
        if len(word) <= _LONGEST_WORD:
            if len(self) >= _MOST_WORDS:
                self.clear()
            self[word] = packed
        return packed


class Words:
    def __init__(self, backend: Tokenizer, pattern: str, digits_apart: bool) -> None:
        added = {token.content: id_ for id_, token in backend.get_added_tokens_decoder().items()}
        self._added = re.compile(f"({any_of(added).pattern})")
        self._word, self._digits_apart = regex.compile(pattern), digits_apart
        self._known = _Known(backend.model, added)
        sizes = {id_: len(token) for token, id_ in backend.get_vocab().items()}
        sizes |= {id_: len(token.encode()) for token, id_ in added.items()}
        self._sizes = np.zeros(max(sizes) + 1, np.int32)  # In bytes.
        self._sizes[list(sizes)] = list(sizes.values())

    def tokenize(self, text: str) -> tuple[np.ndarray, Extent] | None:
        """The ids and their places, or None for a text on which the tokenizer might disagree."""
        # Engines differ on control characters, odd spaces and the newest letters.
        visible = text.replace("\n", "").replace("\t", "").replace("\r", "")
        if not (visible.isprintable() and unicodedata.is_normalized("NFC", text)):
            return None
        ids = np.frombuffer(b"".join(map(self._known.__getitem__, self._cut(text))), np.int32)
        raw, sizes = text.encode(), self._sizes[ids]
        if sizes.sum() != len(raw):  # The pattern or the vocabulary has a gap.
            return None
        ends = sizes.cumsum()
        starts = ends - sizes
        if len(raw) > len(text):  # A token with part of a character stands for all of it.
            begun = (np.frombuffer(raw, np.uint8) >> 6 != 0b10).cumsum()
            starts, ends = begun[starts] - 1, begun[ends - 1]
        return ids, lambda index: (starts.item(index), ends.item(index))

    def _cut(self, text: str) -> list[str]:
        words = []
        for index, part in enumerate(self._added.split(text)):
            if index % 2:
                words.append(part)
                continue
            for number, piece in enumerate(_DIGITS.split(part) if self._digits_apart else [part]):
                # Unless told not to, `regex` lets go of the interpreter's lock for every match.
                words += piece if number % 2 else self._word.findall(piece, concurrent=False)
        return words
