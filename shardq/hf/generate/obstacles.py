"""What keeps a model's generation on transformers' own code."""

from __future__ import annotations

from typing import Any

from peft.tuners.lora import LoraLayer
from peft.tuners.lora.variants import DoraLinearVariant
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from shardq._compat import module_internals, transformers_internals
from shardq.hf.families.layers import COLLECTING_HOOKS
from shardq.parallel.experts import stays

# The engine does these hooks' work itself, or has no need of it.
_KNOWN_HOOKS = ("shardq.", "torch.distributed.fsdp", COLLECTING_HOOKS)


def of_model(model: Any, base: Any) -> str | None:
    """The engine's forwards hold pieces of many prompts, and a replay runs no Python."""
    # During its `generate`, PEFT lends the base its own way of preparing inputs.
    lender = getattr(vars(base).get("prepare_inputs_for_generation"), "__self__", base)
    config = getattr(model if lender is base else lender, "active_peft_config", None)
    if getattr(config, "is_prompt_learning", False):
        return "its adapter adds virtual tokens"
    for name, module in base.named_modules():
        if not all(map(_is_known, module_internals.hooks_of(module))):
            return f"{name or 'the model'} has a hook"
        if isinstance(module, BaseTunerLayer) and not _takes_tokens_alone(module):
            return "its adapter is neither LoRA nor DoRA"
    frozen = (p for p in base.parameters() if not (p.requires_grad or isinstance(p, DTensor)))
    if len({parameter.device for parameter in frozen}) > 1:
        return "its weights lie on several devices"
    return "FSDP2 does not gather all its weights" if _has_stray_shards(model) else None


def _is_known(hook: Any) -> bool:
    is_for_backward = transformers_internals.only_asks_for_gradients(hook)
    return is_for_backward or module_internals.source_of(hook).startswith(_KNOWN_HOOKS)


def _takes_tokens_alone(layer: Any) -> bool:
    if not isinstance(layer, LoraLayer):
        return isinstance(layer, TrainableTokensLayer)
    own = vars(layer).get("forward")  # X-LoRA replaces it.
    is_stock = own is None or module_internals.source_of(own).startswith(
        ("shardq.", "peft.tuners.lora")
    )
    return is_stock and all(type(each) is DoraLinearVariant for each in layer.lora_variant.values())


def _has_stray_shards(module: nn.Module) -> bool:
    if isinstance(module, FSDPModule) or stays(module):
        return False
    own = any(isinstance(parameter, DTensor) for parameter in module.parameters(recurse=False))
    return own or any(map(_has_stray_shards, module.children()))


def of_length(config: Any, longest: int) -> str | None:
    """Past its first context, such a model's rotary angles follow the longest row of a batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        kind, limit = each.get("rope_type"), config.max_position_embeddings
        if kind == "longrope":
            limit = each.get("original_max_position_embeddings", limit)
        if kind in ("longrope", "dynamic") and longest > limit:
            return f"its rotary angles change past {limit} tokens"
    return None
