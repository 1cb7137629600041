"""The parts of a multimodal model that do not run on text alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from shardq._compat.torch_internals import unwrap
from shardq.hf import tree


def towers(model: Any) -> dict[str, nn.Module]:
    """Encoders of images and audio, and their projectors, by name."""
    if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder:
        return {}
    if model.config.get_text_config() is model.config:
        return {}
    decoder = model.get_decoder()
    if decoder is model:
        return {}
    beside = dict(_beside(model.base_model, decoder, _name_of(model, model.base_model)))
    # Llama 3.2 Vision skips these blocks when there is no image.
    skipped = {
        name: module
        for name, module in tree.layers(decoder, _name_of(model, decoder))
        if type(module).__name__.endswith("CrossAttentionDecoderLayer")
    }
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return {name: module for name, module in beside.items() if module not in ends} | skipped


def _name_of(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, layer in tree.layers(model) if layer is module)


def _beside(module: nn.Module, decoder: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    if module is decoder:
        return
    for name, child in module.named_children():
        if any(inner is decoder for inner in child.modules()):
            yield from _beside(child, decoder, tree.join(prefix, name))
        elif next(child.parameters(), None) is not None:
            yield tree.join(prefix, name), child


def tower_modules(model: Any) -> set[nn.Module]:
    return {module for tower in towers(model).values() for module in tower.modules()}


def on_text(model: Any, blocks: list[nn.Module]) -> list[nn.Module]:
    """Those of `blocks` that every forward runs."""
    aside = tower_modules(model)
    return [block for block in blocks if unwrap(block) not in aside]
