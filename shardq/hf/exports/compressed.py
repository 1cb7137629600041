"""A model as vLLM, SGLang and transformers load it with compressed-tensors."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardq._compat.transformers_internals import loading
from shardq.hf import tree
from shardq.hf.exports import base_files, merging
from shardq.hf.exports.tables import Tables
from shardq.hf.exports.writer import Step, Writer
from shardq.hf.formats import bnb, compressed_writer
from shardq.quantize.batches import Batch
from shardq.tensor.nf4 import NF4Tensor


class CompressedExport:
    def __init__(self, base: Any, format: str) -> None:
        self._base, self._blank = base, tree.blank_copy(base)
        self._state = tree.base_state(self._blank)
        self._layers = dict(tree.base_layers(self._blank))
        able = [key for key in self._of_text_model() if self._is_stored_by_rows(key)]
        self._tables = tables = Tables(base, format, able)
        kind = tables.commonest()
        # vLLM takes what it joins, and a layer's two stacks, only if all are packed alike.
        left_out = {self._group(key) for key in able if tables.held.get(key, ()) != kind}
        tables.held = {k: v for k, v in tables.held.items() if self._group(k) not in left_out}
        if kind is None or not tables.held:
            raise ValueError(
                "The model has no packed weight that compressed-tensors can hold: that of an "
                "nn.Linear or of experts, with rows of whole blocks. Use format='merged'."
            )
        self._kind = kind
        self._block = ""
        self._dense: dict[str, Tensor] = {}
        self._joined: dict[str, dict[str, NF4Tensor]] = {}
        self._troubles: dict[str, str] = {}

    def _of_text_model(self) -> list[str]:
        """Loaders expect a vision or audio tower to be dense."""
        blank = self._blank
        if blank.config.get_text_config() is blank.config:
            return list(self._state)
        parts = [blank.get_decoder(), *tree.ends(blank)]
        inside = {id(tensor) for part in parts for tensor in part.parameters()}
        return [key for key, tensor in self._state.items() if id(tensor) in inside]

    def _stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Under the keys of the original checkpoint."""
        return loading.revert_weight_conversion(self._blank, tensors)

    def _is_stored_by_rows(self, key: str) -> bool:
        """Whether the checkpoint has it as linear layers, each with some of its rows."""
        (path, _, name), tensor = key.rpartition("."), self._state[key]
        layer = self._layers[path]
        if type(layer) is nn.Linear and name == "weight":
            is_tied = any(
                end is not layer and getattr(end, "weight", None) is tensor
                for end in tree.ends(self._blank)
            )
            return not is_tied and [t.shape for t in self._stored({key: tensor}).values()] == [
                tensor.shape
            ]
        if tensor.dim() != 3 or name not in ("gate_up_proj", "down_proj"):
            return False
        return all(t.shape[1:] == tensor.shape[2:] for t in self._stored({key: tensor}).values())

    def _group(self, key: str) -> str:
        return bnb.joined_name(key.rpartition(".")[0])

    def steps(self, batches: list[Batch] | None) -> Iterator[Step]:
        base, tables = self._base, self._tables
        for name, make in tables.layers(batches, tables.merges):
            yield partial(self._add, name, make)
        yield self._flush
        tables.warn_of_dense([key for key in tables.packed if key not in tables.held])
        config = base_files.config_of(base, tables.merges and merging.ends_differ(base))
        config.quantization_config = compressed_writer.write_config(*self._kind, self._ignored())
        yield partial(base_files.write_configs, config, base)
        if self._kind[0] == "nvfp4":
            yield self._warn_of_nvfp4

    def _add(self, name: str, make: Callable[[], dict[str, Any]], writer: Writer) -> None:
        if tree.block_of(name) != self._block:
            self._flush(writer)
            self._block = tree.block_of(name)
        for key, tensor in make().items():
            if key not in self._tables.held:
                self._dense[key] = merging.decoded_on_host(tensor)
                continue
            # The rows' numbers go through transformers' conversion, in place of the rows.
            packed = tensor.packed
            numbers = torch.arange(len(packed), device=packed.device).view(*tensor.shape[:-1], 1)
            for stored, rows in self._stored({key: numbers}).items():
                matrix = NF4Tensor(packed[rows.flatten()], tensor.row_format, tensor.dtype)
                self._joined.setdefault(self._group(stored), {})[stored] = matrix

    def _flush(self, writer: Writer) -> None:
        writer.add(self._stored(self._dense))  # It may join tensors within a block.
        for group, matrices in self._joined.items():
            if trouble := compressed_writer.share_tensor_scale_(list(matrices.values())):
                self._troubles.setdefault(trouble, group)
            for name, matrix in matrices.items():
                writer.add(compressed_writer.write_weight(name, matrix))
        self._dense, self._joined = {}, {}

    def _warn_of_nvfp4(self, _: Writer) -> None:
        for trouble, group in self._troubles.items():
            warnings.warn(
                f"vLLM joins some layers, such as {group}, under one NVFP4 tensor scale. {trouble}",
                stacklevel=3,
            )
        if any(self._state[key].dim() == 3 for key in self._tables.held):
            warnings.warn(
                "transformers 5.27 loads NVFP4 experts without their tensor scales, and so "
                "wrongly. Serve this export with vLLM, or load it with shardq.from_pretrained.",
                stacklevel=3,
            )

    def _ignored(self) -> list[str]:
        """The dense layers, under every name that a loader may know them by."""
        held, names = self._tables.held, []
        packed = [*held, *self._stored({key: self._state[key] for key in held})]
        for key, tensor in self._state.items():
            path = key.rpartition(".")[0]
            # Routers and experts are linear layers in vLLM, though not in transformers.
            if key in held or tensor.dim() < 2 or isinstance(self._layers[path], nn.Embedding):
                continue
            # Loaders rename the layers of a tower or of experts, but not the whole.
            parents = path.split(".")[: None if tensor.dim() == 3 else -1]
            whole = next((p for p in parents if not any(p in k.split(".") for k in packed)), None)
            if whole and not whole.isdigit():
                names.append(rf"re:(.*\.)?{re.escape(whole)}(\..*)?$")
            else:
                stored = self._stored({key: tensor})
                names += [path, *(name.rpartition(".")[0] for name in stored)]
        return list(dict.fromkeys(names))
