"""Giving a transformers or PEFT model's layers the fused operations of `shardq.nn`.

A layer is recognised by its code, not its name: transformers copies Llama's layers into dozens of
families. Each new `forward` looks at the layer afresh in every call, since adapters come, go and
are switched off, and leaves to the stock one whatever it cannot do exactly.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma3 import modeling_gemma3 as gemma3
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.qwen2 import modeling_qwen2 as qwen2
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from shardq._compat import torch_internals
from shardq._compat.transformers_internals import attention_name
from shardq.hf.optimize.calls import has_stock_forward, replace_forward
from shardq.hf.optimize.projections import Fused, projections_of
from shardq.kernels.step import reference
from shardq.nn.gate import Activation, gated
from shardq.nn.heads import split_heads
from shardq.nn.lora import project
from shardq.nn.norm import add_and_norm
from shardq.tensor.nf4 import NF4Tensor

# All that the attention layers below refer to. A name beyond these is a feature that we would drop.
_ATTENTION_NAMES = {
    *("shape", "head_dim", "view", "transpose", "reshape", "contiguous", "getattr", "config"),
    *("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "apply_rotary_pos_emb"),
    *("update", "layer_idx", "training", "attention_dropout", "scaling", "sliding_window"),
    *("ALL_ATTENTION_FUNCTIONS", "get_interface", "_attn_implementation"),
    "eager_attention_forward",
}

_BLOCK_NAMES = {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}


@functools.cache
def _code(kind: Any) -> tuple[Any, ...]:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return (code.co_code, code.co_names, code.co_consts) if code else ()


def is_like(module: Any, *kinds: Any) -> bool:
    return _code(module.__class__) in map(_code, kinds)


def _stock(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _project(
    module: Any, key: str, layers: Sequence[nn.Module], input: Tensor, hooked: bool = False
) -> Tensor | None:
    """The layers' joint output, or None if the stock code has to run them."""
    fused: Fused = module._shardq_fused
    if not fused.serves(module, input) or (parts := projections_of(layers, hooked)) is None:
        return None
    return project(input, parts, fused.peaks_for(module, key))


def _adapted_linear(module: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    output = None if args or kwargs else _project(module, "", [module], input, hooked=True)
    return _stock(module, input, *args, **kwargs) if output is None else output


def _frozen_linear(module: Any, input: Tensor) -> Tensor:
    """In 16 bits the stock layer is as fast."""
    if module._shardq_fused.int8 and not torch.compiler.is_compiling():
        return _adapted_linear(module, input)
    return _stock(module, input)


def _through(module: nn.Module, layer: nn.Module, input: Tensor) -> Tensor:
    """`layer(input)`, fused even if the layer got its adapter after `fuse_`."""
    output = _project(module, "last", [layer], input)
    return layer(input) if output is None else output


def _feed_forward(module: Any, x: Tensor) -> Tensor:
    joined = None
    if not torch_internals.has_hooks(module.act_fn):
        joined = _project(module, "gate and up", (module.gate_proj, module.up_proj), x)
    if joined is None:
        return _stock(module, x)
    return _through(module, module.down_proj, gated(joined, module._shardq_activation))


def _norm_settings(module: Any) -> tuple[float, float] | None:
    """The epsilon of an RMS norm, and what it adds to its weight."""
    if is_like(module, llama.LlamaRMSNorm):
        return module.variance_epsilon, 0.0
    # Its forward leaves the norm itself to a method, in which other families differ.
    if is_like(module, gemma3.Gemma3RMSNorm) and type(module).__name__.startswith("Gemma"):
        return module.eps, 1.0
    return None


def _norm_serves(module: Any, hidden: Tensor) -> bool:
    weight = module.weight
    return (
        type(weight) is nn.Parameter
        and not weight.requires_grad
        and weight.dtype == hidden.dtype
        and module._shardq_fused.serves(module, hidden)
    )


def _rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    if not _norm_serves(module, hidden_states):
        return _stock(module, hidden_states)
    return add_and_norm(hidden_states, None, module.weight, *module._shardq_norm)[0]


def _block(module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    first, second = norms = module.input_layernorm, module.post_attention_layernorm
    if (
        args
        or "attention_mask" not in kwargs
        or module.gradient_checkpointing
        or not all(
            "_shardq_norm" in vars(norm)
            and not torch_internals.has_hooks(norm)
            and _norm_serves(norm, hidden_states)
            for norm in norms
        )
    ):
        return _stock(module, hidden_states, *args, **kwargs)
    normed, residual = add_and_norm(hidden_states, None, first.weight, *first._shardq_norm)
    attended, _ = module.self_attn(hidden_states=normed, **kwargs)
    normed, residual = add_and_norm(residual, attended, second.weight, *second._shardq_norm)
    del attended
    return residual + module.mlp(normed)


def _head_norms(module: Any) -> reference.HeadNorms | None:
    norms = module.q_norm, module.k_norm
    settings = [getattr(norm, "_shardq_norm", None) for norm in norms]
    if settings[0] is None or settings[0] != settings[1]:
        return None
    if any(norm.weight.requires_grad or torch_internals.has_hooks(norm) for norm in norms):
        return None
    return reference.HeadNorms(norms[0].weight, norms[1].weight, *settings[0])


def _attention(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
    has_norms, window_of, eager = module._shardq_attention
    rest = dict(kwargs)
    hidden, angles, mask = (
        rest.pop(name, None) for name in ("hidden_states", "position_embeddings", "attention_mask")
    )
    caches = [rest.pop(name, None) for name in ("cache", "past_key_values")]
    joined = norms = None
    if (
        not (args or torch.compiler.is_compiling())
        and all(cache is None for cache in caches)
        and not (angles[0].requires_grad or (has_norms and (norms := _head_norms(module)) is None))
    ):
        layers = (module.q_proj, module.k_proj, module.v_proj)
        joined = _project(module, "query, key and value", layers, hidden)
    if joined is None:
        return _stock(module, *args, **kwargs)

    keys = module.k_proj.out_features // module.head_dim
    heads = split_heads(
        joined, angles[0], angles[1], (joined.shape[-1] // module.head_dim - 2 * keys, keys), norms
    )
    del joined
    if window_of is not None:
        rest["sliding_window"] = getattr(window_of, "sliding_window", None)
    output, weights = ALL_ATTENTION_FUNCTIONS.get_interface(attention_name(module.config), eager)(
        module,
        *(part.transpose(1, 2) for part in heads),
        mask,
        dropout=module.attention_dropout if module.training else 0.0,
        scaling=module.scaling,
        **rest,
    )
    return _through(module, module.o_proj, output.reshape(*hidden.shape[:-1], -1)), weights


def activation_of(function: nn.Module) -> Activation | None:
    if any(True for _ in function.parameters()):
        return None
    gate = torch.linspace(-20, 20, 401, device="cpu")
    joined = torch.cat([gate, torch.ones_like(gate)])
    for name in ("silu", "gelu_tanh"):
        if torch.allclose(function(gate.clone()), reference.gate_forward(joined, name), atol=1e-5):
            return name  # type: ignore[return-value]
    return None


@functools.cache
def _turns_like_llama(family: str) -> bool:
    """Some families turn other pairs of a head's values, or only a part of them."""
    values = torch.arange(40, dtype=torch.float32, device="cpu").sin()
    joined, (cos, sin) = values[:24].view(1, 1, 24), values[24:].view(2, 1, 1, 8)
    heads = joined.view(1, 3, 1, 8).split(1, 1)
    theirs = sys.modules[family].apply_rotary_pos_emb(heads[0], heads[1], cos, sin)
    ours = reference.heads_forward(joined, cos, sin, (1, 1), None)
    return all(map(functools.partial(torch.allclose, atol=1e-5), theirs, ours))


def _prepare_attention(module: Any) -> bool:
    normed = (qwen3.Qwen3Attention, gemma3.Gemma3Attention)
    if is_like(module, qwen2.Qwen2Attention, *normed):
        window_of = module
    elif is_like(module, mistral.MistralAttention):
        window_of = module.config
    elif is_like(module, llama.LlamaAttention):
        window_of = None
    else:
        return False
    family = inspect.unwrap(type(module).forward).__module__
    whole_heads = getattr(module.config, "rope_parameters", None) or {}
    if (
        not set(_code(module.__class__)[1]) <= _ATTENTION_NAMES
        or whole_heads.get("partial_rotary_factor", 1) != 1
        or not _turns_like_llama(family)
    ):
        return False
    eager = sys.modules[family].eager_attention_forward
    module._shardq_attention = is_like(module, *normed), window_of, eager
    return True


def _forward_for(module: Any) -> Callable[..., Any] | None:
    if type(module) is lora.Linear:
        return _adapted_linear
    if type(module) is nn.Linear:
        packed = isinstance(torch_internals.local_part(module.weight), NF4Tensor)
        return _frozen_linear if packed else None
    if norm := _norm_settings(module):
        module._shardq_norm = norm
        return _rms_norm
    if is_like(module, llama.LlamaMLP) and (activation := activation_of(module.act_fn)):
        module._shardq_activation = activation
        return _feed_forward
    if is_like(module, llama.LlamaDecoderLayer) and set(_code(module.__class__)[1]) <= _BLOCK_NAMES:
        return _block
    return _attention if _prepare_attention(module) else None


def fuse_(model: nn.Module, int8: bool = False) -> None:
    """Fuse the layers that we know, but none whose `forward` another library has replaced."""
    module: Any
    for module in model.modules():
        if has_stock_forward(module) and (forward := _forward_for(module)):
            replace_forward(module, forward)
        elif "_shardq_fused" not in vars(module):
            continue
        module._shardq_fused = Fused(int8)


def is_fused(block: nn.Module) -> bool:
    """Whether the block is only fused layers, which leave the compiler nothing to gain."""
    children = [child for child in block.children() if any(True for _ in child.parameters())]
    layers = [m for m in block.modules() if isinstance(m, lora.LoraLayer)]
    plain = all(
        not m.lora_variant and not any(map(_drops, m.lora_dropout.values())) for m in layers
    )
    return plain and all(hasattr(child, "_shardq_fused") for child in children)


def _drops(dropout: nn.Module) -> bool:
    return not isinstance(dropout, nn.Identity)
