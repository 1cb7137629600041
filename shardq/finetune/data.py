"""A run's training and held-out sequences: prepared by one rank a node, mapped by all."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from shardq import _world
from shardq.data import released
from shardq.data.batches import Sequences, arrange, held_out_count
from shardq.data.corpus import tokenize
from shardq.data.tokens import PLAIN_TEMPLATE, Encoder
from shardq.finetune.options import Options

_PROMPT_TOKENS = 256


@dataclass
class Data:
    train: Sequences
    held_out: Sequences

    @property
    def fingerprint(self) -> str:
        return f"{self.train.corpus.fingerprint}/{len(self.train.order)}"

    def describe(self, tokenizer: Any, seq_len: int) -> list[str]:
        samples = self.train.corpus.samples[self.train.order]
        tokens, targets = int(samples["length"].sum()), int(samples["targets"].sum())
        lines = [
            f"{len(samples):,} samples to train on, {len(self.held_out.order):,} held out "
            f"(fingerprint {self.train.corpus.fingerprint})",
            f"{tokens:,} tokens, {targets:,} with loss, in {len(self.train):,} sequences of "
            f"{seq_len} ({tokens / (len(self.train) * seq_len):.0%} full)",
            *dict.fromkeys(self.train.corpus.remarks + self.held_out.corpus.remarks),
        ]
        if tokenizer.chat_template == PLAIN_TEMPLATE:
            lines.append("the tokenizer has no chat template: chats use 'User:' and 'Assistant:'")
        return lines

    def show(self, tokenizer: Any) -> str:
        """The first sample as the model sees it, with [[ ]] around the tokens that carry loss."""
        runs = groupby(zip(*self.train.corpus[0], strict=True), key=lambda token: token[1])
        texts = ((loss, tokenizer.decode([int(id_) for id_, _ in run])) for loss, run in runs)
        return "".join(f"[[{text}]]" if loss else text for loss, text in texts)

    def prompt(self) -> list[int]:
        """A held-out sample up to its first answer, or the opening of one that is plain text."""
        ids, targets = (self.held_out if len(self.held_out) else self.train)[0][0]
        end = int(targets.argmax())
        return ids[: end if end > 1 else min(len(ids) // 2, _PROMPT_TOKENS)].tolist()


def prepare(options: Options, tokenizer: Any, end_tokens: Sequence[int] = ()) -> Data:
    local_rank = int(os.environ.get("LOCAL_RANK", "0")) if _world.size() > 1 else 0
    built = _world.together_without_timeout(
        lambda: [] if local_rank else _build(options, Encoder(tokenizer, end_tokens))
    )
    folders = _world.gather(built)[_world.rank() - local_rank]
    with _world.together():
        data = Data(*map(Sequences, folders))
    if len(set(_world.gather((data.fingerprint, data.held_out.corpus.fingerprint)))) > 1:
        raise ValueError("the nodes read different samples; give each the same data and tokenizer")
    return data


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
    settings = (encoder, options.seq_len, options.cache_dir, dict(options.columns))
    corpus = other = tokenize(options.data, *settings)
    if options.eval_data:
        other = tokenize(options.eval_data, *settings)
        train, held_out = range(len(corpus)), range(len(other))
    else:
        count = held_out_count(len(corpus), options.eval_size)
        train, held_out = range(count, len(corpus)), range(count)
    return [
        arrange(samples, part, options.seq_len, options.pack, options.seed).folder
        for samples, part in ((corpus, train), (other, held_out))
    ]
