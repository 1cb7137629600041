"""The training loop."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from shardq.data import batches
from shardq.finetune.console import say
from shardq.finetune.report.progress import Progress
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
) -> None:
    """Run the steps after `start`. The step number alone gives the data and the rate."""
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
                raise FloatingPointError(
                    f"{prefix}{name} is {value} at step {step}; {kept}. Try a lower --lr{wider}"
                )
        return {prefix + name: value for name, value in values.items()}

    def evaluate() -> None:
        if len(data.held_out):
            values = finite(stepper.evaluate(data.held_out), "eval_")
            progress.record(step, **values)
            outputs.keep_if_best(step, values["eval_loss"])
        progress.record_generations(step, generate())

    try:
        if step == 0 or due(options.eval_every):
            evaluate()  # On resuming too: the stop may have cut an evaluation short.
        while step < total:
            began = time.perf_counter()
            sequences, rate = next(upcoming), learning_rate(options, step + 1, total)
            values = stepper.train(sequences, rate, step + 1)
            step += 1
            tokens = batches.count_tokens(sequences)
            progress.record(
                step,
                **finite(values),
                lr=rate,
                tokens=tokens,
                tokens_per_second=round(tokens / (time.perf_counter() - began), 1),
                **memory.peaks(stepper.model.device),
            )
            if step == total and not len(data.held_out):
                finite(stepper.evaluate(sequences))  # No later step will test this update.
            if due(options.eval_every):
                evaluate()
            if due(options.save_every):
                folder.save(stepper, step)
                saved = step
    except Stopped as stop:
        if step > saved:
            folder.save(stepper, step)
        say("stopped", f"by {stop} after step {step}; add --resume to continue")
        raise
