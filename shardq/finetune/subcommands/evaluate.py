"""`shardq eval`: the held-out loss with the adapter and without it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from shardq.finetune import loop
from shardq.finetune.console import say
from shardq.finetune.run.passes import Passes
from shardq.finetune.setup import inputs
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


def run(trained: Trained) -> None:
    options = replace(trained.options, compile=False)
    if not trained.knows_data:
        raise ValueError(f"{options.adapter} is not in a run's folder; name the data with --data")
    if "data" in trained.request.given:
        options = replace(options, eval_data=options.data)
    if options.eval_data:
        options = replace(options, data=(), data_weights=())
    data = inputs.read_samples(options, trained.config, trained.tokenizer)
    if not len(data.held_out):
        raise ValueError("the run held out no samples; name some with --data")
    model = Model(trained.load(), options, trained.device)
    if options.pack and not model.packs:
        data = data.unpacked(options)

    corpus, rows = data.held_out.corpus, len(data.held_out.order)
    counted = f"{data.held_out.count():,} " + ("pairs" if corpus.paired else "tokens with loss")
    say("data", counted + f" in {rows:,} samples" * (not corpus.paired), *corpus.remarks)
    passes = Passes(model, options, reference=partial(_without_adapter, model))
    tuned = loop.held_out_losses(passes.evaluate, data)
    with _without_adapter(model):
        plain = loop.held_out_losses(passes.evaluate, data)
    width = max(map(len, tuned))
    say(
        "result",
        f"{'':<{width}}  with adapter  without",
        *(f"{name:<{width}}  {tuned[name]:12.4f}  {plain[name]:7.4f}" for name in tuned),
    )
