"""A run's training and held-out sequences: prepared by one rank a node, mapped by all."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from transformers.models.auto.tokenization_auto import get_tokenizer_config

from shardq import _world
from shardq.data import released
from shardq.data.batches import Sequences, arrange, held_out_count
from shardq.data.corpus import Corpus, tokenize
from shardq.data.records.shapes import PAIR
from shardq.data.tokenize.tokens import (
    PLAIN_TEMPLATE,
    Encoded,
    Encoder,
    add_tokens_,
    load_tokenizer,
)
from shardq.finetune.settings.options import Options


@dataclass
class Data:
    train: Sequences
    held_out: Sequences

    @property
    def fingerprint(self) -> str:
        return f"{self.train.corpus.fingerprint}/{len(self.train.order)}"

    def describe(self, tokenizer: Any, seq_len: int) -> list[str]:
        corpus = self.train.corpus
        samples = corpus.samples[self.train.order]
        tokens, targets = int(samples["length"].sum()), int(samples["targets"].sum())
        noun, rows = ("pairs", 2) if corpus.paired else ("samples", 1)
        lines = [
            f"{len(samples) // rows:,} {noun} to train on, "
            f"{len(self.held_out.order) // rows:,} held out (fingerprint {corpus.fingerprint})",
            f"{tokens:,} tokens, {targets:,} with loss, in {len(self.train):,} sequences of "
            f"{'2 x ' * corpus.paired}{seq_len} "
            f"({tokens / (len(self.train) * rows * seq_len):.0%} full)",
            *dict.fromkeys(corpus.remarks + self.held_out.corpus.remarks),
        ]
        if tokenizer.chat_template == PLAIN_TEMPLATE:
            lines.append("the tokenizer has no chat template: chats use 'User:' and 'Assistant:'")
        return lines

    def show(self, tokenizer: Any) -> str:
        """The first sample or pair as the model sees it, with [[ ]] around what carries loss."""
        corpus = self.train.corpus
        if not corpus.paired:
            return _marked(corpus[0], tokenizer)
        sides = (f"{name}:\n{_marked(corpus[i], tokenizer)}" for i, name in enumerate(PAIR))
        return "\n\n".join(sides)

    def unpacked(self, options: Options) -> Data:
        """The same samples, one in each sequence. A collective."""
        corpora = self.train.corpus, self.held_out.corpus
        return _once_a_node(lambda: _arrange(*corpora, replace(options, pack=False)))


def _marked(sample: Encoded, tokenizer: Any) -> str:
    runs = groupby(zip(*sample, strict=True), key=lambda token: token[1])
    texts = ((loss, tokenizer.decode([int(id_) for id_, _ in run])) for loss, run in runs)
    return "".join(f"[[{text}]]" if loss else text for loss, text in texts)


def tokenizer_for(options: Options) -> tuple[Any, list[int]]:
    """The run's tokenizer, and the ids of --add-tokens. An adapter may bring its own tokens."""
    source = options.model
    if options.adapter and get_tokenizer_config(options.adapter):
        source = options.adapter
    tokenizer = load_tokenizer(source, options.chat_template)
    return tokenizer, add_tokens_(tokenizer, options.add_tokens)


def prepare(options: Options, tokenizer: Any, end_tokens: Sequence[int] = ()) -> Data:
    data = _once_a_node(lambda: _build(options, Encoder(tokenizer, end_tokens)))
    if len(set(_world.gather((data.fingerprint, data.held_out.corpus.fingerprint)))) > 1:
        raise ValueError("the nodes read different samples; give each the same data and tokenizer")
    return data


def _once_a_node(build: Callable[[], list[Path]]) -> Data:
    local_rank = int(os.environ.get("LOCAL_RANK", "0")) if _world.size() > 1 else 0
    built = _world.together_without_timeout(lambda: [] if local_rank else build())
    folders = _world.gather(built)[_world.rank() - local_rank]
    with _world.together():
        return Data(*map(Sequences, folders))


def released_fingerprint(options: Options, tokenizer: Any) -> str | None:
    """What `Data.fingerprint` was in shardq 0.1.0, or None if that could not read the data."""

    def compute() -> str | None:
        found = released.fingerprint(options.data, tokenizer, options.seq_len)
        if found is None:
            return None
        held_out = 0 if options.eval_data else held_out_count(found.samples, options.eval_size)
        return f"{found}/{found.samples - held_out}"

    return _world.gather(
        _world.together_without_timeout(lambda: None if _world.rank() else compute())
    )[0]


def _build(options: Options, encoder: Encoder) -> list[Path]:
    paired = options.dpo_beta is not None
    settings = (encoder, options.seq_len, options.cache_dir, dict(options.columns), paired)
    corpus = tokenize(options.data, *settings)
    other = tokenize(options.eval_data, *settings) if options.eval_data else corpus
    return _arrange(corpus, other, options)


def _arrange(corpus: Corpus, other: Corpus, options: Options) -> list[Path]:
    group = 2 if corpus.paired else 1
    if options.eval_data:
        train, held_out = range(len(corpus) // group), range(len(other) // group)
    else:
        count = held_out_count(len(corpus) // group, options.eval_size)
        train, held_out = range(count, len(corpus) // group), range(count)
    return [
        arrange(samples, part, options.seq_len, options.pack, options.seed).folder
        for samples, part in ((corpus, train), (other, held_out))
    ]
