"""Describing a fused block fully enough for one CUDA graph to stand for all that are like it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from transformers.models.gemma3.modeling_gemma3 import Gemma3DecoderLayer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3_moe

from shardq._compat.torch_internals import has_hooks, instances, parameters_of
from shardq._compat.transformers_internals import attention_name
from shardq.hf.optimize.attention import PACKED
from shardq.hf.optimize.experts import Described, describe_mixture
from shardq.hf.optimize.fused import is_like
from shardq.hf.optimize.projections import projections_of
from shardq.tensor.nf4 import NF4Tensor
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
    mixture = _mixture_of(mlp)
    fused = [part for part in block.children() if not (mixture and part is mlp)]
    keywords = {name: kwargs.get(name) for name in _KEYWORDS}
    if (
        not all(hasattr(part, "_shardq_fused") and not has_hooks(part) for part in fused)
        or attention_name(attention.config) != PACKED
        or (attention.training and attention.attention_dropout)
        or kwargs.get("is_causal") is not None
        or any(kwargs.get(name) not in (None, False) for name in _SPECIAL)
        or any(tensor.requires_grad for tensor in instances(Tensor, keywords))
    ):
        return None
    kind, holders, notes = mixture or Described([mlp._shardq_activation], [], [])
    kind += [attention.scaling, attention.is_causal, len(notes)]
    kind += [getattr(attention, "sliding_window", None), *(v is None for v in keywords.values())]
    for part in fused:
        has_layers = part is attention or part is mlp
        for layer in part.children() if has_layers else (part,):
            if (own := _holders_of(layer, kind)) is None:
                return None
            holders += own
        if has_layers and part._shardq_fused.int8 and not part._shardq_fused.peaks:
            return None  # A plain forward measures them.
        holders += part._shardq_fused.peaks.values()
    slots = [(own, name) for own in holders for name in own if own[name] is not None]
    weights = features = 0
    for holder, name in slots:
        tensor = holder[name]
        packed = getattr(tensor, "_rows", tensor)
        kind.append((name, packed.shape, packed.dtype, packed.requires_grad))
        if type(tensor) is NF4Tensor:
            rows = packed.shape[-2] * (mlp.gate.top_k if packed.dim() == 3 else 1)
            weights, features = weights + rows * tensor._format.columns, features + rows
    return Recipe(tuple(kind), slots, keywords, weights, features, notes)


def _mixture_of(mlp: Any) -> Described | None:
    """For a router with experts, and nothing else."""
    if not is_like(mlp, qwen3_moe.Qwen3MoeSparseMoeBlock):
        return None
    router = getattr(mlp, "gate", None)
    if (
        not isinstance(router, nn.Module)
        or not is_like(router, qwen3_moe.Qwen3MoeTopKRouter)
        or "forward" in vars(router)
        or has_hooks(router)
        or (found := describe_mixture(mlp)) is None
    ):
        return None
    found.settings.append((router.top_k, router.norm_topk_prob))
    found.holders.append(parameters_of(router))
    return found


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
