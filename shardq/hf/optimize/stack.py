"""Taking over a stack of blocks: a hook on the module that runs them, and their `forward`."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from shardq.hf.optimize.calls import by_keyword, drop_default_cache, has_stock_forward, is_cache
from shardq.hf.optimize.fast_path import KEYWORD, FastPath
from shardq.hf.optimize.linears import Products, WeightWatch
from shardq.hf.optimize.loss import ChunkedLoss
from shardq.training.blocks import BlockRunner

_IMAGE_MARKS = ("token_type_ids", "mm_token_type_ids")


@dataclass
class Stack:
    runner: BlockRunner
    fast_path: FastPath | None  # None for a tower, which is not worth a warning.
    products: Products
    watch: WeightWatch | None
    loss: ChunkedLoss | None
    base: Any  # The whole transformers model, with its head.

    def scored(self, owner: nn.Module, kwargs: dict[str, Any]) -> Any:
        """The positions that the model's head and loss read. None if that is up to the caller."""
        mask, ids = kwargs.get("attention_mask"), kwargs.get("input_ids")
        # An unpickled model has lost the `forward` that notes the labels.
        if self.loss is not None and not has_stock_forward(self.base):
            return self.loss.scored
        if self.base is owner or not isinstance(mask, torch.Tensor) or mask.dim() != 2:
            return None
        if not type(self.base).__name__.endswith("ForSequenceClassification"):
            return torch.ones_like(mask, dtype=torch.bool)
        # It reads the last token that is not the config's padding, whatever the mask says.
        places = torch.arange(mask.shape[1], device=mask.device)
        padding = self.base.config.get_text_config().pad_token_id
        candidates = places if ids is None or padding is None else places * (ids != padding)
        return (places == candidates.amax(-1, keepdim=True)).expand_as(mask)

    def install(self, owner: Any) -> None:
        """On `owner`, which runs the blocks, and on a vision wrapper that calls it."""
        if not hasattr(owner, "_shardq_stack"):
            owner.register_forward_pre_hook(_before_stack, with_kwargs=True)
            if self.fast_path and self.fast_path.context_mesh is not None:
                owner.register_forward_hook(_after_stack, with_kwargs=True, prepend=True)
            family = self.fast_path and self.fast_path.family
            wrapper = self.base.base_model
            if (
                family
                and family.wrapper_builds_masks
                and getattr(wrapper, "language_model", 0) is owner
            ):
                wrapper.register_forward_pre_hook(_before_wrapper, with_kwargs=True)
        owner._shardq_stack = self
        if self.fast_path and not self.fast_path.off:
            self.fast_path.tile_last_norm_()
        for index, block in enumerate(self.runner.blocks):
            if not hasattr(block, "_shardq_place"):
                block._shardq_forward = vars(block).get("forward")
                block.forward = partial(_run_block, block)
            block._shardq_place = self, index


def _run_block(block: Any, *args: Any, **kwargs: Any) -> Any:
    stack, index = block._shardq_place
    if KEYWORD in kwargs:
        return stack.fast_path.run(stack.runner, index, args, kwargs)
    return stack.runner.run_stock(block, index, *args, **kwargs)


class _UnbuiltMasks(dict):
    """Gemma's wrapper takes a dictionary for finished masks, and passes it on to the text model."""

    def __init__(self, padding: Any) -> None:
        self.padding = padding


def _before_wrapper(wrapper: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Only images need the wrapper's masks, since their tokens attend in both directions."""
    if torch.compiler.is_compiling():
        return args, kwargs
    kwargs = by_keyword(wrapper, args, kwargs)
    mask, marks = kwargs.get("attention_mask"), (kwargs.get(name) for name in _IMAGE_MARKS)
    if not (
        isinstance(mask, dict)
        or any(map(is_cache, kwargs.values()))
        or any(mark is not None and bool(mark.any()) for mark in marks)
    ):
        kwargs["attention_mask"] = _UnbuiltMasks(mask)
    return (), kwargs


@torch.compiler.assume_constant_result  # So it runs while tracing, and breaks no graph.
def _warn_of_compiling() -> None:
    warnings.warn(
        "shardq leaves a model under torch.compile to the compiler, off its fast path and with "
        "whole logits. optimize_ alone is usually faster.",
        stacklevel=1,
    )


def _before_stack(owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    stack: Stack = owner._shardq_stack
    runner, loss = stack.runner, stack.loss
    for block in runner.blocks:
        if getattr(block, "gradient_checkpointing", False):  # Trainers turn it on by default.
            block.gradient_checkpointing = False
    if torch.compiler.is_compiling():
        _warn_of_compiling()
        return args, kwargs
    kwargs = by_keyword(owner, args, kwargs)
    if isinstance(kwargs.get("attention_mask"), _UnbuiltMasks):
        kwargs["attention_mask"] = kwargs["attention_mask"].padding
    is_split = stack.fast_path is not None and stack.fast_path.context_mesh is not None
    if owner.training or is_split:
        drop_default_cache(owner, kwargs)
    runner.gathers.prepare()
    # Weights that stay gathered within a step look new, but cannot have changed.
    if stack.watch and stack.products.is_training(owner) and not runner.gathers.held_over_bytes:
        stack.watch.forget_changed_weights()
    batch, call = None, loss.running if loss else None
    if stack.fast_path is not None and not _uses_cache(owner, kwargs):
        is_replayed = runner.graphs is not None and torch.is_grad_enabled()
        rounds = is_replayed and (runner.settings.graphs or torch.cuda.is_available())
        scored, targets = stack.scored(owner, kwargs), call and call.targets
        batch = stack.fast_path.begin(kwargs, scored, bool(rounds), targets)
    elif stack.fast_path is not None and is_split and torch.is_grad_enabled():
        stack.fast_path.warn_of_whole_batches("the call has a cache")
    is_chunked = call is not None
    runner.kind_of_pass = is_chunked, batch is not None, batch is not None and batch.tiles > 1
    runner.logit_rows = 0 if batch is None or is_chunked else batch.whole.shape.numel()
    return (), kwargs


def _after_stack(owner: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    """Gather what context parallelism has split, or leave that to the chunked loss."""
    stack, batch = owner._shardq_stack, kwargs.get(KEYWORD)
    if batch is None or batch.tokens is batch.whole:
        return output
    if stack.loss is not None and stack.loss.running is not None:
        stack.loss.running.at_targets = batch.tokens.at_targets
        return output
    hidden = stack.fast_path.restore(batch, output[0].squeeze(0))
    if isinstance(output, tuple):
        return hidden, *output[1:]
    output.last_hidden_state = hidden
    return output


def _uses_cache(owner: Any, kwargs: dict[str, Any]) -> bool:
    asked = kwargs.get("use_cache")
    default = getattr(getattr(owner, "config", None), "use_cache", False)
    return any(map(is_cache, kwargs.values())) or (default if asked is None else asked)
