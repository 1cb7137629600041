"""Checking the batches that a model is calibrated on, and calling it with one."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardq._compat.torch_internals import map_instances

Calibration = Iterable[Tensor | Mapping[str, Any]] | Mapping[str, Any]

_EXPECTED = "a list of batches, each a tensor of token ids or a dict of the model's inputs"


@dataclass
class Batch:
    args: tuple[Tensor, ...]
    kwargs: dict[str, Any]
    device: torch.device | None = None

    def run(self, model: nn.Module) -> None:
        args, kwargs = map_instances(Tensor, lambda t: t.to(self.device), (self.args, self.kwargs))
        model(*args, **kwargs)

    def real_tokens(self) -> Tensor | None:
        """False for each token that is padding, or None if there is no such token."""
        mask = self.kwargs.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.all():
            return None
        return mask.to(self.device, torch.bool).flatten()


def read_batches(calibration: Calibration, model: nn.Module) -> list[Batch]:
    """Go through `calibration` once. The tensors stay where they are."""
    if isinstance(calibration, str | bytes) or not (
        isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    ):
        raise TypeError(f"calibration is {calibration!r:.60}; pass {_EXPECTED}.")
    given = [calibration] if isinstance(calibration, Mapping) else list(calibration)
    if not given:
        raise ValueError(f"calibration is empty; pass {_EXPECTED}, or None.")
    settings = {"use_cache": False} if _has_cache(model) else {}
    batches = []
    ids: Any
    for number, batch in enumerate(given):
        if isinstance(batch, Tensor) and batch.dim():
            ids = _as_batch(batch)
            batches.append(Batch((ids,), settings))
        elif isinstance(batch, Mapping):
            inputs = dict(batch)
            ids = inputs.get("input_ids")
            if ids is not None and not isinstance(ids, Tensor):
                raise TypeError(
                    f"input_ids of calibration batch {number} is a {type(ids).__name__}; pass a "
                    "tensor, as a tokenizer gives with return_tensors='pt'."
                )
            if ids is not None and ids.dim() == 1:
                inputs = map_instances(Tensor, _as_batch, inputs)
            if ids is not None:
                _check_lengths(inputs, number)
            batches.append(Batch((), inputs | settings))
        else:
            raise TypeError(f"Calibration batch {number} is {batch!r:.60}; pass {_EXPECTED}.")
        if ids is not None:
            _check_ids(ids, number, model)
    return batches


def _as_batch(tensor: Tensor) -> Tensor:
    """One sample's token ids are a batch of one."""
    return tensor[None] if tensor.dim() == 1 and not tensor.is_floating_point() else tensor


def _has_cache(model: nn.Module) -> bool:
    generates = getattr(model, "can_generate", lambda: False)()
    return generates or "use_cache" in inspect.signature(model.forward).parameters


def _check_lengths(inputs: dict[str, Any], number: int) -> None:
    """transformers indexes these by token, and on a GPU a short one would end the process."""
    tokens = inputs["input_ids"].shape[-1]
    for name in ("attention_mask", "position_ids"):
        if isinstance(value := inputs.get(name), Tensor) and value.shape[-1] < tokens:
            raise ValueError(
                f"{name} of calibration batch {number} covers {value.shape[-1]} tokens, but its "
                f"input_ids have {tokens}. Give them the same length."
            )


def _check_ids(ids: Tensor, number: int, model: nn.Module) -> None:
    """On a GPU, an id out of range would end the process."""
    if ids.numel() == 0:
        raise ValueError(f"Calibration batch {number} has no tokens; leave it out.")
    try:
        count = model.get_input_embeddings().num_embeddings  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return
    if not ids.is_floating_point() and (wrong := ids[(ids < 0) | (ids >= count)]).numel():
        raise ValueError(
            f"Calibration batch {number} holds the token id {int(wrong[0])}, but the model has "
            f"{count} embeddings. Use the model's own tokenizer."
        )
