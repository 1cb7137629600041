"""A model's sizes and settings under llama.cpp's keys. What it would run differently is refused."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardq.hf.exports.llama_cpp.architectures import Architecture, refusal
from shardq.nn.block import spec

_SIGMOID = 2  # Among llama.cpp's gating functions.
_NEVER_TURNS = 1e30  # Divides the frequency of a pair that does not rotate.
_YARN_RAMP = {"beta_fast": 32.0, "beta_slow": 1.0}


class Settings:
    """`keys` lack the architecture's prefix. `tensors` are those that follow from the config."""

    def __init__(
        self, architecture: Architecture, text_model: Any, blocks: Sequence[spec.Block]
    ) -> None:
        self._architecture, self._blocks = architecture, blocks
        self._config = config = text_model.config
        self.tensors: dict[str, Tensor] = {}
        self.notes: list[str] = []
        self.keys: dict[str, Any] = {
            "block_count": len(blocks),
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "vocab_size": config.vocab_size,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        }
        for name, value in architecture.assumes.items():
            self._require(name, getattr(config, name, value), value)
        for key, name in architecture.keys.items():
            value = getattr(config, name, None)
            is_real = key.endswith(("scale", "softcapping"))
            if value is not None:
                self.keys[key] = float(value) if is_real else value
            elif architecture.name == "gemma2":  # It would take its own default.
                raise refusal(f"llama.cpp's gemma2 needs {name}, which is None")
        self._mixers()
        self._feed_forward()
        self._rotary(type(text_model.rotary_emb)(config))

    def _require(self, name: str, value: Any, expected: Any) -> None:
        if not (math.isclose(value, expected) if type(value) is float else value == expected):
            raise refusal(
                f"{name} is {value!r}, and llama.cpp's {self._architecture.name} always uses "
                f"{expected!r}"
            )

    def _period(self, what: str, marked: list[bool]) -> int:
        """The n for which all layers are marked but every nth."""
        period = [*marked, False].index(False) + 1
        self._require(what, marked, [(i + 1) % period > 0 for i in range(len(marked))])
        return period

    def _mixers(self) -> None:
        mixers = [block.mixer for block in self._blocks]
        recurrent = [isinstance(mixer, spec.DeltaRule) for mixer in mixers]
        if any(recurrent):
            rule: Any = mixers[recurrent.index(True)]
            self._require("linear_value_head_dim", rule.value_size, rule.key_size)
            self.keys |= {
                "full_attention_interval": self._period("linear attention by layer", recurrent),
                "ssm.conv_kernel": self._config.linear_conv_kernel_dim,
                "ssm.state_size": rule.key_size,
                "ssm.group_count": rule.key_heads,
                "ssm.time_step_rank": rule.value_heads,
                "ssm.inner_size": rule.value_heads * rule.value_size,
            }
        attention: list[Any] = [m for m in mixers if not isinstance(m, spec.DeltaRule)]
        if not attention:
            raise refusal("the model has no layer with full attention")
        self.keys["attention.head_count"] = attention[0].heads
        if isinstance(attention[0], spec.LatentAttention):
            self._latent_attention(attention[0])
        else:
            self._attention(attention)

    def _latent_attention(self, mixer: spec.LatentAttention) -> None:
        rank = mixer.latent_up.inputs
        self.keys |= {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": mixer.query_up.inputs if mixer.query_up else 0,
            "attention.kv_lora_rank": rank,
            "attention.key_length": rank + mixer.rotary_size,
            "attention.value_length": rank,
            "attention.key_length_mla": mixer.head_size,
            "attention.value_length_mla": mixer.value_size,
        }

    def _attention(self, mixers: list[spec.Attention]) -> None:
        architecture, keys = self._architecture, self.keys
        local = [mixer for mixer in mixers if mixer.scores.window]
        full = next((mixer for mixer in mixers if not mixer.scores.window), mixers[0])
        keys["attention.head_count_kv"] = _one_or_each([mixer.key_heads for mixer in mixers])
        keys["attention.key_length"] = keys["attention.value_length"] = full.head_size

        scale = full.head_size**-0.5
        if architecture.layers_of_27b == len(mixers):
            scale = (self._config.hidden_size // full.heads) ** -0.5
        scale = 1.0 if architecture.name == "gemma4" else keys.get("attention.scale", scale)
        self._require("the scale of attention scores", float(full.scores.scale), scale)
        every = architecture.no_rope_every or len(mixers) + 1
        rotated = [mixer.rotary is not None for mixer in mixers]
        expected = [(i + 1) % every > 0 for i in range(len(mixers))]
        self._require("rotary embedding by layer", rotated, expected)
        if architecture.name == "llama4":  # llama.cpp tells Maverick from Scout by its experts.
            self._require("use_qk_norm", bool(full.key_norm), self._config.num_local_experts != 128)

        window, marked = local and local[0].scores.window, [m in local for m in mixers]
        if architecture.windows is None:
            if architecture.name == "phi3":
                keys["attention.sliding_window"] = 0
            if window and window < keys["context_length"]:
                keys["context_length"] = window
                self.notes.append(
                    f"llama.cpp's {architecture.name} has no sliding window, so the file gives the "
                    f"window, {window} tokens, as the model's context length."
                )
        elif architecture.windows == "each":
            size = (local or mixers)[0].head_size
            keys["attention.key_length_swa"] = keys["attention.value_length_swa"] = size
            keys["rope.dimension_count_swa"] = size
            keys["attention.sliding_window"] = self._config.sliding_window
            keys["attention.sliding_window_pattern"] = marked
        elif window or architecture.name in ("gemma2", "gpt-oss"):  # These two assume windows.
            keys["attention.sliding_window"] = window or keys["context_length"]
            keys["attention.sliding_window_pattern"] = self._period("windows by layer", marked)

    def _feed_forward(self) -> None:
        parts = [block.feed_forward for block in self._blocks]
        mixtures = [part for part in parts if isinstance(part, spec.Mixture)]
        dense = [p.shared if isinstance(p, spec.Mixture) and p.norms else p for p in parts]
        widths = [part.output.inputs for part in dense if isinstance(part, spec.MLP)]
        if not mixtures or len(widths) == len(parts):
            self.keys["feed_forward_length"] = _one_or_each(widths)
        if not mixtures:
            return
        router, width, shared = mixtures[0].router, mixtures[0].experts.width, mixtures[0].shared
        self.keys.setdefault("feed_forward_length", widths[0] if widths else width)
        self.keys |= {
            "expert_count": router.logits.outputs,
            "expert_used_count": router.top_k,
            "expert_feed_forward_length": width,
        }
        shared_width = shared.output.inputs if isinstance(shared, spec.MLP) else 0
        if mixtures[0].shared_gate:
            self.keys["expert_shared_feed_forward_length"] = shared_width
        if router.groups:
            self.keys |= {
                "leading_dense_block_count": len(widths),
                "expert_shared_count": shared_width // width,
                "expert_group_count": router.groups[0],
                "expert_group_used_count": router.groups[1],
                "expert_gating_func": _SIGMOID,
                "expert_weights_scale": float(router.scale),
                "expert_weights_norm": bool(router.normalized),
            }
        elif self._architecture.name != "llama4":
            self._require("the number of layers with experts", len(mixtures), len(parts))

    def _rotary(self, rotary: Any) -> None:
        """`rotary` is transformers' module, which has the frequencies."""
        keys, given, prefix = self.keys, self._config.rope_parameters, ""
        if "rope_theta" not in given:  # Each kind of layer has its own.
            if local := given.get("sliding_attention"):
                self._require("the sliding layers' rope_type", local["rope_type"], "default")
                keys["rope.freq_base_swa"] = float(local["rope_theta"])
            kinds = ("full_attention", "sliding_attention")
            kind = next(kind for kind in kinds if kind in self._config.layer_types)
            given, prefix = given[kind], f"{kind}_"
        frequencies = getattr(rotary, f"{prefix}inv_freq").double()
        magnitude = float(getattr(rotary, f"{prefix}attention_scaling"))
        kind, pairs = given["rope_type"], len(frequencies)
        keys["rope.freq_base"] = base = float(given["rope_theta"])
        keys["rope.dimension_count"] = 2 * pairs
        if sections := self._architecture.rope_sections:
            keys["rope.dimension_sections"] = [*given.get("mrope_section", sections), 0]
        if beta := given.get("llama_4_scaling_beta"):
            keys["attention.temperature_scale"] = float(beta)
        if original := given.get("original_max_position_embeddings"):
            keys["rope.scaling.original_context_length"] = original

        if kind in ("linear", "yarn"):
            factor = given.get("factor") or self._config.max_position_embeddings / original
            keys["rope.scaling.type"], keys["rope.scaling.factor"] = kind, float(factor)
            if kind == "yarn":
                self._yarn(given, factor, magnitude)
        elif kind == "longrope" and self._architecture.name == "phi3":
            keys["rope.scaling.attn_factor"] = magnitude
            for reach in ("long", "short"):
                factors = torch.tensor(given[f"{reach}_factor"])
                self.tensors[f"rope_factors_{reach}.weight"] = factors.float()
        elif kind in ("llama3", "proportional") and self._architecture.has_rope_factors:
            plain = base ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
            self.tensors["rope_freqs.weight"] = (
                (plain / frequencies).clamp(max=_NEVER_TURNS).float()
            )
        elif kind != "default":
            raise refusal(f"llama.cpp's {self._architecture.name} has no rope_type {kind!r}")
        elif self._architecture.name == "gemma4":
            self.tensors["rope_freqs.weight"] = torch.ones(pairs)

    def _yarn(self, given: dict[str, Any], factor: float, magnitude: float) -> None:
        for name, usual in _YARN_RAMP.items():
            self._require(name, float(given.get(name) or usual), usual)
        if not given.get("truncate", True):
            self.keys["rope.scaling.yarn_truncate"] = False
        if self._architecture.name == "deepseek2":  # It scales the scores instead.
            for name in ("mscale", "mscale_all_dim"):
                self._require(name, given.get(name), 1.0)
            self.keys["rope.scaling.yarn_log_multiplier"] = 0.1
        elif not math.isclose(ratio := magnitude / (1 + 0.1 * math.log(factor)), 1.0):
            self.keys["rope.scaling.attn_factor"] = ratio  # On top of YaRN's usual magnitude.


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values
