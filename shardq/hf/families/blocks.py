"""A transformers decoder layer as the spec of a block."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from shardq._compat.torch_internals import children_of
from shardq._compat.transformers_internals import attention_name
from shardq.hf.families import feed_forward
from shardq.hf.families.activations import activation_of
from shardq.hf.families.layers import Reader
from shardq.hf.families.table import Family, family_of
from shardq.nn.attention import Scores
from shardq.nn.block.spec import Attention, Block, DeltaRule, LatentAttention, LayerInput

_MIXERS = ("self_attn", "linear_attn")
_DELTA_PROJECTIONS = tuple(f"in_proj_{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba"))


def obstacle(family: Family, block: Reader) -> str | None:
    """Why transformers has to run this block just now. If there is no reason, `describe` works."""
    children = children_of(block.module)
    name = block.find(*_MIXERS)
    mixer = children[name]  # type: ignore[index]
    inner = children_of(mixer)
    # These cannot be foreign: they see other tokens, or the block has no place for a call.
    skipped = {name: mixer, "conv1d": inner.get("conv1d"), "act_fn": children.get("act_fn")}
    skipped["the delta rule's norm"] = inner.get("norm")
    for name, module in skipped.items():
        if module is not None and (reason := block.obstacle(module)):
            return f"{name} must be called, since {reason}"
    if "act_fn" in children and activation_of(children["act_fn"]) is None:
        return f"no kernel has its {type(children['act_fn']).__name__}"
    if not vars(mixer).get("is_causal", True):
        return "its attention is not causal"
    if not block.module.training:
        return None
    rates = (getattr(child, "p", 0) for key, child in children.items() if "dropout" in key)
    jitter = vars(children[family.feed_forward]).get("jitter_noise")
    if vars(mixer).get("attention_dropout") or any(rates) or jitter:
        return "its config has dropout or jitter; set those to 0"
    return None


def describe(family: Family, config: Any, index: int, block: Reader) -> Block:
    """The spec of layer `index`. Its weights and foreign parts are left in `block`."""
    at = block.enter(block.find(*_MIXERS))
    mixer: Attention | LatentAttention | DeltaRule
    if at.find("conv1d"):
        mixer = _delta_rule(at)
    elif at.find("kv_b_proj"):
        mixer = _latent_attention(config, at)
    else:
        mixer = _attention(family, config, index, at)
    scalar = getattr(block.module, "layer_scalar", None)
    return Block(
        mixer,
        feed_forward.describe(family, block),
        tuple(map(block.norm, family.norms)),
        vars(block.module).get("residual_multiplier", 1.0),
        _layer_input(block),
        None if scalar is None else block.tensor("layer_scalar", scalar),
    )


def specs_of(model: Any) -> list[Block]:
    """Of a model that need have no weights, and without the probe. Empty outside the table."""
    classes = {type(module) for module in model.modules()}
    for owner in model.modules():
        if family := family_of(owner):
            readers = (Reader(block, classes, family.norm_offset) for block in owner.layers)
            with suppress(AttributeError, KeyError):  # The installed transformers has changed.
                return [describe(family, owner.config, *each) for each in enumerate(readers)]
    return []


def _scores(family: Family, config: Any, index: int, attention: Any) -> Scores:
    """transformers builds its masks from the config, and not from the layers' copies of it."""
    window = chunk = cap = None
    kind = config.layer_types[index] if family.windows == "by type" else None
    if family.windows == "all" or kind == "sliding_attention":
        window = getattr(config, "sliding_window", None)
    if kind == "chunked_attention":
        chunk = config.attention_chunk_size
    if family.caps_scores and attention_name(config) != "sdpa":  # Its SDPA leaves the cap out.
        cap = attention.attn_logit_softcapping
    return Scores(attention.scaling, window, cap, chunk)


def _attention(family: Family, config: Any, index: int, at: Reader) -> Attention:
    attention, own = at.module, vars(at.module)
    names = [name for name in ("qkv_proj", "q_proj", "k_proj", "v_proj") if at.find(name)]
    projections, output = tuple(map(at.linear, names)), at.linear("o_proj")
    heads = output.inputs // attention.head_dim
    shared: Any = "writes" if own.get("store_full_length_kv") else None
    return Attention(
        projections,
        output,
        heads,
        heads // attention.num_key_value_groups,
        attention.head_dim,
        _scores(family, config, index, attention),
        family.rotary if own.get("use_rope", True) else None,
        # Llama 4 norms after rotating. Its norm has no weight, so the order does not matter.
        query_norm=at.norm(at.find("q_norm", "qk_norm")),
        key_norm=at.norm(at.find("k_norm", "qk_norm")),
        value_norm=at.norm("v_norm"),
        norms_span_heads=family.norms_span_heads,
        sinks=at.tensor("sinks", attention.sinks) if family.has_sinks else None,
        gated=family.gated_attention,
        values_are_keys=names == ["q_proj", "k_proj"],
        shared="reads" if own.get("is_kv_shared_layer") else shared,
    )


def _latent_attention(config: Any, at: Reader) -> LatentAttention:
    attention = at.module
    return LatentAttention(
        (at.linear(at.find("q_a_proj", "q_proj")), at.linear("kv_a_proj_with_mqa")),
        at.norm("q_a_layernorm"),
        at.linear("q_b_proj") if at.find("q_b_proj") else None,
        at.norm("kv_a_layernorm"),  # type: ignore[arg-type]
        at.linear("kv_b_proj"),
        at.linear("o_proj"),
        attention.num_heads,
        attention.qk_head_dim,
        attention.qk_rope_head_dim,
        attention.v_head_dim,
        Scores(attention.scaling),
        "pairs" if config.rope_interleave else "halves",
    )


def _delta_rule(at: Reader) -> DeltaRule:
    net = at.module
    at.tensor("convolution", net.conv1d.weight)
    at.tensor("A_log", net.A_log)
    at.tensor("dt_bias", net.dt_bias)
    return DeltaRule(
        at.path,
        tuple(at.linear(name) for name in _DELTA_PROJECTIONS if at.find(name)),
        at.norm("norm", offset=0.0),  # type: ignore[arg-type]
        at.linear("out_proj"),
        net.num_k_heads,
        net.num_v_heads,
        net.head_k_dim,
        net.head_v_dim,
    )


def _layer_input(block: Reader) -> LayerInput | None:
    if not block.find("per_layer_input_gate"):
        return None
    return LayerInput(
        block.linear("per_layer_input_gate"),
        activation_of(block.module.act_fn),  # type: ignore[arg-type]
        block.linear("per_layer_projection"),
        block.norm("post_per_layer_input_norm"),  # type: ignore[arg-type]
    )
