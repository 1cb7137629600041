"""Every private PEFT API that shardq uses. Only `hf/` and the levels above import this."""

from __future__ import annotations

import copy
from typing import Any

import torch

from shardq._compat.lookup import find

_CONVERSION = "peft.utils.transformers_weight_conversion"
_convert_config = find(f"{_CONVERSION}:convert_peft_config_for_transformers")
_convert_tensors = find(f"{_CONVERSION}:convert_peft_adapter_state_dict_for_transformers")
_check_mamba = find("peft.tuners.tuners_utils:_check_lora_target_modules_mamba")
_is_target = find("peft.tuners.tuners_utils:check_target_module_exists")


def targeted_parameters(config: Any, model: Any) -> list[str]:
    """`target_parameters`, with those that PEFT adds for the experts of some families."""
    config = copy.deepcopy(config)
    _convert_config(config, model=model, conversions=None)
    return list(config.target_parameters or ())


def is_target(config: Any, name: str) -> bool:
    return bool(_is_target(config, name))


def refuses(config: Any, model: Any, name: str) -> bool:
    """Whether PEFT would raise for the layer `name` of a state-space model."""
    try:
        _check_mamba(config, model, name.rpartition(".")[2])
    except ValueError:
        return True
    return False


def under_current_keys(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """An adapter's tensors, renamed and with experts fused if transformers 4 saved them."""
    return _convert_tensors(model, model.active_peft_config, tensors, model.active_adapter)
