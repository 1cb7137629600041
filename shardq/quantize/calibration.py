"""Calibration: packing a model's weights again, by how some batches use them.

Every block gets the inputs that the dense model would give it. So it runs only once for each
batch, and what one block is rounded to has no bearing on the others.
"""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.hub import tqdm

from shardq import _world
from shardq.kernels.scales import read_tensor_scales
from shardq.quantize import solver, updates
from shardq.quantize.batches import Batch, Calibration, read_batches
from shardq.quantize.moments import Key, Moments, Watcher
from shardq.quantize.replay import NeedsAllOutputs, Progress, Replay, blocks_of
from shardq.tensor.nf4 import NF4Tensor

# A block whose moments would take more, as one with many experts may, is run several times.
MOST_MOMENT_BYTES = 4 << 30


@dataclass
class Share:
    """The part of a packed weight that this process holds: from `first` on, along dimension 0."""

    weight: NF4Tensor
    first: int = 0


def recode_(model: nn.Module, packed: Mapping[str, NF4Tensor], calibration: Calibration) -> None:
    """Overwrite `packed`, which holds weights of the dense `model` by their names.

    Of tied weights only the first is written. Embeddings are looked up, and stay as they are.
    """
    if blank := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise ValueError(
            f"Calibration runs the model, but {blank[0]} is on the meta device. "
            "Load the weights first, or use shardq.from_pretrained(..., calibration=batches)."
        )
    batches = read_batches(calibration, model)
    first_names = {model.get_parameter(name): name for name in reversed(list(packed))}.values()
    shares = {
        name: Share(packed[name])
        for name in reversed(first_names)
        if not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
    }
    if shares:
        device = next(model.parameters()).device
        bar = partial(tqdm, disable=not (sys.stderr and sys.stderr.isatty()))
        Calibrator(model, shares, batches, device).run(bar)


class Calibrator:
    def __init__(
        self,
        model: nn.Module,
        shares: Mapping[str, Share],
        batches: list[Batch],
        device: torch.device,
        *,
        collective: bool = False,
        loaded: Callable[[str], AbstractContextManager[Any]] = nullcontext,
        updating: bool = False,
    ) -> None:
        """Prepare to overwrite `shares`, which go by the names of the dense `model`'s weights.

        If `collective`, all ranks do this together, each with its own `batches`, if any. A block
        has to have its values only within `loaded(name)`. If `updating`, the shares are of linear
        layers, and hold what the model's weights were before an update that has to survive.
        """
        self._model, self._shares, self._loaded = model, shares, loaded
        self._collective, self._updating = collective, updating
        self._batches = [Batch(batch.args, batch.kwargs, device) for batch in batches]
        self._blocks = blocks_of(model)
        self._replay = Replay(model, self._blocks, unused_head(model, shares))
        self._left = dict.fromkeys(shares)
        self._solved: set[Key] = set()
        self._progress: list[Progress] = []
        with self._together():
            for name, share in shares.items():
                if share.weight.shape[1:] != self._dense(name).shape[1:]:
                    raise NotImplementedError(
                        f"Calibration needs weights that are sharded along dimension 0, and {name} "
                        "is not. Have shard_placement_fn return Shard(0) or None for it."
                    )

    def run(self, bar: Callable[..., Any]) -> None:
        """`bar` is like `tqdm`."""
        self._bar = bar(total=len(self._shares), desc="Calibrating", unit="weight")
        with self._bar, torch.no_grad(), _evaluating(self._model), self._replay.installed():
            if not self._attempt():
                self._replay.keep_all = True
                self._attempt()
            self._bar.update(len(self._left))
        self._report()

    def _attempt(self) -> bool:
        """Go through the model. False if it needs outputs that were dropped: [Note: Replay]."""
        self._progress = [Progress(batch) for batch in self._batches]
        sound = self._visit(None, [], self._progress, advance=True)
        while sound and self._left:
            awaited = {p.waits_for for p in self._progress}
            awaited = awaited.union(*self._gather(awaited))
            block = next((name for name in self._blocks if name in awaited), None)
            if block is None:
                # Weights between the blocks, and those of blocks that are used but never called.
                rest = [name for name in self._left if not self._dense(name).is_meta]
                return not rest or self._visit(None, rest, self._progress, advance=False)
            names = [name for name in self._left if name.startswith(f"{block}.")]
            with self._loaded(block):
                waiting = [p for p in self._progress if p.waits_for == block]
                sound = self._visit(block, names, waiting, advance=True)
        return sound

    def _visit(
        self, block: str | None, names: list[str], waiting: list[Progress], advance: bool
    ) -> bool:
        weights = {name: self._dense(name) for name in names}
        groups = _groups(weights)
        for keys in groups:
            watcher, sound = Watcher(weights, keys), True
            with self._together(), self._hiding_padding(watcher, weights):
                try:
                    for progress in waiting:
                        watcher.real = progress.batch.real_tokens()
                        with watcher if keys else nullcontext():
                            self._replay.run(progress, block, advance and keys is groups[-1])
                except NeedsAllOutputs:
                    sound = False
            moments = watcher.finish(self._collective)
            finite = all(found.total.diagonal().isfinite().all() for found in moments.values())
            if not all(self._gather(sound and finite)) and not self._replay.keep_all:
                return False
            with self._together():
                self._solve(weights, moments)
        for name in names:
            del self._left[name]
        self._bar.update(len(names))
        return True

    def _solve(self, weights: dict[str, Tensor], moments: dict[Key, Moments]) -> None:
        total, usage = None, None
        for name, index in list(moments):
            found, share = moments.pop((name, index)), self._shares[name]
            dense = weights[name].detach()
            shard: Any = share.weight
            held = range(share.first, share.first + len(shard))
            if not held or (dense.dim() == 3 and index not in held):
                continue
            if total is None or not _same(total, found.total):
                del usage
                total, usage = found.total, solver.usage_of(found.total, int(found.tokens))
            if usage is None:
                continue
            rows_are_inputs, kept = found.rows_are_inputs, slice(held.start, held.stop)
            if dense.dim() == 3:
                dense, shard, kept = dense[index], shard[index - share.first], slice(None)
            if shard._form == "transposed":
                dense, shard, rows_are_inputs = dense.T, shard.T, not rows_are_inputs
            if not rows_are_inputs:
                dense, kept = dense[kept], slice(None)
            with torch.autocast(dense.device.type, enabled=False):
                if self._updating:
                    packed = updates.solve(shard.to(dense.device), dense, total, usage)
                else:
                    fmt = shard.row_format
                    tensor_scale = read_tensor_scales(shard.packed[:1], fmt)  # As on other ranks.
                    packed = solver.solve(dense, usage, fmt, rows_are_inputs, tensor_scale)
            shard.packed.copy_(packed[kept])
            self._solved.add((name, index))

    @contextmanager
    def _hiding_padding(self, watcher: Watcher, weights: dict[str, Tensor]) -> Iterator[None]:
        """Once tokens are dealt to experts, padding can only be told by its being zero."""

        def hide(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            return (watcher.without_padding(args[0]), *args[1:]) if args else None

        stacks = (name for name, weight in weights.items() if weight.dim() == 3)
        with ExitStack() as hooks:
            for experts in {name.rpartition(".")[0] for name in stacks}:
                module = self._model.get_submodule(experts)
                hooks.enter_context(module.register_forward_pre_hook(hide))
            yield

    def _report(self) -> None:
        solved = Counter(name for name, _ in set().union(*self._gather(self._solved)))
        counts = {name: self._dense(name).shape[:-2].numel() for name in self._shares}
        plain = Counter(counts) - solved
        if plain and self._updating:
            raise ValueError(
                f"The adapter on {next(iter(plain))} would be lost: calibration gave that layer "
                f"fewer than {solver.FEWEST_TOKENS} tokens, or inputs that are not finite. Pass "
                "batches of every kind that it was trained on, or use format='merged'."
            )
        if plain and not (self._collective and _world.rank()):
            warnings.warn(
                f"{sum(plain.values())} of {sum(counts.values())} matrices are quantized without "
                f"calibration, starting in {next(iter(plain))}. They saw fewer than "
                f"{solver.FEWEST_TOKENS} tokens, or inputs that are not finite. More batches, of "
                "every kind that the model takes, would reach more of them.",
                stacklevel=5,
            )

    def _dense(self, name: str) -> Tensor:
        return self._model.get_parameter(name)

    def _gather(self, value: Any) -> list[Any]:
        return _world.gather(value) if self._collective else [value]

    def _together(self) -> AbstractContextManager[None]:
        return _world.together() if self._collective else nullcontext()


def unused_head(model: nn.Module, names: Mapping[str, Any]) -> nn.Module | None:
    """The output head, unless it has one of the weights that are calibrated."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if head is None or {*head.parameters()} & {*map(model.get_parameter, names)}:
        return None
    return head


def _groups(weights: dict[str, Tensor]) -> list[list[Key]]:
    """The matrices of `weights`, in groups whose moments fit in memory together."""
    groups: list[list[Key]] = [[]]
    used = 0
    for name, weight in weights.items():
        size = 4 * max(weight.shape[-2:]) ** 2  # Which of the two is the input is not known yet.
        for index in range(weight.shape[:-2].numel()):
            if groups[-1] and used + size > MOST_MOMENT_BYTES:
                groups.append([])
                used = 0
            groups[-1].append((name, index))
            used += size
    return groups


def _same(a: Tensor, b: Tensor) -> bool:
    return a.device == b.device and torch.equal(a, b)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in training.items():
            module.training = mode
