"""What the user sees: the summary, the progress bar, the logs and the plot. Rank 0 only."""

from __future__ import annotations

import io
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist
from tqdm import tqdm

from shardq import _world
from shardq._compat.torch_internals import local_part
from shardq.finetune.console import say
from shardq.finetune.report import trackers
from shardq.finetune.run.contents import PLOT
from shardq.finetune.run.files import write_whole
from shardq.finetune.run.folder import PLOT_MARK, RunFolder
from shardq.finetune.settings.options import Options
from shardq.finetune.settings.record import held_out_score
from shardq.finetune.settings.share import DataShare
from shardq.finetune.setup import memory
from shardq.finetune.setup.model import Model, tables_of
from shardq.kernels.ops import backend
from shardq.tensor import NF4Tensor

_LOG_SECONDS = 60


def size(count: float) -> str:
    return f"{count / memory.GIB:.2f} GiB" if count >= memory.GIB else f"{count / 2**20:.2f} MiB"


def summarize(model: Model, options: Options, steps: int) -> None:
    parameters = list(model.module.parameters())
    shards = list(map(local_part, parameters))
    packed = [shard for shard in shards if isinstance(shard, NF4Tensor)]
    packed_bytes = sum(shard.packed.nbytes for shard in packed)
    dense_bytes = sum(shard.nbytes for shard in shards if not isinstance(shard, NF4Tensor))
    bits = 8 * packed_bytes / max(sum(shard.numel() for shard in packed), 1)
    tables = " or ".join(tables_of(model.module)).upper() or "4-bit"
    trained = sum(p.numel() for p in parameters if p.requires_grad)
    ranks, gpu = _world.size(), model.device.type == "cuda"
    world = f"{ranks} rank{'s' * (ranks > 1)} on {model.device.type}, backend {dist.get_backend()}"
    if options.shard_size < ranks:
        world += f", sharded in groups of {options.shard_size}"
    if options.context_parallel > 1:
        world += f", each sequence split over {options.context_parallel}"
    if gpu:
        world += f", expandable segments {'on' if memory.segments_expand() else 'off'}"
        world += ", ranks share a GPU" * _world.gpu_is_shared()
    say("world", world)
    say(
        "model",
        f"{options.model}: {sum(p.numel() for p in parameters) - trained:,} frozen parameters, "
        f"{trained:,} trained",
        f"{bits:.2f} bits per {tables} weight; a rank holds {size(packed_bytes)} packed "
        f"and {size(dense_bytes)} dense",
    )
    products = f" with {options.compute} products" if options.compute else ""
    say(
        "compute",
        f"{options.dtype}{products}, {backend(model.device)} kernels, "
        f"activations: {options.activations}",
    )
    stock = f"; {'compiled' if model.parts.compiled else 'eager'}, with {model.attention} attention"
    say("fast path", model.fast_path + ("" if model.is_fast else stock))
    each = " sequences" * bool(options.generations)
    at_once = f"{options.micro_batch_size}{each} at a time a rank"
    say("steps", f"{steps} of {options.step_contents}, {at_once}")
    if not model.chunked:
        say("note", "this model reworks its logits, so the loss holds all of them in memory")
    if options.batch_size % (shares := DataShare.of(options).size) and not options.generations:
        say("note", f"some ranks wait idle: --batch-size is not a multiple of {shares}")


class Progress(ExitStack):
    def __init__(
        self,
        folder: RunFolder,
        options: Options,
        start: int,
        total: int,
        remote: Sequence[trackers.Tracker],
    ) -> None:
        super().__init__()
        self._folder, self._total, self._trackers = folder, total, list(remote)
        self._logged = -float("inf")
        hidden = True if _world.rank() else None  # None hides it off a terminal.
        self._bar = self.enter_context(
            tqdm(total=total, initial=start, unit="step", disable=hidden, dynamic_ncols=True)
        )
        if options.tensorboard and _world.rank() == 0:
            self._trackers.append(self.enter_context(trackers.tensorboard(folder, start)))

    def record_generations(self, step: int, generations: list[dict[str, str]]) -> None:
        if _world.rank() or not generations:
            return
        for generation in generations:
            self._folder.generations.append({"step": step, **generation})
        if step in (0, self._total):
            say("prompt", repr(generations[0]["prompt"][-200:]))
            say("after" if step else "before", repr(generations[0]["reply"]))

    def record(self, step: int, **values: float) -> None:
        if _world.rank():
            return
        self._folder.metrics.append({"step": step, **values})
        for log in self._trackers:
            log(step, values)
        if "loss" in values:
            shown = "reward" if "reward" in values else "loss"
            text = f"{shown} {values[shown]:.4f}, {values['tokens_per_second']:,.0f} tokens/s"
            if "length" in values:  # Such a step may train on few of its tokens.
                text = f"{shown} {values[shown]:.4f}, {values['length']:,.0f} tokens a reply"
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update()
            due = step == self._total or time.monotonic() > self._logged + _LOG_SECONDS
            if self._bar.disable and due:
                self._logged = time.monotonic()
                say("step", f"{step}/{self._total}: {text}")
        if held_out_score(values) is not None:
            shown = "reward" if "eval_reward" in values else "loss"
            text = f"{shown} {values[f'eval_{shown}']:.4f}"
            if "eval_accuracy" in values:
                text += f", accuracy {values['eval_accuracy']:.0%}"
            prefix = f"eval_{shown}/"
            files = [
                f"{v:.4f} on {n.removeprefix(prefix)}"
                for n, v in values.items()
                if n.startswith(prefix)
            ]
            say("held out", f"{text} at step {step}", *files)


def conclude(folder: RunFolder) -> None:
    """Print the peaks and draw OUT/training.png."""
    if _world.rank():
        return
    from matplotlib.figure import Figure

    history = folder.metrics.read()

    def series(name: str) -> Any:
        return [(entry["step"], entry[name]) for entry in history if name in entry]

    sizes = {f"{kind}_gib": kind for kind in ("allocated", "reserved", "host")}
    shown = "reward" if folder.record.settings.get("reward") else "loss"
    held_out = f"eval_{shown}"
    panels = {shown: {shown: "training", held_out: "held out"}, "GiB on rank 0": sizes}
    if series("length"):
        panels["tokens in a reply"] = {"length": "training", "eval_length": "held out"}
    figure = Figure(figsize=(5 * len(panels), 4), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, label in names.items():
            if points := series(name):
                axes.plot(
                    *zip(*points, strict=True), "o-" if label == "held out" else "-", label=label
                )
        axes.set(xlabel="step", ylabel=title)
        if title != "reward":  # That may be negative.
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120, metadata={"Description": PLOT_MARK})
    if folder.may_draw_plot(folder.record):
        write_whole(folder.path / PLOT, picture.getvalue())
    else:
        say("note", f"no plot was drawn, as {folder.path / PLOT} is not this run's")
    tops = [
        f"{max(y for _, y in series(n)):.2f} GiB {kind}" for n, kind in sizes.items() if series(n)
    ]
    say("peak", ", ".join(tops))
    if best := folder.record.best:
        say("best", f"held-out {shown} {best[held_out]:.4f} at step {best['step']}")
