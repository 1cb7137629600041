"""Which stored rows make up each tensor of a model."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardq._compat.transformers_internals import conversions_of, ignored_keys, loading
from shardq.format import RowFormat
from shardq.hf import bnb, tree
from shardq.hf.files import stored_tensors
from shardq.hf.matrices import Computed, Dense, Matrix, Packed
from shardq.hf.quantizer import METHOD, NF4Config, options_of

# Buffers that older versions of transformers saved.
_STALE = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.(attn|attention)\.(masked_)?bias$")


@dataclass
class Entry:
    """A tensor of the model: the rows of `parts`, one after another."""

    shape: tuple[int, ...]
    parts: list[Matrix]


def saved_format(config: Any) -> NF4Config | None:
    """The format of a checkpoint that shardq packed. Refuses formats that cannot be read."""
    saved = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    if not saved:
        return None
    fields = dict(saved)
    method = fields.get("quant_method", "bitsandbytes")
    if method == METHOD:
        return NF4Config.from_dict(fields)
    if method != "bitsandbytes":
        raise bnb.unsupported(str(getattr(method, "value", method)).upper())
    if fields.get("load_in_8bit"):
        raise bnb.unsupported("8-bit")
    if fields.get("bnb_4bit_quant_type", "nf4") != "nf4":
        raise bnb.unsupported("FP4")
    return None


class Catalog:
    """The checkpoint at `source`, under the keys of `model`, which has no adapter or wrappers."""

    def __init__(self, source: str, model: Any, packed_as: NF4Config | None) -> None:
        self.entries: dict[str, Entry] = {}
        self.unused: list[str] = []
        self._model, self._state = model, tree.base_state(model)
        self._latest: tuple[object, dict[str, torch.Tensor]] | None = None

        tensors = stored_tensors(source)
        matrices: dict[str, Matrix] = {**bnb.take_weights(tensors)}
        self.bnb_block_size = next((m.block_size for m in matrices.values()), None)  # type: ignore[attr-defined]
        matrices.update({name: Dense(stored) for name, stored in tensors.items()})

        is_stock = isinstance(model, PreTrainedModel)
        transforms = conversions_of(model) if is_stock and not packed_as else []
        renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
        prefix = model.base_model_prefix if is_stock else None
        groups: dict[str, dict[str, list[Matrix]]] = defaultdict(lambda: defaultdict(list))
        ignored = (*_STALE, *ignored_keys(model))
        for key in sorted(matrices, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                key, renamings, converters, prefix, self._state
            )
            if name not in self._state and key in self._state:
                name, pattern = key, None
            if name not in self._state:
                if not any(re.search(stale, key) for stale in ignored):
                    self.unused.append(key)
            elif pattern is None:
                matrix = self._direct(name, matrices[key], packed_as)
                self.entries[name] = Entry(matrix.shape, [matrix])
            else:
                groups[name][pattern].append(matrices[key])
        by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
        for name, inputs in groups.items():
            self._add_converted(name, by_pattern[next(iter(inputs))], inputs)

    def _direct(self, name: str, matrix: Matrix, packed_as: NF4Config | None) -> Matrix:
        target = self._state[name]
        if isinstance(matrix, bnb.BnbWeight):
            if isinstance(self._model.get_submodule(name.rpartition(".")[0]), Conv1D):
                compute = partial(self._cached, lambda: {name: matrix.read().t()}, name)
                return Computed(matrix.shape[::-1], compute, quantized=True)
        elif isinstance(matrix, Dense) and target.is_floating_point():
            stored = matrix.stored
            if packed_as and stored.dtype == torch.uint8:
                return Packed(stored, RowFormat(target.shape[-1], **options_of(packed_as)))
            if not stored.dtype.is_floating_point:
                raise ValueError(
                    f"{stored.name} is stored as {stored.dtype}, and nothing says how to decode "
                    "it. Restore the config.json saved with it, or load a 16-bit checkpoint."
                )
        return matrix

    def _add_converted(self, name: str, converter: Any, inputs: dict[str, list[Matrix]]) -> None:
        if entry := _as_rows(converter, inputs, tuple(self._state[name].shape)):
            self.entries[name] = entry
            return

        def convert(read: Callable[[Matrix], torch.Tensor]) -> dict[str, torch.Tensor]:
            fresh = copy.deepcopy(converter)
            for pattern, matrices in inputs.items():
                for matrix in matrices:
                    fresh.add_tensor(name, pattern, pattern, read(matrix))
            made = fresh.convert(name, model=self._model, config=self._model.config)
            return {key: v[0] if isinstance(v, list) else v for key, v in made.items()}

        try:
            blanks = convert(lambda matrix: torch.empty(matrix.shape, device="meta"))
        except RuntimeError as error:
            raise ValueError(
                f"The tensors that make up {name} are incomplete or misshapen ({error}). "
                "Check that the weights and config.json belong together."
            ) from error
        quantized = any(matrix.quantized for group in inputs.values() for matrix in group)
        make = partial(convert, Matrix.read)
        for key, blank in blanks.items():
            matrix = Computed(tuple(blank.shape), partial(self._cached, make, key), quantized)
            self.entries[key] = Entry(matrix.shape, [matrix])

    def _cached(self, make: Callable[[], dict[str, torch.Tensor]], key: str) -> torch.Tensor:
        """`make()[key]`. Only the latest result is kept, which bounds memory."""
        if self._latest is None or self._latest[0] is not make:
            self._latest = None
            self._latest = make, {name: value.contiguous() for name, value in make().items()}
        return self._latest[1][key]


def _as_rows(
    converter: Any, inputs: dict[str, list[Matrix]], shape: tuple[int, ...]
) -> Entry | None:
    """The converter's result, if it only lines up stored rows, as the fusing of experts does."""
    groups = [inputs.get(pattern, []) for pattern in converter.source_patterns]
    steps = [(type(op), getattr(op, "dim", None)) for op in converter.operations]
    stack, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
    if steps in ([stack], [stack, join]) and len(converter.target_patterns) == 1:
        experts = list(zip(*groups, strict=False))
        if (
            len(shape) == 3
            and all(len(group) == shape[0] for group in groups)
            and all(m.shape[1:] == shape[2:] for group in groups for m in group)
            and all(sum(m.shape[0] for m in expert) == shape[1] for expert in experts)
        ):
            return Entry(shape, [matrix for expert in experts for matrix in expert])
    # A transpose that applies only to files in the other layout.
    optional = len(steps) == 1 and getattr(converter.operations[0], "check_dims", False)
    if optional and groups[0][0].shape == shape:
        return Entry(shape, groups[0])
    return None
