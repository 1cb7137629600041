"""The sharded, adapted model as a function from a micro-batch to its loss."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from shardq import _world
from shardq._compat.transformers_internals import attention_name
from shardq.data.batches import IGNORED, MicroBatch, collate
from shardq.finetune.arrangement import build_options
from shardq.finetune.options import Options
from shardq.hf import from_pretrained
from shardq.hf.optimize import optimize_, optimized_parts
from shardq.parallel import shards

_PROBE_TOKENS = 4


def load_model(options: Options, config: Any, device: torch.device) -> Model:
    keywords = build_options(options, config, device)
    module = from_pretrained(options.model, device=device, seed=options.seed, **keywords)
    return Model(module, options, device)


class Model:
    def __init__(self, module: Any, options: Options, device: torch.device) -> None:
        """Finish setting up `module`, which was built with `build_options`. Runs collectives."""
        # Evaluation mode turns dropout off, whose masks would depend on the ranks' shares.
        self.module, self.device = module.eval(), device
        self._base = module.get_base_model()
        if any(p.requires_grad for p in self._base.get_output_embeddings().parameters()):
            raise ValueError("the output head stays frozen; remove it from --lora-targets")
        # A router's auxiliary loss would be added to the sum that is reported as the loss.
        balances = getattr(self._base.config.get_text_config(), "output_router_logits", False)
        self._keywords = {"use_cache": False} | (
            {"output_router_logits": False} if balances else {}
        )

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "shardq leaves")  # The summary says the same.
            self._optimize(options, compile=False)  # The probes' shapes are not worth compiling.
            self.chunked = self._gives_no_logits()
        if options.pack and self._leaks():
            raise ValueError(
                f"in a {self._base.config.model_type} model, samples that share a sequence see "
                "each other; pass --no-pack"
            )
        shards.reshard(module)  # A probe with no backward leaves the root's weights gathered.
        self._optimize(options, options.compile)
        torch.cuda.empty_cache()  # What loading left cached on other streams is never reused.

    def _optimize(self, options: Options, compile: bool | None) -> None:
        settings: dict[str, Any] = {"activations": options.activations, "compute": options.compute}
        self.parts = optimized_parts(optimize_(self.module, compile=compile, **settings))
        if options.attention == "sdpa":
            self._base.set_attn_implementation(options.attention)
        self.attention = attention_name(self._base.config)

    def loss(self, batch: MicroBatch) -> torch.Tensor:
        """The cross-entropy of `batch`, summed over its targets."""
        if self.chunked:
            return self._forward(batch, with_labels=True).loss
        logits = self._forward(batch, with_labels=False).logits.flatten(0, 1)[:-1]
        targets = batch.labels.flatten()[1:]
        return F.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="sum")

    def generate(self, prompt: list[int], count: int, end_token: int) -> list[int]:
        ids = torch.tensor([prompt], device=self.device)
        # Under --cpu-offload the weights are on the host, which generate warns about.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are calling .generate")
            output = self.module.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=count,
                do_sample=False,
                eos_token_id=self._base.generation_config.eos_token_id or end_token,
                pad_token_id=end_token,
                synced_gpus=_world.size() > 1,
                disable_compile=True,
            )
        return output[0, len(prompt) :].tolist()

    def _forward(self, batch: MicroBatch, with_labels: bool) -> Any:
        inputs: dict[str, Any] = dict(vars(batch))
        if "flash" in self.attention:  # transformers sees packing there only in a batch of one.
            inputs = {name: tensor.view(1, -1) for name, tensor in inputs.items()}
        if with_labels:
            inputs |= {"num_items_in_batch": 1, "skip_logits": True}
        else:
            del inputs["labels"]
        return self.module(**inputs, **self._keywords)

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
            self.loss(self._probe()).backward()
        self.module.zero_grad()
        earlier = inputs[0].grad.flatten(0, 1)[:-_PROBE_TOKENS]
        return any(_world.gather(bool(earlier.nan_to_num().any())))
