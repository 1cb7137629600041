"""Replaying a block from CUDA graphs, where launching its kernels takes longer than running them.

A graph reads fixed addresses, but FSDP2 gathers each block's weights to new ones. So one pair of
graphs, forward and backward, is recorded on stand-in tensors and serves every block of that kind:
a call copies its tensors in, replays, and copies the results out. Nothing stays in the stand-ins
between replays, so any order of forwards and backwards is safe, and all graphs share one pool.
"""

from __future__ import annotations

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from shardq._compat import torch_internals
from shardq.nn.lora import saving_decoded
from shardq.tensor.nf4 import NF4Tensor
from shardq.training import budget

# Tokens times a block's weights, up to which the host is the limit on an H100. Keeping activations
# leaves the host less to do, and makes a replay copy more.
_MOST_WORK = {"recomputed": 2e12, "kept": 0.7e12}
# A shape is recorded once it has had this many passes, which also shows the peak of memory.
_EARLIER_PASSES = 2
_MOST_RECORDINGS = 12


class Recipe(NamedTuple):
    """All that a call to a block depends on, besides its input."""

    kind: Hashable  # Equal for blocks that launch the same kernels on tensors of the same shapes.
    slots: list[tuple[dict[Any, Any], Any]]  # The dictionary and key of each tensor that it reads.
    keywords: dict[str, Any]
    weights: int  # That multiply a token.
    features: int  # The outputs of those products.
    notes: list[dict[str, Tensor]]  # Dictionaries in which its forward leaves tensors.


def _bytes_of(tensor: Tensor) -> Tensor:
    """What to copy. Packed rows are whole 16-byte words, and wide elements copy faster."""
    return tensor._rows.view(torch.int64) if type(tensor) is NF4Tensor else tensor


def _stand_in_for(tensor: Tensor) -> Tensor:
    if type(tensor) is NF4Tensor:
        return NF4Tensor(tensor._rows.clone(), tensor._format, tensor.dtype, tensor._form)
    twin = tensor.detach().clone()
    return nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()

    def rehearse(self, function: Callable[[], Any]) -> None:
        """Libraries allocate their workspaces at a stream's first use, which no graph may hold."""
        stream, current = _recording_stream(self._device), torch.cuda.current_stream(self._device)
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            function()
        current.wait_stream(stream)

    def record(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """A function that replays the kernels, and the tensors that they write."""
        graph, stream = torch.cuda.CUDAGraph(), _recording_stream(self._device)
        # Other threads, such as NCCL's watchdog, go on calling CUDA.
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            results = function()
        return graph.replay, results


@contextmanager
def _uncached_casts() -> Iterator[None]:
    """Autocast would reuse the rehearsal's cast of a trained weight, and the graph have none."""
    was_cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_cached)


class _Recording:
    """A block's forward and backward on stand-ins for its tensors, which come in one list."""

    def __init__(
        self,
        run: Callable[[Tensor], Tensor],
        hidden: Tensor,
        stand_ins: list[Tensor],
        notes: list[dict[str, Tensor]],
        recorder: Any,
    ) -> None:
        self.hidden, self.grad = hidden.detach().clone().requires_grad_(), torch.zeros_like(hidden)
        self.targets = [_bytes_of(tensor.detach()) for tensor in stand_ins]
        # `_foreach_copy_` is one kernel only for tensors of one dtype.
        dtypes = [target.dtype for target in self.targets]
        self.groups = [[i for i, d in enumerate(dtypes) if d == one] for one in set(dtypes)]
        self.trained_at = [index for index, tensor in enumerate(stand_ins) if tensor.requires_grad]
        self.trained = [stand_ins[index] for index in self.trained_at]
        saved: dict[int, Any] = {}

        def note(tensor: Tensor) -> Tensor:
            if type(tensor) is Tensor and tensor.device == hidden.device and tensor.numel():
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        def forward() -> Tensor:
            saved.clear()
            with saved_tensors_hooks(note, lambda tensor: tensor):
                return run(self.hidden)

        def backward(output: Tensor) -> tuple[Tensor, Tensor | None]:
            grad, *others = torch.autograd.grad(output, [self.hidden, *self.trained], self.grad)
            return grad, torch_internals.flatten(others) if others else None

        with torch.autograd.set_multithreading_enabled(False), _uncached_casts():
            recorder.rehearse(lambda: backward(forward()))
            saved.clear()
            self.forward, output = recorder.record(forward)
            self.notes = list(map(dict, notes))
            self.backward, self.grads = recorder.record(lambda: backward(output))
        self.output = output.detach()
        for tensor in (self.hidden, *self.targets):
            saved.pop(tensor.untyped_storage().data_ptr(), None)
        # What backward needs from forward, as plain bytes.
        self.activations = [hidden.new_empty(0, dtype=torch.uint8).set_(s) for s in saved.values()]

    def load(self, hidden: Tensor, tensors: Sequence[Tensor]) -> None:
        self.hidden.copy_(hidden)
        sources = list(map(_bytes_of, tensors))
        for group in self.groups:
            torch_internals.copy_each([self.targets[i] for i in group], [sources[i] for i in group])


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Any, tensors: Any, hidden: Tensor, *trained: Tensor) -> Tensor:
        recording.load(hidden, tensors)
        recording.forward()
        # Not saved, since FSDP2 refills these very tensors before backward.
        ctx.recording, ctx.tensors = recording, tensors
        ctx.save_for_backward(hidden, *(part.clone() for part in recording.activations))
        return recording.output.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        recording, (hidden, *activations) = ctx.recording, ctx.saved_tensors
        recording.load(hidden, ctx.tensors)
        for target, source in zip(recording.activations, activations, strict=True):
            target.copy_(source)
        recording.grad.copy_(grad)
        recording.backward()
        grad, flat = recording.grads
        others = () if flat is None else torch_internals.unflatten(flat.clone(), recording.trained)
        return None, None, grad.clone(), *others


class Graphs:
    def __init__(self, describe: Callable[[Any, dict[str, Any]], Recipe | None]) -> None:
        self._describe = describe
        self._recordings: dict[Hashable, _Recording] = {}
        self._stand_ins: dict[Hashable, list[Tensor]] = {}  # For the slots of each kind of block.
        self._passes: Counter[torch.Size] = Counter()
        self._recorder: Any = None
        self._peak = 0
        self._is_full = False  # Found once a pass.
        self._failed = False
        self.pooled_bytes = 0  # Reserved for the graphs alone, though not allocated.

    def __reduce__(self) -> Any:
        return Graphs, (self._describe,)  # A copy records its own.

    def count_pass(self, hidden: Tensor) -> None:
        self._passes[hidden.shape] += 1
        self._is_full = False

    def end_pass(self, shape: torch.Size, device: torch.device) -> None:
        """Note the peak now, since the caller may reset torch's counter between steps."""
        gauge = budget.gauge_for(device)
        if gauge is not None and self._passes[shape] <= _EARLIER_PASSES:
            self._peak = max(self._peak, gauge.peak())

    def run(
        self, forward: Any, block: nn.Module, hidden: Tensor, kwargs: dict[str, Any], mode: str
    ) -> Tensor | None:
        """`forward(block, hidden, **kwargs)`, or None if the caller should run it."""
        if (
            self._failed
            or self._passes[hidden.shape] <= _EARLIER_PASSES
            or (recipe := self._describe(block, kwargs)) is None
            or hidden.shape[:-1].numel() * recipe.weights > _MOST_WORK[mode]
        ):
            return None
        own = [holder[name] for holder, name in recipe.slots]
        given = torch_internals.instances(Tensor, recipe.keywords)
        kind = hidden.device.type
        key = (
            recipe.kind,
            mode,
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            *((tensor.shape, tensor.dtype) for tensor in (hidden, *given)),
        )
        recording = self._recordings.get(key)
        if recording is None and self._has_room(recipe, own, hidden):
            with self._noting_cost(hidden.device):
                recording = self._record(forward, block, hidden, recipe, mode)
                self._recordings[key] = recording
        if recording is None:
            return None
        trained = [own[index] for index in recording.trained_at]
        output = _Replay.apply(recording, own + given, hidden, *trained)
        for notes, recorded in zip(recipe.notes, recording.notes, strict=True):
            notes.update({name: tensor.clone() for name, tensor in recorded.items()})
        return output

    def _has_room(self, recipe: Recipe, own: list[Tensor], hidden: Tensor) -> bool:
        gauge = budget.gauge_for(hidden.device)
        if gauge is None or self._is_full or len(self._recordings) >= _MOST_RECORDINGS:
            return False
        # The rehearsal and the pool each hold a block's activations and its decoded weights.
        values = 3 * recipe.features * hidden.shape[:-1].numel() + recipe.weights
        need = hidden.element_size() * values
        if recipe.kind not in self._stand_ins:
            need += sum(_bytes_of(tensor).nbytes for tensor in own)
        self._is_full = gauge.usable() - self.pooled_bytes - max(self._peak, gauge.peak()) < need
        return not self._is_full

    @contextmanager
    def _noting_cost(self, device: torch.device) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._failed = True
            warnings.warn(f"shardq runs blocks without CUDA graphs: {error}", stacklevel=1)
        self.pooled_bytes = budget.gauge_for(device).pooled()  # type: ignore[union-attr]

    def _record(
        self, forward: Any, block: nn.Module, hidden: Tensor, recipe: Recipe, mode: str
    ) -> _Recording:
        self._recorder = self._recorder or CudaRecorder(hidden.device)
        if recipe.kind not in self._stand_ins:
            self._stand_ins[recipe.kind] = [_stand_in_for(h[name]) for h, name in recipe.slots]
        stand_ins = self._stand_ins[recipe.kind]
        keywords = torch_internals.map_instances(Tensor, _stand_in_for, recipe.keywords)
        run = functools.partial(forward, block, **keywords)
        if mode == "recomputed":
            # Only here, since a block that is recorded has memory to spare.
            run = saving_decoded()(run)
            run = functools.partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        with ExitStack() as undo:
            for (holder, name), stand_in in zip(recipe.slots, stand_ins, strict=True):
                undo.callback(holder.__setitem__, name, holder[name])
                holder[name] = stand_in
            given = torch_internals.instances(Tensor, keywords)
            return _Recording(run, hidden, stand_ins + given, recipe.notes, self._recorder)
