"""`shardq.generate`: replies to lists of token ids."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from shardq.generation.sampler import Reply, Sampling
from shardq.generation.scheduler import samples_of
from shardq.hf import tree
from shardq.hf.generate import stock
from shardq.hf.generate.engine import engine_for


def generate(
    model: Any,
    prompts: Iterable[Sequence[int]],
    *,
    max_new_tokens: int,
    n: int = 1,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    stop_tokens: Iterable[int] | None = None,
    seed: int = 0,
) -> list[Reply]:
    """`n` replies for each prompt in turn, each with `.tokens`, `.log_probs` and `.stopped`.

    Every rank of a sharded model must call it, each with its own prompts, or with none.

    Args:
        prompts: Lists of token ids, with no padding.
        temperature: 0 takes the most likely token.
        top_k, top_p: Draw from only so many of the best tokens, or from the fewest that hold this
            share of the probability. They leave the log-probabilities as they are.
        stop_tokens: Each of these ends a reply, and is a part of it. None takes the model's own.
        seed: With a sample's place in the result, it decides the sample's random draws.
    """
    settings = Sampling(max_new_tokens, n, temperature, top_k, top_p, stop_tokens, seed)
    return complete(model, prompts, settings)


def complete(
    model: Any,
    prompts: Iterable[Sequence[int]],
    settings: Sampling,
    *,
    on_step: Callable[[], Any] = lambda: False,
    places: Sequence[int] | None = None,
    limits: Sequence[int] | None = None,
) -> list[Reply]:
    """`generate`, for the command.

    Args:
        on_step: Called before each forward. If it returns true, this rank's replies end there.
        places, limits: For each prompt, what replaces its index in seeding, and `max_new_tokens`.
    """
    base = tree.base_model(model) if isinstance(model, torch.nn.Module) else model
    is_model = isinstance(base, PreTrainedModel) and base.can_generate()
    if not is_model or base.config.is_encoder_decoder:
        raise TypeError(
            "generate takes a causal language model of transformers or PEFT, not a "
            f"{type(base).__name__}. Pass one that has its head."
        )
    with engine_for(model) as engine:
        if engine is None:
            raise RuntimeError("This model is in the middle of generating. Call it afterwards.")
        with engine.ranks.together():
            settings.check()
            words = base.config.get_text_config().vocab_size
            stops = _stop_tokens(base, settings.stop_tokens, words)
            settings = settings._replace(stop_tokens=stops)
            samples = samples_of(_prompts(prompts, words), settings, limits, places)
        if engine.serves(engine.obstacle(samples)):
            engine.run(samples, settings, on_step)
        else:
            stock.run(model, engine.ranks, samples, settings, on_step)
    return [sample.reply for sample in samples]


def _prompts(prompts: Iterable[Any], words: int) -> list[tuple[int, ...]]:
    given = [_token_ids(f"prompts[{index}]", each, words) for index, each in enumerate(prompts)]
    if () in given:
        raise ValueError(
            f"prompts[{given.index(())}] is empty. Give it a token, such as the one that begins "
            "a text."
        )
    return given


def _stop_tokens(base: Any, given: Any, words: int) -> tuple[int, ...]:
    if given is not None:
        return _token_ids("stop_tokens", given, words)
    own = base.generation_config.eos_token_id
    return () if own is None else tuple(torch.as_tensor(own).flatten().tolist())


def _token_ids(name: str, tokens: Any, words: int) -> tuple[int, ...]:
    try:
        ids = tuple(map(operator.index, tokens.tolist() if torch.is_tensor(tokens) else tokens))
    except TypeError:
        raise TypeError(
            f"{name} is {tokens!r:.60}; use a list of token ids, such as tokenizer.encode(text)."
        ) from None
    if wrong := [token for token in ids if not 0 <= token < words]:
        raise ValueError(
            f"{name} holds {wrong[0]}, but the model has {words} tokens. Use its own tokenizer."
        )
    return ids
