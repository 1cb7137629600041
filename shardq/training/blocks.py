"""How each block of a stack runs in training: kept, recomputed or offloaded; replayed or compiled.

[Note: replaying a forward] Between a forward and its backward, a caller may switch adapters or
modes, and PEFT removes the hooks that carried its arguments. A described block depends on its
arguments alone. For modules that are called, the recomputation puts that state back while it runs.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardq._compat import module_internals, torch_internals
from shardq.nn.block.context import Context, Output
from shardq.nn.block.forward import run
from shardq.nn.block.sizes import sizes_of
from shardq.nn.block.spec import Block, Weights
from shardq.nn.lora import saving_decoded
from shardq.nn.samples import Samples
from shardq.training.budget import Budget, Headroom
from shardq.training.gathers import Gathers
from shardq.training.graphs import Graphs
from shardq.training.offload import Offloader
from shardq.training.pace import Pace
from shardq.training.recording import Call
from shardq.training.tiles import by_tiles
from shardq.training.ulysses import Ulysses

Activations = Literal["auto", "keep", "recompute", "offload"]
# Beyond this many tokens, decoding a block's weights once more is under 1% of its time.
_MOST_TOKENS_SAVING_DECODED = 16384


@dataclass(frozen=True)
class BlockSettings:
    activations: Activations = "recompute"
    # Whether described blocks are replayed from CUDA graphs. None does so where that pays.
    graphs: bool | None = False
    compile: bool = False  # The other blocks.
    # Whether a block that fails to compile runs as it is, with torch's warning.
    compile_is_optional: bool = False
    # A checkpoint inside compiled code would draw other masks on a GPU than the stock model does.
    has_dropout: bool = False
    # Whether an argument is state that a block updates, such as a cache. It cannot run twice then.
    is_state: Callable[[Any], bool] = lambda argument: False


def _stock(block: Any, *args: Any, **kwargs: Any) -> Any:
    if vars(block).get("gradient_checkpointing"):  # It may be turned on just before a backward.
        block.gradient_checkpointing = False
    if block._shardq_forward is not None:
        return block._shardq_forward(*args, **kwargs)
    return type(block).forward(block, *args, **kwargs)


def _recomputed(block: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(_stock, block, *args, use_reentrant=False, **kwargs)


# The block is an argument of the compiled function, so all blocks share its code.
_compiled = cache(torch_internals.compile_block)


class _Replaying:
    """The context of a recomputation. See [Note: replaying a forward]."""

    def __init__(self, called: Sequence[nn.Module], tensors: Iterable[Any], also: Any) -> None:
        modules = [module for part in called for module in part.modules()]
        self.state = module_internals.state_of(modules)
        tensors = (*tensors, *(p for m in modules for p in m.parameters(recurse=False)))
        self._flags = [(x, x.requires_grad) for x in tensors if type(x) is nn.Parameter]
        self._also = also

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        with ExitStack() as undo, module_internals.as_before(self.state), self._also:
            for parameter, flag in self._flags:  # Switching adapters freezes the earlier one.
                if parameter.requires_grad != flag:
                    undo.callback(parameter.requires_grad_, not flag)
                    parameter.requires_grad_(flag)
            yield

    def __enter__(self) -> None:  # Once for each backward, and there may be several.
        self._entered = self._as_before()
        self._entered.__enter__()

    def __exit__(self, *_: Any) -> None:
        self._entered.__exit__(None, None, None)

    def insist(self, _: Tensor) -> None:
        if changed := {name for _, name, _ in module_internals.changes_since(self.state)}:
            raise RuntimeError(
                f"A block's {', '.join(sorted(changed))} changed between its forward and its "
                "backward, which a compiled block cannot follow. Pass compile=False to optimize_."
            )


class BlockRunner:
    """Call it from the blocks' `forward`, so that it works inside FSDP2's hooks."""

    def __init__(self, blocks: Sequence[Any], settings: BlockSettings, gathers: Gathers) -> None:
        self.blocks, self.settings, self.gathers = list(blocks), settings, gathers
        self.budget = Budget(len(blocks), gathers) if settings.activations == "auto" else None
        self.kept = len(blocks) if settings.activations == "keep" else 0
        self.graphs = None if settings.graphs is False else Graphs(len(blocks))
        self._offloader, self._pace, self._headroom = Offloader(), Pace(), Headroom()
        self._warned = False
        # Passes of one shape may differ in what else needs memory. The caller says how.
        self.kind_of_pass: Hashable = None
        self.logit_rows = 0  # Whole logits have a row for the padding too, unlike the blocks.

    def run_described(
        self,
        index: int,
        arguments: tuple[Block, Weights, Tensor, Context],
        called: list[nn.Module],
        tiles: int = 1,
    ) -> Output:
        """`run(*arguments)`, in so many `tiles` of tokens unless the block keeps its activations.

        `called` are the modules of the block's foreign parts.
        """
        spec, weights, hidden, context = arguments
        recomputed = partial(self._checkpoint, called=called, tensors=weights.values())
        tiled = partial(by_tiles, tiles, recomputed) if tiles > 1 else None
        if not torch.is_grad_enabled():
            return run(*arguments, tiled)
        assert isinstance(context.samples, Samples | Ulysses)
        keeps = self._begin(index, hidden, max(context.samples.longest, self.logit_rows))
        is_measuring = self.budget is not None and self.budget.is_measuring
        output, offloads = None, self.settings.activations == "offload"
        with self._offloader.saving(hidden) if offloads else nullcontext():
            wanted = self.settings.graphs or self._pace.host_is_slower(len(hidden))
            # Neither all-to-alls nor tiles are recorded.
            wanted = wanted and isinstance(context.samples, Samples) and not tiled
            if self.graphs is not None and wanted and not (called or is_measuring):
                call = Call(*arguments)
                is_gathered = torch_internals.is_under_fsdp(self.blocks[index])
                output = self.graphs.run(index, call, keeps, is_gathered, self._headroom.fits)
            if output is None and keeps:
                output = run(*arguments)
            elif output is None:
                function = partial(run, spec, weights, context=context, by_tiles=tiled)
                if tiled and self.budget is not None:
                    sizes, each = sizes_of(spec), len(hidden) * hidden.element_size()
                    self.budget.expect(sizes.saved * each, (sizes.working - sizes.saved) * each)
                is_lean = offloads or is_measuring or tiled
                if not is_lean and self._has_room_for_decoded(spec, hidden):
                    function = saving_decoded()(function)  # type: ignore[assignment]
                output = recomputed(function, [hidden])
        self._end(index, hidden, output.hidden)
        return output

    def run_stock(self, block: Any, index: int, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return _stock(block, *args, **kwargs)
        if not (args and isinstance(args[0], Tensor)):
            return self._keep_because("they take their input by keyword", block, args, kwargs)
        if any(map(self.settings.is_state, (*args, *kwargs.values()))):
            reason = "they were given a cache; pass use_cache=False unless you need one"
            return self._keep_because(reason, block, args, kwargs)
        if torch.compiler.is_compiling():  # The caller compiles the model, so nothing is measured.
            function = _stock if self.settings.activations == "keep" else _recomputed
            return function(block, *args, **kwargs)
        hidden, *rest = args
        if self.settings.compile and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()  # Or this block would be compiled apart.
        stock = partial(self._maybe_compiled(_stock), block, **kwargs)
        if self._begin(index, hidden, hidden.shape[-2]):
            output = stock(hidden, *rest)
        else:
            offloads = self.settings.activations == "offload"
            with self._offloader.saving(hidden) if offloads else nullcontext():
                if self.settings.compile and not (self.budget or self.settings.has_dropout):
                    output = self._compiled_checkpoint(block, hidden, *rest, **kwargs)
                else:
                    output = self._checkpoint(stock, [hidden, *rest], [block], ())
        self._end(index, hidden, output if isinstance(output, Tensor) else output[0])
        return output

    def _keep_because(self, reason: str, block: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (
            self._warned or self.settings.activations == "keep" or torch.compiler.is_compiling()
        ):
            self._warned = True
            warnings.warn(f"shardq keeps the blocks' activations, since {reason}.", stacklevel=1)
        return _stock(block, *args, **kwargs)

    def _maybe_compiled(self, function: Any) -> Any:
        compile, optional = self.settings.compile, self.settings.compile_is_optional
        return _compiled(function, optional) if compile else function

    def _compiled_checkpoint(self, block: Any, *args: Any, **kwargs: Any) -> Any:
        """Compiled with the block, the checkpoint skips what backward does not need."""
        output = self._maybe_compiled(_recomputed)(block, *args, **kwargs)
        first = output if isinstance(output, Tensor) else output[0]
        first.register_hook(_Replaying([block], (), None).insist)
        return output

    def _checkpoint(self, function: Any, args: Sequence[Any], called: Any, tensors: Any) -> Any:
        weighing = self.budget.weighing() if self.budget else nullcontext()
        contexts = nullcontext(), _Replaying(called, tensors, weighing)
        return checkpoint(function, *args, use_reentrant=False, context_fn=lambda: contexts)

    def _begin(self, index: int, hidden: Tensor, length: int) -> bool:
        """Whether this block keeps its activations: the last do, as backward frees those first."""
        if index == 0:
            pooled = self.graphs.pooled_bytes(hidden.device) if self.graphs else 0
            if self.graphs is not None and self._headroom.may_need(hidden, pooled):
                self.graphs.drop()
                pooled = self.graphs.pooled_bytes(hidden.device)
            self._headroom.begin(hidden, pooled)
            if self.budget is not None:
                self.kept = self.budget.begin(hidden, length, self.kind_of_pass, pooled)
            if self.graphs is not None:
                self.graphs.begin_forward((hidden.shape, self.kept))
        return index >= len(self.blocks) - self.kept

    def _end(self, index: int, hidden: Tensor, output: Tensor) -> None:
        if not output.requires_grad:
            return
        tokens, device = hidden.shape[:-1].numel(), hidden.device
        if index == 0 and self.graphs is not None:
            output.register_hook(lambda _: self._pace.reach_last_block(device))
        if index == len(self.blocks) - 1:
            end = partial(self._end_pass, tokens, device)
            output.register_hook(lambda _: torch_internals.after_backward(end))

    def _end_pass(self, tokens: int, device: torch.device) -> None:
        self._pace.end_pass(tokens)
        if self.graphs is not None:
            self.graphs.end_pass()
        self._headroom.end_pass(tokens, device)
        if self.budget is not None:
            self.budget.end_pass()

    def _has_room_for_decoded(self, spec: Block, hidden: Tensor) -> bool:
        need = sizes_of(spec).weights * hidden.element_size()
        return len(hidden) <= _MOST_TOKENS_SAVING_DECODED and bool(self._headroom.fits(need))
