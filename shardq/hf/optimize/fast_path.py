"""Running a text model's layers as described blocks, on flat tokens with no mask.

The model's own `forward` still runs. It is given a stand-in for the mask, so that it builds none,
and a `Batch`, which it hands down to each layer with its other keywords.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardq._compat import module_internals, torch_internals
from shardq._compat.transformers_internals import attention_name
from shardq.hf import tree
from shardq.hf.families import blocks
from shardq.hf.families.layers import COLLECTING_HOOKS, Reader, interference
from shardq.hf.families.table import family_of
from shardq.hf.optimize import probe, split
from shardq.hf.optimize.batch import Batch, NeedsMask, is_asked
from shardq.hf.optimize.calls import by_keyword, has_stock_forward, replace_forward
from shardq.hf.optimize.experts import notes_of
from shardq.hf.optimize.linears import Products
from shardq.nn.block import sizes
from shardq.nn.block.context import Output
from shardq.nn.block.spec import Block, Mixture, Weights, products_of
from shardq.parallel.experts import stays
from shardq.tensor.nf4 import NF4Tensor
from shardq.training.blocks import BlockRunner

KEYWORD = "shardq_batch"
# Looking at a gradient waits for the GPU, so it is done for only this many padded batches.
_CHECKED_PASSES = 8
# transformers' implementations of plain attention. Any other is the user's own, and may do more.
_ATTENTION = ("sdpa", "eager", "flex_attention", "flash_attention_", "kernels-community/")


class FastPath:
    """For one stack of blocks. If it is `off`, that says why."""

    def __init__(
        self, owner: Any, layers: Sequence[nn.Module], products: Products, earlier: FastPath | None
    ) -> None:
        self.owner, self._products = owner, products
        self.blocks: list[Any] = list(map(torch_internals.unwrap, layers))
        self._said: set[str] = earlier._said if earlier else set()
        kind = getattr(getattr(owner, "config", None), "model_type", type(owner).__name__)
        self.family: Any = family_of(owner)
        found = probe.confirm(self.family, owner) if self.family else None
        self._classes: Any = found
        self._spread = next((module for module in owner.modules() if stays(module)), None)
        self.context_mesh: Any = split.mesh_of(owner)
        self._unchecked, self._padding_is_read = _CHECKED_PASSES, False
        self.off = None if isinstance(found, set) else found or f"it has no entry for {kind} models"

    def tile_last_norm_(self) -> None:
        """Let it take long batches in tiles: whole, its float32 copies would set the peak."""
        last = getattr(self.owner, "norm", None)
        # With `modules_to_save`, PEFT wraps it together with a copy.
        for norm in last.modules() if isinstance(last, nn.Module) else ():
            if tree.plain_class(norm) in self._classes and has_stock_forward(norm):
                replace_forward(norm, _norm_by_tiles)

    def summary(self) -> str:
        """What runs here as things stand, in a few words. It also warns, once for each reason."""
        if reason := self.obstacle():
            self._warn("this model's blocks to transformers", reason)
            return f"off: {reason}"
        readers = [self.describe(index)[1] for index in range(len(self.blocks))]
        called = {path for r in readers for path, part in r.called.items() if part.reason}
        names = ", ".join(sorted({path.rpartition(".")[2] for path in called}))
        return f"all {len(readers)} blocks" + (f", but not their {names}" if names else "")

    def _warn(self, what: str, reason: str) -> None:
        self._warn_once(f"shardq leaves {what}, off its fast path: {reason}.", reason)

    def _warn_once(self, text: str, key: str | None = None) -> None:
        if (key or text) not in self._said:
            self._said.add(key or text)
            warnings.warn(text, stacklevel=1)

    def _readers(self) -> Iterator[Reader]:
        return (Reader(block, self._classes, self.family.norm_offset) for block in self.blocks)

    def describe(self, index: int) -> tuple[Block, Reader]:
        reader = Reader(self.blocks[index], self._classes, self.family.norm_offset)
        spec = blocks.describe(self.family, self.owner.config, index, reader)
        for path, part in reader.called.items():
            if part.reason:
                self._warn(f"layers such as {path} to their own code", part.reason)
        return spec, reader

    def obstacle(self) -> str | None:
        if self.off:
            return self.off
        config = self.owner.config
        if not attention_name(config).startswith(_ATTENTION):
            return f"its attention is {attention_name(config)!r}"
        both_ways = getattr(config, "use_bidirectional_attention", None) in (True, "all")
        if both_ways or not getattr(config, "is_causal", True):
            return "its attention is not causal"
        if reason := _sees_the_mask(self.owner, self.blocks):
            return reason
        layers = list(self.owner.layers)
        if layers != self.blocks and list(map(torch_internals.unwrap, layers)) != self.blocks:
            return "its list of blocks has changed; call optimize_ again"
        for reader in self._readers():
            is_known = tree.plain_class(reader.module) in self._classes
            own = vars(reader.module)
            if own.get("_shardq_forward", own.get("forward")) or not is_known:
                return "another library has replaced its blocks or their forward"
            if reason := blocks.obstacle(self.family, reader):
                return reason
        return None

    def begin(
        self, kwargs: dict[str, Any], scored: Tensor | None, rounds: bool, targets: Any = None
    ) -> Batch | None:
        """Put a call with no cache on the fast path, by changing its keywords, if it can be.

        `targets` are the chunked loss's, if that is running.
        """
        rounds = rounds and self.context_mesh is None
        config, reason = self.owner.config if self.family else None, self.obstacle()
        if not reason and (kwargs.get("input_ids") is None) == (
            kwargs.get("inputs_embeds") is None
        ):
            return None  # The model says what is wrong.
        if not reason:
            reason = _special_call(kwargs, config)
        if self._padding_is_read and isinstance(mask := kwargs.get("attention_mask"), Tensor):
            scored = torch.ones_like(mask, dtype=torch.bool) if scored is None else scored
        try:
            batch = None if reason else Batch(self.family, config, kwargs, scored, rounds)
        except NeedsMask as error:
            batch, reason = None, str(error)
        if batch is not None:
            batch.stays_flat = not self._looks_between_blocks(kwargs)
        own = None
        if self.context_mesh is not None and self._splits(batch, kwargs, (scored, targets)):
            assert batch is not None
            own = batch.tokens = split.OwnTokens(batch.whole, self.context_mesh)
        count = 0 if batch is None else batch.tokens.count
        fewest, most = map(abs, self._least(count, -count))
        if batch is None or not fewest:
            reason = reason or "another rank's batch is off it, and tokens travel between them"
            self._warn("this model's blocks to transformers", reason)
            return None
        if sizes.tiles_for(most) > 1 and self._takes_tiles():
            batch.tiles = sizes.tiles_for(most)
        if own is not None:
            own.cut_(kwargs)
        # transformers takes a mask of four dimensions as it is.
        kwargs["attention_mask"] = torch.empty(0, 0, 0, 0, dtype=torch.bool)
        kwargs[KEYWORD] = batch
        if "logits_to_keep" in kwargs:  # Gemma 4 would cut the tokens between two blocks.
            kwargs["logits_to_keep"] = 0
        return batch

    def _splits(self, batch: Batch | None, kwargs: dict[str, Any], labels: Any) -> bool:
        """Whether context parallelism can take the batch. A collective of all ranks."""
        readers = (self.describe(index)[1] for index in range(len(self.blocks)))
        if batch is None:
            reason: str | None = "it is off the fast path"
        elif not batch.stays_flat:
            reason = "a hook, a wrapper, an image or output_hidden_states reads between the blocks"
        else:
            reasons = (split.obstacle(reader, batch.reports_logits) for reader in readers)
            reason = split.hooked_end(self.owner) or next(filter(None, reasons), None)
        if not split.group_agrees(self.context_mesh, kwargs, labels, reason is None):
            self.warn_of_whole_batches(reason or "another rank cannot split it")
            return False
        return batch is not None and batch.whole.count >= self.context_mesh.size(1)

    def warn_of_whole_batches(self, reason: str) -> None:
        self._warn_once(f"Despite context_parallel, each rank computes all tokens, since {reason}.")

    def _takes_tiles(self) -> bool:
        """Foreign parts other than experts are called on the batch's own shape."""
        called = (path for i in range(len(self.blocks)) for path in self.describe(i)[1].called)
        path = next((path for path in called if not path.endswith("experts")), None)
        if self._least(path is None)[0]:
            return True
        self._warn_once(
            f"shardq takes long batches without tiles, in more than twice the memory, since "
            f"{path or 'a layer on another rank'} runs its own code."
        )
        return False

    def _least(self, *numbers: int) -> Sequence[int]:
        """Over all ranks under expert parallelism, whose collectives follow the path and the tiles.

        Tokens travel within a group of ranks, and FSDP2 gathers the experts across such groups.
        """
        if self._spread is None:
            return numbers
        device = self._spread.down_proj.device_mesh.device_type
        least = torch.tensor(numbers, dtype=torch.int64, device=device)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        return least.tolist()

    def _check_padding(self, dropped: Tensor, grad: Tensor) -> None:
        """A loss of the caller's own shows only by its gradient which positions it has read."""
        if grad[dropped.to(grad.device)].nan_to_num(0, 0, 0).any():
            self._padding_is_read = True
            warnings.warn(
                "The loss reads padded positions, for which shardq computed nothing in this step. "
                "From now on it computes them, which is slower. Mask them out of the loss.",
                stacklevel=1,
            )

    def _looks_between_blocks(self, kwargs: dict[str, Any]) -> bool:
        """Whether anything but the next block gets a block's output, or a block may be left out."""
        config = self.owner.config
        return (
            is_asked("output_hidden_states", kwargs, config)
            or kwargs.get("deepstack_visual_embeds") is not None
            or config.num_hidden_layers != len(self.blocks)
            or list(self.owner.layers) != self.blocks
            or any(interference(block, "torch.distributed.fsdp") for block in self.blocks)
        )

    @torch.compiler.disable  # As when a caller compiles each block.
    def run(self, runner: BlockRunner, index: int, args: Any, kwargs: dict[str, Any]) -> Tensor:
        block, batch = self.blocks[index], kwargs[KEYWORD]
        arguments = by_keyword(block, args, kwargs)
        spec, reader = self.describe(index)
        hidden, weights = arguments["hidden_states"], batch.weights_of(reader)
        hidden = hidden.squeeze(0) if batch.stays_flat and index else batch.tokens.unpad(hidden)
        if self._products.int8 and self._products.is_training(block):
            self._add_peaks(index, spec, weights, hidden)
        called = [part.module for part in reader.called.values()]
        context = batch.context(block, spec, arguments)
        output = runner.run_described(index, (spec, weights, hidden, context), called, batch.tiles)
        batch.note(block, output)
        if isinstance(spec.feed_forward, Mixture):
            _report_routing(block, spec.feed_forward, reader, output, batch)
        is_last = index == len(self.blocks) - 1
        if (batch.stays_flat and not is_last) or batch.tokens is not batch.whole:
            result = output.hidden[None]
        else:
            result = self.restore(batch, output.hidden) if is_last else batch.padded(output.hidden)
        # Changing a view in place, as Qwen3-VL may between blocks, would lose FSDP2's hook on it.
        return torch_internals.disowned(result)

    def restore(self, batch: Batch, hidden: Tensor) -> Tensor:
        """The last hidden states, in the batch's own shape."""
        padded = batch.padded(hidden)
        may_be_read = not batch.loss_is_known and padded.requires_grad
        if may_be_read and batch.dropped is not None and self._unchecked:
            self._unchecked -= 1
            padded.register_hook(partial(self._check_padding, batch.dropped))
        return padded

    def _add_peaks(self, index: int, spec: Block, weights: Weights, hidden: Tensor) -> None:
        for layers in products_of(spec):
            packed = [layer.name for layer in layers if type(weights[layer.name]) is NF4Tensor]
            for names in [packed] if len(packed) == len(layers) else [[name] for name in packed]:
                own = [weights[name] for name in names]
                if (peaks := self._products.peaks_for((index, names[0]), own, hidden)) is not None:
                    weights[f"{names[0]}.peaks"] = peaks


def _norm_by_tiles(norm: Any, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    forward, (hidden,) = partial(type(norm).forward, norm), (*args, *kwargs.values())
    tiles = 1 if torch.compiler.is_compiling() else sizes.tiles_for(hidden.shape[:-1].numel())
    if tiles == 1:
        return forward(hidden)
    return torch.cat([forward(tile) for tile in hidden.chunk(tiles, -2)], -2)


def _sees_the_mask(owner: nn.Module, layers: Sequence[nn.Module]) -> str | None:
    """Why code other than transformers' may read or replace the mask, or expect modules' calls."""
    source = getattr(type(owner).forward, "__module__", "")
    if not (has_stock_forward(owner) and source.startswith("transformers.")):
        return f"{type(owner).__name__} has a forward of its own"
    hooks = module_internals.global_hooks()
    hooks += (hook for m in (owner, *layers) for hook in module_internals.hooks_on_keywords(m))
    if not all(map(module_internals.is_machinery, hooks)):
        return "a hook runs for every module, or on a block's or the text model's keywords"
    return None


def _special_call(kwargs: dict[str, Any], config: Any) -> str | None:
    if is_asked("output_attentions", kwargs, config):
        return "the call asks for the attention weights"
    if kwargs.get("is_causal") is False:
        return "its attention is not causal"
    if kwargs.get("shared_kv_states") or kwargs.get("return_shared_kv_states"):
        return "the call passes shared keys and values in or out"
    positions = kwargs.get("position_ids")
    if torch_internals.transforms_active() or (positions is not None and positions.requires_grad):
        return "it is differentiated by more than its weights and inputs"
    return None


def _report_routing(
    block: Any, spec: Mixture, reader: Reader, output: Output, batch: Batch
) -> None:
    """Tell those who would have heard it from the modules' calls, with the padding put back."""
    notes = notes_of(block.get_submodule(spec.experts.name))
    if notes is not None:
        notes["choices"] = batch.padded(output.choices).flatten(0, 1)  # type: ignore[arg-type]
    if output.router_logits is None or spec.router.name in reader.called:
        return
    logits = batch.padded(output.router_logits).flatten(0, 1)
    parent = block.get_submodule(spec.router.name.rpartition(".")[0])
    routers = block.get_submodule(spec.router.name).modules()
    for module in (*routers, *([] if parent is block else [parent])):
        for hook in module_internals.hooks_of(module):
            if module_internals.source_of(hook) == COLLECTING_HOOKS:
                hook(module, (), logits)
