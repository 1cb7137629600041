"""Which stored rows make up each tensor of a model."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardq._compat.transformers_internals import conversions_of, ignored_keys, loading
from shardq.hf import tree
from shardq.hf.config import NF4Config
from shardq.hf.formats import bnb, compressed, fp8, modelopt, mxfp4, zero_points
from shardq.hf.formats.files import Stored, stored_tensors
from shardq.hf.formats.matrices import Computed, Dense, Matrix, Packed
from shardq.hf.formats.nibbles import Nibbles
from shardq.hf.formats.schemes import Published, Scheme
from shardq.quantize.convert import is_inputs_first

# Buffers that older versions of transformers saved.
_STALE = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.(attn|attention)\.(masked_)?bias$")
# For serving with a rounded cache of keys and values.
_CACHE_SCALES = r"\.[qkv]_(global_scale|scale|zero_point)$"
# Tools that quantize linear layers store each expert apart, even where the original did not.
_ONE_EXPERT = re.compile(r"(.+)\.\d+\.(gate|up|down)_proj\.weight")


@dataclass
class Entry:
    """A tensor of the model: the rows of `parts`, one after another.

    If `transposed`, it is a stack, and those are the rows of its `.mT`.
    """

    shape: tuple[int, ...]
    parts: list[Matrix]
    transposed: bool = False

    def read(self) -> torch.Tensor:
        """The whole tensor, dense."""
        parts = [part.read() for part in self.parts]
        rows = parts[0] if len(parts) == 1 else torch.cat(parts)
        return rows.reshape(_swap(self.shape)).mT if self.transposed else rows.reshape(self.shape)


def _swap(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


class Catalog:
    """The checkpoint at `source`, under the keys of `model`, which has no adapter or wrappers."""

    def __init__(self, source: str, model: Any, packed_as: Scheme) -> None:
        self.source, self.entries = source, dict[str, Entry]()
        self.unused: list[str] = []
        self._model, self._state = model, tree.base_state(model)
        self._latest: tuple[object, dict[str, torch.Tensor]] | None = None

        matrices = _matrices(source, packed_as)
        from_bnb = (m.block_size for m in matrices.values() if isinstance(m, bnb.BnbWeight))
        self.bnb_block_size = next(from_bnb, None)

        is_stock = isinstance(model, PreTrainedModel)
        # shardq saves a model under its own keys.
        is_converted = is_stock and not isinstance(packed_as, NF4Config)
        transforms = conversions_of(model) if is_converted else []
        renamings = [t for t in transforms if isinstance(t, loading.WeightRenaming)]
        converters = [t for t in transforms if isinstance(t, loading.WeightConverter)]
        prefix = model.base_model_prefix if is_stock else None

        def rename(key: str) -> tuple[str, str | None]:
            found = loading.rename_source_key(key, renamings, converters, prefix, self._state)
            return (key, None) if found[0] not in self._state and key in self._state else found

        groups: dict[str, dict[str, list[Matrix]]] = defaultdict(lambda: defaultdict(list))
        experts: dict[str, dict[str, list[Matrix]]] = defaultdict(lambda: defaultdict(list))
        ignored = [*_STALE, *ignored_keys(model)]
        ignored += [_CACHE_SCALES] if isinstance(packed_as, Published) else []
        for key in sorted(matrices, key=loading.dot_natural_key):
            name, pattern = rename(key)
            if name in self._state and pattern is None:
                self.entries[name] = self._direct(name, matrices[key], packed_as)
            elif name in self._state and pattern is not None:
                groups[name][pattern].append(matrices[key])
            elif (one := _ONE_EXPERT.fullmatch(key)) and (
                stack := rename(f"{one[1]}.{'down' if one[2] == 'down' else 'gate_up'}_proj")[0]
            ) in self._state:
                experts[stack][one[2]].append(matrices[key])
            elif not any(re.search(stale, key) for stale in ignored) and not _is_idle(
                key, matrices
            ):
                self.unused.append(key)
        by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
        for name, inputs in groups.items():
            self._add_converted(name, by_pattern[next(iter(inputs))], inputs)
        for name, inputs in experts.items():
            self._add_experts(name, inputs)

    def _owner(self, name: str) -> tuple[Any, str]:
        """The module that holds a tensor, and its name there."""
        path, _, attribute = name.rpartition(".")
        return self._modules[path], attribute

    @cached_property
    def _modules(self) -> dict[str, Any]:
        return dict(tree.base_layers(self._model))

    def _direct(self, name: str, matrix: Matrix, packed_as: Scheme) -> Entry:
        target, transposed = self._state[name], False
        if isinstance(matrix, bnb.BnbWeight | zero_points.ZeroPoints):
            if isinstance(self._owner(name)[0], Conv1D):
                weight = matrix
                compute = partial(self._cached, lambda: {name: weight.read().t()}, name)
                matrix = Computed(matrix.shape[::-1], compute, quantized=True)
        elif isinstance(matrix, Nibbles):
            transposed = is_inputs_first(*self._owner(name))
        elif isinstance(packed_as, NF4Config) and _holds_bytes(matrix, target):
            stored = matrix.stored  # type: ignore[attr-defined]
            packing = packed_as.stored_packing(stored.name)
            matrix, transposed = Packed(stored, packing, tuple(target.shape)), packing.swapped
        else:
            _refuse_undecodable(matrix, target)
        return Entry(_swap(matrix.shape) if transposed else matrix.shape, [matrix], transposed)

    def _add_experts(self, name: str, inputs: dict[str, list[Matrix]]) -> None:
        """A stack for which transformers knows no file with a layer for each expert."""
        module, attribute = self._owner(name)
        shape, transposed = tuple(self._state[name].shape), is_inputs_first(module, attribute)
        groups = [inputs[part] for part in (("down",) if "down" in inputs else ("gate", "up"))]
        for group in groups:
            for matrix in group:
                _refuse_undecodable(matrix, self._state[name])
        parts = _stacked(groups, _swap(shape) if transposed else shape)
        if not parts or not getattr(module, "is_concatenated", True):
            raise ValueError(
                f"The checkpoint's separate experts do not make up {name}, of shape {shape}. "
                "Check that the download is whole, or load a checkpoint with fused experts."
            )
        self.entries[name] = Entry(shape, parts, transposed)

    def _add_converted(self, name: str, converter: Any, inputs: dict[str, list[Matrix]]) -> None:
        for group in inputs.values():
            for matrix in group:
                _refuse_undecodable(matrix, self._state[name])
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


def _matrices(source: str, scheme: Scheme) -> dict[str, Matrix]:
    """Each stored tensor by its key, a quantized one joined with its scales."""
    tensors = stored_tensors(source)
    matrices: dict[str, Matrix] = {**mxfp4.take_weights(tensors)}
    if not isinstance(scheme, Published):
        _refuse_undescribed(tensors)
    elif scheme.layout in ("gptq", "gptq_v2", "awq"):
        matrices |= zero_points.take_weights(tensors, scheme)
    else:
        matrices |= modelopt.take_weights(tensors) if scheme.layout == "modelopt" else {}
        matrices |= compressed.take_weights(tensors, scheme.tiles)
        matrices |= fp8.take_weights(tensors, scheme.tiles)
    matrices |= bnb.take_weights(tensors)
    return matrices | {name: Dense(stored) for name, stored in tensors.items()}


def _refuse_undescribed(tensors: dict[str, Stored]) -> None:
    """Older tools wrote their settings only to a file of their own."""
    for key in tensors:
        if key.endswith(".weight_scale_2"):
            remedy = "the contents of hf_quant_config.json"
        elif key.endswith(".qweight"):
            remedy = 'the contents of quantize_config.json, with "quant_method": "gptq" or "awq",'
        else:
            continue
        raise ValueError(
            f"The checkpoint holds {key}, but its config.json does not say how it is quantized. "
            f'Copy {remedy} into config.json as "quantization_config".'
        )


def _is_idle(key: str, matrices: dict[str, Matrix]) -> bool:
    """AutoGPTQ stores a bias of zeros for a layer that has none."""
    weight = matrices.get(key.removesuffix("bias") + "weight")
    return isinstance(weight, zero_points.ZeroPoints) and not matrices[key].read().any()


def _holds_bytes(matrix: Matrix, target: torch.Tensor) -> bool:
    is_bytes = isinstance(matrix, Dense) and matrix.stored.dtype == torch.uint8
    return is_bytes and target.is_floating_point()


def _refuse_undecodable(matrix: Matrix, target: torch.Tensor) -> None:
    """Integers, or FP8 without its scales, would load as the wrong numbers."""
    if type(matrix) is Dense and target.is_floating_point():
        stored = matrix.stored
        if not stored.dtype.is_floating_point or stored.dtype.itemsize == 1:
            raise ValueError(
                f"{stored.name} is stored as {stored.dtype}, and nothing says how to decode "
                "it. Restore the config.json saved with it, or load a 16-bit checkpoint."
            )


def _stacked(groups: list[list[Matrix]], shape: tuple[int, ...]) -> list[Matrix] | None:
    """Each expert's matrix from each group in turn, if they make a stack of this shape."""
    experts = list(zip(*groups, strict=False))
    if (
        len(shape) == 3
        and all(len(group) == shape[0] for group in groups)
        and all(m.shape[1:] == shape[2:] for group in groups for m in group)
        and all(sum(m.shape[0] for m in expert) == shape[1] for expert in experts)
    ):
        return [matrix for expert in experts for matrix in expert]
    return None


def _as_rows(
    converter: Any, inputs: dict[str, list[Matrix]], shape: tuple[int, ...]
) -> Entry | None:
    """The converter's result, if it only lines up stored rows, as the fusing of experts does."""
    groups = [inputs.get(pattern, []) for pattern in converter.source_patterns]
    steps = [(type(op), getattr(op, "dim", None)) for op in converter.operations]
    stack, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
    fuses = steps in ([stack], [stack, join]) and len(converter.target_patterns) == 1
    if fuses and (parts := _stacked(groups, shape)):
        return Entry(shape, parts)
    # A transpose that applies only to files in the other layout.
    first = converter.operations[0]
    if len(steps) == 1 and getattr(first, "check_dims", False):
        if groups[0][0].shape == shape:
            return Entry(shape, groups[0])
        if len(shape) == 3 and {first.dim0, first.dim1} == {1, 2}:
            return Entry(_swap(groups[0][0].shape), groups[0], transposed=True)
    return None
