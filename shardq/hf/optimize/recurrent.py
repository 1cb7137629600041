"""Keeping packed samples apart in gated delta layers, as Qwen3.5 and Qwen3-Next have them.

Such a layer carries a state and a convolution along the sequence, and only some of its kernels
take boundaries. So it runs on the samples as rows of their own, those of like length together.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from shardq.hf.optimize.calls import by_keyword, has_stock_forward, replace_forward

# The model hands its keywords down to these layers, also when a block is recomputed.
KEYWORD = "shardq_sample_rows"


class SampleRows:
    """Where each token of a packed batch goes when every sample has a row, and the way back."""

    def __init__(self, position_ids: Tensor) -> None:
        starts = (position_ids.flatten().cpu() == 0).nonzero().flatten()
        lengths = starts.diff(append=torch.tensor([position_ids.numel()]))
        back, done = torch.empty(position_ids.numel(), dtype=torch.long), 0
        self.groups: list[Tensor] = []
        while len(starts):
            # So padding is less than half of a group, and there are few groups.
            alike = 2 * lengths > lengths.max()
            steps = torch.arange(int(lengths.max()))
            real = steps < lengths[alike, None]
            tokens = starts[alike, None] + steps * real  # Padding follows, so no token sees it.
            back[tokens[real]] = done + real.flatten().nonzero().flatten()
            self.groups.append(tokens.to(position_ids.device, non_blocking=True))
            starts, lengths, done = starts[~alike], lengths[~alike], done + tokens.numel()
        self.back = back.to(position_ids.device, non_blocking=True)


def _forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    rows = kwargs.pop(KEYWORD, None)
    if rows is None:
        return type(layer).forward(layer, *args, **kwargs)
    return _by_sample(layer, rows, by_keyword(layer, args, kwargs))


@torch.compiler.disable  # Each batch has groups of other shapes.
def _by_sample(layer: Any, rows: SampleRows, kwargs: dict[str, Any]) -> Tensor:
    hidden = kwargs.pop("hidden_states")
    outputs = [
        type(layer).forward(layer, hidden.flatten(0, 1)[tokens], **kwargs).flatten(0, 1)
        for tokens in rows.groups
    ]
    return torch.cat(outputs)[rows.back].view_as(hidden)


def take_boundaries_(model: nn.Module) -> bool:
    """Let the model's gated delta layers take `SampleRows`, and return whether it has any."""
    layers = [m for m in model.modules() if type(m).__name__.endswith("GatedDeltaNet")]
    for layer in filter(has_stock_forward, layers):
        replace_forward(layer, _forward)
    return bool(layers)
