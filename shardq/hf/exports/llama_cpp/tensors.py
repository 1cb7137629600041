"""Where each of a model's tensors goes in a GGUF file. It follows from the blocks' specs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardq.hf import tree
from shardq.hf.exports.llama_cpp.architectures import Architecture
from shardq.nn.block import spec
from shardq.quantize.convert import is_inputs_first

_PROJECTIONS = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv_proj": "attn_qkv",
}


class Place(NamedTuple):
    """A tensor of the file, and which outputs and inputs of the model's tensor it takes."""

    name: str
    rows: Tensor | None = None
    columns: Tensor | None = None
    is_matrix: bool = (
        True  # If not, it is written in float32, with `rows` along its last dimension.
    )
    inputs_first: bool = False
    may_pack: bool = True
    takes_lora: bool = True  # llama.cpp multiplies by some weights without looking for an adapter.
    change: Callable[[Tensor], Tensor] | None = None  # Comes last, and needs dense values.


class Places(dict[str, list[Place]]):
    """By the keys of the model's state. It may also have keys that the model lacks."""

    def __init__(self, architecture: Architecture, prefix: str, text_model: Any) -> None:
        super().__init__()
        self._architecture, self._text_model = architecture, text_model
        self._top, self._source, self._target = prefix, prefix, ""

    def add_ends(self, norm_offset: float) -> None:
        self._source, self._target = self._top, ""
        self._add("embed_tokens.weight", "token_embd.weight", takes_lora=False)
        self._norm(spec.Norm("norm", 0.0, norm_offset), "output_norm")
        # Gemma 4's.
        self._add("embed_tokens_per_layer.weight", "per_layer_token_embd.weight", takes_lora=False)
        self._linear("per_layer_model_projection", "per_layer_model_proj", takes_lora=False)
        self._norm(spec.Norm("per_layer_projection_norm", 0.0), "per_layer_proj_norm")

    def add_block(self, index: int, block: spec.Block) -> None:
        self._source, self._target = tree.join(self._top, f"layers.{index}"), f"blk.{index}."
        for norm, name in zip(block.norms, self._architecture.norms, strict=True):
            self._norm(norm, name)
        if isinstance(block.mixer, spec.Attention):
            self._attention(block.mixer)
        elif isinstance(block.mixer, spec.LatentAttention):
            self._latent_attention(block.mixer)
        else:
            self._delta_rule(block.mixer)
        if isinstance(block.feed_forward, spec.Mixture):
            self._mixture(block.feed_forward, self._text_model.layers[index])
        else:
            self._mlp(block.feed_forward)
        if block.layer_input:
            self._linear(block.layer_input.gate.name, "inp_gate")
            self._linear(block.layer_input.output.name, "proj")
            self._norm(block.layer_input.norm, "post_norm")
        self._vector(block.output_scale, "layer_output_scale.weight")

    def _add(self, key: str, name: str, **how: Any) -> None:
        place = Place(self._target + name, **how)
        self.setdefault(tree.join(self._source, key), []).append(place)

    def _vector(self, key: str | None, name: str, **how: Any) -> None:
        if key:
            self._add(key, name, is_matrix=False, takes_lora=False, **how)

    def _linear(self, path: str, name: str, rows: Tensor | None = None, **how: Any) -> None:
        how.setdefault("takes_lora", name not in self._architecture.no_lora_on)
        self._add(f"{path}.weight", f"{name}.weight", rows=rows, **how)
        self._vector(f"{path}.bias", f"{name}.bias", rows=rows)

    def _norm(self, norm: spec.Norm | None, name: str | None) -> None:
        if norm and norm.name:
            self._vector(f"{norm.name}.weight", f"{name}.weight", change=lambda w: w + norm.offset)

    def _rotary_rows(self, mixer: Any, outputs: int, head: int, rotated: int) -> Tensor | None:
        """The order that brings together the partners among the last `rotated` of each head."""
        if not self._architecture.rotates_pairs or mixer.rotary != "halves":
            return None
        rows = torch.arange(outputs).view(-1, head)
        paired = rows[:, head - rotated :].unflatten(1, (2, -1)).mT.flatten(1)
        return torch.cat([rows[:, : head - rotated], paired], 1).flatten()

    def _attention(self, mixer: spec.Attention) -> None:
        for layer in mixer.projections:
            name, size = _PROJECTIONS[layer.name.rpartition(".")[2]], mixer.head_size
            rows = self._rotary_rows(mixer, layer.outputs, size, size)
            self._linear(layer.name, name, None if name == "attn_v" else rows)
        self._linear(mixer.output.name, "attn_output")
        self._norm(mixer.query_norm, "attn_q_norm")
        self._norm(mixer.key_norm, "attn_k_norm")
        self._vector(mixer.sinks, "attn_sinks.weight")

    def _latent_attention(self, mixer: spec.LatentAttention) -> None:
        (query, latent), rotated = mixer.projections, mixer.rotary_size
        rows = self._rotary_rows(mixer, mixer.heads * mixer.head_size, mixer.head_size, rotated)
        if mixer.query_up:
            self._linear(query.name, "attn_q_a", takes_lora=False)
            self._linear(mixer.query_up.name, "attn_q_b", rows, takes_lora=False)
        else:
            self._linear(query.name, "attn_q", rows, takes_lora=False)
        rows = self._rotary_rows(mixer, latent.outputs, latent.outputs, rotated)
        self._linear(latent.name, "attn_kv_a_mqa", rows, takes_lora=False)
        self._norm(mixer.query_norm, "attn_q_a_norm")
        self._norm(mixer.latent_norm, "attn_kv_a_norm")
        self._linear(mixer.output.name, "attn_output")
        # llama.cpp caches the latent, and so multiplies the queries by the keys' transpose.
        keys, heads = mixer.head_size - rotated, (mixer.heads, -1)
        for name, change in {
            "attn_k_b": lambda w: w.unflatten(0, heads)[:, :keys].mT,
            "attn_v_b": lambda w: w.unflatten(0, heads)[:, keys:],
        }.items():
            self._linear(
                mixer.latent_up.name, name, change=change, may_pack=False, takes_lora=False
            )

    def _delta_rule(self, mixer: spec.DeltaRule) -> None:
        names = [layer.name for layer in mixer.projections]
        keys, values = mixer.key_heads * mixer.key_size, mixer.value_heads * mixer.value_size
        heads = channels = columns = None
        if len(names) == 2:
            rows = torch.arange(2 * (keys + values)).view(mixer.key_heads, -1)
            sizes = [size // mixer.key_heads for size in (keys, keys, values, values)]
            *qkv, gate = (part.flatten() for part in rows.split(sizes, 1))
            self._linear(names[0], "attn_qkv", torch.cat(qkv))
            self._linear(names[0], "attn_gate", gate)
            self._linear(names[1], "ssm_ba")
        else:
            # Here llama.cpp deals value heads to key heads in turn, and transformers in runs.
            heads = torch.arange(mixer.value_heads).view(mixer.key_heads, -1).T.flatten()
            columns = torch.arange(values).view(mixer.value_heads, -1)[heads].flatten()
            channels = torch.cat([torch.arange(2 * keys), 2 * keys + columns])
            self._linear(names[0], "attn_qkv", channels)
            self._linear(names[1], "attn_gate", columns)
            self._linear(names[2], "ssm_beta", heads)
            self._linear(names[3], "ssm_alpha", heads)
        self._linear(mixer.output.name, "ssm_out", columns=columns)
        self._norm(mixer.norm, "ssm_norm")
        self._vector(f"{mixer.name}.A_log", "ssm_a", rows=heads, change=lambda w: -w.exp())
        self._vector(f"{mixer.name}.dt_bias", "ssm_dt.bias", rows=heads)
        self._vector(
            f"{mixer.name}.conv1d.weight",
            "ssm_conv1d.weight",
            change=lambda w: w[slice(None) if channels is None else channels, 0],
        )

    def _mlp(self, mlp: spec.MLP | spec.Foreign | None, suffix: str = "") -> None:
        if isinstance(mlp, spec.MLP):
            names = ("ffn_gate", "ffn_up")[-len(mlp.projections) :]  # Phi-3's "up" holds both.
            for layer, name in zip(mlp.projections, names, strict=True):
                self._linear(layer.name, name + suffix)
            self._linear(mlp.output.name, "ffn_down" + suffix)

    def _mixture(self, mixture: spec.Mixture, block: Any) -> None:
        router, path = mixture.router, mixture.experts.name
        self._linear(router.logits.name, "ffn_gate_inp", may_pack=False, change=Tensor.float)
        self._vector(f"{router.name}.e_score_correction_bias", "exp_probs_b.bias")
        self._vector(f"{router.name}.scale", "ffn_gate_inp.scale")
        self._vector(f"{router.name}.per_expert_scale", "ffn_down_exps.scale")
        self._mlp(mixture.shared, "" if mixture.norms else "_shexp")
        if mixture.shared_gate:
            key = f"{mixture.shared_gate.name}.weight"
            self._vector(key, "ffn_gate_inp_shexp.weight", change=Tensor.flatten)
        names = ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")
        for norm, name in zip(mixture.norms or (), names, strict=False):
            self._norm(norm, name)

        experts, rows = block.get_submodule(path), torch.arange(2 * mixture.experts.width)
        in_halves = getattr(experts, "is_concatenated", True)
        gate, up = rows.view(2, -1) if in_halves else rows.view(-1, 2).T
        for stack, name, some in (
            ("gate_up_proj", "ffn_gate_exps", gate),
            ("gate_up_proj", "ffn_up_exps", up),
            ("down_proj", "ffn_down_exps", None),
        ):
            inputs_first = is_inputs_first(experts, stack)
            self._add(f"{path}.{stack}", f"{name}.weight", rows=some, inputs_first=inputs_first)
            self._vector(f"{path}.{stack}_bias", f"{name}.bias", rows=some)
