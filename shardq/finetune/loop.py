"""The training loop."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable

from shardq import _world
from shardq.data import batches
from shardq.finetune.console import say
from shardq.finetune.report.progress import Progress
from shardq.finetune.run.folder import RunFolder
from shardq.finetune.run.outputs import Outputs
from shardq.finetune.run.step import Stepper, learning_rate
from shardq.finetune.run.stopping import Stopped
from shardq.finetune.settings.options import Options
from shardq.finetune.setup import memory
from shardq.finetune.setup.data import Data


def count_steps(options: Options, data: Data) -> int:
    return options.steps or math.ceil(
        options.epochs * math.ceil(len(data.train) / options.batch_size)
    )


def train(
    stepper: Stepper,
    data: Data,
    outputs: Outputs,
    progress: Progress,
    generate: Callable[[], list[dict[str, str]]],
    start: int,
) -> int:
    """Run the steps after `start`, and return the last. Its number gives a step's data and rate."""
    folder, options = outputs.folder, outputs.options
    step, saved, total = start, start, count_steps(options, data)
    upcoming = batches.steps(data.train, options.batch_size, options.seed, start)

    def due(every: int) -> bool:
        return step == total or (every > 0 and step % every == 0)

    def finite(values: dict[str, float], prefix: str = "") -> dict[str, float]:
        for name, value in values.items():
            if not math.isfinite(value):
                kept = f"the checkpoint of step {saved} is intact" if saved else "nothing was saved"
                wider = ", or a new run with a wider --dtype" if options.dtype == "fp16" else ""
                remedy = "Try a lower --lr"
                if step == 0 or (step == 1 and "lr" in values):
                    weights = " and ".join(filter(None, [options.adapter, options.model]))
                    remedy = f"That is before any update: check the weights of {weights}"
                raise FloatingPointError(
                    f"{prefix}{name} is {value} at step {step}; {kept}. {remedy}{wider}"
                )
        return {prefix + name: value for name, value in values.items()}

    def evaluate() -> bool:
        """Returns whether to stop early."""
        if len(data.held_out):
            values = finite(held_out_losses(stepper.evaluate, data), "eval_")
            progress.record(step, **values)
            outputs.keep_if_best(step, values["eval_loss"])
        progress.record_generations(step, generate())
        patience = options.early_stopping
        return bool(patience) and _evaluations_since_best(folder) >= patience

    try:
        # On resuming too: the stop may have cut an evaluation short.
        stalled = (step == 0 or due(options.eval_every)) and evaluate()
        while step < total and not stalled:
            began = time.perf_counter()
            sequences, rate = next(upcoming), learning_rate(options, step + 1, total)
            values = stepper.train(sequences, rate, step + 1)
            step += 1
            tokens = batches.count_tokens(sequences)
            progress.record(
                step,
                **finite(values | {"lr": rate}),
                tokens=tokens,
                tokens_per_second=round(tokens / (time.perf_counter() - began), 1),
                **memory.peaks(stepper.model.device),
            )
            if step == total and not len(data.held_out):
                finite(stepper.evaluate(sequences))  # No later step will test this update.
            stalled = due(options.eval_every) and evaluate()
            if stalled or due(options.save_every):
                folder.save(stepper, step)
                saved = step
    except Stopped as stop:
        if step > saved:
            folder.save(stepper, step)
        say("stopped", f"by {stop} after step {step}; add --resume to continue")
        raise
    if step < total:
        say("stopped", f"early, after step {step}: the held-out loss no longer falls")
    return step


def held_out_losses(
    evaluate: Callable[[batches.Sequences], dict[str, float]], data: Data
) -> dict[str, float]:
    """With `loss/NAME` for each file, if there are several. No sample is run twice."""
    if not data.by_file:
        return evaluate(data.held_out)
    means: dict[str, float] = defaultdict(float)
    losses = {}
    for file, sequences in data.by_file.items():
        values = evaluate(sequences)
        losses[f"loss/{file}"] = values["loss"]
        for name, value in values.items():
            means[name] += value * sequences.count() / data.held_out.count()
    return {**means, **losses}


def _evaluations_since_best(folder: RunFolder) -> int:
    """From the log, so that a resumed run stops where an undisturbed one does. A collective."""
    with _world.together():
        entries = [] if _world.rank() else folder.metrics.read()
    losses = _world.gather([entry["eval_loss"] for entry in entries if "eval_loss" in entry])[0]
    return len(losses) - 1 - losses.index(min(losses))
