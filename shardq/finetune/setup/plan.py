"""Memory and traffic per rank, predicted from the model's config alone."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from shardq.finetune.settings.options import Options
from shardq.finetune.settings.share import DataShare
from shardq.finetune.setup import teacher
from shardq.finetune.setup.parallelism import DTYPES, STATE_BYTES, model_options, teacher_options
from shardq.generation import cache
from shardq.generation.scheduler import PREFILL_TOKENS
from shardq.hf import tree
from shardq.hf.families.blocks import specs_of
from shardq.hf.load.build import text_blocks, unsharded
from shardq.hf.optimize.experts import expert_layers, stack_names
from shardq.kernels.grouped import DECODED_BYTES
from shardq.nn.block.sizes import Sizes, sent_values, sizes_of, working_values
from shardq.nn.loss import FLOAT_LOGITS, chunk_tokens
from shardq.parallel import experts
from shardq.tensor import NF4Tensor

# cuBLAS's workspaces, one for the forward thread and one for the backward thread.
_WORKSPACES = 64 << 20
# A divergence holds about this many float32 tensors of a piece of the logits.
_DIVERGENCE_TENSORS = 8


def _pinned(size: int) -> int:
    """torch rounds each pinned allocation up to a power of two."""
    return 1 << (size - 1).bit_length() if size else 0


@dataclass
class Plan:
    resident: dict[str, int]
    moments: dict[str, dict[str, int]]  # What else is alive at each candidate for the peak.
    gathered: int  # Bytes that a step's all-gathers deliver, the rank's own shard included.
    host: int
    routed: int  # Bytes of tokens that a step sends to other ranks' experts, if routing is even.
    exchanged: int  # Bytes of heads that a step sends under context parallelism.
    sampling: dict[str, int]  # What else is alive while all of a rank's replies run at once.

    @property
    def parts(self) -> dict[str, int]:
        return {**self.resident, **max(self.moments.values(), key=lambda m: sum(m.values()))}

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    @property
    def sampling_peak(self) -> int:
        """With less memory, fewer replies run at once, so this is no part of `peak`."""
        return sum(self.resident.values()) + sum(self.sampling.values())


def _of_teacher(options: Options) -> Options:
    return replace(options, activations="recompute", compute=None, expert_parallel=1)


class Planner:
    def __init__(self, config: Any, options: Options, ranks: int, teaches: bool = False) -> None:
        self._options, self._ranks, self._config = options, ranks, config.get_text_config()
        self._width = DTYPES[options.dtype].itemsize
        if teaches:
            adapter = teacher_options(options, config, teacher.bits(options))
        else:
            adapter = model_options(options, config)
        self._replicated = adapter.pop("replicate_adapter")
        self._model = unsharded(config, **adapter)
        self._blocks = text_blocks(tree.base_model(self._model))
        self._largest = max(self._blocks, key=lambda b: sum(p.numel() for p in b.parameters()))
        self._specs = specs_of(tree.base_model(self._model))
        self._sizes = list(map(sizes_of, self._specs)) or [self._guess_sizes()]
        stacks = {layer.experts: stack_names(layer.experts) for layer in expert_layers(self._model)}
        experts.check_sizes(stacks, options.shard_size, options.expert_parallel)
        # What expert parallelism takes out of its block: stacks are spread, biases stay whole.
        self._spread_layers = list(stacks) if options.expert_parallel > 1 else []
        self._spread = {p for module in self._spread_layers for p in module.parameters()}
        self._teacher = None
        if teaches:
            self._model.requires_grad_(False)
        elif options.teacher:
            self._teacher = Planner(teacher.read_config(options), _of_teacher(options), ranks, True)

    def under(self, options: Options, ranks: int | None = None) -> Planner:
        """The same model with other memory flags, which spares building it again."""
        other = copy.copy(self)
        other._ranks = ranks or self._ranks
        other._options, other._width = options, DTYPES[options.dtype].itemsize
        other._replicated = self._replicated and not options.cpu_offload
        other._teacher = self._teacher and self._teacher.under(_of_teacher(options), ranks)
        return other

    @property
    def can_split(self) -> bool:
        """Whether the models allow context parallelism."""
        return bool(self._specs) and (self._teacher is None or self._teacher.can_split)

    def plan(self, packed: bool = True) -> Plan:
        """For NF4 weights, or for the same job with the base left in 16 bits."""
        plan = self._own_plan(packed)
        if self._teacher:
            self._teacher._teach(plan)
        return plan

    def _teach(self, plan: Plan) -> None:
        """Add this model to its student's `plan`. Its forward comes before the student's."""
        options, own = self._options, self._own_plan(True)
        blocks, ends, root = self._gathers(True)
        if not options.cpu_offload:
            plan.resident["teacher's shards"] = own.resident["weight shards"]
        if root:  # With no backward, FSDP2 leaves these gathered.
            plan.resident["teacher's gathered"] = root
        plan.host += own.host
        plan.exchanged += self._exchanged(trips=1)
        plan.gathered += (
            self._passes() * (root + sum(ends) + sum(blocks)) * (options.shard_size > 1)
        )
        tokens, head = self._tokens(), self._model.get_output_embeddings().weight
        is_copied = not self._stays_whole(head) or isinstance(head, NF4Tensor)
        kept = self._width * (tokens * head.shape[1] + head.numel() * is_copied)
        logits = len(head) * min(chunk_tokens(len(head)), tokens)
        floats = 4 * _DIVERGENCE_TENSORS * min(FLOAT_LOGITS, logits)
        plan.moments["gathering the head"]["working memory"] += kept
        plan.moments["loss"]["working memory"] += kept + self._width * logits + floats
        earlier = plan.moments["loss"]["adapter gradients"]
        in_block = own.moments["last block's backward"]
        plan.moments["teacher's forward"] = {
            "adapter gradients": earlier,
            "gathered weights": max(in_block["gathered weights"] - root, 2 * max(ends, default=0)),
            "saved activations": 0,
            "working memory": in_block["working memory"] // 2 + kept,
        }

    def _gathers(self, packed: bool) -> tuple[list[int], list[int], int]:
        """The gathered bytes of each block, of each end that is gathered alone, and of the rest."""

        def gathered(module: nn.Module) -> int:
            moved = (p for p in module.parameters() if not self._stays_whole(p))
            return sum(self._gathered_over(p) * self._shard_bytes(p, packed) for p in moved)

        head, embedding = self._model.get_output_embeddings(), self._model.get_input_embeddings()
        blocks = [*map(gathered, self._blocks)]
        ends = [] if head.weight is embedding.weight else [gathered(embedding), gathered(head)]
        return blocks, ends, gathered(self._model) - sum(blocks) - sum(ends)

    def _tokens(self) -> int:
        """A rank's own, in a pass."""
        options = self._options
        return math.ceil(
            options.micro_batch_size * options.sequence_tokens / options.context_parallel
        )

    def _exchanged(self, trips: int) -> int:
        sent = (sent_values(s, self._tokens(), self._options.context_parallel) for s in self._specs)
        return self._passes() * trips * self._width * sum(sent)

    def _passes(self) -> int:
        options = self._options
        share = math.ceil(options.step_sequences / DataShare.of(options, self._ranks).size)
        return math.ceil(share / options.micro_batch_size)

    def _sampling(self, gathered: int) -> dict[str, int]:
        """With the longest prompts and replies. The replies to a prompt share its pages."""
        options = self._options
        if not options.generations:
            return {}
        replies = math.ceil(options.step_sequences / self._ranks)
        prompt = options.seq_len - options.max_new_tokens
        tokens = math.ceil(replies / options.generations) * prompt
        tokens += replies * (options.max_new_tokens + cache.PAGE)
        dtype, config = DTYPES[options.dtype], self._config
        stored = tokens * cache.bytes_per_token(self._specs, dtype)
        stored += replies * cache.bytes_per_sequence(self._specs)
        if not self._specs:  # transformers' cache shares nothing.
            stored = 2 * replies * options.seq_len * len(self._blocks) * config.hidden_size
            stored *= self._width
        prefill = PREFILL_TOKENS * self._width * max(sizes.working for sizes in self._sizes) // 2
        logits = replies * config.vocab_size * 16  # With their copies in float32.
        return {
            "gathered weights": gathered,
            "KV cache": stored,
            "working memory": max(prefill, logits) + self._decoded_bytes() + _WORKSPACES,
        }

    def _own_plan(self, packed: bool) -> Plan:
        options, model, shards = self._options, self._model, self._options.shard_size
        everything = list(model.parameters())
        adapter = sum(self._shard_bytes(p, packed) for p in everything if p.requires_grad)
        frozen = sum(self._shard_bytes(p, packed) for p in everything) - adapter
        adapter = adapter * 4 // self._width
        blocks, end_sizes, root = self._gathers(packed)
        head, head_bytes = model.get_output_embeddings(), max(end_sizes, default=0)

        tokens, passes = self._tokens(), self._passes()
        hidden = tokens * self._config.hidden_size * self._width
        kept = tokens * self._width * sum(s.saved for s in self._sizes) // len(self._sizes)
        working = tokens * self._width * max(sizes.working for sizes in self._sizes)
        inputs = len(blocks) * hidden
        saved = {"keep": len(blocks) * kept, "offload": 2 * hidden}.get(options.activations, inputs)
        if options.activations == "keep":
            working -= kept
            if options.context_parallel > 1:  # The mixer's output is kept by heads too.
                saved += tokens * self._width * sum(s.mixer.output.inputs for s in self._specs)
        elif self._specs and not options.dora:  # DoRA's layers take no tiles.
            degree = options.context_parallel
            working = self._width * max(working_values(s, tokens, degree) for s in self._specs)
        vocabulary = head.weight.shape[0]
        logits = self._width * vocabulary * min(chunk_tokens(vocabulary), tokens)
        if packed and isinstance(head.weight, NF4Tensor):
            logits += self._width * head.weight.numel()
        decoded = self._decoded_bytes() * packed
        # The grouped product copies the experts' factors, and their gradients.
        wrappers = (layer.outermost for layer in expert_layers(self._largest))
        factors = sum(p.numel() for m in wrappers for p in m.parameters() if p.requires_grad)
        working += 2 * self._width * factors

        trained = adapter * STATE_BYTES[options.optimizer] // 4
        state = {"weight shards": frozen, "adapter and optimizer": trained}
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
        host = len(blocks) * _pinned(hidden) * (options.activations == "offload")
        host += adapter * options.has_reference  # The reference's values.
        if options.cpu_offload:
            # Each shard is pinned alone, and so is its gradient. The optimizer's moments are not.
            sizes = [(self._shard_bytes(p, packed), p.requires_grad) for p in everything]
            pinned = (2 * _pinned(n * 4 // self._width) if own else _pinned(n) for n, own in sizes)
            state, host = {}, host + sum(pinned) + trained - adapter
        traffic = passes * (root + sum(end_sizes) + 2 * sum(blocks))
        if options.has_reference:  # Its forward.
            traffic += passes * (root + sum(end_sizes) + sum(blocks))
        whole = root + sum(end_sizes) + sum(blocks)
        if options.generations:  # The weights are gathered once for a round.
            traffic += whole // options.iterations
        exchanged = self._exchanged(2 + (options.activations != "keep") + options.has_reference)
        routed, sampling = passes * self._routed(hidden), self._sampling(whole)
        return Plan(state, moments, traffic * (shards > 1), host, routed, exchanged, sampling)

    def _decoded_bytes(self) -> int:
        """The most of a block's weights that is decoded at once."""
        weights = [p for p in self._largest.parameters() if isinstance(p, NF4Tensor)]
        linear = max(s.decoded for s in self._sizes) * (1 if self._options.compute else self._width)
        stacks = [self._width * weight.numel() for weight in weights if weight.dim() == 3]
        return max([linear, *(min(size, DECODED_BYTES) for size in stacks)])

    def _routed(self, hidden_bytes: int) -> int:
        """In a pass. A token goes to a rank once, however many of its experts are there."""
        ranks, options = self._options.expert_parallel, self._options
        others = (ranks - 1) * (1 - (1 - 1 / ranks) ** self._experts_a_token())
        # There and back, in forward and in backward. Recomputing needs only the way there.
        trips = 4 + (options.activations != "keep") + 2 * options.has_reference
        return round(len(self._spread_layers) * trips * others * hidden_bytes)

    def _experts_a_token(self) -> int:
        names = ("num_experts_per_tok", "top_k_experts")
        return next(filter(None, (getattr(self._config, name, None) for name in names)), 0)

    def _stays_whole(self, parameter: torch.Tensor) -> bool:
        if self._replicated and (
            self._ranks == 1 or parameter.requires_grad or parameter.dim() < 2
        ):
            return True
        return parameter in self._spread and not isinstance(parameter, NF4Tensor)

    def _gathered_over(self, parameter: torch.Tensor) -> int:
        """The ranks whose shards of it are gathered. None, if it is used where it lies."""
        options = self._options
        if parameter not in self._spread:
            return options.shard_size
        ranks = options.shard_size // options.expert_parallel
        return ranks if ranks > 1 or options.cpu_offload else 0

    def _shard_bytes(self, parameter: torch.Tensor, packed: bool) -> int:
        """As gathered: in the compute type, and padded to whole rows on every rank."""
        is_packed = packed and isinstance(parameter, NF4Tensor)
        total = parameter.packed.numel() if is_packed else parameter.numel() * self._width  # type: ignore[attr-defined]
        if self._stays_whole(parameter):
            return total
        rows = len(parameter)
        return total // rows * math.ceil(rows / self._options.shard_size)

    def _guess_sizes(self) -> Sizes:
        """For a family with no spec, as if its blocks were gated ones that transformers runs."""
        config, options = self._config, self._options
        hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 0)
        inner = getattr(config, "intermediate_size", None) or 4 * hidden
        inner = max(inner) if isinstance(inner, list) else inner  # Gemma 3n has one for each layer.
        if chosen := self._experts_a_token():
            inner = chosen * (getattr(config, "moe_intermediate_size", None) or inner)
        attention = heads and 4 * heads * (getattr(config, "head_dim", None) or hidden // heads)
        if options.compile and not options.compute:
            # One fused kernel reads six tensors of the MLP's width and writes five.
            saved, more = 5 * inner + attention + 4 * hidden, 6 * inner + 2 * hidden
        else:  # Each of the two norms keeps its input in float32, and its output.
            saved, more = 4 * inner + attention + 6 * hidden, 2 * inner + (1 + 2 * chosen) * hidden
        matrices = [p.numel() for p in self._largest.parameters() if p.dim() == 2]
        return Sizes(saved, saved + more, max(matrices, default=0), sum(matrices))
