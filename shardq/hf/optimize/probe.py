"""Checking a family's entry against the installed transformers, by numbers.

The check runs on a narrow, random model with the user's config, on the CPU. So it touches none of
the user's modules, hooks or weights, and needs no collective.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from shardq._compat import transformers_internals
from shardq.hf import tree
from shardq.hf.families.blocks import describe
from shardq.hf.families.layers import Reader
from shardq.hf.families.table import Family
from shardq.hf.optimize.batch import Batch
from shardq.hf.optimize.calls import by_keyword
from shardq.nn.block.forward import run
from shardq.tensor.nf4 import to_nf4

_TOKENS, _HEADS, _TOLERANCE = 8, 4, 1e-3
# The most that each setting may be. The first are small enough to matter within a few tokens.
_LIMITS = {
    **{"sliding_window": 3, "attention_chunk_size": 5, "floor_scale": 3},
    **{"attn_logit_softcapping": 1.0},
    **dict.fromkeys(
        ("vocab_size", "vocab_size_per_layer_input", "q_lora_rank", "kv_lora_rank"), 32
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 32),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"), 32),
    **{"shared_expert_intermediate_size": 32},
}


class _Skipped(nn.Module):
    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


def confirm(family: Family, text_model: nn.Module) -> set[type] | str:
    """The classes of the modules that the entry is right for, or else what went wrong."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # What transformers says of the twin is not true of the model.
    try:
        with (
            torch.random.fork_rng([]),
            torch.no_grad(),
            torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # It may round to 16 bits.
        ):
            torch.default_generator.manual_seed(0)
            model = _narrow_twin(family, text_model)
            error = _largest_error(family, model)
    except Exception as failure:  # noqa: BLE001 (whatever has changed in transformers)
        return f"its layers are not as shardq knows them ({type(failure).__name__}: {failure})"
    finally:
        logging.set_verbosity(verbosity)
    if not error < _TOLERANCE:
        return f"its layers compute something else than shardq's block, by {error:.1e}"
    return {type(module) for module in model.modules()}


def _narrowed(config: Any) -> Any:
    config = copy.deepcopy(config)
    own = vars(config)
    own |= {name: min(own[name], most) for name, most in _LIMITS.items() if own.get(name)}
    own["pad_token_id"] = None
    if (heads := own["num_attention_heads"]) > _HEADS:
        own["hidden_size"] = own["hidden_size"] // heads * _HEADS  # Head sizes may follow from it.
        own["num_key_value_heads"] = _HEADS if own["num_key_value_heads"] == heads else _HEADS // 2
        own["num_attention_heads"] = _HEADS
    if "linear_num_key_heads" in own:
        group = own["linear_num_value_heads"] // own["linear_num_key_heads"]
        own |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2 * group}
    if "llama_4_scaling_beta" in (own.get("rope_parameters") or ()):
        own["rope_parameters"]["original_max_position_embeddings"] = 3
    return config


def _narrow_twin(family: Family, text_model: Any) -> Any:
    """With one block of each kind."""
    attention = transformers_internals.attention_name(text_model.config)
    with torch.device("meta"):
        model = transformers_internals.from_config(
            tree.plain_class(text_model),
            _narrowed(text_model.config),
            dtype=torch.float32,
            attn_implementation="sdpa" if attention == "sdpa" else "eager",
            experts_implementation="eager",
        )
    classes, seen = {type(module) for module in model.modules()}, set()
    for index, block in enumerate(model.layers):
        spec = describe(family, model.config, index, Reader(block, classes, family.norm_offset))
        model.layers[index] = _Skipped() if spec in seen else block
        seen.add(spec)
    model.to_empty(device="cpu").eval().requires_grad_(False)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dim() > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        else:
            tensor.uniform_(0.5, 1.5)
    return model


def _largest_error(family: Family, model: Any) -> float:
    calls, stacks = [], []

    def note(block: Any, args: Any, kwargs: dict[str, Any], output: Tensor) -> None:
        calls.append((block, by_keyword(block, args, kwargs), output))

    for block in (block for block in model.layers if not isinstance(block, _Skipped)):
        block.register_forward_hook(note, with_kwargs=True)
        if hasattr(block, "linear_attn"):
            transformers_internals.use_torch_functions(block.linear_attn)
        for module in block.modules():  # The block runs only packed experts itself.
            for name, weight in module.named_parameters(recurse=False):
                if name in ("gate_up_proj", "down_proj"):
                    stacks.append((module, name, packed := to_nf4(weight, search=False)))
                    weight.copy_(packed.dequantize())
    inputs = {"input_ids": torch.randperm(2 * _TOKENS).view(2, -1) % model.config.vocab_size}
    model(**inputs, use_cache=False)
    for module, name, packed in stacks:
        setattr(module, name, nn.Parameter(packed, requires_grad=False))

    batch, errors = Batch(family, model.config, inputs, None, False), []
    classes = {type(module) for module in model.modules()}
    for block, arguments, expected in calls:
        reader = Reader(block, classes, family.norm_offset)
        spec = describe(family, model.config, list(model.layers).index(block), reader)
        hidden, context = arguments["hidden_states"], batch.context(block, spec, arguments)
        output = run(spec, batch.weights_of(reader), hidden.flatten(0, 1), context)
        batch.note(block, output)
        errors.append((output.hidden.view_as(expected) - expected).norm() / expected.norm())
    return float(torch.stack(errors).max())
