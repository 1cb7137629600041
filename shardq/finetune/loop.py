"""The training loop."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from shardq import _world
from shardq.data import batches
from shardq.finetune.console import say
from shardq.finetune.report.progress import Progress
from shardq.finetune.rl.rewards import RewardError
from shardq.finetune.run.folder import RunFolder
from shardq.finetune.run.outputs import Outputs
from shardq.finetune.run.source import Source
from shardq.finetune.run.step import learning_rate
from shardq.finetune.run.stopping import Stopped
from shardq.finetune.settings.record import held_out_score
from shardq.finetune.setup import memory


def train(
    source: Source,
    outputs: Outputs,
    progress: Progress,
    generate: Callable[[], list[dict[str, str]]],
    start: int,
) -> int:
    """Run the steps after `start`, and return the last. Its number gives a step's data and rate."""
    folder, options, stepper, data = outputs.folder, outputs.options, source.stepper, source.data
    step, saved, total = start, start, source.total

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
            values = finite(source.evaluate(step), "eval_")
            progress.record(step, **values)
            outputs.keep_if_best(step, values)
        progress.record_generations(step, generate())
        patience = options.early_stopping
        return bool(patience) and _evaluations_since_best(folder) >= patience

    try:
        # On resuming too: the stop may have cut an evaluation short.
        stalled = (step == 0 or due(options.eval_every)) and evaluate()
        while step < total and not stalled:
            began = time.perf_counter()
            (sequences, about), rate = (
                source.batch(step + 1),
                learning_rate(options, step + 1, total),
            )
            sampled = time.perf_counter()
            values = stepper.train(sequences, rate, step + 1) | about
            if options.generations:
                values["train_seconds"] = time.perf_counter() - sampled
            step += 1
            tokens = batches.count_tokens(sequences)
            progress.record(
                step,
                **finite(values | {"lr": rate}),
                tokens=tokens,
                tokens_per_second=round(tokens / (time.perf_counter() - began), 1),
                **memory.peaks(stepper.model.device),
            )
            if step == total and sequences and not len(data.held_out):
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
    except RewardError as error:
        if step > saved:
            folder.save(stepper, step)
        kept = (
            f"Step {step} is saved; mend that, then add --resume" if step else "Nothing was trained"
        )
        raise ValueError(f"{error}. {kept}") from None
    if step < total:
        trend = "reward no longer rises" if options.reward else "loss no longer falls"
        say("stopped", f"early, after step {step}: the held-out {trend}")
    return step


def _evaluations_since_best(folder: RunFolder) -> int:
    """From the log, so that a resumed run stops where an undisturbed one does. A collective."""
    with _world.together():
        entries = [] if _world.rank() else folder.metrics.read()
    scores = _world.gather([s for s in map(held_out_score, entries) if s is not None])[0]
    return len(scores) - 1 - scores.index(min(scores))
