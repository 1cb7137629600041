"""Summing `x x^T` over the inputs `x` that a model multiplies by its weights.

The products themselves are watched, not modules. So one rule serves `nn.Linear`, `Conv1D` and the
many ways of running fused experts, and it sees which of a weight's dimensions is the input.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardq import _world
from shardq._compat.torch_internals import version_of

# A weight's name, and the index of a matrix in it: an expert, or 0.
Key = tuple[str, int]

# For each product's name, the position of its input. The weight comes next.
_GROUPED = ("_grouped_mm", "grouped_mm_fallback")
_PRODUCTS = {
    **dict.fromkeys(("linear", "mm", "bmm", "matmul", "__matmul__", *_GROUPED), 0),
    **dict.fromkeys(("addmm", "baddbmm"), 1),
}


@dataclass
class Moments:
    total: Tensor
    tokens: Tensor  # Those that are not all zeros.
    rows_are_inputs: bool


class Watcher(TorchFunctionMode):
    """While this is entered, it fills `moments` for those of `keys` that the model uses."""

    def __init__(self, weights: Mapping[str, Tensor], keys: Collection[Key]) -> None:
        super().__init__()
        self.moments: dict[Key, Moments] = {}
        # Which tokens of the batch that is running count, if it is padded.
        self.real: Tensor | None = None
        self._weights, self._keys = {name: weights[name] for name, _ in keys}, set(keys)
        self._latest: tuple[Tensor, int, Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        position = _PRODUCTS.get(name)
        if position is not None and len(args) > position + 1:
            inputs, operand = args[position : position + 2]
            ends = kwargs.get("offs", args[2] if name in _GROUPED and args[2:] else None)
            if type(operand) in (Tensor, torch.nn.Parameter) and operand.dim() in (2, 3):
                self._see(inputs, operand.mT if func is F.linear else operand, ends)
        return func(*args, **kwargs)

    def _see(self, inputs: Tensor, operand: Tensor, ends: Tensor | None) -> None:
        """`operand` is (inputs, outputs) or a stack of those, which `ends` deals the tokens to."""
        for name, weight in self._weights.items():
            offset = (operand.data_ptr() - weight.data_ptr()) // weight.element_size()
            if operand.device != weight.device or not 0 <= offset < weight.numel():
                continue
            along = (operand.shape[-2], operand.stride(-2))
            dims = [dim for dim in (-1, -2) if (weight.shape[dim], weight.stride(dim)) == along]
            if not dims or (operand.dim() == 3 and operand.stride(0) != weight.stride(0)):
                continue
            if operand.dim() == 2:
                parts = [inputs]
            elif ends is not None:
                parts = list(inputs.tensor_split(ends.tolist())[:-1])
            else:
                parts = list(inputs.expand(len(operand), -1, -1)) if inputs.dim() <= 3 else []
            first = offset // weight.stride(0) if weight.dim() == 3 else 0
            for index, part in enumerate(parts, first):
                if (name, index) in self._keys and part.numel():
                    self._add((name, index), part, dims[0] == -2, routed=weight.dim() == 3)

    def _add(self, key: Key, inputs: Tensor, rows_are_inputs: bool, routed: bool) -> None:
        # Queries, keys and values follow each other with one input, as do gate and up.
        latest = self._latest
        if latest is None or latest[0] is not inputs or latest[1] != version_of(inputs):
            self._latest = latest = None
            tokens = (inputs if routed else self.without_padding(inputs)).flatten(0, -2)
            counted = _outer_sum(tokens), tokens.any(1).sum()
            self._latest = latest = inputs, version_of(inputs), *counted
        if key not in self.moments:
            self.moments[key] = Moments(latest[2].clone(), latest[3].clone(), rows_are_inputs)
        elif self.moments[key].rows_are_inputs == rows_are_inputs:
            self.moments[key].total += latest[2]
            self.moments[key].tokens += latest[3]

    def without_padding(self, inputs: Tensor) -> Tensor:
        """`inputs` with zeros for padding, if they are the batch's tokens."""
        if self.real is None or inputs.shape[:-1].numel() != self.real.numel():
            return torch.atleast_2d(inputs)
        return inputs.where(self.real.to(inputs.device).view(*inputs.shape[:-1], 1), 0)

    def finish(self, collective: bool) -> dict[Key, Moments]:
        """The moments, summed over all ranks if `collective`."""
        self._latest = None
        if not collective:
            return self.moments
        seen = _world.gather({key: found.rows_are_inputs for key, found in self.moments.items()})
        for key, rows_are_inputs in sorted(ChainMap(*seen).items()):
            if key not in self.moments:
                weight = self._weights[key[0]]
                width = weight.shape[-2 if rows_are_inputs else -1]
                total = weight.new_zeros(width, width, dtype=torch.float32)
                tokens = weight.new_zeros((), dtype=torch.int64)
                self.moments[key] = Moments(total, tokens, rows_are_inputs)
            dist.all_reduce(self.moments[key].total)
            dist.all_reduce(self.moments[key].tokens)
        return self.moments


def _outer_sum(tokens: Tensor) -> Tensor:
    with torch.autocast(tokens.device.type, enabled=False):
        if tokens.is_cuda and tokens.dtype.itemsize == 2 and _has_tensor_cores(tokens.device):
            return torch.mm(tokens.T, tokens, out_dtype=torch.float32)
        tokens = tokens.float()
        return tokens.T @ tokens


def _has_tensor_cores(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
