"""Where a step's sequences come from, and how the held-out data is measured."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from shardq.data import batches
from shardq.data.batches import PackedSequence, Sequences
from shardq.finetune.run.step import Stepper
from shardq.finetune.settings.options import Options
from shardq.finetune.setup.data import Data


def count_steps(options: Options, data: Data) -> int:
    return options.steps or options.iterations * math.ceil(
        options.epochs * math.ceil(len(data.train) / options.batch_size)
    )


class Source:
    """The data's own samples. Its methods are collectives."""

    def __init__(self, stepper: Stepper, data: Data, options: Options) -> None:
        self.stepper, self.data, self.options = stepper, data, options
        self.total = count_steps(options, data)
        self._upcoming: Iterator[list[PackedSequence]] | None = None

    def batch(self, step: int) -> tuple[list[PackedSequence], dict[str, float]]:
        """The sequences of `step`, and what to log of them. Steps are asked for in order."""
        if self._upcoming is None:
            size, seed = self.options.batch_size, self.options.seed
            self._upcoming = batches.steps(self.data.train, size, seed, step - 1)
        return next(self._upcoming), {}

    def evaluate(self, step: int) -> dict[str, float]:
        return held_out_means(self.data, lambda part: (self.stepper.evaluate(part), part.count()))


def held_out_means(
    data: Data, evaluate: Callable[[Sequences], tuple[dict[str, float], float]], main: str = "loss"
) -> dict[str, float]:
    """With `main/NAME` for each file, if there are several. No sample is run twice.

    `evaluate` gives means, and the count that they are means over.
    """
    if not data.by_file:
        return evaluate(data.held_out)[0]
    found = {file: evaluate(sequences) for file, sequences in data.by_file.items()}
    parts = defaultdict(list)
    for values, count in found.values():
        for name, value in values.items():
            parts[name].append((value, count))
    means = {n: sum(v * c for v, c in p) / sum(c for _, c in p) for n, p in parts.items()}
    if main == "reward":  # A mean of spreads is not the spread.
        means = {name: value for name, value in means.items() if not name.endswith("_std")}
    return means | {f"{main}/{file}": values[main] for file, (values, _) in found.items()}
