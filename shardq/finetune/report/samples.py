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

_OPENING_TOKENS = 256
# A sharded model is gathered once for each token, however many prompts share the pass.
_MOST_AT_ONCE = 8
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
    by_room: dict[int, list[int]] = {}
    for index, prompt in enumerate(prompts):
        room = int(min(options.sample_tokens, options.context - len(prompt)))
        by_room.setdefault(room, []).append(index)
    # A model that cannot keep samples apart may not keep padding out either.
    size = _MOST_AT_ONCE if model.packs else 1
    replies: dict[int, list[int]] = {}
    for room, indices in by_room.items():
        for first in range(0, len(indices), size):
            poll()
            some = indices[first : first + size]
            found = model.generate([prompts[i] for i in some], room, tokenizer.eos_token_id)
            replies.update(zip(some, found, strict=True))
    return [
        {
            "prompt": tokenizer.decode(prompt, skip_special_tokens=True),
            "reply": tokenizer.decode(replies[index], skip_special_tokens=True),
        }
        for index, prompt in enumerate(prompts)
    ]
