"""Float32 parameters in a module that computes in another dtype, without FSDP2 to cast them."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn


def cast_for_forward(module: nn.Module, names: list[str], dtype: torch.dtype) -> None:
    """While `module` runs, have its own parameters `names` read as `dtype`."""
    module.register_forward_pre_hook(partial(_cover, names, dtype))
    module.register_forward_hook(partial(_uncover, names), always_call=True)


def _cover(names: list[str], dtype: torch.dtype, module: nn.Module, args: Any) -> None:
    # An instance attribute is found before a parameter of that name, which stays registered.
    _uncover(names, module)
    for name in names:
        vars(module)[name] = getattr(module, name).to(dtype)


def _uncover(names: list[str], module: nn.Module, *_: Any) -> None:
    for name in names:
        vars(module).pop(name, None)
