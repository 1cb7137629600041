"""Describing a fused block fully enough for one CUDA graph to stand for all that are like it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers.models.gemma3.modeling_gemma3 import Gemma3DecoderLayer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from shardq._compat.torch_internals import has_hooks, instances, parameters_of
from shardq._compat.transformers_internals import attention_name
from shardq.hf.attention import PACKED
from shardq.hf.fused import is_like
from shardq.hf.projections import projections_of
from shardq.training.graphs import Recipe

# What such a block reads of its keywords. Trainers' own ones pass through it unused.
_KEYWORDS = ("attention_mask", "position_embeddings", "cu_seq_lens_q")
# With any of these set, it does more than a graph would.
_SPECIAL = ("output_attentions", "position_bias", "use_cache")


def recipe_of(block: Any, kwargs: dict[str, Any]) -> Recipe | None:
    """None if the block draws random numbers, has hooks inside, or has code we do not know."""
    if not is_like(block, LlamaDecoderLayer, Gemma3DecoderLayer):
        return None
    if block._shardq_forward and not hasattr(block, "_shardq_fused"):  # Another library's.
        return None
    attention, mlp = block.self_attn, block.mlp
    keywords = {name: kwargs.get(name) for name in _KEYWORDS}
    if (
        not all(hasattr(child, "_shardq_fused") for child in block.children())
        or attention_name(attention.config) != PACKED
        or (attention.training and attention.attention_dropout)
        or kwargs.get("is_causal") is not None
        or any(kwargs.get(name) not in (None, False) for name in _SPECIAL)
        or any(tensor.requires_grad for tensor in instances(Tensor, keywords))
    ):
        return None
    kind: list[Any] = [attention.scaling, attention.is_causal, mlp._shardq_activation]
    kind += [getattr(attention, "sliding_window", None), *(v is None for v in keywords.values())]
    slots: list[tuple[dict[Any, Any], Any]] = []
    for part in block.children():
        if has_hooks(part):
            return None
        for layer in part.children() if part is attention or part is mlp else (part,):
            holders = _holders_of(layer, kind)
            if holders is None:
                return None
            slots += [(own, name) for own in holders for name in own if own[name] is not None]
    for part in (attention, mlp):
        known = part._shardq_fused.peaks.values()
        if part._shardq_fused.int8 and not known:
            return None  # A plain forward measures them.
        for peaks in known:
            slots += [(peaks, name) for name in peaks]
    for holder, name in slots:
        tensor = holder[name]
        packed = getattr(tensor, "_rows", tensor)
        kind.append((name, packed.shape, packed.dtype, packed.requires_grad))
    return Recipe(tuple(kind), slots, keywords)


def _holders_of(layer: Any, kind: list[Any]) -> list[dict[str, Any]] | None:
    """The dictionaries with the layer's tensors. Its other settings are added to `kind`."""
    if "_shardq_norm" in vars(layer):
        kind.append(layer._shardq_norm)
        return None if has_hooks(layer) else [parameters_of(layer)]
    if type(layer) is not nn.Linear and next(layer.children(), None) is None:
        return None if parameters_of(layer) or has_hooks(layer) else []  # The activation.
    projections = projections_of([layer], hooked=False)
    if projections is None:
        return None
    (projection,) = projections
    kind.append((projection.scale, projection.weight._format))
    linears = [layer if type(layer) is nn.Linear else layer.base_layer]
    if projection.down is not None:
        name = next(name for name in layer.active_adapters if name in layer.lora_A)
        linears += layer.lora_A[name], layer.lora_B[name]
    return list(map(parameters_of, linears))
