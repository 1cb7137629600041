"""One forward's batch as the fast path sees it: flat tokens, and each block's context."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardq._compat.transformers_internals import attention_name
from shardq.hf.families.layers import Reader
from shardq.hf.families.table import Family
from shardq.hf.optimize.split import OwnTokens
from shardq.nn.block.context import Context, Output
from shardq.nn.block.spec import Attention, Block, DeltaRule, Weights
from shardq.nn.samples import Unpadding, is_worth_a_plan


class NeedsMask(Exception):
    """Samples that lie end to end cannot say what this call means."""


class Batch:
    """Made from the keywords of a call to a text model.

    Args:
        scored: The positions that a loss reads, if that is known.
        rounds: Whether to round the number of tokens up, so that CUDA graphs serve many batches.
    """

    def __init__(
        self, family: Family, config: Any, kwargs: dict[str, Any], scored: Any, rounds: bool
    ) -> None:
        tokens = kwargs.get("input_ids")
        tokens = kwargs["inputs_embeds"] if tokens is None else tokens
        shape, device = tokens.shape[:2], tokens.device
        is_flash = "flash" in attention_name(config)
        real = _real_tokens(kwargs.get("attention_mask"), shape)
        padded = real is not None and not bool(real.all())
        # As in transformers, a mask overrules positions that restart.
        packs = real is None or (is_flash and not padded)
        starts = _starts(kwargs, shape, is_flash) if packs else _starts({}, shape, False)
        computed, masked_out = torch.ones_like(starts), None
        if real is not None and padded:
            masked_out = _read_padding(real, scored, attention_name(config), family)
            computed, starts = real | masked_out, masked_out | (real & (real.cumsum(1) == 1))
        has_usual_size = not padded and is_worth_a_plan(shape[1])
        self.whole = Unpadding(computed, starts, rounds and not has_usual_size, device)
        self.tokens: Unpadding | OwnTokens = self.whole  # Those that this rank computes.
        self.dropped = ~computed if padded else None
        self._attending = None
        if masked_out is not None and masked_out.any():
            attending = (~masked_out).to(device, non_blocking=True)
            self._attending = self.whole.unpad(attending)[:, None]
        self._family, self._config, self._positions = family, config, kwargs.get("position_ids")
        self.reports_logits = is_asked("output_router_logits", kwargs, config)
        self.stays_flat = False  # Whether hidden states go from block to block without padding.
        self.tiles = 1
        self.loss_is_known = scored is not None
        self._angles: dict[Any, tuple[Any, tuple[Tensor, ...]]] = {}
        self._shared: dict[Any, tuple[Any, Any]] = {}

    def context(self, block: Any, spec: Block, arguments: dict[str, Any]) -> Context:
        """For `block`, which transformers has called with `arguments`."""
        mixer, embedded = spec.mixer, arguments.get("per_layer_input")
        context = Context(
            self.tokens.samples(None if isinstance(mixer, DeltaRule) else mixer.scores.chunk),
            attending=self._own(self._attending),
            layer_input=None if embedded is None else self.tokens.unpad(embedded),
            reports_logits=self.reports_logits,
        )
        if isinstance(mixer, DeltaRule):
            return context
        kind = vars(block.self_attn).get("layer_type")
        cos, sin = self._flat_angles(kind, arguments["position_embeddings"])
        key = value = None
        if isinstance(mixer, Attention) and mixer.shared == "reads":
            key, value = self._shared[kind]
        scales = self._own(self._query_scales(block.self_attn, cos.device))
        return context._replace(cos=cos, sin=sin, query_scales=scales, key=key, value=value)

    def _own(self, flat: Tensor | None) -> Tensor | None:
        """This rank's rows, of a tensor with one for each of the whole batch's tokens."""
        if flat is not None and isinstance(self.tokens, OwnTokens):
            return flat[self.tokens.split.own]
        return flat

    def padded(self, flat: Tensor) -> Tensor:
        """This rank's tokens in the batch's own shape. If that is split, a collective."""
        tokens = self.tokens
        return tokens.gather(flat) if isinstance(tokens, OwnTokens) else tokens.pad(flat)

    def note(self, block: Any, output: Output) -> None:
        """Keep what later blocks need of this one."""
        if output.key is not None:
            self._shared[block.self_attn.layer_type] = output.key, output.value

    def _flat_angles(self, kind: Any, given: Any) -> tuple[Tensor, ...]:
        # Blocks get the same tensors, though FSDP2 may put them into new tuples.
        source = given if isinstance(given, Tensor) else given[0]
        if self._angles.get(kind, (None,))[0] is not source:
            flat = (self.tokens.unpad(x).contiguous() for x in angles_of(self._family, given))
            self._angles[kind] = source, tuple(flat)
        return self._angles[kind][1]

    def _query_scales(self, attention: Any, device: torch.device) -> Tensor | None:
        if (growth := query_growth(self._family, self._config, attention)) is None:
            return None
        length = self.whole.shape[1]
        places = self._positions if self._family.query_growth == "by position" else None
        if places is None and length < growth.step:
            return None
        if places is None:
            places = torch.arange(length, device=device)[None]
        return growth.scales(self.whole.unpad(places))

    def weights_of(self, reader: Reader) -> Weights:
        return call_foreign_parts(reader, self.tokens)


def angles_of(family: Family, given: Any) -> list[Tensor]:
    """Each pair's cosine and sine, from what the family's rotary embedding returns."""
    both = (given.real, given.imag) if family.angles == "complex" else given
    pairs = both[0].shape[2] // (2 if family.angles == "twice" else 1)
    return [x[:, :, :pairs] for x in both]


class QueryGrowth(NamedTuple):
    step: int
    rate: float
    first: int  # The number of a row's first place.

    def scales(self, places: Tensor) -> Tensor:
        return 1 + self.rate * ((places + self.first) // self.step).log1p()


def query_growth(family: Family, config: Any, attention: Any) -> QueryGrowth | None:
    if family.query_growth == "by position":
        rope = config.rope_parameters
        return QueryGrowth(
            rope["original_max_position_embeddings"], rope["llama_4_scaling_beta"], 0
        )
    if family.query_growth and attention.attn_temperature_tuning and not attention.use_rope:
        return QueryGrowth(attention.floor_scale, attention.attn_scale, 1)
    return None


def call_foreign_parts(reader: Reader, tokens: Any) -> Weights:
    """The reader's weights, with a function of flat tokens for each foreign part."""
    for path, (module, _) in reader.called.items():
        name = path.rpartition(".")[2]
        if name == "experts":  # They take any tokens, so they get no padding.
            reader.weights[path] = module
        else:
            call = _call_router if name == "router" else _call_padded
            reader.weights[path] = partial(call, tokens, module)
    return reader.weights


def _call_padded(tokens: Unpadding, module: nn.Module, input: Tensor) -> Tensor:
    """Hooks and some of PEFT's methods count on the batch's own shape."""
    output = module(tokens.pad(input))
    output = output if isinstance(output, Tensor) else output[0]  # A mixture may add its routing.
    return tokens.unpad(output.view(*tokens.shape, *input.shape[1:-1], -1))


def _call_router(tokens: Unpadding, router: nn.Module, input: Tensor) -> tuple[Tensor, ...]:
    outputs = router(tokens.pad(input).flatten(0, 1))
    return tuple(tokens.unpad(output.unflatten(0, tokens.shape)) for output in outputs)


def is_asked(name: str, kwargs: dict[str, Any], config: Any) -> bool:
    return bool(kwargs.get(name) or getattr(config, name, False))


def _real_tokens(mask: Any, shape: torch.Size) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.shape != shape:
        raise NeedsMask("the call has a mask of its own making, as for images")
    return mask.bool().cpu()


def _starts(kwargs: dict[str, Any], shape: torch.Size, is_flash: bool) -> Tensor:
    """On the host, whether each position starts a sample."""
    starts = torch.zeros(shape, dtype=torch.bool, device="cpu")
    positions = kwargs.get("position_ids")
    if positions is not None and positions.dim() == 3:  # The text's own come before a picture's.
        positions = positions[0] if len(positions) == 4 else None
    if positions is not None:
        starts[:, 1:] = positions.cpu().diff() != 1
    if is_flash and kwargs.get("cu_seq_lens_q") is not None:
        offsets = kwargs["cu_seq_lens_q"].cpu().long()
        starts.view(-1)[offsets[offsets < starts.numel()]] = True
    starts[:, 0] = True
    return starts


def _read_padding(real: Tensor, scored: Any, attention: str, family: Family) -> Tensor:
    """The padded positions that must be computed all the same. They attend to nothing.

    A loss that is shifted by one reads the last position of the left padding, unless its labels
    rule that out.
    """
    before = real.cumsum(1) == 0
    if not real.any() or (~real & ~before & (real.flip(1).cumsum(1).flip(1) > 0)).any():
        raise NeedsMask("attention_mask has a gap inside a row, or no token at all")
    is_known = scored is not None and scored.shape == real.shape
    read = scored.cpu() & ~real if is_known else before & real.roll(-1, 1)
    if (read & ~before).any():
        raise NeedsMask("the loss reads padded positions; if labels score them, set those to -100")
    # With no key to see, eager attention spreads over all of them, unless it has a sink.
    if read.any() and attention == "eager" and not family.has_sinks:
        raise NeedsMask("the loss may read left padding, under eager attention")
    return read
