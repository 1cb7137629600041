"""What the flags mean for the model, the mesh and FSDP2."""

from __future__ import annotations

import copy
from typing import Any

import torch
from peft import LoraConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

from shardq import _world
from shardq.finetune.run.watch import collective_timeout
from shardq.finetune.settings.options import Options
from shardq.finetune.setup.adapter import adapter_for, packs_altup
from shardq.hf.adapters import lora_weights
from shardq.hf.families.blocks import specs_of
from shardq.hf.load import classes
from shardq.hf.load.build import dense_model

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# For each trained value: itself in float32, and AdamW's two moments.
STATE_BYTES = {"adamw": 12, "adamw-8bit": 6}
_GRADIENT_BYTES = 4
# What a rank spends on holding the whole adapter, which saves FSDP2's host time for each tensor.
_MOST_REPLICATED_BYTES = 1 << 30


def model_options(options: Options, config: Any) -> dict[str, Any]:
    """The keywords of `from_pretrained` that need no process group."""
    adapter = adapter_for(options, config)
    shape = {"auto_class": adapter.auto_class, "vocab_size": adapter.vocab_size}
    adapted = lora_weights.add(dense_model(config, None, **shape), copy.deepcopy(adapter.config))
    values = sum(p.numel() for p in adapted.parameters() if p.requires_grad)
    whole_bytes = values * (STATE_BYTES[options.optimizer] + _GRADIENT_BYTES)
    is_small = whole_bytes * (1 - 1 / options.shard_size) <= _MOST_REPLICATED_BYTES
    return {
        **shape,
        "peft_config": adapter.config,
        "replicate_adapter": is_small and not options.cpu_offload,
        "dtype": DTYPES[options.dtype],
        # Only where they differ, since a model that shardq saved has its own word on them.
        **({"table": options.table} if options.table != "nf4" else {}),
        **({"quantize_embeddings": True} if options.quantize_embeddings else {}),
        **({"experts_along_inputs": False} if options.first_version == 1 else {}),
        **({"filter_fn": _is_not_the_head} if packs_altup(options, config) else {}),
    }


def check_family(options: Options, config: Any, name: str) -> None:
    """Refuse --context-parallel for the model `name` from its `config` alone."""
    if options.context_parallel > 1:
        kind = classes.default_class(config, LoraConfig(task_type="CAUSAL_LM"))
        if not specs_of(dense_model(config, None, auto_class=kind)):
            raise ValueError(
                f"--context-parallel needs a family on shardq's fast path, and {name} is a "
                f"{config.model_type} model; leave the flag out, and try --activations offload"
            )


def _is_not_the_head(module: Any, name: str) -> bool:
    return "lm_head" not in name


def teacher_options(options: Options, config: Any, bits: int) -> dict[str, Any]:
    """`model_options` for the teacher, which has `config`."""
    return {
        "auto_class": classes.default_class(config, LoraConfig(task_type="CAUSAL_LM")),
        "replicate_adapter": not options.cpu_offload,  # One rank then runs without FSDP2.
        "dtype": DTYPES[options.dtype],
        **({"filter_fn": lambda *_: False} if bits == 16 else {}),
    }


def build_options(options: Options, config: Any, device: torch.device) -> dict[str, Any]:
    """The keywords of `from_pretrained` that the flags stand for."""
    return {
        **model_options(options, config),
        **({"revision": options.revision} if options.revision else {}),
        "expert_parallel": options.expert_parallel,
        **sharding_options(options, config, device),
    }


def sharding_options(options: Options, config: Any, device: torch.device) -> dict[str, Any]:
    """Those that a teacher takes too."""
    dtype, replicas = DTYPES[options.dtype], _world.size() // options.shard_size
    if replicas > 1:
        shape, names = (replicas, options.shard_size), ("replicate", "shard")
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
        for group in mesh.get_all_groups():  # New groups give a slow rollout only ten minutes.
            group.set_timeout(collective_timeout(options.hang_timeout))
    else:
        mesh = init_device_mesh(device.type, (options.shard_size,))
    # The adapter is stored and reduced in fp32, and computes in `dtype` like the rest.
    policy = MixedPrecisionPolicy(dtype, torch.float32)
    fsdp: dict[str, Any] = {"mp_policy": policy}
    if options.cpu_offload:
        fsdp["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    # SDPA would drop the cap on attention scores without a word.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {
        "mesh": mesh,
        "context_parallel": options.context_parallel,
        "fsdp_options": fsdp,
        "attn_implementation": options.attention or ("eager" if capped else None),
    }
