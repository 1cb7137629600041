"""The few rows of an embedding table or head that PEFT trains, used without copying the table.

PEFT writes them into a copy of the whole table on each call, which then gets a whole gradient.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from shardq.hf.optimize.calls import has_stock_forward, replace_forward


def trained_rows(layer: Any) -> tuple[Tensor, Tensor] | None:
    """The indices of the rows that `layer` replaces just now, and their values."""
    names = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # As its own forward does.
    if layer.disable_adapters or layer.merged or not names:
        return None
    values = torch.cat([layer.trainable_tokens_delta[name] for name in names])
    indices = [index for name in names for index in layer.token_indices[name]]
    return torch.tensor(indices, device=values.device), values


def _look_up(layer: Any, x: Tensor) -> Tensor:
    rows, stock = trained_rows(layer), layer.base_layer(x)
    if rows is None:
        return stock
    indices, values = rows
    matches = x[..., None] == indices
    own = F.embedding(matches.byte().argmax(-1), values.to(stock.dtype))
    if (scale := getattr(layer.base_layer, "embed_scale", None)) is not None:  # As in Gemma.
        own = own * torch.as_tensor(scale).to(own)
    return torch.where(matches.any(-1, keepdim=True), own, stock)


def use_row_lookup_(model: nn.Module) -> None:
    for layer in model.modules():
        if (
            isinstance(layer, TrainableTokensLayer)
            and isinstance(layer.base_layer, nn.Embedding)
            and has_stock_forward(layer)
        ):
            replace_forward(layer, _look_up)
