"""`model.generate` on the engine.

transformers still merges the settings and checks them. Its `custom_generate` hands over the
result, in place of decoding; if the engine cannot serve that, the call is made again as it was.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardq._compat import module_internals, torch_internals
from shardq.generation.sampler import Sampling
from shardq.generation.scheduler import Sample, samples_of
from shardq.hf.generate.engine import Engine, engine_for, warn_of_transformers

# Besides the fields of a GenerationConfig.
_SERVED_ARGUMENTS = {"inputs", "input_ids", "attention_mask", "generation_config", "synced_gpus"}
_SERVED_ARGUMENTS |= {"logits_processor", "stopping_criteria", "streamer", "tokenizer"}
# The marks of images' tokens, which a tokenizer also returns for text.
_MARKS = ("token_type_ids", "mm_token_type_ids")
_WARPERS = {"TemperatureLogitsWarper": "temperature", "TopKLogitsWarper": "top_k"}
_WARPERS |= {"TopPLogitsWarper": "top_p"}


def use_engine_(base: Any) -> None:
    earlier = vars(base).get("generate")
    is_stock = getattr(type(base), "generate", None) is transformers.GenerationMixin.generate
    if not is_stock or getattr(earlier, "_shardq_engine", False):
        return
    if getattr(earlier, "__func__", None) is type(base).generate:  # As unpickling leaves it.
        earlier = None
    if earlier and not module_internals.source_of(earlier).startswith("shardq."):
        warn_of_transformers("its generate was wrapped before optimize_; wrap it afterwards")
        return

    # A method is pickled by its name, so an unpickled model has its stock one again.
    @functools.wraps(type(base).generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock = earlier or MethodType(type(self).generate, self)
        given = dict(zip(inspect.signature(stock).parameters, args, strict=False)) | kwargs
        with engine_for(self) as engine:
            tokens = engine and _generate(engine, self, stock, given)
            if tokens is None and engine and engine.splits_batches:
                kwargs["use_cache"] = True  # Context parallelism splits a forward that has none.
            return stock(*args, **kwargs) if tokens is None else tokens

    generate._shardq_engine = True  # type: ignore[attr-defined]
    base.generate = MethodType(generate, base)


class _Request(NamedTuple):
    ids: Tensor
    real: Tensor  # On the host.
    processors: Any
    criteria: Any
    config: Any


def _hand_over(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> _Request:
    mask = model_kwargs.get("attention_mask")
    real = (torch.ones_like(input_ids) if mask is None else mask).bool().cpu()
    return _Request(input_ids, real, logits_processor, stopping_criteria, generation_config)


def _generate(engine: Engine, base: Any, stock: Any, given: dict[str, Any]) -> Tensor | None:
    """None if the call is left to transformers."""
    samples: list[Sample] = []
    with engine.ranks.together():
        reason = _unserved_argument(base, given)
        if reason is None:
            request = stock(**given | {"streamer": None, "custom_generate": _hand_over})
            reason = _unserved_setting(request)
        if reason is None:
            settings = _settings_of(request)
            rows = zip(request.ids.tolist(), request.real.sum(1).tolist(), strict=True)
            samples = samples_of([tuple(row[-count:]) for row, count in rows], settings)
    # transformers' code would wait for all ranks, replicas too, so they have to choose alike.
    synced = given.get("synced_gpus")
    synced = torch_internals.is_under_fsdp(base) if synced is None else synced
    if not engine.serves(engine.obstacle(samples) or reason, synced):
        return None
    if settings.temperature:  # So that `torch.manual_seed` decides the draws.
        seed = int(torch.randint(1 << 62, (), device=request.ids.device))
        samples = samples_of([sample.prompt for sample in samples], settings._replace(seed=seed))
    columns = _Columns(request, samples, given.get("streamer"))
    try:
        engine.run(samples, settings, columns.catch_up)
    except MemoryError:
        if columns.count:  # The caller has seen tokens already.
            raise
        reason = "the free memory, less a margin, does not hold a row's cache"
    return columns.finish() if engine.serves(reason, synced) else None


def _unserved_argument(base: Any, given: dict[str, Any]) -> str | None:
    if base.config.is_encoder_decoder:
        return "the model has an encoder"
    if given.get("cache_implementation") == "paged":
        return "the call asks for transformers' own paged cache"
    configs = given.get("generation_config"), base.generation_config
    if given.get("stop_strings") or any(getattr(each, "stop_strings", None) for each in configs):
        return "the call has stop_strings"
    known = _SERVED_ARGUMENTS | vars(transformers.GenerationConfig()).keys()
    for name, value in given.items():
        is_text = name in _MARKS and torch.is_tensor(value) and not value.any()
        if not (value is None or name in known or is_text):
            return f"the call has {name}"
    return "the call has logits_processor" if given.get("logits_processor") else None


def _unserved_setting(request: _Request) -> str | None:
    config, real = request.config, request.real
    if (mode := config.get_generation_mode()) not in ("greedy_search", "sample"):
        return f"the call asks for {mode.value.replace('_', ' ')}"
    if config.return_dict_in_generate:
        return "the call asks for more than tokens"
    if (config.cache_implementation or "").startswith(("quantized", "offloaded")):
        return f"the call asks for the cache {config.cache_implementation!r}"
    if config.max_time is not None or request.criteria.max_length == math.inf:
        return "the call has max_time, or no limit on its tokens"
    for processor in request.processors:
        if (name := type(processor).__name__) not in _WARPERS:
            return f"the call or the model's generation config asks for a {name}"
    if real.shape != request.ids.shape or not real.numel():
        return "the call has no tokens, or a mask of another shape"
    is_on_the_left = real[:, -1].all() and (real[:, 1:] >= real[:, :-1]).all()
    return None if is_on_the_left else "the padding is not on the left"


def _settings_of(request: _Request) -> Sampling:
    names = {_WARPERS[type(processor).__name__]: processor for processor in request.processors}
    chosen = {name: getattr(processor, name) for name, processor in names.items()}
    if not request.config.do_sample:
        chosen = {"temperature": 0}
    elif chosen.get("top_p") == 0:  # transformers keeps one token at least.
        chosen |= {"top_k": 1, "top_p": 1}
    ends = (each.eos_token_id for each in request.criteria if _is(each, "EosTokenCriteria"))
    stops = tuple(token for each in ends for token in each.flatten().tolist())
    most = max(math.ceil(request.criteria.max_length) - request.ids.shape[1], 1)
    return Sampling(most, stop_tokens=stops, **chosen)


def _is(criterion: Any, *names: str) -> bool:
    return any(type(criterion) is getattr(transformers, name) for name in names)


class _Columns:
    """Streamers and stopping criteria take a token of every row at a time. Rows may run ahead."""

    def __init__(self, request: _Request, samples: Sequence[Sample], streamer: Any) -> None:
        self._ids, self._criteria = request.ids, request.criteria
        self._samples, self._streamer = samples, streamer
        is_plain = all(
            _is(each, "MaxLengthCriteria", "EosTokenCriteria") for each in self._criteria
        )
        self._is_watched = streamer is not None or not is_plain
        # With no stop token, transformers lets a finished row go on until all have finished.
        self._pads = any(hasattr(each, "eos_token_id") for each in self._criteria)
        ends, padding = request.config.eos_token_id, request.config.pad_token_id
        known = next(each for each in (padding, ends, 0) if each is not None)
        self._padding = int(torch.as_tensor(known).flatten()[0])
        self._finished, self.count = [False] * len(samples), 0

    def catch_up(self) -> bool:
        """Whether every row has finished."""
        while self._is_watched and not all(self._finished):
            column = [
                [self._padding] if is_over and self._pads else sample.reply.tokens[self.count :][:1]
                for sample, is_over in zip(self._samples, self._finished, strict=True)
            ]
            if not all(column):
                break
            new = self._ids.new_tensor(column)
            if self._streamer is not None:
                if not self.count:
                    self._streamer.put(self._ids.cpu())
                self._streamer.put(new[:, 0].cpu())
            self._ids, self.count = torch.cat([self._ids, new], 1), self.count + 1
            for row in self._criteria(self._ids, None).nonzero().flatten().tolist():
                self._finished[row] = True
                self._samples[row].done |= self._pads
        return all(self._finished)

    def finish(self) -> Tensor:
        self.catch_up()
        if self._streamer is not None:
            self._streamer.end()
        if self._is_watched:
            return self._ids
        replies = [torch.tensor(sample.reply.tokens) for sample in self._samples]
        return torch.cat(
            [self._ids, pad_sequence(replies, True, self._padding).to(self._ids.device)], 1
        )
