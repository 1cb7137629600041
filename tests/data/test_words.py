"""Word-by-word tokenizing gives the tokenizer's own ids and places, or declines."""

import json
import sys
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as steps
from transformers import Qwen2Tokenizer

from shardq.data.tokenize import words
from shardq.data.tokenize.tokens import load_tokenizer

BY_CASE = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'ll)?|\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PARTS = [
    *("<|end|>", "<|end|>2", "<|", "tide", "High", "'s", "'LL", "'\u017f", " ", "  ", "\n", "\r\n"),
    *("\t", "1", "2024", "½", "é", "e\u0301", "潮汐", "🌊", "...", "/", "\x1c", "\xa0", "\x04"),
]
texts = st.lists(st.sampled_from(PARTS) | st.characters(codec="utf-8"), max_size=12).map("".join)


def byte_level(**settings):
    return steps.ByteLevel(**{"add_prefix_space": False, **settings})


def split_by(pattern):
    return steps.Sequence([steps.Split(Regex(pattern), "isolated"), byte_level(use_regex=False)])


KINDS = {
    "plain": byte_level(),
    "digits": steps.Sequence([steps.Digits(individual_digits=True), byte_level()]),
    "pattern": split_by(BY_CASE),
    "qwen": Qwen2Tokenizer().backend_tokenizer.pre_tokenizer,
    "pattern with gaps": split_by(r"\p{L}+"),
}


def train(pre_tokenizer):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = byte_level(use_regex=False)  # So that merges cross any wrong cut.
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=steps.ByteLevel.alphabet())
    backend.train_from_iterator([a + b for a in PARTS for b in PARTS], trainer)
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizers.NFC()
    backend.add_special_tokens(["<|end|>", "<|end|>2"])
    return backend


@cache
def pair(kind):
    if kind in KINDS:
        backend = train(KINDS[kind])
    else:
        backend = Tokenizer.from_str(load_tokenizer(kind).backend_tokenizer.to_str())
        backend.post_processor = None
    return backend, words.for_tokenizer(backend)


def agrees(kind, text):
    """False if it declines."""
    backend, quick = pair(kind)
    if found := quick.tokenize(text):
        ids, extent = found
        expected = backend.encode(text)
        assert ids.tolist() == expected.ids
        assert [*map(extent, range(len(ids)))] == expected.offsets
    return bool(found)


REAL = [
    pytest.param(name, marks=pytest.mark.hub)
    for name in ("gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
]


@pytest.mark.parametrize("kind", [*KINDS, *REAL])
def test_ids_and_places_are_the_tokenizers_own(kind):
    ordinary = "It's  12 m\r\n\n\tat Tromsø: 潮汐 🌊<|end|>2<|endoftext|> "
    assert agrees(kind, ordinary) == (kind != "pattern with gaps")

    @given(texts)
    def check(text):
        agrees(kind, text)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["digits", "pattern"])
def test_every_accepted_character_is_cut_alike(kind):
    backend, quick = pair(kind)
    printable = [*filter(str.isprintable, map(chr, range(sys.maxunicode + 1)))]
    for at in range(0, len(printable), 500):
        text = "".join(f"a{c}A.{c}\n" for c in printable[at : at + 500])
        places = [place for _, place in backend.pre_tokenizer.pre_tokenize_str(text)]
        assert quick._cut(text) == [text[start:end] for start, end in places]


def test_a_full_memory_starts_again(monkeypatch):
    monkeypatch.setattr(words, "_MOST_WORDS", 3)
    assert agrees("plain", "one two three<|end|> four five one<|end|>" + "x" * 50)
    assert len(pair("plain")[1]._known) <= 3


def test_tokenizers_that_do_more_are_left_to_themselves():
    others = [byte_level(add_prefix_space=True), steps.Metaspace(), None]
    others += map(split_by, [r"\p{N}{1,3}+", r"\h+", r"[[a]b]", r"(a)b", r"a$"])
    backends = [train(step) for step in others]
    lower, strips, mixed = (train(byte_level()) for _ in range(3))
    lower.normalizer = normalizers.Lowercase()
    strips.add_special_tokens([AddedToken("<|user|>", rstrip=True, normalized=False)])
    mixed.add_tokens([AddedToken("  ", normalized=True)])
    spec = json.loads(pair("plain")[0].to_str())
    spec["model"]["dropout"] = 0.1
    for backend in (*backends, lower, strips, mixed, Tokenizer.from_str(json.dumps(spec))):
        assert words.for_tokenizer(backend) is None
