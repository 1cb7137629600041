"""A model's state under names that do not depend on how the model is wrapped."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from shardq._compat.torch_internals import plain_name, unwrap
from shardq.checkpoint.errors import CheckpointError, some


class ModelState:
    """The model's own tensors, a tied one under its first name only, and its other state."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise CheckpointError(f"model must be an nn.Module, not a {type(model).__name__}.")
        model = unwrap(model)
        self._model = model
        # This also makes FSDP2 put the sharded parameters back after a forward with no backward.
        self._state = model.state_dict(keep_vars=True)
        self.tensors: dict[str, torch.Tensor] = {}
        self.objects: dict[str, Any] = {}
        self.name_of: dict[int, str] = {}
        self._object_keys: dict[str, str] = {}
        for key, value in self._state.items():
            name = plain_name(key)
            if not isinstance(value, torch.Tensor) or key.endswith("_extra_state"):
                self.objects[name] = value
                self._object_keys[name] = key
            elif id(value) not in self.name_of:
                self.name_of[id(value)] = name
                self.tensors[name] = value
        if on_meta := [name for name, tensor in self.tensors.items() if tensor.is_meta]:
            raise CheckpointError(
                f"The model has tensors on the meta device: {some(on_meta)}. "
                "Give them memory first, with model.to_empty(device=...)."
            )

    def finish_load(self, objects: dict[str, Any]) -> None:
        """Run the modules' own loading code, once `tensors` has been filled in place."""
        for name, value in objects.items():
            self._state[self._object_keys[name]] = value
        self._model.load_state_dict(self._state)
