"""Mixed precision for what FSDP2 does not cast."""

from __future__ import annotations

from contextlib import ExitStack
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


def autocast_forward(module: nn.Module, device_type: str, dtype: torch.dtype) -> None:
    """Run `module` under autocast. Hooks, unlike a wrapped `forward`, outlast its replacement."""
    entered = ExitStack()

    def enter(*_: Any) -> None:
        entered.enter_context(torch.autocast(device_type, dtype))

    module.register_forward_pre_hook(torch.compiler.disable(enter), prepend=True)
    leave = torch.compiler.disable(lambda *_: entered.close())
    module.register_forward_hook(leave, always_call=True)
