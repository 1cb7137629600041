"""What the flags mean for the adapter, the mesh and FSDP2."""

from __future__ import annotations

from typing import Any

import torch
from peft import LoraConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

from shardq import _world
from shardq.finetune.options import Options
from shardq.hf.build import dense_model
from shardq.quantize import convert

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# A trained value, its gradient and AdamW's two moments, in float32.
_TRAINED_BYTES = 16
# What a rank spends on holding the whole adapter, which saves FSDP2's host time for each tensor.
_MOST_REPLICATED_BYTES = 1 << 30


def adapter_options(options: Options, config: Any) -> dict[str, Any]:
    """The keywords of `from_pretrained` that describe the adapter."""
    weights = {
        name: getattr(module, key).shape
        for module, key, name in convert.targets(dense_model(config, None))
    }
    values = sum(
        options.lora_rank * shape[:-2].numel() * sum(shape[-2:])
        for name, shape in weights.items()
        if (
            any(t in name for t in options.lora_targets)
            if options.lora_targets
            else len(shape) == 2
        )
    )
    extra_bytes = _TRAINED_BYTES * values * (1 - 1 / options.shard_size)
    return {
        "peft_config": LoraConfig(
            task_type="CAUSAL_LM",
            r=options.lora_rank,
            lora_alpha=options.lora_alpha,
            target_modules=list(options.lora_targets or ()) or _default_targets(weights),
            fan_in_fan_out=config.model_type == "gpt2",
        ),
        "replicate_adapter": extra_bytes <= _MOST_REPLICATED_BYTES and not options.cpu_offload,
    }


def _default_targets(weights: dict[str, torch.Size]) -> str | list[str]:
    """Every linear layer, but no fused experts or routers."""
    linear = [name.split(".")[-2] for name, shape in weights.items() if len(shape) == 2]
    if len(linear) == len(weights):
        return "all-linear"
    # PEFT takes these names to mean the experts as well.
    return sorted(set(linear) - {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"})


def build_options(options: Options, config: Any, device: torch.device) -> dict[str, Any]:
    """The keywords of `from_pretrained` that the flags stand for."""
    dtype, replicas = DTYPES[options.dtype], _world.size() // options.shard_size
    if replicas > 1:
        shape, names = (replicas, options.shard_size), ("replicate", "shard")
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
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
        **adapter_options(options, config),
        "mesh": mesh,
        "dtype": dtype,
        "fsdp_options": fsdp,
        "attn_implementation": options.attention or ("eager" if capped else None),
    }
