"""How each block of a stack runs in training: kept, recomputed or offloaded, and maybe compiled."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardq._compat import torch_internals
from shardq.training.budget import Budget
from shardq.training.gathers import Gathers
from shardq.training.graphs import Graphs, Recipe
from shardq.training.offload import Offloader

Activations = Literal["auto", "keep", "recompute", "offload"]


@dataclass(frozen=True)
class BlockSettings:
    activations: Activations = "recompute"
    compile: bool = False
    # Whether a block that fails to compile runs as it is, with torch's warning.
    compile_is_optional: bool = False
    # A checkpoint inside compiled code would draw other masks on a GPU than the stock model does.
    has_dropout: bool = False
    # Whether an argument is state that a block updates, such as a cache. It cannot run twice then.
    is_state: Callable[[Any], bool] = lambda argument: False
    # With this, blocks that it can describe are replayed from CUDA graphs where that pays.
    describe: Callable[[Any, dict[str, Any]], Recipe | None] | None = None


def _plain(block: Any, *args: Any, **kwargs: Any) -> Any:
    if vars(block).get("gradient_checkpointing"):  # It may be turned on just before a backward.
        block.gradient_checkpointing = False
    if block._shardq_forward is not None:
        return block._shardq_forward(*args, **kwargs)
    return type(block).forward(block, *args, **kwargs)


def _recomputed(block: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(_plain, block, *args, use_reentrant=False, **kwargs)


# The block is an argument of the compiled function, so all blocks share its code.
_compiled = cache(torch_internals.compile_block)


def _forward(block: Any, *args: Any, **kwargs: Any) -> Any:
    return block._shardq_runner.run(block, *args, **kwargs)


class BlockRunner:
    """Takes over the blocks' `forward`, so it works inside FSDP2's hooks and renames nothing."""

    def __init__(self, blocks: Sequence[Any], settings: BlockSettings, gathers: Gathers) -> None:
        self.blocks, self.settings, self.gathers = list(blocks), settings, gathers
        self.budget = Budget(len(blocks), gathers) if settings.activations == "auto" else None
        self.kept = len(blocks) if settings.activations == "keep" else 0
        self._offloader = Offloader()
        # Offloading is chosen for the least memory, and graphs hold some.
        replays = settings.activations != "offload" and not settings.compile
        self.graphs = Graphs(settings.describe) if replays and settings.describe else None
        self._warned = False
        # Passes of one shape may differ in what else needs memory. The caller says how.
        self.kind_of_pass: Hashable = None
        for index, block in enumerate(blocks):
            if not hasattr(block, "_shardq_runner"):
                block._shardq_forward = vars(block).get("forward")
                block.forward = partial(_forward, block)
            block._shardq_runner, block._shardq_index = self, index

    def run(self, block: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return _plain(block, *args, **kwargs)
        if not (args and isinstance(args[0], Tensor)):
            return self._keep_because("they take their input by keyword", block, args, kwargs)
        if any(map(self.settings.is_state, (*args, *kwargs.values()))):
            reason = "they were given a cache; pass use_cache=False unless you need one"
            return self._keep_because(reason, block, args, kwargs)
        if torch.compiler.is_compiling():  # The caller compiles the model, so nothing is measured.
            return (_plain if self.settings.activations == "keep" else _recomputed)(
                block, *args, **kwargs
            )
        hidden, *rest = args
        if self.settings.compile and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()  # Or this block would be compiled apart.
        if block is self.blocks[0] and self.graphs is not None:
            self.graphs.count_pass(hidden)
        if block is self.blocks[0] and self.budget is not None:
            self.kept = self.budget.begin(
                hidden, self.kind_of_pass, self.graphs.pooled_bytes if self.graphs else 0
            )
        output = self._run(block, hidden, *rest, **kwargs)
        last = output if isinstance(output, Tensor) else output[0]
        if block is self.blocks[-1] and last.requires_grad:
            end = partial(self._end_pass, hidden.shape, hidden.device)
            last.register_hook(lambda _: torch_internals.after_backward(end))
        return output

    def _keep_because(self, reason: str, block: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (
            self._warned or self.settings.activations == "keep" or torch.compiler.is_compiling()
        ):
            self._warned = True
            warnings.warn(f"shardq keeps the blocks' activations, since {reason}.", stacklevel=1)
        return _plain(block, *args, **kwargs)

    def _maybe_compiled(self, function: Any) -> Any:
        compile, optional = self.settings.compile, self.settings.compile_is_optional
        return _compiled(function, optional) if compile else function

    def _end_pass(self, shape: torch.Size, device: torch.device) -> None:
        if self.budget is not None:
            self.budget.end_pass()
        if self.graphs is not None:
            self.graphs.end_pass(shape, device)

    def _run(self, block: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        # The last blocks keep their activations, since backward frees those first.
        keeps = block._shardq_index >= len(self.blocks) - self.kept
        if self.graphs is not None and not (args or (self.budget and self.budget.is_measuring)):
            output = self.graphs.run(
                _plain, block, hidden, kwargs, "kept" if keeps else "recomputed"
            )
            if output is not None:
                return output
        if keeps:
            return self._maybe_compiled(_plain)(block, hidden, *args, **kwargs)
        offload = self.settings.activations == "offload"
        with self._offloader.saving(hidden) if offload else nullcontext():
            if self.budget is None and not self.settings.has_dropout:
                # Compiled with the block, the checkpoint skips what backward does not need.
                return self._maybe_compiled(_recomputed)(block, hidden, *args, **kwargs)
            run = partial(self._maybe_compiled(_plain), block, **kwargs)
            watch: Any = {"context_fn": self.budget.watch_recomputing} if self.budget else {}
            return checkpoint(run, hidden, *args, use_reentrant=False, **watch)
