"""The sharded, adapted model as a function from a micro-batch to its loss."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peft import LoraConfig
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

from shardq import _world
from shardq.data.batches import MicroBatch, collate
from shardq.finetune import attention
from shardq.finetune.blocks import BlockRunner, gather_on_one_stream, prefetch_in_order, vary_length
from shardq.finetune.loss import LogitRule, summed_loss
from shardq.finetune.options import Options
from shardq.hf import from_pretrained
from shardq.hf.build import dense_model
from shardq.parallel import shards
from shardq.quantize import convert

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PROBE_TOKENS = 4


def _default_targets(config: Any) -> str | list[str]:
    """Every linear layer, but no fused experts or routers."""
    found = convert.targets(dense_model(config, None))
    linear = [name.split(".")[-2] for m, key, name in found if getattr(m, key).dim() == 2]
    if len(linear) == len(found):
        return "all-linear"
    # PEFT takes these names to mean the experts as well.
    return sorted(set(linear) - {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"})


def lora_config(options: Options, config: Any) -> LoraConfig:
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        target_modules=list(options.lora_targets or ()) or _default_targets(config),
        fan_in_fan_out=config.model_type == "gpt2",
    )


def build_options(options: Options, config: Any, device: torch.device) -> dict[str, Any]:
    """The keywords of `from_pretrained` that the flags stand for."""
    dtype, replicas = DTYPES[options.dtype], _world.size() // options.shard_size
    if replicas > 1:
        shape, names = (replicas, options.shard_size), ("replicate", "shard")
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    else:
        mesh = init_device_mesh(device.type, (options.shard_size,))
    # The adapter is stored and reduced in fp32, and computes in `dtype` like the rest.
    fsdp: dict[str, Any] = {"mp_policy": MixedPrecisionPolicy(dtype, torch.float32)}
    if options.cpu_offload:
        fsdp["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    # SDPA would drop the cap on attention scores without a word.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {
        "peft_config": lora_config(options, config),
        "mesh": mesh,
        "dtype": dtype,
        "prepare_block": BlockRunner(options.activations),
        "fsdp_options": fsdp,
        "attn_implementation": options.attention or ("eager" if capped else None),
    }


def load_model(options: Options, config: Any, device: torch.device) -> Model:
    keywords = build_options(options, config, device)
    module = from_pretrained(options.model, device=device, seed=options.seed, **keywords)
    return Model(module, keywords["prepare_block"], options, device)


class Model:
    def __init__(
        self, module: Any, runner: BlockRunner, options: Options, device: torch.device
    ) -> None:
        """Finish setting up `module`, which was built with `build_options`. Runs collectives."""
        # Evaluation mode turns dropout off, whose masks would depend on how rows are dealt.
        self.module, self.device = module.eval(), device
        self._base = module.get_base_model()
        self._head = self._base.get_output_embeddings()
        if any(p.requires_grad for p in self._head.parameters()):
            raise ValueError("the output head stays frozen; remove it from --lora-targets")
        self._rule = LogitRule.of(self._base.config.get_text_config())
        self._seq_len, self._compiled = options.seq_len, False
        self.attention = self._stock_attention = self._base.config._attn_implementation

        if not options.cpu_offload:  # There a second stream hides the copies from the host.
            gather_on_one_stream(module)
        self.chunked, order = self._try_chunked_loss(runner.blocks)
        prefetch_in_order(module, order)
        if not options.attention and attention.available(self._base, device, DTYPES[options.dtype]):
            self._use_attention(attention.PACKED)
        if options.pack and self._leaks(order[0]):
            self._use_attention(self._stock_attention)
            if self._leaks(order[0]):
                raise ValueError(
                    f"in a {self._base.config.model_type} model, samples that share a row see "
                    "each other; pass --no-pack"
                )
        shards.reshard(module)  # A probe with no backward leaves the root's weights gathered.
        if options.compile:
            runner.compile()
            self._compiled = True
        torch.cuda.empty_cache()  # What loading left cached on other streams is never reused.

    def loss(self, batch: MicroBatch) -> torch.Tensor:
        """The cross-entropy of `batch`, summed over its targets."""
        if self.chunked:
            return self._chunked_loss(batch)
        logits = self._forward(batch).logits.flatten(0, 1)[batch.sources]
        return F.cross_entropy(logits.float(), batch.targets, reduction="sum")

    def generate(self, prompt: list[int], count: int, end_token: int) -> list[int]:
        used = self.attention
        self._use_attention(self._stock_attention)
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
        self._use_attention(used)
        return output[0, len(prompt) :].tolist()

    def _use_attention(self, name: str) -> None:
        if name != self.attention:
            self._base.set_attn_implementation(name)
            self.attention = self._base.config._attn_implementation

    def _forward(self, batch: MicroBatch) -> Any:
        extra = {}
        # cuDNN's causal attention is faster, but pauses to plan for each shape that it meets.
        whole_rows = not batch.packed and batch.input_ids.shape[1] == self._seq_len
        if self.attention == attention.PACKED and not whole_rows:
            extra["cu_seq_lens_q"] = batch.boundaries
            if self._compiled:
                vary_length(batch.boundaries)
        return self.module(
            input_ids=batch.input_ids, position_ids=batch.position_ids, use_cache=False, **extra
        )

    def _chunked_loss(self, batch: MicroBatch) -> torch.Tensor:
        losses = []

        # The head's weight is gathered only while the head runs, so the loss is taken there, and
        # the head itself is left one position to work on.
        def at_head(head: Any, args: tuple[torch.Tensor]) -> torch.Tensor:
            hidden = args[0].flatten(0, 1)[batch.sources]
            losses.append(summed_loss(hidden, head.weight, head.bias, batch.targets, self._rule))
            return args[0][:1, :1].detach()

        # FSDP starts its backward from the root's output, so that has to be the loss.
        with (
            self._head.register_forward_pre_hook(at_head),
            self.module.register_forward_hook(lambda *_: losses.pop(), prepend=True),
        ):
            return self._forward(batch)

    def _probe(self, samples: int) -> MicroBatch:
        """One row of short samples, with targets in the last."""
        ids = np.arange(_PROBE_TOKENS) + 3
        row = [(ids + i, np.full(_PROBE_TOKENS, i == samples - 1)) for i in range(samples)]
        return collate([row]).to(self.device)

    @torch.no_grad()
    def _try_chunked_loss(self, blocks: list[nn.Module]) -> tuple[bool, list[nn.Module]]:
        """Whether `LogitRule` gives this model's own logits, and the blocks as they ran."""
        ours, order = [], []

        def at_head(head: Any, args: tuple[torch.Tensor]) -> None:
            ours.append(self._rule.apply(F.linear(args[0], head.weight, head.bias)).float())

        with ExitStack() as hooks:
            hooks.enter_context(self._head.register_forward_pre_hook(at_head))
            for block in blocks:
                hooks.enter_context(block.register_forward_pre_hook(lambda b, _: order.append(b)))
            theirs = self._forward(self._probe(1)).logits.float()
        same = [x.shape for x in ours] == [theirs.shape] and bool(
            (ours[0] - theirs).norm() <= 0.01 * theirs.norm()
        )
        return all(_world.gather(same)), list(dict.fromkeys(order))

    def _leaks(self, first_block: nn.Module) -> bool:
        """Whether one sample's loss depends on the sample before it, as in a recurrent layer."""
        inputs = []

        def watch(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            inputs.append(args[0].detach().requires_grad_())
            return inputs[0], *args[1:]

        with first_block.register_forward_pre_hook(watch):
            self.loss(self._probe(2)).backward()
        self.module.zero_grad()
        earlier = inputs[0].grad.flatten(0, 1)[:_PROBE_TOKENS]
        return any(_world.gather(bool(earlier.nan_to_num().any())))
