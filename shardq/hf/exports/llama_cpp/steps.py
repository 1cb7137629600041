"""A model as `model.gguf`, its adapter as `adapter.gguf`, and an Ollama `Modelfile` for them."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from shardq.hf import tree
from shardq.hf.exports import base_files, merging
from shardq.hf.exports.llama_cpp import lora, vocabulary
from shardq.hf.exports.llama_cpp.architectures import ARCHITECTURES, refusal
from shardq.hf.exports.llama_cpp.settings import Settings
from shardq.hf.exports.llama_cpp.tensors import Place, Places
from shardq.hf.exports.original import folder_of
from shardq.hf.exports.tables import Tables
from shardq.hf.exports.writer import Step, Writer
from shardq.hf.families.blocks import specs_of
from shardq.hf.families.table import FAMILIES, family_of
from shardq.hf.formats import gguf_writer
from shardq.hf.formats.gguf_writer import BLOCK, GgufFile
from shardq.hf.load.matching import some
from shardq.nn.block.spec import Block
from shardq.quantize.batches import Batch
from shardq.quantize.convert import quantize_

MODEL, ADAPTER, MODELFILE = "model.gguf", "adapter.gguf", "Modelfile"


class GgufExport:
    def __init__(self, base: Any, format: str) -> None:
        self._base, blank = base, tree.blank_copy(base)
        kind = base.config.get_text_config().model_type
        found = [(name, module) for name, module in blank.named_modules() if family_of(module)]
        if kind not in ARCHITECTURES or not found or not (blocks := _specs(base)):
            raise refusal(f"shardq does not know llama.cpp's layout for a {kind!r} model")
        if blank.get_output_embeddings() is None:
            raise refusal(f"a {type(blank).__name__} has no head that predicts tokens")
        (prefix, text_model), self._architecture = found[0], ARCHITECTURES[kind]
        self._settings = Settings(self._architecture, text_model, blocks)
        self._places = Places(self._architecture, prefix, text_model)
        self._places.add_ends(FAMILIES[kind].norm_offset)
        for each in enumerate(blocks):
            self._places.add_block(*each)
        self._place_head()

        state = tree.base_state(base)
        unplaced = [key for key in state if key not in self._places]
        if strays := [key for key in unplaced if key.startswith(f"{prefix}.")]:
            raise refusal(f"llama.cpp's {self._architecture.name} has no {some(strays)}")
        if unplaced:
            self._settings.notes.append(
                f"The GGUF file holds only the text model, and not {some(unplaced)}. llama.cpp's "
                "convert_hf_to_gguf.py --mmproj writes the rest."
            )
        able = [key for key in state if key in self._places and all(map(_packs, self._places[key]))]
        self._tables = Tables(base, format, able)
        self._loras: dict[str, Any] = {}
        self._unmerged: list[str] = []
        if not self._tables.merges:
            self._sort_adapters()
        self._written_dense: list[str] = []

    def _place_head(self) -> None:
        base, head = self._base, self._architecture.head
        embeddings, output = (f"{name}.weight" for name in tree.end_names(base))
        state, place = tree.base_state(base), Place("output.weight", takes_lora=False)
        if state[embeddings] is state[output] and not merging.ends_differ(base):
            self._places[embeddings] += [place] if head == "required" else []
            self._places[output] = []
        elif head == "tied":
            raise ValueError(
                f"llama.cpp's {self._architecture.name} uses the embeddings as the head, but here "
                "the two differ. Train both as one, or neither, or use format='merged'."
            )
        else:
            self._places[output] = [place._replace(takes_lora=True)]

    def _sort_adapters(self) -> None:
        """Plain LoRA goes into its own file. Anything else is merged, and its layer is dense."""
        held = self._tables.held
        for name, layer in tree.layers(self._base):
            keys = tree.base_state(layer, name).keys() if tree.is_adapted(layer) else set()
            if not keys & self._places.keys():
                continue
            layers = lora.plain_layers(name, layer)
            places = [self._places[key] for key in layers or ()]
            if layers is not None and all(p and all(q.takes_lora for q in p) for p in places):
                self._loras |= layers
                self._unmerged += keys
            elif layers is None and keys & held.keys() and tree.block_of(name):
                raise ValueError(
                    f"llama.cpp takes only plain LoRA, and the adapter on {name} is none, or is "
                    "merged already. Use format='merged-gguf'."
                )
            else:
                for key in keys:
                    held.pop(key, None)

    def steps(self, batches: list[Batch] | None) -> Iterator[Step]:
        yield self._begin
        for _, make in self._tables.layers(batches, True, self._unmerged):
            yield partial(self._add, make)
        yield self._finish
        if self._loras:
            yield self._begin_adapter
            for key, layer in self._loras.items():
                is_stack = self._places[key][0].name.endswith("_exps.weight")
                yield partial(self._add_factors, key, *lora.factors(layer, is_stack))
            yield lambda _: self._file.finish()

    def _open(self, writer: Writer, name: str) -> None:
        self._file = GgufFile(writer.staging / name, self._architecture.name)
        writer.open_files.callback(self._file.close)

    def _begin(self, writer: Writer) -> None:
        base, tokenizer = self._base, self._tokenizer(writer.staging)
        stops = base.generation_config.eos_token_id
        stops = [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
        self._open(writer, MODEL)
        file, kind = self._file, self._tables.commonest()
        file.header.add_type(gguf.GGUFType.MODEL)
        file.header.add_name(Path(base.name_or_path).name)
        file.describe_types(kind[0] if kind else None, base.dtype)
        file.add_keys(self._settings.keys)
        vocabulary.write(file.header, tokenizer, self._settings.keys["vocab_size"], stops)
        for name, tensor in self._settings.tensors.items():
            file.add_dense(name, tensor)

        lines = [f"FROM ./{MODEL}", *([f"ADAPTER ./{ADAPTER}"] if self._loras else [])]
        for token in tokenizer.convert_ids_to_tokens(stops):
            lines.append(f"PARAMETER stop {json.dumps(token, ensure_ascii=False)}")
        (writer.staging / MODELFILE).write_text("\n".join(lines) + "\n", encoding="utf-8")
        writer.stale.append(ADAPTER)
        for note in self._settings.notes:
            warnings.warn(note, stacklevel=3)

    def _tokenizer(self, staging: Path) -> Any:
        for folder in filter(None, (str(staging), folder_of(self._base))):
            if base_files.has_tokenizer(folder):
                return base_files.read_tokenizer(folder, self._base.config)
        raise FileNotFoundError(
            "A GGUF file carries the tokenizer, and the base's files on this disk have none. "
            "Pass add_files=tokenizer.save_pretrained."
        )

    def _add(self, make: Callable[[], dict[str, Any]], _: Writer) -> None:
        for key, tensor in make().items():
            if not (places := self._places.get(key)):
                continue
            tensor = tensor.mT if places[0].inputs_first else tensor
            blocks = gguf_writer.blocks(tensor) if key in self._tables.held else None
            if blocks is None:
                tensor = merging.decoded_on_host(tensor)
                self._written_dense += [key] if key in self._tables.packed else []
            for place in places:
                if blocks is None:
                    self._file.add_dense(place.name, _arranged(tensor, place))
                    continue
                columns = None if place.columns is None else place.columns[::BLOCK] // BLOCK
                data = _taken(_taken(blocks, -3, place.rows), -2, columns)
                self._file.add_blocks(place.name, data, self._tables.held[key][0])

    def _finish(self, _: Writer) -> None:
        self._file.finish()
        self._tables.warn_of_dense(self._written_dense)

    def _begin_adapter(self, writer: Writer) -> None:
        self._open(writer, ADAPTER)
        self._file.header.add_type(gguf.GGUFType.ADAPTER)
        self._file.header.add_string(gguf.Keys.Adapter.TYPE, "lora")
        # Zero means no scaling. Each layer's own scale is in its second factor.
        self._file.header.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)

    def _add_factors(self, key: str, down: Tensor, up: Tensor, _: Writer) -> None:
        if not (down.isfinite().all() and up.isfinite().all()):
            raise ValueError(
                f"The adapter on {key} has NaN or infinite values. "
                "Training may have diverged: export an earlier checkpoint."
            )
        for place in self._places[key]:
            self._file.add_dense(f"{place.name}.lora_a", _taken(down, -1, place.columns))
            self._file.add_dense(f"{place.name}.lora_b", _taken(up, -2, place.rows))


def _specs(base: Any) -> list[Block]:
    """Only packed experts are described in full."""
    return specs_of(quantize_(tree.blank_copy(base)))


def _packs(place: Place) -> bool:
    """Whether the place can take packed blocks: its order of columns must not break them up."""
    if not (place.is_matrix and place.may_pack) or place.name.endswith("token_embd.weight"):
        return False
    if place.columns is None:
        return True
    runs = place.columns.split(BLOCK)
    return all(run[0] % BLOCK == 0 and bool((run.diff() == 1).all()) for run in runs)


def _taken(tensor: Tensor, dim: int, order: Tensor | None) -> Tensor:
    return tensor if order is None else tensor.index_select(dim, order.to(tensor.device))


def _arranged(tensor: Tensor, place: Place) -> Tensor:
    if place.is_matrix:
        tensor = _taken(_taken(tensor, -2, place.rows), -1, place.columns)
    else:
        tensor = _taken(tensor.to(torch.float32), -1, place.rows)
    return place.change(tensor) if place.change else tensor
