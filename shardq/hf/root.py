"""Keeping FSDP2's root right on every rank, whichever way a trainer calls the model.

[Note: saving alone] A forward with no backward leaves the root gathered, and `state_dict` reshards
it. If only rank 0 saves, as `Trainer` has it do, only rank 0 would all-gather in the next forward.
So after an evaluation every rank reshards as the next call starts. Resharding any sooner would
free weights that trainers still read, such as a tied head.
"""

from __future__ import annotations

from functools import partial, update_wrapper
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from transformers import Cache

_EMPTY_FORWARD = "_shardq_empty_forward"


def guard(root: Any, base: Any) -> None:
    """Call it once `root` is sharded. `base` is the transformers model in it, or is it."""
    backbone, head = base.base_model, base.get_output_embeddings()
    calls, eager = _Calls(root), torch.compiler.disable
    if root is base and isinstance(head, FSDPModule):
        calls.head = head
        calls.head.register_forward_pre_hook(eager(calls.before_head))
    root.register_forward_pre_hook(eager(calls.before_root), prepend=True, with_kwargs=True)
    root.register_forward_hook(eager(calls.after_root), always_call=True)
    if backbone is not root:
        # On a GPU, torch 2.11's FSDP2 fails on a forward that has no argument.
        vars(root)[_EMPTY_FORWARD] = lambda _: None
        register_fsdp_forward_method(root, _EMPTY_FORWARD)
        hook = eager(calls.before_backbone)
        backbone.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    if generate := getattr(root, "generate", None):
        vars(root)["generate"] = update_wrapper(partial(calls.generate, generate), generate)


class _Calls:
    def __init__(self, root: Any) -> None:
        self.root = root
        self.groups = [module for module in root.modules() if isinstance(module, FSDPModule)]
        self.in_forward = self.generating = self.evaluated = self.head_ran = False
        self.head: Any = None  # If it is a group of its own, in a model loaded with no adapter.

    def _start(self, evaluating: bool) -> None:
        """See [Note: saving alone]."""
        for group in self.groups if self.evaluated else ():
            group.reshard()
        self.evaluated = evaluating

    def _start_forward(self, kwargs: dict[str, Any]) -> None:
        # Nobody saves between two tokens, so the steps of decoding keep what is gathered.
        if not (self.generating or any(isinstance(value, Cache) for value in kwargs.values())):
            self._start(evaluating=not (self.root.training or torch.is_grad_enabled()))

    def before_root(self, root: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._start_forward(kwargs)
        self.in_forward, self.head_ran = True, False

    def before_head(self, *_: Any) -> None:
        self.head_ran = True

    def after_root(self, root: Any, args: Any, output: Any) -> None:
        self.in_forward = False
        # TRL runs a teacher without its head, and then reads the head's weight. If that is a shard
        # that nobody froze, TRL's own all-gather of it fails in the student's backward.
        skipped = self.head is not None and not self.head_ran and output is not None
        if skipped and self.evaluated and any(p.requires_grad for p in self.head.parameters()):
            self.head.unshard()

    def before_backbone(self, backbone: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """TRL's chunked losses call the backbone, whose last norm belongs to the root."""
        if not (self.in_forward or self.generating):
            self._start_forward(kwargs)
            getattr(self.root, _EMPTY_FORWARD)(0)  # The first group to run becomes FSDP2's root.
            self.root.unshard()

    def generate(self, generate: Any, *args: Any, **kwargs: Any) -> Any:
        self._start(evaluating=True)
        self.generating = True
        try:
            return generate(*args, **kwargs)
        finally:
            self.generating = False
