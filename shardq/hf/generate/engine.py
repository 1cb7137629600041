"""One call's use of a model: gathering its weights, sharing out the free memory, and the loop."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import psutil
import torch

from shardq._compat import torch_internals
from shardq.generation.budget import Budget
from shardq.generation.runner import Runner, idle_step
from shardq.generation.sampler import Sampling
from shardq.generation.scheduler import Sample
from shardq.generation.shards import Gathered, Lockstep, Ranks
from shardq.hf import tree
from shardq.hf.families.table import family_of
from shardq.hf.generate import obstacles
from shardq.hf.generate.forward import Forward, evaluating
from shardq.hf.optimize.fast_path import FastPath
from shardq.hf.optimize.linears import Products
from shardq.kernels.step import has_triton
from shardq.parallel import shards
from shardq.parallel.experts import stays
from shardq.training import budget, capture

_said: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


def free_bytes(device: torch.device) -> float:
    if (gauge := budget.gauge_for(device)) is not None:
        return gauge.usable() - gauge.allocated() - gauge.pooled()
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return psutil.virtual_memory().available / 2 / sharers


def recorder_for(like: torch.Tensor) -> Any:
    """None where the kernels' references run, which read sizes on the host."""
    return capture.CudaRecorder(like.device) if has_triton(like.device, like.dtype) else None


class Engine:
    def __init__(self, model: Any) -> None:
        self._model, self._base = torch_internals.unwrap(model), tree.base_model(model)
        self._owner: Any = next(filter(family_of, self._base.modules()), None)
        self._path: Any = None
        if stack := getattr(self._owner, "_shardq_stack", None):
            self._path = stack.fast_path
            stack.runner.gathers.hold(0)
        shards.reshard(self._model)
        self.ranks = Ranks(self._model)

    def serves(self, samples: Sequence[Sample], other_obstacle: str | None = None) -> bool:
        """Whether it can run on every rank. If not, it says why, once. A collective."""
        found = self.ranks.gather(self._obstacle(samples) or other_obstacle)
        reason, said = next(filter(None, found), None), _said.setdefault(self._base, set())
        if reason and reason not in said:
            said.add(reason)
            warnings.warn(
                f"shardq leaves generation to transformers, which is much slower: {reason}.",
                stacklevel=1,
            )
        return reason is None

    def _obstacle(self, samples: Sequence[Sample]) -> str | None:
        if self._owner is None or self._base.config.is_encoder_decoder:
            return f"it has no entry for {self._base.config.model_type} models"
        if reason := obstacles.of_model(self._model, self._base):
            return reason
        self._path = self._path or FastPath(self._owner, self._owner.layers, Products(False), None)
        with evaluating(self._base):
            return self._path.obstacle() or obstacles.of_length(
                self._owner.config, _longest(samples)
            )

    def run(
        self, samples: Sequence[Sample], settings: Sampling, on_step: Callable[[], Any]
    ) -> None:
        """Fill in the samples' replies. A collective."""
        if not self.ranks.most(len(samples)):
            return
        embeddings = self._base.get_input_embeddings()
        device = shards.compute_device(next(embeddings.parameters()))
        # FSDP2 keeps what it allocates here for training, and a graph must hold autocast's casts.
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as undo:
            undo.callback(torch.cuda.empty_cache)
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            torch.clear_autocast_cache()
            gathered = Gathered(self._model, self._path.blocks)
            with gathered.ends():
                self._run(gathered, device, samples, settings, on_step)

    def _run(
        self,
        gathered: Gathered,
        device: torch.device,
        samples: Sequence[Sample],
        settings: Sampling,
        on_step: Callable[[], Any],
    ) -> None:
        forward, blocks = Forward(self._base, self._path, gathered), range(len(self._path.blocks))
        words = forward.probe(device)
        with evaluating(self._base):
            specs = [self._path.describe(index)[0] for index in blocks]
            plan = Budget(specs, samples, words, forward.like, free_bytes(forward.like.device))
            units = -self.ranks.most(-plan.units_that_fit(gathered.sizes))
            gathered.hold(units)
            plan.spend_on_units(gathered.sizes, units)
            held = list(filter(gathered.is_held, blocks))
            with self.ranks.together():
                for index in held:
                    forward.prepare(index, plan.copies_for(*forward.describe(index)))
                cache = plan.cache()
                in_step = len(held) < len(blocks) or any(map(stays, self._owner.modules()))
                recorder = None if in_step or not samples else recorder_for(forward.like)
                runner = Runner(forward, cache, samples, settings, recorder)
            if len(held) < len(blocks):
                warnings.warn(
                    "The free memory does not hold all the gathered weights, so shardq gathers "
                    "some blocks again for each token, which is much slower.",
                    stacklevel=1,
                )
            with forward.installed(min(_longest(samples) - 1, cache.longest)):
                if in_step:
                    _run_in_step(runner, partial(idle_step, forward, cache), self.ranks, on_step)
                    return
                with self.ranks.together():
                    while not on_step() and runner.has_work():
                        runner.step()


def _longest(samples: Sequence[Sample]) -> int:
    return max((len(sample.prompt) + sample.most for sample in samples), default=2)


def _run_in_step(
    runner: Runner, idle: Callable[[], None], ranks: Ranks, on_step: Callable[[], Any]
) -> None:
    """Each forward has collectives, so a rank that has finished goes on with fillers."""
    with Lockstep(ranks) as lockstep:
        is_busy = True
        while True:
            with lockstep.deferring(Exception):
                is_busy = not on_step() and is_busy and runner.has_work()
            if not lockstep.goes_on(is_busy):
                return
            with lockstep.deferring(FloatingPointError):
                runner.step() if is_busy else idle()
