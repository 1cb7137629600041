"""The training loop."""

from __future__ import annotations

import math
import time

from shardq.data import batches
from shardq.finetune import memory
from shardq.finetune.data import Data
from shardq.finetune.folder import RunFolder
from shardq.finetune.options import Options
from shardq.finetune.report import Progress, say
from shardq.finetune.step import Stepper, learning_rate
from shardq.finetune.stopping import Stopped


def count_steps(options: Options, data: Data) -> int:
    return options.steps or math.ceil(
        options.epochs * math.ceil(len(data.train) / options.batch_size)
    )


def train(
    stepper: Stepper, data: Data, folder: RunFolder, options: Options, start: int, total: int
) -> None:
    """Run steps `start + 1` to `total`. The step number alone gives the data and the rate."""
    step = saved = start
    upcoming = batches.steps(data.train, options.batch_size, options.seed, start)

    def due(every: int) -> bool:
        return step == total or (every > 0 and step % every == 0)

    def check(**values: float) -> dict[str, float]:
        for name, value in values.items():
            if not math.isfinite(value):
                kept = f"the checkpoint of step {saved} is intact" if saved else "nothing was saved"
                wider = ", or a new run with a wider --dtype" if options.dtype == "fp16" else ""
                raise FloatingPointError(
                    f"{name} is {value} at step {step}; {kept}. Try a lower --lr{wider}"
                )
        return values

    def evaluate_if_due() -> None:
        if len(data.held_out) and (step == 0 or due(options.eval_every)):
            progress.record(step, **check(eval_loss=stepper.evaluate(data.held_out)))

    with Progress(folder, options, start, total) as progress:
        try:
            evaluate_if_due()  # On resuming too: the stop may have cut an evaluation short.
            while step < total:
                began = time.perf_counter()
                sequences, rate = next(upcoming), learning_rate(options, step + 1, total)
                loss, norm = stepper.train(sequences, rate)
                step += 1
                tokens = batches.count_tokens(sequences)
                progress.record(
                    step,
                    **check(loss=loss, grad_norm=norm),
                    lr=rate,
                    tokens=tokens,
                    tokens_per_second=round(tokens / (time.perf_counter() - began), 1),
                    **memory.peaks(stepper.model.device),
                )
                evaluate_if_due()
                if step == total and not len(data.held_out):
                    check(loss=stepper.evaluate(sequences))  # No later step will test this update.
                if due(options.save_every):
                    folder.save(stepper, step)
                    saved = step
        except Stopped as stop:
            if step > saved:
                folder.save(stepper, step)
            say("stopped", f"by {stop} after step {step}; add --resume to continue")
            raise
