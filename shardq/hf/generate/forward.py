"""The model's own `forward` on one step's flat tokens, with the engine's blocks inside.

So embeddings, the last norm, the head and whatever adapts them are transformers' and PEFT's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from shardq._compat import module_internals
from shardq.generation.cache import Past, Step
from shardq.generation.products import Copies, prepared
from shardq.generation.shards import Gathered
from shardq.hf.optimize.batch import angles_of, call_foreign_parts, query_growth
from shardq.hf.optimize.calls import by_keyword, replacing_forward
from shardq.hf.optimize.fast_path import FastPath
from shardq.nn.block.context import Context
from shardq.nn.block.forward import run
from shardq.nn.block.spec import Attention, Block, DeltaRule, Weights
from shardq.nn.precision import compute_dtype

# These change what a module computes.
_NEEDED_HOOKS = ("shardq.parallel.precision", "shardq.hf.optimize.experts", "shardq.hf.adapters")


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode again, which `train` would not give it."""
    training = [module for module in model.modules() if module.training]

    def set_mode(mode: bool) -> None:
        for module in training:  # `nn.Module`'s own `__setattr__` is slow for thousands.
            object.__setattr__(module, "training", mode)

    set_mode(False)
    try:
        yield
    finally:
        set_mode(True)


@contextmanager
def evaluating(base: nn.Module) -> Iterator[None]:
    """No dropout, no compiler, and only the needed hooks: FSDP2's would gather for each token."""

    def is_needed(hook: Any) -> bool:
        return module_internals.source_of(hook).startswith(_NEEDED_HOOKS)

    with (
        without_dropout(base),
        module_internals.only_hooks(base, is_needed),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


class _OneRow:
    """Flat tokens as a batch of one, for foreign parts."""

    shape = (1, 0)

    def pad(self, flat: Tensor) -> Tensor:
        self.shape = 1, len(flat)
        return flat[None]

    def unpad(self, row: Tensor) -> Tensor:
        return row[0]


class Forward:
    def __init__(self, base: Any, path: FastPath, gathered: Gathered) -> None:
        self._base, self._path, self._gathered = base, path, gathered
        self._prepared: dict[int, tuple[Block, Weights]] = {}
        self._tables: dict[Any, Any] = {}
        self._shared: dict[Any, tuple[int, Any, Any]] = {}
        self._step: Any = None
        self._caller: int | None = None
        self.like: Any = None  # An empty tensor with the blocks' dtype and device.

    def _call(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # transformers takes a mask of four dimensions as it is, and so builds none.
        unused = tokens.new_empty(0, 0, 0, 0, dtype=torch.bool)
        outputs = ("hidden_states", "attentions", "router_logits")
        config = self._path.owner.config
        quiet = {f"output_{x}": False for x in outputs if getattr(config, f"output_{x}", False)}
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        inputs |= {"attention_mask": unused}
        self._caller = get_ident()
        try:
            return self._base(**inputs, use_cache=False, return_dict=True, **quiet).logits[0]
        finally:
            self._caller = None

    def _replacing(self, module: nn.Module, function: Callable[..., Any]) -> Any:
        """Only within `_call`: a stopping criterion or another thread may run the model too."""
        own = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            return (function if self._caller == get_ident() else own)(*args, **kwargs)

        return replacing_forward(module, forward)

    @contextmanager
    def _blocks_as(self, function: Callable[..., Tensor]) -> Iterator[None]:
        with ExitStack() as undo:
            for index, block in enumerate(self._path.blocks):
                undo.enter_context(self._replacing(block, partial(function, index)))
            yield

    def probe(self, device: torch.device) -> int:
        """Pass a token by the blocks, to learn their dtype. Returns the number of logits."""

        def skip(index: int, *args: Any, **kwargs: Any) -> Tensor:
            hidden = by_keyword(self._path.blocks[index], args, kwargs)["hidden_states"]
            self.like = hidden.new_empty(0, dtype=compute_dtype(hidden))
            return hidden

        zero = torch.zeros(1, dtype=torch.int64, device=device)
        with evaluating(self._base), self._blocks_as(skip):
            return self._call(zero, zero).shape[1]

    def describe(self, index: int) -> tuple[Block, Weights]:
        spec, reader = self._path.describe(index)
        return spec, call_foreign_parts(reader, _OneRow())

    def prepare(self, index: int, copies: Copies) -> None:
        """For a block whose weights stay gathered."""
        self._prepared[index] = prepared(*self.describe(index), copies, self.like)

    @contextmanager
    def installed(self, length: int) -> Iterator[None]:
        """For positions below `length`."""
        rotary = self._path.owner.rotary_emb
        look_up = partial(self._look_up_angles, rotary.forward, length)
        with self._blocks_as(self._run_block), self._replacing(rotary, look_up):
            yield

    def __call__(self, tokens: Tensor, step: Step) -> Tensor:
        """The logits of each sequence's last token."""
        self._step, self._shared = step, {}
        return self._call(tokens, step.positions)

    def _look_up_angles(
        self, compute: Any, length: int, x: Tensor, position_ids: Tensor, layer_type: Any = None
    ) -> Any:
        """From a table: some kinds of rotary embedding read their positions on the host."""
        if layer_type not in self._tables:
            every = torch.arange(length, device=x.device).expand(*position_ids.shape[:-1], -1)
            given = compute(x, every, *[layer_type] * (layer_type is not None))
            flat = (each[:1].contiguous() for each in angles_of(self._path.family, given))
            self._tables[layer_type] = list(flat)
        # Only the blocks read the result, so it has each angle once, whatever the family.
        return tuple(table[:, self._step.positions] for table in self._tables[layer_type])

    def _run_block(self, index: int, *args: Any, **kwargs: Any) -> Tensor:
        block, step = self._path.blocks[index], self._step
        arguments = by_keyword(block, args, kwargs)
        with nullcontext() if index in self._prepared else self._gathered.passing(index):
            spec, weights = self._prepared.get(index) or prepared(
                *self.describe(index), "none", self.like
            )
            context = self._context(index, spec, arguments)
            hidden, key, value, *_ = run(spec, weights, arguments["hidden_states"][0], context)
        if key is not None:
            self._shared[block.self_attn.layer_type] = index, key, value
        if index == len(self._path.blocks) - 1 and step.longest > 1:
            hidden = hidden[step.starts[1:] - 1]
        return hidden[None]

    def _context(self, index: int, spec: Block, arguments: dict[str, Any]) -> Context:
        step, embedded = self._step, arguments.get("per_layer_input")
        layer_input = None if embedded is None else embedded[0]
        if isinstance(spec.mixer, DeltaRule):
            return Context(Past(step, index, index), layer_input=layer_input)
        attention, config = self._path.blocks[index].self_attn, self._path.owner.config
        kind, source, key, value = vars(attention).get("layer_type"), index, None, None
        if isinstance(spec.mixer, Attention) and spec.mixer.shared == "reads":
            source, key, value = self._shared[kind]
        cos, sin = (each[0] for each in arguments["position_embeddings"])
        growth = query_growth(self._path.family, config, attention)
        scales = None if growth is None else growth.scales(step.positions)
        return Context(Past(step, index, source), cos, sin, scales, None, layer_input, key, value)
