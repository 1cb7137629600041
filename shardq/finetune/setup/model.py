"""The sharded, adapted model as a function from a micro-batch to a value for each target."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from shardq import _world
from shardq._compat.transformers_internals import attention_name
from shardq.data.batches import IGNORED, MicroBatch, collate
from shardq.finetune.run.routers import Routers
from shardq.finetune.settings.options import Options
from shardq.finetune.setup.parallelism import build_options
from shardq.hf import from_pretrained, tree
from shardq.hf.optimize import token_rows
from shardq.hf.optimize.api import optimize_, optimized_parts
from shardq.nn.loss import Logits, PerToken, token_log_probs
from shardq.parallel import shards
from shardq.tensor import NF4Tensor

_PROBE_TOKENS = 4


def load_model(options: Options, config: Any, device: torch.device) -> Model:
    return Model(load_module(options, config, device), options, device)


def load_module(options: Options, config: Any, device: torch.device) -> Any:
    keywords = build_options(options, config, device)
    keywords["adapter"] = options.adapter
    return from_pretrained(options.model, device=device, seed=options.seed, **keywords)


def tables_of(module: nn.Module) -> list[str]:
    """Those that its weights have: a 4-bit checkpoint keeps its own, whatever --table says."""
    own = map(shards.local, module.parameters())
    formats = (shard.row_format for shard in own if isinstance(shard, NF4Tensor))
    return sorted({fmt.served_as or fmt.table for fmt in formats})


def _droppers(module: nn.Module) -> list[nn.Module]:
    """The adapter's dropouts with their layers, since DoRA asks the layer whether it trains."""
    return [
        part
        for layer in module.modules()
        if isinstance(layer, LoraLayer)
        for dropout in layer.lora_dropout.values()
        if isinstance(dropout, nn.Dropout)
        for part in (layer, dropout)
    ]


@contextmanager
def _training(modules: list[nn.Module]) -> Iterator[None]:
    """Put `modules` in training mode, but not their children."""
    for module in modules:
        module.training = True
    try:
        yield
    finally:
        for module in modules:
            module.training = False


class Model:
    def __init__(self, module: Any, options: Options, device: torch.device) -> None:
        """Finish setting up `module`, which was built with `build_options`. Runs collectives."""
        # Evaluation mode turns the base's own dropout off, for good.
        self.module, self.device = module.eval(), device
        self._base = tree.base_model(module)
        if isinstance(self._base.get_output_embeddings(), LoraLayer) and not options.adapter:
            raise ValueError(
                "the output head takes no adapter; remove it from --lora-targets, or train it "
                "whole with --train-modules"
            )
        token_rows.use_row_lookup_(self._base)
        self._droppers = _droppers(module)
        self.routers = Routers(self._base, device)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "shardq leaves")  # The summary says the same.
            self._optimize(options, compile=False)  # The probes' shapes are not worth compiling.
            self.chunked = self._gives_no_logits()
            # Whether samples may share a sequence.
            self.packs = options.pack and (self.is_fast or not self._leaks())
        shards.reshard(module)  # A probe with no backward leaves the root's weights gathered.
        self._optimize(options, options.compile)
        torch.cuda.empty_cache()  # What loading left cached on other streams is never reused.

    def _optimize(self, options: Options, compile: bool | None) -> None:
        settings: dict[str, Any] = {"activations": options.activations, "compute": options.compute}
        self.parts = optimized_parts(optimize_(self.module, compile=compile, **settings))
        self.fast_path = self.parts.fast_path
        self.is_fast = not self.fast_path.startswith("off")
        self.attention = attention_name(self._base.config)

    def per_token(self, batch: MicroBatch, of: PerToken = token_log_probs) -> Tensor:
        """A value for each of the batch's targets, in order: by default its log-probability."""
        if self.chunked:
            return self._forward(batch, with_labels=True, per_token=of).logits
        logits = self._forward(batch, with_labels=False).logits.flatten(0, 1)[:-1]
        targets = batch.labels.flatten()[1:]
        return of(Logits(logits[targets != IGNORED]), targets[targets != IGNORED])

    @contextmanager
    def dropping(self, *seed: int) -> Iterator[None]:
        """Turn the adapter's dropout on, with masks that follow from `seed` alone."""
        if not self._droppers:
            yield
            return
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), _training(self._droppers):
            number = int(np.random.RandomState(seed).randint(1 << 62, dtype=np.int64))
            (torch.cuda if gpus else torch.default_generator).manual_seed(number)
            yield

    @contextmanager
    def computing_as_in_training(self, wanted: bool) -> Iterator[None]:
        """Let a pass with no gradients round as a training pass does, in 8 bits if that does."""
        self.parts.products.as_in_training = wanted
        try:
            yield
        finally:
            self.parts.products.as_in_training = False

    def _forward(self, batch: MicroBatch, with_labels: bool, **keywords: Any) -> Any:
        inputs: dict[str, Any] = dict(vars(batch))
        flash = "flash" in self.attention and not self.is_fast
        if flash and bool((batch.position_ids[:, 1:] == 0).any()):
            # transformers sees packing there only in a batch of one.
            inputs = {name: tensor.view(1, -1) for name, tensor in inputs.items()}
        if with_labels:
            inputs["skip_logits"] = True
        else:
            del inputs["labels"]
        output = self.module(**inputs, use_cache=False, **self.routers.keywords(), **keywords)
        self.routers.note_output(output)
        return output

    def _probe(self) -> MicroBatch:
        """Two sequences of two short samples, with targets only in the very last."""
        ids = np.arange(_PROBE_TOKENS) + 3
        samples = [(ids + i, np.full(_PROBE_TOKENS, i == 3)) for i in range(4)]
        return collate([samples[:2], samples[2:]]).to(self.device)

    @torch.no_grad()
    def _gives_no_logits(self) -> bool:
        if self.parts.loss is None:
            return False
        return all(_world.gather(self._forward(self._probe(), with_labels=True).logits is None))

    def _leaks(self) -> bool:
        """Whether one sample's loss depends on the samples before it, as in a recurrent layer."""
        inputs = []

        def watch(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            inputs.append(args[0].detach().requires_grad_())
            return inputs[0], *args[1:]

        with self.parts.runners[0].blocks[0].register_forward_pre_hook(watch):
            self.per_token(self._probe()).sum().backward()
        self.module.zero_grad()
        earlier = inputs[0].grad.flatten(0, 1)[:-_PROBE_TOKENS]
        return any(_world.gather(bool(earlier.nan_to_num().any())))
