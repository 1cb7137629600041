"""Taking over a stack of blocks: a hook on the module that runs them, and their `forward`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from shardq.hf.optimize.calls import by_keyword, drop_default_cache, is_cache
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

    def install(self, owner: Any, wrapper: Any) -> None:
        """On `owner`, which runs the blocks, and on the vision `wrapper` that calls it."""
        if not hasattr(owner, "_shardq_stack"):
            owner.register_forward_pre_hook(_before_stack, with_kwargs=True)
            family = self.fast_path and self.fast_path.family
            if wrapper is not None and family and family.wrapper_builds_masks:
                wrapper.register_forward_pre_hook(_before_wrapper, with_kwargs=True)
        owner._shardq_stack = self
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


def _before_stack(owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    stack: Stack = owner._shardq_stack
    runner, loss = stack.runner, stack.loss
    for block in runner.blocks:
        if getattr(block, "gradient_checkpointing", False):  # Trainers turn it on by default.
            block.gradient_checkpointing = False
    if torch.compiler.is_compiling():
        return args, kwargs
    kwargs = by_keyword(owner, args, kwargs)
    if isinstance(kwargs.get("attention_mask"), _UnbuiltMasks):
        kwargs["attention_mask"] = kwargs["attention_mask"].padding
    if owner.training:
        drop_default_cache(owner, kwargs)
    runner.gathers.prepare()
    # Weights that stay gathered within a step look new, but cannot have changed.
    if stack.watch and stack.products.is_training(owner) and not runner.gathers.held_over_bytes:
        stack.watch.forget_changed_weights()
    batch = None
    if stack.fast_path is not None and not _uses_cache(owner, kwargs):
        is_replayed = runner.graphs is not None and torch.is_grad_enabled()
        rounds = is_replayed and (runner.settings.graphs or torch.cuda.is_available())
        batch = stack.fast_path.begin(kwargs, loss.scored if loss else None, bool(rounds))
    is_chunked = loss is not None and loss.running is not None
    runner.kind_of_pass = is_chunked, batch is not None
    runner.logit_rows = 0 if batch is None or is_chunked else batch.tokens.shape.numel()
    return (), kwargs


def _uses_cache(owner: Any, kwargs: dict[str, Any]) -> bool:
    asked = kwargs.get("use_cache")
    default = getattr(getattr(owner, "config", None), "use_cache", False)
    return any(map(is_cache, kwargs.values())) or (default if asked is None else asked)
