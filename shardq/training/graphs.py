"""Replaying a block from CUDA graphs, where launching its kernels takes longer than running them.

A graph reads fixed addresses. Weights that stay where they are get read in place, by a pair of
graphs for each block. FSDP2 gathers weights to new addresses, so there one pair serves all blocks
of a kind, and a call copies the weights in. Inputs and results are copied in and out. Nothing stays
in the graphs' pool between replays, so any order of forwards and backwards is safe.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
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
from shardq.tensor.nf4 import NF4Tensor
from shardq.training import budget, capture

# Of inputs and kinds of block. It bounds the time and the host memory that recording can take.
_MOST_KINDS = 64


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


def _drops(part: Any) -> bool:
    if isinstance(part, Adapter):
        return part.dropout > 0
    return isinstance(part, tuple) and any(map(_drops, part))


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


class _Call:
    """A call of a block, with its tensors in one list: the inputs first, then the weights."""

    def __init__(self, spec: Block, weights: Weights, hidden: Tensor, context: Context) -> None:
        self.spec, self.names, self.context = spec, tuple(weights), context
        self.fields = [name for name, x in context._asdict().items() if isinstance(x, Tensor)]
        samples = context.samples
        self.inputs = [hidden, *samples[:2], *(getattr(context, name) for name in self.fields)]
        self.tensors = [*self.inputs, *weights.values()]
        settings = samples[2:], context.reports_logits, compute_dtype(hidden), *self.fields
        self.kind = spec, self.names, settings, *map(_describe, self.tensors)

    def on(self, *tensors: Tensor) -> Output:
        """The same call on other tensors."""
        (hidden, cu_seqlens, firsts, *others), count = tensors, len(self.fields)
        samples = self.context.samples._replace(cu_seqlens=cu_seqlens, firsts=firsts)
        fields: Any = dict(zip(self.fields, others, strict=False))
        context = self.context._replace(samples=samples, **fields)
        return run(self.spec, dict(zip(self.names, others[count:], strict=True)), hidden, context)


class _Recording:
    """A block's forward and backward. A replay copies in the first `moved` of a call's tensors."""

    def __init__(self, call: _Call, moved: int, keeps: bool, recorder: Any, rehearse: bool) -> None:
        self.recorder, self.draws = recorder, not keeps and _drops(call.spec)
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

        with _capturable():
            if rehearse:
                recorder.rehearse(lambda: backward(*forward(0)))
                saved.clear()
            self.forward, (own, output) = recorder.record(lambda: forward(moved))
            self.backward, (upstream, grads) = recorder.record(lambda: backward(own, output))

        def borrowed(tensors: Any) -> list[Any]:
            return [None if x is None else recorder.borrow(x.detach()) for x in tensors]

        for tensor in own:
            saved.pop(_plain(tensor).untyped_storage().data_ptr(), None)
        as_bytes = own[0].new_empty(0, dtype=torch.uint8)
        # What backward needs from forward.
        self.activations = borrowed(
            as_bytes.clone().set_(x.untyped_storage()) for x in saved.values()
        )
        self.targets = borrowed(map(_bytes_of, own[:moved]))
        self.outputs, self.upstream, self.grads = map(borrowed, (output, upstream, grads))
        self.differentiable = [x is not None and x.requires_grad for x in output]
        # `_foreach_copy_` is one kernel only for tensors of one dtype.
        dtypes = [target.dtype for target in self.targets]
        self.groups = [[i for i, d in enumerate(dtypes) if d == one] for one in set(dtypes)]

    def load(self, tensors: Sequence[Tensor]) -> None:
        for group in self.groups:
            sources = [_bytes_of(tensors[index]) for index in group]
            torch_internals.copy_each([self.targets[index] for index in group], sources)


def _generator(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Any, tensors: list[Tensor], *trained: Tensor) -> Any:
        recording.load(tensors)
        ctx.random = _generator(tensors[0].device).get_state() if recording.draws else None
        recording.forward()
        # Weights are not saved, since FSDP2 refills these very tensors before backward.
        ctx.recording, ctx.weights = recording, tensors[recording.input_count :]
        kept = (part.clone() for part in recording.activations)
        ctx.save_for_backward(*tensors[: recording.input_count], *kept)
        ctx.trained = [tensors[i] for i in recording.trained_at if i >= recording.input_count]
        outputs = [None if x is None else x.clone() for x in recording.outputs]
        fixed = zip(outputs, recording.differentiable, strict=True)
        ctx.mark_non_differentiable(*(x for x, has_grad in fixed if x is not None and not has_grad))
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        recording, saved = ctx.recording, ctx.saved_tensors
        recording.load([*saved[: recording.input_count], *ctx.weights])
        given = (
            x for x, has_grad in zip(upstream, recording.differentiable, strict=True) if has_grad
        )
        targets = *recording.activations, *recording.upstream
        for target, source in zip(targets, (*saved[recording.input_count :], *given), strict=True):
            target.copy_(source)
        if ctx.random is None:
            recording.backward()
        else:  # The recomputation draws the masks that forward drew.
            generator = _generator(saved[0].device)
            state = generator.get_state()
            generator.set_state(ctx.random)
            recording.backward()
            generator.set_state(state)
        grads = [grad.clone() for grad in recording.grads]
        if ctx.trained:
            grads += torch_internals.unflatten(grads.pop(), ctx.trained)
        return None, None, *grads


class Graphs:
    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        # By kind of call, and then by the addresses of the weights that are read in place.
        self._recordings: dict[Hashable, dict[Hashable, _Recording]] = {}
        self._recorder: Any = None
        self._failed = self._has_grown = self._weights_move = False
        self._pooled_bytes = 0

    def __reduce__(self) -> Any:
        return Graphs, (self._blocks,)  # A copy records its own.

    def pooled_bytes(self, device: torch.device) -> int:
        """Reserved for the graphs alone, though not allocated."""
        if self._has_grown:
            self._pooled_bytes = budget.gauge_for(device).pooled()  # type: ignore[union-attr]
            self._has_grown = False
        return self._pooled_bytes

    def run(
        self,
        arguments: tuple[Block, Weights, Tensor, Context],
        keeps: bool,
        weights_move: bool,
        has_room: Callable[[int], bool],
    ) -> Output | None:
        """`run(*arguments)`, or None if the caller should run it.

        `has_room` says whether a block's working memory and so many more bytes are free.
        """
        if self._failed:
            return None
        call = _Call(*arguments)
        moved = len(call.tensors if weights_move or self._weights_move else call.inputs)
        places = tuple(_plain(tensor).data_ptr() for tensor in call.tensors[moved:])
        alike = self._recordings.get((call.kind, keeps))
        if alike is None or places not in alike:
            if not (
                any(tensor.requires_grad for tensor in call.tensors)
                and (alike or len(self._recordings) < _MOST_KINDS)
                and (alike or has_room(sum(_plain(x).nbytes for x in call.tensors[:moved])))
                and (recording := self._record(call, moved, keeps, rehearse=not alike))
            ):
                return None
            alike = self._recordings.setdefault((call.kind, keeps), {})
            alike[places] = recording
            self._weights_move |= len(alike) > 2 * self._blocks  # Whatever moves them.
        trained = (call.tensors[index] for index in alike[places].trained_at)
        return Output(*_Replay.apply(alike[places], call.tensors, *trained))

    def _record(self, call: _Call, moved: int, keeps: bool, rehearse: bool) -> _Recording | None:
        self._has_grown = True
        try:
            self._recorder = self._recorder or capture.CudaRecorder(call.inputs[0].device)
            return _Recording(call, moved, keeps, self._recorder, rehearse)
        except RuntimeError as error:
            self._failed, self._recorder, self._recordings = True, None, {}
            warnings.warn(f"shardq runs blocks without CUDA graphs: {error}", stacklevel=1)
            return None
