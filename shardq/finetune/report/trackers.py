"""TensorBoard and Weights & Biases, which get what `metrics.jsonl` gets."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from shardq import _world
from shardq.finetune.run.folder import RunFolder
from shardq.finetune.settings.options import Options

Tracker = Callable[[int, dict[str, float]], None]


def check_installed(options: Options) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(options, name) and not find_spec(name):
            raise ImportError(f"--{name} needs `pip install {name}`")


@contextmanager
def tensorboard(folder: RunFolder, start: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            board.add_scalar(name, value, step)

    first_new = start + 1 if start else 0
    with SummaryWriter(str(folder.path / "tensorboard"), purge_step=first_new) as board:
        yield log


@contextmanager
def _wandb(folder: RunFolder) -> Iterator[Tracker]:
    import wandb

    try:
        run = wandb.init(
            id=os.environ.get("WANDB_RUN_ID") or folder.record.id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or "shardq",
            name=os.environ.get("WANDB_NAME") or folder.path.resolve().name,
            dir=os.environ.get("WANDB_DIR") or folder.path,
        )
    except wandb.Error as error:
        raise ValueError(
            f"--wandb cannot start: {error}. Run `wandb login`, or set WANDB_MODE=offline"
        ) from error
    with run:
        run.config.update(folder.record.settings, allow_val_change=True)
        # Its own step may only rise, so it would drop the steps that a resumed job repeats.
        run.define_metric("*", step_metric="step")
        yield lambda step, values: run.log({"step": step, **values})


@contextmanager
def remote(folder: RunFolder, options: Options) -> Iterator[list[Tracker]]:
    """Those that need a login, to be started before the model loads. A collective."""
    with ExitStack() as running:
        with _world.together():
            wanted = options.wandb and _world.rank() == 0
            trackers = [running.enter_context(_wandb(folder))] if wanted else []
        yield trackers
