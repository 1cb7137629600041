"""`shardq eval`: the held-out loss or reward with the adapter and without it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from shardq import _world
from shardq.finetune.console import say
from shardq.finetune.rl.rewards import Rewards
from shardq.finetune.rl.rollouts import Rollouts
from shardq.finetune.run.source import Source
from shardq.finetune.run.step import Stepper
from shardq.finetune.settings.options import Options, check_objective
from shardq.finetune.settings.record import Record
from shardq.finetune.setup import inputs, teacher
from shardq.finetune.setup.data import Data, choose_generations
from shardq.finetune.setup.model import Model
from shardq.finetune.subcommands.trained import Trained
from shardq.parallel import shards


@contextmanager
def _without_adapter(model: Model) -> Iterator[None]:
    # PEFT sets requires_grad, which must reach the shards rather than gathered copies.
    shards.reshard(model.module)
    with model.module.disable_adapter():
        yield
        shards.reshard(model.module)


def _check_split(trained: Trained, options: Options, data: Data, stored: Any) -> None:
    """One sample more or fewer shuffles them all, and trained ones would count as held out."""
    is_same = stored.settings["data"] == data.fingerprint
    if not (is_same or inputs.former_fingerprint(options, trained.tokenizer, data, stored)):
        raise ValueError(
            "the run's data, as it is now and with these flags, gives other samples than the run "
            "had, so its held-out ones cannot be found again; name held-out files with --data"
        )


def run(trained: Trained) -> None:
    options = replace(trained.options, compile=False)
    if not trained.knows_data:
        raise ValueError(f"{options.adapter} is not in a run's folder; name the data with --data")
    if "data" in trained.request.given:
        options = replace(options, eval_data=options.data)
    if options.eval_data:
        options = replace(options, data=(), data_weights=())
    with _world.together():
        check_objective(options)
        teacher.check(options, trained.tokenizer)
    options = choose_generations(options)
    data = inputs.read_samples(options, trained.config, trained.tokenizer)
    if not len(data.held_out):
        raise ValueError("the run held out no samples; name some with --data")
    if trained.run and not options.eval_data:
        _check_split(trained, options, data, Record.read(trained.run))
    with Rewards(options, data.columns) if options.reward else nullcontext() as rewards:
        model = Model(trained.load(), options, trained.device)
        taught_by = teacher.Teacher(options, model) if options.teacher else None
        if options.pack and not model.packs:
            data = data.unpacked(options)

        corpus, rows = data.held_out.corpus, len(data.held_out.order)
        counted = f"{data.held_out.count():,} " + ("pairs" if corpus.paired else "tokens with loss")
        counted += f" in {rows:,} samples" * (not corpus.paired)
        say("data", f"{rows:,} prompts" if options.generations else counted, *corpus.remarks)
        stepper = Stepper(model, options, taught_by, partial(_without_adapter, model))
        source = Source(stepper, data, options)
        if options.generations:
            source = Rollouts(stepper, data, options, trained.tokenizer, rewards)
        tuned = source.evaluate(0)
        with _without_adapter(model):
            plain = defaultdict(lambda: math.nan, source.evaluate(0))
    width = max(map(len, tuned))
    say(
        "result",
        f"{'':<{width}}  with adapter  without",
        *(f"{name:<{width}}  {tuned[name]:12.4f}  {plain[name]:7.4f}" for name in tuned),
    )
