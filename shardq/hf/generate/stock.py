"""`shardq.generate` through transformers' `generate`, with the engine's sampler."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor

from shardq._compat import torch_internals
from shardq.generation.sampler import Sampling, choose
from shardq.generation.scheduler import Sample, samples_of
from shardq.generation.shards import Lockstep, Ranks
from shardq.hf import tree
from shardq.hf.generate.forward import without_dropout
from shardq.parallel import shards

_MOST_ROWS = 32


def run(
    model: Any,
    ranks: Ranks,
    samples: Sequence[Sample],
    settings: Sampling,
    on_step: Callable[[], Any],
) -> None:
    """Only prompts of one length share a batch, since not every model keeps padding out."""
    alike: dict[tuple[int, int], list[Sample]] = {}
    for sample in samples:
        alike.setdefault((len(sample.prompt), sample.most), []).append(sample)
    batches = [
        g[at : at + _MOST_ROWS] for g in alike.values() for at in range(0, len(g), _MOST_ROWS)
    ]
    model, is_abandoned = torch_internals.unwrap(model), False
    with without_dropout(model), Lockstep(ranks) as lockstep:
        for batch in islice(chain(batches, repeat([])), ranks.most(len(batches))):
            if lockstep.has_failed:
                break
            call = _Call([] if is_abandoned else batch, settings, lockstep, on_step)
            call.run(model, ranks.most(max((sample.most for sample in call.samples), default=0)))
            is_abandoned |= call.is_abandoned
    shards.reshard(model)


class _Call:
    """One batch. Without samples it runs a filler, since other ranks need its shards."""

    def __init__(
        self, samples: list[Sample], settings: Sampling, lockstep: Lockstep, on_step: Any
    ) -> None:
        self.samples, self._settings, self._lockstep = samples, settings, lockstep
        self._rows = samples or samples_of([(0,)], Sampling(1))
        self._on_step, self.is_abandoned = on_step, False
        self._logits: Any = None

    def run(self, model: Any, steps: int) -> None:
        if not steps:
            return
        base = tree.base_model(model)
        device = shards.compute_device(next(base.get_input_embeddings().parameters()))
        ids = torch.tensor([sample.prompt for sample in self._rows], device=device)
        with base.register_forward_hook(self._note), warnings.catch_warnings():
            # Offloaded weights are on the host, which it warns about.
            warnings.filterwarnings("ignore", "You are calling .generate")
            model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=steps,
                logits_processor=[self._choose],
                stopping_criteria=[self._is_over],
                **{"do_sample": False, "num_beams": 1, "num_return_sequences": 1},
                **{"eos_token_id": None, "stop_strings": None, "max_time": None},
                use_cache=True,  # Context parallelism splits a forward that has none.
                synced_gpus=False,
                disable_compile=True,
            )

    def _note(self, module: Any, args: Any, output: Any) -> None:
        """The logits as they are before the processors that the model's own config asks for."""
        self._logits = output.logits[:, -1]

    def _choose(self, ids: Tensor, scores: Tensor) -> Tensor:
        draws = scores.new_tensor([sample.draw() for sample in self._rows], dtype=torch.float64)
        tokens, log_probs = choose(self._logits.to(scores.device), draws, self._settings)
        stops = frozenset(self._settings.stop_tokens or ())
        with self._lockstep.deferring(Exception):
            chosen = zip(self.samples, tokens.tolist(), log_probs.tolist(), strict=False)
            for sample, token, log_prob in () if self.is_abandoned else chosen:
                sample.extend(token, log_prob, stops)
            self.is_abandoned |= bool(self._on_step())
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0)

    def _is_over(self, ids: Tensor, scores: Any) -> Tensor:
        is_busy = not (self.is_abandoned or all(sample.done for sample in self.samples))
        return ids.new_full((len(ids),), not self._lockstep.goes_on(is_busy), dtype=torch.bool)
