"""Replies to a few prompts, which show what the model has learned so far."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from shardq.data import prompts as prompt_files
from shardq.data.tokenize.tokens import Encoder
from shardq.finetune.settings.options import Options
from shardq.finetune.setup.data import Data
from shardq.finetune.setup.model import Model
from shardq.finetune.setup.stop_tokens import reply_ends
from shardq.generation.sampler import Sampling
from shardq.hf.generate.api import complete

_OPENING_TOKENS = 256
# A stop signal waits for these.
_MOST_AT_ONCE = 32
# How far to look for prompts that differ.
_SAMPLES_PER_PROMPT = 20


def choose(options: Options, data: Data, tokenizer: Any) -> list[list[int]]:
    """The tokens of the prompts in --prompts, or else of the first held-out samples."""
    if options.prompts is None:
        found = islice(_openings(data), _SAMPLES_PER_PROMPT * options.sample_prompts)
        return [list(prompt) for prompt in dict.fromkeys(found)][: options.sample_prompts]
    given = prompt_files.read(
        str(options.prompts), Encoder(tokenizer), dict(options.columns), data.train.corpus.has_chats
    )
    for place, prompt in given:
        if not 0 < len(prompt) < options.context:
            raise ValueError(
                f"{place}: the prompt has {len(prompt)} tokens, and the model has "
                f"{options.context} positions for it and a reply; change or remove it"
            )
    return [prompt for _, prompt in given]


def _openings(data: Data) -> Iterator[tuple[int, ...]]:
    """Each sample up to its first answer, or the beginning of one that is plain text."""
    sequences = data.held_out if len(data.held_out) else data.train
    for ids, targets in map(sequences.corpus.__getitem__, sequences.order):
        end = int(targets.argmax())
        yield tuple(ids[: end if end > 1 else min(len(ids) // 2, _OPENING_TOKENS)].tolist())


def generate(
    model: Model,
    tokenizer: Any,
    prompts: list[list[int]],
    options: Options,
    poll: Callable[[], None] = lambda: None,
) -> list[dict[str, str]]:
    """Each prompt and its greedy reply as text, alike on all ranks. A collective."""
    if not options.sample_tokens:
        return []
    stops = reply_ends(model.module, tokenizer)
    settings = Sampling(options.sample_tokens, temperature=0, stop_tokens=stops)
    replies: list[list[int]] = []
    for first in range(0, len(prompts), _MOST_AT_ONCE):
        poll()
        some = prompts[first : first + _MOST_AT_ONCE]
        limits = [int(min(options.sample_tokens, options.context - len(each))) for each in some]
        found = complete(model.module, some, settings, limits=limits)
        replies += (reply.tokens[: len(reply.tokens) - reply.stopped] for reply in found)
    return [
        {
            "prompt": tokenizer.decode(prompt, skip_special_tokens=True),
            "reply": tokenizer.decode(reply, skip_special_tokens=True),
        }
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
