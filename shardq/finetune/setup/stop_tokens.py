"""Making sure that the tuned model stops by itself under stock `generate`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from transformers import GenerationConfig

from shardq import _world
from shardq.parallel import shards
from shardq.tensor.nf4 import NF4Tensor

# Rows of the head that are closer than this, relative to a typical row, give the same logit.
_SAME_ROW = 0.01
_ROWS_AT_ONCE = 4096


def _listed(tokens: int | Sequence[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def end_tokens(model: str, config: Any, tokenizer: Any) -> list[int]:
    """The tokens at which `generate` stops the base model."""
    try:
        generation = GenerationConfig.from_pretrained(model)
    except OSError:  # Many models have no such file.
        generation = GenerationConfig.from_model_config(config)
    # A config may keep its class's default, which is an ordinary word to this tokenizer.
    added = tokenizer.added_tokens_decoder
    known = [token for token in _listed(generation.eos_token_id) if token in added]
    return known or [tokenizer.eos_token_id]


def describe(stops: list[int], ends: list[int], tokenizer: Any, adds_end_token: bool) -> list[str]:
    unknown = [token for token in stops if token not in ends]
    if not unknown:
        return []
    names = ", ".join(tokenizer.convert_ids_to_tokens(unknown))
    remedy = (
        "a chat's last answer is also taught to end with a token that it does stop at"
        if adds_end_token
        else f"with the adapter, pass eos_token_id={[*ends, *unknown]} to generate"
    )
    return [f"answers end with {names}, at which the base model does not stop; {remedy}"]


def reply_ends(module: Any, tokenizer: Any) -> list[int]:
    """The tokens that end a reply: those of the generation settings, or else the tokenizer's."""
    ends = module.get_base_model().generation_config.eos_token_id
    return _listed(tokenizer.eos_token_id if ends is None else ends)


def stop_at_(module: Any, stops: list[int]) -> Any:
    """Add `stops` to the generation settings that samples and exports use, and return those."""
    generation = module.get_base_model().generation_config
    ends = _listed(generation.eos_token_id)
    if unknown := [token for token in stops if token not in ends]:
        generation.eos_token_id = [*ends, *unknown]
    return generation


@torch.no_grad()
def find_unlearnable(module: Any, stops: list[int], tokenizer: Any) -> list[str]:
    """A warning for each stop token that the frozen head cannot tell from others. A collective.

    Base models often reserve their chat tokens and never train them, so that their rows are alike.
    """
    head = module.get_base_model().get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):
        trained = {t for tokens in head.token_adapter.token_indices.values() for t in tokens}
        head, stops = head.original_module, [token for token in stops if token not in trained]
    if not stops or any(parameter.requires_grad for parameter in head.parameters()):
        return []
    weight = head.weight
    rows, first = shards.local(weight), shards.first_index(weight)
    rows = rows.dequantize() if isinstance(rows, NF4Tensor) else rows
    mine = {t: rows[t - first].float().cpu() for t in stops if first <= t < first + len(rows)}
    stop_rows = {t: row for found in _world.gather(mine) for t, row in found.items()}
    parts = rows.split(_ROWS_AT_ONCE)
    # Keyed by their first row, since replicas hold the same ones.
    norms = dict(_world.gather((first, sum(float(p.float().norm(dim=1).sum()) for p in parts))))
    reach = _SAME_ROW * sum(norms.values()) / len(weight)
    warnings = []
    for token in stops:
        row = stop_rows[token].to(rows.device)
        near = sum(int(((part.float() - row).norm(dim=1) <= reach).sum()) for part in parts)
        if (others := sum(dict(_world.gather((first, near))).values()) - 1) > 0:
            name = tokenizer.convert_ids_to_tokens(token)
            warnings.append(
                f"the model cannot learn to stop: the head's row for {name} is untrained, like "
                f"that of {others} other token{'s' * (others > 1)}, and the head stays frozen. "
                f"Train that row with --add-tokens {shlex.quote(name)}, or tune the instruct model"
            )
    return warnings
