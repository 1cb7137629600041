"""One block's forward and backward as a pair of CUDA graphs, and replaying them under autograd.

A graph reads fixed addresses, so a replay copies its inputs in and its results out. Weights are
copied too, unless the recording is for one block whose weights stay where they are.

[Note: resident activations] Recordings share a memory pool. One that serves many blocks copies its
activations out after forward, and back before backward. A block's own recording leaves them in the
pool. Only recordings made earlier can overwrite them there, and those run before this forward and
after this backward. In any other order the activations count as lost, and are computed again.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from shardq._compat import torch_internals
from shardq.nn.block.context import Context, Output
from shardq.nn.block.forward import run
from shardq.nn.block.spec import Adapter, Block, Weights
from shardq.nn.lora import saving_decoded
from shardq.nn.precision import compute_dtype
from shardq.nn.samples import Samples
from shardq.tensor.nf4 import NF4Tensor
from shardq.training import capture


def _plain(tensor: Tensor) -> Tensor:
    return tensor._rows if type(tensor) is NF4Tensor else tensor


def _bytes_of(tensor: Tensor) -> Tensor:
    """What to copy. Packed rows are whole 16-byte words, and wide elements copy faster."""
    return tensor._rows.view(torch.int64) if type(tensor) is NF4Tensor else tensor


def _stand_in(tensor: Tensor, in_place: bool) -> Tensor:
    """A leaf like `tensor`, with the same memory or with its own."""
    plain = _plain(tensor).detach()
    plain = plain if in_place else torch.empty_like(plain, memory_format=torch.contiguous_format)
    if type(tensor) is NF4Tensor:
        return NF4Tensor(plain, tensor._format, tensor.dtype, tensor._form)
    return plain.requires_grad_(tensor.requires_grad)


def _describe(tensor: Tensor) -> Hashable:
    if type(tensor) is NF4Tensor:
        return tensor._rows.shape, tensor._format, tensor._form
    return tensor.shape, tensor.dtype, tensor.requires_grad


def _has_dropout(part: Any) -> bool:
    if isinstance(part, Adapter):
        return part.dropout > 0
    return isinstance(part, tuple) and any(map(_has_dropout, part))


@contextmanager
def _capturable() -> Iterator[None]:
    """Autocast would reuse the rehearsal's cast of a trained weight, and the graph have none."""
    was_cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        # A caller's hooks, as for offloading, are for the replay's tensors.
        unhooked = saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with torch.autograd.set_multithreading_enabled(False), unhooked:
            yield
    finally:
        torch.set_autocast_cache_enabled(was_cached)


class Call:
    """A call of a block, with its tensors in one list: the inputs first, then the weights."""

    def __init__(self, spec: Block, weights: Weights, hidden: Tensor, context: Context) -> None:
        self.spec, self.names, self.context = spec, tuple(weights), context
        self.fields = [name for name, x in context._asdict().items() if isinstance(x, Tensor)]
        assert isinstance(context.samples, Samples)  # A graph cannot follow other `Sequences`.
        self.samples = samples = context.samples
        self.inputs = [hidden, *samples[:2], *(getattr(context, name) for name in self.fields)]
        self.tensors = [*self.inputs, *weights.values()]
        settings = samples[2:], context.reports_logits, compute_dtype(hidden), *self.fields
        self.kind = spec, self.names, settings, *map(_describe, self.tensors)

    def addresses(self) -> tuple[int, ...]:
        return tuple(_plain(weight).data_ptr() for weight in self.tensors[len(self.inputs) :])

    def weight_bytes(self) -> int:
        return sum(_plain(weight).nbytes for weight in self.tensors[len(self.inputs) :])

    def on(self, *tensors: Tensor) -> Output:
        """The same call on other tensors."""
        (hidden, cu_seqlens, firsts, *others), count = tensors, len(self.fields)
        samples = self.samples._replace(cu_seqlens=cu_seqlens, firsts=firsts)
        fields: Any = dict(zip(self.fields, others, strict=False))
        context = self.context._replace(samples=samples, **fields)
        return run(self.spec, dict(zip(self.names, others[count:], strict=True)), hidden, context)


class Pool:
    """Recordings that share memory."""

    def __init__(self, device: torch.device) -> None:
        self.recorder = capture.CudaRecorder(device)
        self.rehearsed: set[Hashable] = set()
        # For each recording in the order of their making, the replay whose activations it holds.
        self.residents: list[object | None] = []


class Recording:
    """The graphs for calls of one kind.

    Args:
        keeps: Whether backward gets forward's activations, or computes them again.
        resident: Whether they wait in the pool. See [Note: resident activations].
        in_place: Whether the graphs read the weights at the addresses that `call` has.
    """

    def __init__(self, call: Call, pool: Pool, keeps: bool, resident: bool, in_place: bool) -> None:
        self.pool, self.resident, self.draws = pool, resident and keeps, _has_dropout(call.spec)
        recorder, moved = pool.recorder, len(call.inputs if in_place else call.tensors)
        self.input_count = len(call.inputs)
        self.trained_at = [i for i, tensor in enumerate(call.tensors) if tensor.requires_grad]
        saved: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> Tensor:
            if type(tensor) is Tensor and tensor.device == call.inputs[0].device and tensor.numel():
                saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
            return tensor.detach()

        def forward(moved: int) -> tuple[list[Tensor], Output]:
            own = [_stand_in(tensor, index >= moved) for index, tensor in enumerate(call.tensors)]
            if keeps:
                with saved_tensors_hooks(note, lambda tensor: tensor):
                    return own, call.on(*own)
            # A block that is recorded has memory to spare for its decoded weights.
            function = saving_decoded()(lambda: call.on(*own))
            return own, checkpoint(function, use_reentrant=False, preserve_rng_state=False)

        def backward(own: list[Tensor], output: Output) -> tuple[list[Tensor], list[Tensor]]:
            results = [x for x in output if x is not None and x.requires_grad]
            upstream = [torch.empty_like(x) for x in results]
            trained = [own[index] for index in self.trained_at]
            grads = torch.autograd.grad(results, trained, upstream, materialize_grads=True)
            inputs = sum(index < self.input_count for index in self.trained_at)
            flat = [torch_internals.flatten(grads[inputs:])] if grads[inputs:] else []
            return upstream, [*grads[:inputs], *flat]

        # Another count of tokens needs no new workspace, but cuDNN plans each length of row.
        setting = call.spec, keeps, call.samples.length
        with _capturable():
            if setting not in pool.rehearsed:
                pool.rehearsed.add(setting)
                recorder.rehearse(lambda: backward(*forward(0)))
                saved.clear()
            self.forward, (own, output) = recorder.record(lambda: forward(moved))
            self.backward, (upstream, grads) = recorder.record(lambda: backward(own, output))

        def borrowed(tensors: Any) -> list[Any]:
            return [None if x is None else recorder.borrow(x.detach()) for x in tensors]

        for tensor in own:
            saved.pop(_plain(tensor).untyped_storage().data_ptr(), None)
        as_bytes = own[0].new_empty(0, dtype=torch.uint8)
        # What backward needs from forward. Later recordings may reuse only what is borrowed.
        activations = [as_bytes.clone().set_(x.untyped_storage()) for x in saved.values()]
        self.activations = activations if self.resident else borrowed(activations)
        self.number = len(pool.residents)
        pool.residents.append(None)
        self.targets = borrowed(map(_bytes_of, own[:moved]))
        self.outputs, self.upstream, self.grads = map(borrowed, (output, upstream, grads))
        self.differentiable = [x is not None and x.requires_grad for x in output]
        # `_foreach_copy_` is one kernel only for tensors of one dtype.
        dtypes = [target.dtype for target in self.targets]
        self.groups = [[i for i, d in enumerate(dtypes) if d == one] for one in set(dtypes)]

    def load(self, tensors: Sequence[Tensor]) -> None:
        residents = self.pool.residents
        residents[self.number + 1 :] = [None] * (len(residents) - self.number - 1)
        for group in self.groups:
            sources = [_bytes_of(tensors[index]) for index in group]
            torch_internals.copy_each([self.targets[index] for index in group], sources)

    def replay(self, call: Call) -> Output:
        trained = (call.tensors[index] for index in self.trained_at)
        return Output(*_Replay.apply(self, call.tensors, *trained))


def _generator(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


@contextmanager
def _drawing_as_at(state: Tensor | None, device: torch.device) -> Iterator[None]:
    """So that a recomputation draws the dropout masks that its forward drew."""
    if state is None:
        yield
        return
    now = _generator(device).get_state()
    _generator(device).set_state(state)
    yield
    _generator(device).set_state(now)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Any, tensors: list[Tensor], *trained: Tensor) -> Any:
        recording.load(tensors)
        ctx.random = _generator(tensors[0].device).get_state() if recording.draws else None
        recording.forward()
        # Weights are not saved, since FSDP2 refills these very tensors before backward.
        ctx.recording, ctx.weights = recording, tensors[recording.input_count :]
        ctx.mark = recording.pool.residents[recording.number] = object()
        kept = () if recording.resident else (part.clone() for part in recording.activations)
        ctx.save_for_backward(*tensors[: recording.input_count], *kept)
        ctx.trained = [tensors[i] for i in recording.trained_at if i >= recording.input_count]
        outputs = [None if x is None else x.clone() for x in recording.outputs]
        fixed = zip(outputs, recording.differentiable, strict=True)
        ctx.mark_non_differentiable(*(x for x, has_grad in fixed if x is not None and not has_grad))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, recording = ctx.saved_tensors, ctx.recording
        tensors = [*saved[: recording.input_count], *ctx.weights]
        recording.load(tensors)
        if not recording.resident:
            for target, source in zip(
                recording.activations, saved[recording.input_count :], strict=True
            ):
                target.copy_(source)
        elif recording.pool.residents[recording.number] is not ctx.mark:
            with _drawing_as_at(ctx.random, saved[0].device):
                recording.forward()
            recording.pool.residents[recording.number] = ctx.mark
        given = compress(upstream, recording.differentiable)
        for target, source in zip(recording.upstream, given, strict=True):
            target.copy_(source)
        with _drawing_as_at(ctx.random, saved[0].device):
            recording.backward()
        grads = [grad.clone() for grad in recording.grads]
        if ctx.trained:
            grads += torch_internals.unflatten(grads.pop(), ctx.trained)
        if not torch_internals.retains_graph():
            del ctx.recording  # Or a loop's last `loss` would keep the pool from being freed.
        return None, None, *grads
