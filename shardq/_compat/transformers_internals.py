"""Every private transformers API that shardq uses. Only `hf/` and the levels above import this."""

from __future__ import annotations

import inspect
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from shardq._compat.lookup import find

# How transformers maps the keys of a checkpoint to those of a model.
loading = SimpleNamespace(
    **{
        name: find(f"transformers.core_model_loading:{name}")
        for name in (
            *("WeightRenaming", "WeightConverter", "MergeModulelist", "Concatenate"),
            *("dot_natural_key", "rename_source_key", "revert_weight_conversion"),
        )
    }
)
ConversionOps: Any = find("transformers.core_model_loading:ConversionOps") or object
conversions_of = find("transformers.conversion_mapping:get_model_conversion_mapping")
should_convert_module = find("transformers.quantizers.quantizers_utils:should_convert_module")


def from_config(kind: Any, config: Any, **options: Any) -> Any:
    return kind._from_config(config, **options)


def initialise_module(model: Any, module: nn.Module) -> None:
    """Draw `module`'s own parameters as `model` does for what its checkpoint lacks."""
    model._init_weights(module)


def keep_weights_unscaled(model: nn.Module) -> None:
    """RWKV halves some weights in place for eval mode, and its hidden states to match.

    Packed weights cannot be halved, and adapters would be left out. The logits are the same
    without it.
    """
    for module in model.modules():
        if hasattr(module, "_rescale_layers"):
            vars(module)["_rescale_layers"] = _leave_weights


def _leave_weights() -> None:
    pass


def dtype_plan(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Patterns of the tensors that keep another dtype when the model is loaded in `dtype`."""
    return model._get_dtype_plan(dtype)


def kept_in_float32(model: Any) -> list[str]:
    return list(getattr(model, "_keep_in_fp32_modules", None) or ())


def block_class_names(module: nn.Module) -> Any:
    return getattr(module, "_no_split_modules", None)


def ignored_keys(model: nn.Module) -> Any:
    """Patterns of stored keys that the model is known to have no place for."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def mark_initialised(parameter: Any) -> None:
    parameter._is_hf_initialized = True


def has_loaded_adapter(model: Any) -> bool:
    """Whether transformers' own `load_adapter` or `add_adapter` was used."""
    return getattr(model, "_hf_peft_config_loaded", False)


def save_under_own_keys(model: Any) -> None:
    """Otherwise transformers turns the keys back into those of the checkpoint that it loaded."""
    model._weight_conversions = []


def attention_name(config: Any) -> str:
    return config._attn_implementation


def only_asks_for_gradients(hook: Any) -> bool:
    """Whether it is the hook that transformers or PEFT puts on embeddings for checkpointing."""
    return getattr(hook, "__name__", "").startswith("make_inputs_require_grad")


def use_torch_functions(layer: Any) -> None:
    """Keep this one layer from kernel libraries, which transformers may also give CPU tensors."""
    forward = inspect.unwrap(type(layer).forward)
    names = {k: inspect.unwrap(v) for k, v in forward.__globals__.items() if inspect.isfunction(v)}
    plain = FunctionType(forward.__code__, forward.__globals__ | names, None, forward.__defaults__)
    layer.forward = MethodType(plain, layer)


def set_block_class_names(model: Any, names: set[str]) -> None:
    model._no_split_modules = names


def mark_prepared(model: Any) -> None:
    """accelerate then takes the model as it is, with no DDP and no autocast around it."""
    model._is_accelerate_prepared = True


def is_prepared(model: Any) -> bool:
    return getattr(model, "_is_accelerate_prepared", False)
