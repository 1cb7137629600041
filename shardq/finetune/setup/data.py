"""A run's training and held-out sequences: prepared by one rank a node, mapped by all."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from shardq import _world
from shardq.data import overlap, released
from shardq.data.batches import Sequences, arrange, held_out_count
from shardq.data.corpus import Corpus, has_answers, tokenize
from shardq.data.read import sources
from shardq.data.read.files import File
from shardq.data.records.shapes import PAIR
from shardq.data.rules import Rules
from shardq.data.tokenize.tokens import (
    PLAIN_TEMPLATE,
    Encoded,
    Encoder,
    add_tokens_,
    load_tokenizer,
    unreadable_tokenizer,
)
from shardq.finetune.run import contents
from shardq.finetune.settings.options import SETTINGS, Options

# The folders of `Data`'s sequences, in its order, and its `shared`.
_Built = tuple[list[Path], int]


@dataclass
class Data:
    train: Sequences
    held_out: Sequences
    by_file: dict[str, Sequences]  # The held-out samples again, if --eval-data has several names.
    shared: int  # How many held-out samples are trained on too.

    @property
    def fingerprint(self) -> str:
        return f"{self.train.corpus.fingerprint}/{len(self.train.order)}"

    @property
    def columns(self) -> list[str]:
        """Of prompts: those that any record has."""
        return [*dict.fromkeys(self.train.corpus.fields + self.held_out.corpus.fields)]

    def longest(self) -> int:
        """The tokens of the longest sequence to train on."""
        lengths = self.train.corpus.samples["length"][self.train.order]
        return int(np.add.reduceat(lengths, self.train.edges[:-1], dtype=np.int64).max())

    def first_prompts(self, count: int) -> list[list[int]]:
        part = self.held_out if len(self.held_out) else self.train
        return [part.corpus[index][0].tolist() for index in part.order[:count]]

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
        if corpus.fields:
            lines[0] = lines[0].replace("samples", "prompts")
            lines[1] = f"{tokens:,} tokens, at most {samples['length'].max():,} in a prompt"
        if tokenizer.chat_template == PLAIN_TEMPLATE:
            lines.append("the tokenizer has no chat template: chats use 'User:' and 'Assistant:'")
        return lines

    def describe_mix(self, options: Options) -> list[str]:
        corpus, order = self.train.corpus, self.train.order
        origins, names = corpus.origins(order), len(options.data)
        samples = np.bincount(origins, minlength=names) // (2 if corpus.paired else 1)
        targets = np.bincount(origins, corpus.samples["targets"][order], minlength=names)
        return [
            f"{options.data[index]} x {weight:g}: {samples[index]:,} an epoch"
            + (
                ""
                if corpus.fields
                else f", {targets[index] / targets.sum():.0%} of the tokens with loss"
            )
            for index, weight in enumerate(options.data_weights)
        ]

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
        return _once_a_node(options, lambda: _arrange(*corpora, replace(options, pack=False)))


def _marked(sample: Encoded, tokenizer: Any) -> str:
    runs = groupby(zip(*sample, strict=True), key=lambda token: token[1])
    texts = ((loss, tokenizer.decode([int(id_) for id_, _ in run])) for loss, run in runs)
    return "".join(f"[[{text}]]" if loss else text for loss, text in texts)


def tokenizer_for(options: Options) -> tuple[Any, list[int]]:
    """The run's tokenizer, and the ids of --add-tokens. An adapter may bring its own tokens."""
    source = options.model
    try:
        if options.adapter and get_tokenizer_config(options.adapter):
            source = options.adapter
    except (ValueError, TypeError) as error:
        raise unreadable_tokenizer(str(options.adapter), error) from error
    tokenizer = load_tokenizer(source, options.chat_template)
    return tokenizer, add_tokens_(tokenizer, options.add_tokens)


def prepare(options: Options, tokenizer: Any, end_tokens: Sequence[int] = ()) -> Data:
    data = _once_a_node(options, lambda: _build(options, Encoder(tokenizer, end_tokens)))
    if len(set(_world.gather((data.fingerprint, data.held_out.corpus.fingerprint)))) > 1:
        raise ValueError("the nodes read different samples; give each the same data and tokenizer")
    return data


def _once_a_node(options: Options, build: Callable[[], _Built]) -> Data:
    local_rank = int(os.environ.get("LOCAL_RANK", "0")) if _world.size() > 1 else 0
    built = _world.together_without_timeout(lambda: ([], 0) if local_rank else build())
    folders, shared = _world.gather(built)[_world.rank() - local_rank]
    with _world.together():
        train, held_out, *parts = map(Sequences, folders)
    named = zip(_short_names(options.eval_data or ()), parts, strict=False)
    return Data(train, held_out, {name: part for name, part in named if len(part)}, shared)


def _short_names(files: Sequence[str]) -> list[str]:
    """Without the folders that they share, so that moving the data renames no metric."""
    paths = [Path(SETTINGS["eval_data"].kind.plain(source)) for source in files]
    for depth in range(1, max((len(path.parts) for path in paths), default=0) + 1):
        names = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(names)) == len(set(paths)):
            # A stored run may read a file twice.
            return [f"{n} ({i + 1})" if n in names[:i] else n for i, n in enumerate(names)]
    return list(files)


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


def choose_generations(options: Options) -> Options:
    """With a teacher, the student samples replies unless the data has answers. A collective."""
    if not options.teacher or options.generations is not None:
        return options
    names, columns = options.data or options.eval_data or (), dict(options.columns)
    found = _world.together_without_timeout(
        lambda: _world.rank() == 0 and has_answers(names, columns, _rules(options))
    )
    return replace(options, generations=0 if _world.gather(found)[0] else 1)


def _rules(options: Options) -> Rules:
    began_earlier = options.first_version < 3  # Such a run goes on with the samples that it had.
    return Rules(
        documents=options.txt == "document",
        prompts=bool(options.generations),
        disliked=options.disliked or ("learn" if began_earlier else "refuse"),
        is_output=partial(contents.is_output, options),
        keeps_repeats=began_earlier,
    )


def _build(options: Options, encoder: Encoder) -> _Built:
    paired, rules = options.dpo_beta is not None, _rules(options)
    longest = options.seq_len - options.max_new_tokens * rules.prompts
    settings = (encoder, longest, options.cache_dir, dict(options.columns), paired)
    other = tokenize(options.eval_data, *settings, rules) if options.eval_data else None
    if other and not options.data:  # There is only something to evaluate.
        return _arrange(other, other, options)
    held_out = [*other.contents] if other else []
    # A list of prompts in the data's folder would be learned as text. Records may serve as both.
    prompts = options.prompts and File(str(options.prompts), options.prompts)
    if prompts and prompts.kind == ".txt" and prompts.name not in options.data:
        held_out.append(sources.content(prompts))
    corpus = tokenize(options.data, *settings, replace(rules, held_out=held_out))
    return _arrange(corpus, other or corpus, options)


def _arrange(corpus: Corpus, other: Corpus, options: Options) -> _Built:
    group = 2 if corpus.paired else 1
    if options.eval_data:
        ours, theirs = range(len(corpus) // group), range(len(other) // group)
    else:
        count = held_out_count(len(corpus) // group, options.eval_size)
        ours, theirs = range(count, len(corpus) // group), range(count)
    layout = options.seq_len, options.pack and not options.generations, options.seed
    train = arrange(corpus, ours, *layout, options.data_weights)
    held_out = arrange(other, theirs, *layout)
    names = len(options.eval_data or ())
    one_name_each = np.eye(names).tolist() if names > 1 else []
    parts = [arrange(other, theirs, *layout, weights) for weights in one_name_each]
    folders = [sequences.folder for sequences in (train, held_out, *parts)]
    return folders, overlap.count_shared(held_out, train) if len(held_out) else 0
