"""Memory and traffic per rank, predicted from the model's config alone."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from shardq.finetune.arrangement import DTYPES, model_options
from shardq.finetune.memory import GIB
from shardq.finetune.options import Options
from shardq.hf import fused
from shardq.hf.build import build
from shardq.nn.loss import chunk_tokens
from shardq.tensor import NF4Tensor

# cuBLAS's workspaces, one for the forward thread and one for the backward thread.
_WORKSPACES = 64 << 20


@dataclass
class Plan:
    resident: dict[str, int]
    moments: dict[str, dict[str, int]]  # What else is alive at each candidate for the peak.
    gathered: int  # Bytes that a step's all-gathers deliver, the rank's own shard included.
    host: int

    @property
    def parts(self) -> dict[str, int]:
        return {**self.resident, **max(self.moments.values(), key=lambda m: sum(m.values()))}

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


class Planner:
    def __init__(self, config: Any, options: Options, ranks: int) -> None:
        self._options, self._ranks, self._config = options, ranks, config.get_text_config()
        self._width = DTYPES[options.dtype].itemsize
        self._blocks: list[nn.Module] = []
        adapter = model_options(options, config)
        self._replicated = adapter["replicate_adapter"]
        self._model = build(
            config,
            **adapter,
            prepare_block=self._blocks.append,
        )
        fused.fuse_(self._model)
        self._fused = fused.is_fused(self._blocks[0])

    def under(self, options: Options) -> Planner:
        """The same model with other memory flags, which spares building it again."""
        other = copy.copy(self)
        other._options, other._width = options, DTYPES[options.dtype].itemsize
        other._replicated = self._replicated and not options.cpu_offload
        return other

    def plan(self, packed: bool = True) -> Plan:
        """For NF4 weights, or for the same job with the base left in 16 bits."""
        options, model, shards = self._options, self._model, self._options.shard_size

        def gathered(parameters: Iterable[nn.Parameter]) -> int:
            moved = (p for p in parameters if not self._stays_whole(p))
            return shards * sum(self._shard_bytes(p, packed) for p in moved)

        everything = list(model.parameters())
        adapter = sum(self._shard_bytes(p, packed) for p in everything if p.requires_grad)
        frozen = sum(self._shard_bytes(p, packed) for p in everything) - adapter
        adapter = adapter * 4 // self._width
        blocks = [gathered(block.parameters()) for block in self._blocks]
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        ends = [] if head.weight is embedding.weight else [embedding, head]
        end_sizes = [gathered(end.parameters()) for end in ends]
        root = gathered(everything) - sum(blocks) - sum(end_sizes)
        head_bytes = max(end_sizes, default=0)

        tokens = options.micro_batch_size * options.seq_len
        passes = math.ceil(math.ceil(options.batch_size / self._ranks) / options.micro_batch_size)
        hidden = tokens * self._config.hidden_size * self._width
        kept, working = (tokens * count for count in self._block_bytes_per_token())
        inputs = len(blocks) * hidden
        saved = {"keep": len(blocks) * kept, "offload": 2 * hidden}.get(options.activations, inputs)
        if options.activations == "keep":
            working -= kept
        vocabulary = head.weight.shape[0]
        logits = self._width * vocabulary * min(chunk_tokens(vocabulary), tokens)
        weights = [p.numel() for p in self._blocks[0].parameters() if isinstance(p, NF4Tensor)]
        # Fused blocks decode gate and up together.
        decoded = sum(sorted(weights)[-1 - self._fused :]) * packed
        decoded *= 1 if options.compute else self._width

        state = {"weight shards": frozen, "adapter and optimizer": 3 * adapter}
        gradients = 0 if options.cpu_offload else adapter
        # Until a step's last pass, a sharded adapter's gradients are whole.
        earlier = gradients * (passes > 1) * (1 if self._replicated else shards)
        gradients = max(gradients, earlier)

        def in_block(saved: int, gradients: int) -> dict[str, int]:
            # A gather lands in one buffer and is copied out to a second, so two blocks are alive.
            return {
                "adapter gradients": gradients,
                "gathered weights": root + 2 * max(blocks) + decoded,
                "saved activations": saved,
                "working memory": working + _WORKSPACES,
            }

        def at_head(weights: int, working: int) -> dict[str, int]:
            return {
                "adapter gradients": earlier,
                "gathered weights": root + weights,
                "saved activations": saved,
                "working memory": working + _WORKSPACES,
            }

        moments = {
            "gathering the head": at_head(2 * head_bytes, 2 * hidden),
            "loss": at_head(head_bytes, logits + 4 * hidden),
            "last block's backward": in_block(saved, earlier),
            "first block's backward": in_block(
                min(saved, kept) * (options.activations == "keep"), gradients
            ),
        }
        host = inputs * (options.activations == "offload")
        if options.cpu_offload:
            state, host = {}, host + sum(state.values()) + adapter
        traffic = passes * (root + sum(end_sizes) + 2 * sum(blocks)) if shards > 1 else 0
        return Plan(state, moments, traffic, host)

    def _stays_whole(self, parameter: torch.Tensor) -> bool:
        alone = self._ranks == 1
        return self._replicated and (alone or parameter.requires_grad or parameter.dim() < 2)

    def _shard_bytes(self, parameter: torch.Tensor, packed: bool) -> int:
        """As gathered: in the compute type, and padded to whole rows on every rank."""
        is_packed = packed and isinstance(parameter, NF4Tensor)
        total = parameter.packed.numel() if is_packed else parameter.numel() * self._width  # type: ignore[attr-defined]
        if self._stays_whole(parameter):
            return total
        rows = len(parameter)
        return total // rows * math.ceil(rows / self._options.shard_size)

    def _block_bytes_per_token(self) -> tuple[int, int]:
        """What a gated block saves for backward, and the most that its backward holds at once."""
        config, width = self._config, self._width
        hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 0)
        inner = getattr(config, "intermediate_size", None) or 4 * hidden
        if experts := getattr(config, "num_experts_per_tok", None):
            inner = experts * (getattr(config, "moe_intermediate_size", None) or inner)
        attention = heads and 4 * heads * (getattr(config, "head_dim", None) or hidden // heads)
        if self._fused:
            keys = getattr(config, "num_key_value_heads", None) or heads
            joint = attention // 4 * (heads + 2 * keys) // heads  # Queries, keys and values.
            normed = any(name.endswith("q_norm") for name, _ in self._blocks[0].named_modules())
            kept = width * (3 * inner + joint * (1 + normed) + attention // 4 + 4 * hidden)
            # The gate's backward holds one more tensor of the MLP's width, and writes two.
            return kept, kept + width * (2 * inner + hidden)
        if self._options.compile and not self._options.compute:
            # One fused kernel reads six tensors of the MLP's width and writes five.
            kept = width * (5 * inner + attention + 4 * hidden)
            return kept, kept + width * (6 * inner + 2 * hidden)
        # Each of the two norms keeps its input in fp32 and its output.
        kept = width * (4 * inner + attention + 2 * hidden) + 2 * 4 * hidden
        return kept, kept + width * (2 * inner + hidden)


def _describe_auto(planner: Planner, options: Options) -> list[str]:
    kept = planner.under(replace(options, activations="keep")).plan()
    return [
        "This is the least that --activations auto needs. It spends what else is free on speed:",
        f"{kept.peak / GIB:.2f} GiB keeps all activations, and more keeps gathered weights.",
    ]


def describe(config: Any, options: Options) -> str:
    ranks = options.plan or 1
    planner = Planner(config, options, ranks)
    ours, dense = planner.plan(), planner.plan(packed=False)
    table = {name: (size, dense.parts[name]) for name, size in ours.parts.items()}
    table["peak allocated"] = ours.peak, dense.peak
    if ours.host:
        table["pinned on the host"] = ours.host, dense.host
    table["all-gathered a step"] = ours.gathered, dense.gathered
    return "\n".join(
        [
            f"{options.model} on {ranks} GPU{'s' * (ranks > 1)}: "
            f"{options.batch_size} sequences a step, {options.micro_batch_size} x "
            f"{options.seq_len} tokens at a time a rank, activations: {options.activations}",
            "",
            f"{'GiB a rank':<24}{'NF4':>10}{options.dtype:>10}",
            *(f"{name:<24}{a / GIB:>10.2f}{b / GIB:>10.2f}" for name, (a, b) in table.items()),
            "",
            "Leave 1 to 2 GiB more for CUDA, NCCL and the allocator's slack.",
            *(_describe_auto(planner, options) if options.activations == "auto" else ()),
        ]
    )
