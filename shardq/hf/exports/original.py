"""The weights that a model's packed ones were quantized from, read again from its files."""

from __future__ import annotations

import os
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from shardq.hf import tree
from shardq.hf.formats import files
from shardq.hf.load import hub
from shardq.hf.load.as_stored import source_format
from shardq.hf.load.catalog import Catalog
from shardq.tensor.nf4 import NF4Tensor

# Marks a model whose embeddings or head came from an adapter's files, and so must go back there.
OWN_ENDS = "_shardq_own_ends"
# Marks a model that kept an adapter's update in its weights when the adapter was unloaded.
EARLIER_MERGE = "_shardq_earlier_merge"

# These starts of LoRA move a part of each weight into the adapter.
_MOVING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
# Enough to tell another model's weight from one that was only rounded.
_COMPARED_ROWS, _LEAST_COSINE = 64, 0.5
_ADVICE = "Use format='merged', which needs only the model in memory."


def origin(base: Any) -> str:
    """Where the model was loaded from. Its name leaves out the revision and the subfolder."""
    folder = getattr(getattr(base, "hf_quantizer", None), "folder", None)
    return folder or vars(base).get(files.ORIGIN) or getattr(base, "name_or_path", "")


def folder_of(base: Any) -> str | None:
    """`origin` as a folder, if it is on this disk. Nothing is downloaded."""
    source = origin(base)
    if not source or os.path.isdir(source):
        return source or None
    options = hub.HubOptions(getattr(base.config, "_commit_hash", None), local_files_only=True)
    try:
        return hub.fetch(source, options, collective=False)
    except (OSError, ValueError):
        return None


class Original:
    """Called with a packed weight and its key, it gives the stored one, on the host."""

    def __init__(self, base: Any, format: str) -> None:
        _check_base_is_unchanged(base, format)
        if (folder := folder_of(base)) is None:
            raise FileNotFoundError(
                f"format={format!r} reads the original weights, but the model's files are not at "
                f"{origin(base)!r}. {_ADVICE}"
            )
        self._folder = folder
        self._entries = Catalog(folder, tree.blank_copy(base), source_format(folder)).entries
        ends = tree.end_names(base) if OWN_ENDS in vars(base) else ()
        self._not_stored = {f"{name}.weight" for name in ends}
        state = tree.base_state(base)
        stored = {id(tensor): key for key, tensor in state.items() if key in self._entries}
        for key in state.keys() - self._entries.keys():
            if id(state[key]) in stored:  # A tied head.
                self._entries[key] = self._entries[stored[id(state[key])]]
            else:  # A new one.
                self._not_stored.add(key)

    def __call__(self, key: str, packed: NF4Tensor) -> Tensor:
        if key in self._not_stored:
            return packed.dequantize().cpu()
        stored = self._entries[key].read().to(packed.dtype)
        rows = min(len(stored), len(packed))
        sample = slice(min(rows, _COMPARED_ROWS) if packed.dim() == 2 else 1)
        if stored.shape[1:] != packed.shape[1:] or _differ(stored[sample], packed[sample]):
            raise ValueError(
                f"{key} in {self._folder} is not the weight that the model was quantized from. "
                f"The files or the model have changed since it was loaded. {_ADVICE}"
            )
        if len(packed) > rows:  # The embeddings of new tokens.
            return torch.cat([stored, packed[rows:].dequantize().cpu()])
        return stored[:rows].contiguous()


def _differ(stored: Tensor, packed: Any) -> bool:
    a, b = stored.float().flatten(), packed.dequantize(torch.float32).cpu().flatten()
    return bool(a @ b < _LEAST_COSINE * a.norm() * b.norm())


def has_merged_layers(model: Any) -> bool:
    return any(isinstance(module, BaseTunerLayer) and module.merged for module in model.modules())


def _check_base_is_unchanged(base: Any, format: str) -> None:
    configs = getattr(base, "peft_config", {}).values()
    starts = (str(getattr(config, "init_lora_weights", "")).lower() for config in configs)
    if not any(map(tree.is_adapted, base.modules())):
        reason = "has no adapter, or one that was merged and unloaded"
    elif has_merged_layers(base):
        reason = "has its adapter merged into the packed weights"
    elif EARLIER_MERGE in vars(base):
        reason = "has an earlier adapter merged into the packed weights"
    elif any(start.startswith(_MOVING_STARTS) for start in starts):
        reason = "has an adapter whose start changed the weights"
    else:
        return
    raise ValueError(
        f"format={format!r} adds the adapter to the original weights, but this model {reason}. "
        "Use format='merged'."
    )
