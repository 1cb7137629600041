"""The files that PEFT's own `save_pretrained` writes, from a model that may be sharded."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import ModelCard
from peft import get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file
from torch import Tensor

from shardq.hf import tree
from shardq.hf.exports import merging
from shardq.hf.exports.writer import Writer
from shardq.hf.load.matching import some
from shardq.parallel import shards


def gather(peft_model: Any, with_ends: bool, sharded: bool) -> Callable[[Writer], None]:
    """A collective; returns what writes the files. `with_ends` adds the embeddings and the head.

    PEFT picks its tensors from a copy of the model that holds the whole adapter, and stand-ins on
    the meta device for the base. Only the stand-ins that it picks are then gathered.
    """
    base = tree.base_model(peft_model)
    in_base = {id(tensor) for tensor in tree.base_state(base).values()}

    def convert(tensor: Tensor) -> Tensor:
        if id(tensor) not in in_base:
            return _on_host(tensor)
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    copies: dict[int, Any] = {}
    plain = merging.clone(peft_model, convert, copies)
    originals = {id(copies[id(p)]): p for p in peft_model.parameters() if id(p) in in_base}
    with shards.together(sharded):
        state = plain.state_dict(keep_vars=True)
        picked = {
            name: _picked(plain, state, name, with_ends) & originals.keys()
            for name in plain.peft_config
        }
        keys = {
            id(tensor): key for key, tensor in reversed(state.items()) if id(tensor) in originals
        }
        wanted = set().union(*picked.values())
        if lost := [
            key for i, key in keys.items() if originals[i].requires_grad and i not in wanted
        ]:
            raise ValueError(
                f"The model trains {some(lost)}, which PEFT does not save with an adapter. Use "
                "format='merged', or call requires_grad_(False) on them to leave them out."
            )
    # If LoRA is on only one of the two tables, PEFT saves only that one.
    ends = {id(p) for end in tree.ends(tree.base_model(plain)) for p in end.parameters()}
    ends = ends & originals.keys() if with_ends else set()
    whole = {i: _on_host(tensor) for i, tensor in originals.items() if i in wanted or i in ends}
    tensors = {key: whole.get(id(tensor), tensor).detach() for key, tensor in state.items()}

    def write(writer: Writer) -> None:
        with writer.writing():
            plain.save_pretrained(
                str(writer.staging), state_dict=tensors, save_embedding_layers=with_ends
            )
            _drop_local_paths(writer.staging / "README.md")
            for name, saved in picked.items():
                if missed := {keys[i]: whole[i] for i in ends - saved}:
                    folder = writer.staging / ("" if name == "default" else name)
                    file = folder / SAFETENSORS_WEIGHTS_NAME
                    stored = {key: tensor.clone() for key, tensor in load_file(file).items()}
                    save_file(stored | missed, file, {"format": "pt"})

    return write


def _drop_local_paths(file: Path) -> None:
    """PEFT's card names the base as it was loaded, but the hub takes only its own models there."""
    card = ModelCard.load(file)
    name = card.data.get("base_model")
    if isinstance(name, str) and (os.path.isabs(name) or os.path.isdir(name)):
        card.data["base_model"] = None
        card.data["tags"] = [tag for tag in card.data.get("tags") or () if name not in tag]
        card.save(file)


def _picked(model: Any, state: dict[str, Tensor], adapter: str, with_ends: bool) -> set[int]:
    chosen = get_peft_model_state_dict(model, dict(state), adapter, save_embedding_layers=with_ends)
    return set(map(id, chosen.values()))


def _on_host(tensor: Tensor) -> Tensor:
    return merging.decoded_on_host(shards.whole(tensor))
