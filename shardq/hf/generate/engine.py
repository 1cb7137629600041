"""One call's use of a model: gathering its weights, sharing out the free memory, and the loop."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import psutil
import torch
from torch.distributed.fsdp import FSDPModule

from shardq import _world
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
from shardq.parallel.replicas import averaging
from shardq.training import budget, capture


@dataclass
class _Use:
    """Of one model. A call changes its modules, so calls take turns."""

    lock: Any = field(default_factory=RLock)
    is_open: bool = False
    is_running: bool = False
    said: set[str] = field(default_factory=set)


_uses: WeakKeyDictionary[Any, _Use] = WeakKeyDictionary()


def warn_of_transformers(reason: str) -> None:
    warnings.warn(
        f"shardq leaves generation to transformers, which is much slower: {reason}.", stacklevel=1
    )


def free_bytes(device: torch.device) -> float:
    if (gauge := budget.gauge_for(device)) is not None:
        return gauge.usable() - gauge.allocated() - gauge.pooled()
    return psutil.virtual_memory().available / 2 / _world.local_size()


def recorder_for(like: torch.Tensor) -> Any:
    """None where the kernels' references run, which read sizes on the host."""
    return capture.CudaRecorder(like.device) if has_triton(like.device, like.dtype) else None


@contextmanager
def engine_for(model: Any) -> Iterator[Engine | None]:
    """None within another call of this thread, as when that has turned to transformers."""
    base = tree.base_model(model)
    use = _uses.setdefault(base, _Use())
    with use.lock, ExitStack() as undo:
        if use.is_running and any(isinstance(module, FSDPModule) for module in base.modules()):
            raise RuntimeError(
                "A streamer or a stopping criterion called generate on the sharded model that is "
                "generating. Make that call afterwards, or on another model."
            )
        if use.is_open:
            yield None
            return
        use.is_open = True
        undo.callback(setattr, use, "is_open", False)
        yield Engine(model, use)


class Engine:
    def __init__(self, model: Any, use: _Use) -> None:
        self._model, self._base, self._use = (
            torch_internals.unwrap(model),
            tree.base_model(model),
            use,
        )
        self._owner: Any = next(filter(family_of, self._base.modules()), None)
        stack = getattr(self._owner, "_shardq_stack", None)
        self._path: Any = stack and stack.fast_path
        self._is_trained = stack and any(p.requires_grad for p in self._base.parameters())
        self.splits_batches = bool(self._path and self._path.context_mesh is not None)
        if stack:
            stack.runner.gathers.hold(0)
        shards.reshard(self._model)
        with torch.inference_mode(False):
            averaging.synchronize(self._base.base_model)
        self.ranks = Ranks(self._model)

    def serves(self, obstacle: str | None, whole_world: bool = False) -> bool:
        """Whether no rank has an obstacle. If one has, it warns, once. A collective."""
        found = _world.gather(obstacle) if whole_world else self.ranks.gather(obstacle)
        if (reason := next(filter(None, found), None)) and reason not in self._use.said:
            self._use.said.add(reason)
            warn_of_transformers(reason)
        return reason is None

    def obstacle(self, samples: Sequence[Sample]) -> str | None:
        if self._owner is None or self._base.config.is_encoder_decoder:
            return f"it has no entry for {self._base.config.model_type} models"
        if reason := obstacles.of_model(self._model, self._base):
            return reason
        config, layers = self._owner.config, self._owner.layers
        if config.num_hidden_layers != len(layers):
            return "its config leaves out some of its blocks"
        self._path = self._path or FastPath(self._owner, layers, Products(False), None)
        with evaluating(self._base):
            return self._path.obstacle() or obstacles.of_length(config, _longest(samples))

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
            undo.callback(setattr, self._use, "is_running", False)
            self._use.is_running = True
            if device.type == "cuda" and self._is_trained:
                # A training step reads the peak as its own need, and the cache took what was free.
                undo.callback(torch.cuda.reset_peak_memory_stats, device)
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
