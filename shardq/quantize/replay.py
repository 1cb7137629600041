"""Taking every batch through a model one block at a time.

[Note: Replay] A forward cannot be paused, and only the model knows what it passes to each block.
So the forward is run again for every block: those before it return what they returned before, and
the one after it ends the run. Only the latest output of each list of blocks is kept. The others
come back as NaN, which shows up a model that does need them, as in `x = x + block(x)`. Such a
model is started again with `keep_all`.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardq._compat.torch_internals import map_instances
from shardq.quantize.batches import Batch

_LISTS = (nn.ModuleList, nn.Sequential)


def blocks_of(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The members of the model's outermost lists of modules, by name, if they have parameters."""
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        if isinstance(module, _LISTS) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            if next(child.parameters(), None) is not None:
                found[prefix + name] = child
        else:
            found |= blocks_of(child, f"{prefix}{name}.")
    return found


class NeedsAllOutputs(Exception):
    """The forward failed where it had been given NaN. See [Note: Replay]."""


class _Stop(Exception):
    pass


@dataclass
class _Call:
    block: str
    output: Any
    # What the block left in the dictionaries it was given, such as keys for later blocks to share.
    notes: dict[int | str, Any]
    dropped: bool = False


@dataclass
class Progress:
    """How far one batch has come."""

    batch: Batch
    calls: list[_Call] = field(default_factory=list)
    waits_for: str | None = None  # None once it is through.


class Replay:
    def __init__(self, model: nn.Module, blocks: dict[str, nn.Module], end: nn.Module | None):
        """Nothing from `end` on, usually the output head, is ever run."""
        self.keep_all = False
        self._model, self._blocks, self._end = model, blocks, end

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            for name, block in self._blocks.items():
                own = vars(block)
                if "forward" in own:
                    undo.callback(own.__setitem__, "forward", own["forward"])
                else:
                    undo.callback(own.pop, "forward")
                own["forward"] = partial(self._stand_in, name, block.forward)
            if self._end is not None:
                undo.enter_context(self._end.register_forward_pre_hook(_stop))
            yield

    def run(self, progress: Progress, block: str | None, advance: bool) -> None:
        """Run the batch through `block`, which it waits for, and with `advance` move it on.

        With None, only what lies between the blocks that it has passed is run.
        """
        self._progress, self._block, self._advance = progress, block, advance
        self._position, self._in_block = 0, False
        if advance:
            progress.waits_for = None
        try:
            progress.batch.run(self._model)
        except _Stop:
            pass
        except Exception as error:
            if self._in_block or not any(call.dropped for call in progress.calls):
                raise
            raise NeedsAllOutputs from error
        finally:
            del self._progress

    def _stand_in(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_block:  # One block calls another.
            return forward(*args, **kwargs)
        calls, position = self._progress.calls, self._position
        self._position += 1
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        shared = {key: value for key, value in given.items() if isinstance(value, MutableMapping)}
        if position < len(calls):
            call = calls[position]
            if call.block != name:
                raise ValueError(
                    f"The model ran {call.block}, then {name} in its place for the same batch. "
                    "Calibration needs a forward that repeats itself."
                )
            for key, note in call.notes.items():
                shared[key].update(note)
            return _copied(call.output)
        if name != self._block:
            if self._advance:
                self._progress.waits_for = name
            raise _Stop
        self._block, self._in_block = None, True
        output = forward(*args, **kwargs)
        self._in_block = False
        if not self._advance:
            raise _Stop
        for call in () if self.keep_all else calls:
            if not call.dropped and _list_of(call.block) == _list_of(name):
                call.output, call.dropped = map_instances(Tensor, _nan_like, call.output), True
        calls.append(_Call(name, output, {key: copy.copy(note) for key, note in shared.items()}))
        return _copied(output)


def _stop(*_: Any) -> None:
    raise _Stop


def _list_of(block: str) -> str:
    return block.rpartition(".")[0]


def _copied(output: Any) -> Any:
    """The model may go on to change it in place."""
    return map_instances(Tensor, torch.clone, output)


def _nan_like(tensor: Tensor) -> Tensor:
    """It takes no memory."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.new_full((), torch.nan).expand_as(tensor)
