"""A PEFT adapter on disk, as rows that each rank can read for itself."""

from __future__ import annotations

import copy
import os
import re
from collections import defaultdict
from functools import lru_cache, partial
from typing import Any

import torch
from peft import LoraConfig, PeftConfig
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME

from shardq._compat import peft_internals
from shardq._compat.torch_internals import plain_name
from shardq.hf import tree
from shardq.hf.formats import files
from shardq.hf.formats.matrices import Computed, Dense, Matrix
from shardq.hf.load.catalog import Entry
from shardq.hf.load.matching import Match, some
from shardq.parallel import shards
from shardq.tensor.nf4 import NF4Tensor

_ROOT = "base_model.model."
# Other ways to start an adapter also change the base weights, which its files do not hold.
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
# What may follow the name of the embeddings in the key of their whole table.
_TABLE = r"(\.(base_layer|original_module|token_adapter\.base_layer))?\.weight"
_ORIGINAL_ROWS = ".trainable_tokens_original"


class StoredAdapter:
    """The adapter in `folder`. Its `config`, unless another is given, is ready for training."""

    def __init__(self, folder: str, config: LoraConfig | None = None) -> None:
        self.folder = folder
        for name in (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME):
            if not os.path.isfile(os.path.join(folder, name)):
                raise FileNotFoundError(
                    f"{folder} has no {name}. Pass a folder that shardq.export or PEFT's "
                    "save_pretrained wrote, with safetensors weights."
                )
        own = _read_config(folder)
        self.config = own if config is None else copy.deepcopy(config)
        stored = files._header(os.path.join(folder, SAFETENSORS_WEIGHTS_NAME))
        # Release 0.1.0 also stored PEFT's copy of the base's rows, which loading makes anew.
        self._matrices: dict[str, Matrix] = {
            key: Dense(value) for key, value in stored.items() if _ORIGINAL_ROWS not in key
        }

    def fit_(self, model: Any) -> None:
        """Rename an adapter that was trained on the text model alone for the whole of `model`."""
        names = tree.end_names(model)
        inner = names[0].rpartition(".")[0] if len(names) == 2 else ""
        if "language_model" not in inner or not any(
            key.startswith(f"{_ROOT}model.layers.") for key in self._matrices
        ):
            return

        def rename(name: str) -> str:
            return re.sub(r"^lm_head\b", names[1], re.sub(r"^model\.", f"{inner}.", name))

        self._matrices = {
            _ROOT + rename(key.removeprefix(_ROOT)): matrix
            for key, matrix in self._matrices.items()
        }
        config = self.config
        adapted = {re.split(r"\.lora_", key)[0] for key in self._matrices if ".lora_" in key}
        layers = {name.removeprefix(_ROOT) for name in adapted} & dict(model.named_modules()).keys()
        config.target_modules = {n for n in layers if hasattr(model.get_submodule(n), "weight")}
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        for field in ("modules_to_save", "target_parameters"):
            setattr(config, field, [*map(rename, getattr(config, field) or ())] or None)
        for field in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
            if isinstance(values := getattr(config, field), dict):
                setattr(config, field, {rename(name): value for name, value in values.items()})

    def vocab_size(self, model: Any) -> int | None:
        """The size of the vocabulary that the adapter was trained with, if `model` has another."""
        ends = "|".join(map(re.escape, tree.end_names(model)))
        table = re.compile(f"{re.escape(_ROOT)}({ends}){_TABLE}")
        sizes = [m.shape[0] for key, m in self._matrices.items() if table.fullmatch(key)]
        own = getattr(model.config.get_text_config(), "vocab_size", 0)
        size = max(sizes) if sizes else max([own, *(i + 1 for i in token_ids(self.config))])
        return None if size == own else size

    def replaces_ends(self, model: Any) -> bool:
        """Whether it holds tables that take the place of the base's embeddings or head."""
        return any(name.endswith("weight") for name in self.place(model)[0])

    def place(self, model: Any) -> tuple[dict[str, Entry], list[Match]]:
        """What replaces tensors of the base's checkpoint, and what fills the adapter's own."""
        base, places = tree.base_model(model), _places(model)
        names = defaultdict(list)
        for name, tensor in tree.base_state(base).items():
            names[id(tensor)].append(name)
        # Of the base, PEFT saves the biases that it trains, and the ends if they were resized.
        sized = {id(p) for end in tree.ends(base) for p in end.parameters()}
        places = {
            key: tensor
            for key, tensor in places.items()
            if id(tensor) not in names or id(tensor) in sized or tensor.requires_grad
        }
        matrices = self._matrices
        if not matrices.keys() <= places.keys():
            matrices = _converted(model, matrices, places)
        if strays := [key for key in matrices if key not in places]:
            raise ValueError(
                f"The model has no place for {some(strays)} of the adapter {self.folder}. "
                "Load the base model, and the class, that it was trained on."
            )
        found = {id(places[key]): (key, matrix) for key, matrix in matrices.items()}
        needed = {
            id(tensor): key
            for key, tensor in places.items()
            if (tensor.requires_grad or id(tensor) not in names) and _ORIGINAL_ROWS not in key
        }
        if missing := [key for identity, key in needed.items() if identity not in found]:
            raise ValueError(
                f"The adapter {self.folder} has no tensor for {some(missing)}. Check that it is "
                "whole, and that it was trained on this base model and class."
            )
        replaced, matches = {}, []
        for key, matrix in found.values():
            tensor, entry = places[key], Entry(matrix.shape, [matrix])
            if id(tensor) in names:
                replaced.update(dict.fromkeys(names[id(tensor)], entry))
            elif matrix.shape != tuple(tensor.shape):
                raise ValueError(
                    f"{key} has shape {matrix.shape} in the adapter {self.folder}, but "
                    f"{tuple(tensor.shape)} in the model. Load the base model that it was trained "
                    "on, with the same vocab_size and num_labels."
                )
            else:
                matches.append((key, entry, tensor))
        return replaced, matches

    def check_finite(self, model: Any) -> None:
        """Look through this rank's part of what the adapter has filled in `model`."""
        replaced, matches = self.place(model)
        state = tree.base_state(tree.base_model(model))
        filled = {name: state[name] for name in replaced} | {k: t for k, _, t in matches}
        parts = {name: shards.local(tensor) for name, tensor in filled.items()}
        dense = {name: part for name, part in parts.items() if not isinstance(part, NF4Tensor)}
        if bad := [name for name, part in dense.items() if not part.isfinite().all()]:
            raise ValueError(
                f"The adapter {self.folder} has NaN or infinite values in {some(bad)}. The run "
                "that wrote it may have diverged: load an earlier checkpoint of it."
            )


def token_ids(config: Any) -> list[int]:
    """Every id in `trainable_token_indices`."""
    indices = config.trainable_token_indices or []
    return [i for ids in indices.values() for i in ids] if isinstance(indices, dict) else indices


def _read_config(folder: str) -> LoraConfig:
    try:
        config = PeftConfig.from_pretrained(folder)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{os.path.join(folder, CONFIG_NAME)} is damaged ({error!r}).") from error
    if type(config) is not LoraConfig:
        raise ValueError(
            f"{folder} holds a {type(config).__name__}, but only LoRA can be loaded in shards. "
            "Load the model without it, then call PeftModel.from_pretrained."
        )
    if config.init_lora_weights not in _LEAVE_THE_BASE:
        raise ValueError(
            f"{folder} was trained on a base that {config.init_lora_weights!r} had changed. Save "
            "it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion."
        )
    config.inference_mode, config.init_lora_weights = False, True
    config.base_model_name_or_path = config.revision = config.eva_config = None
    return config


def _places(model: Any) -> dict[str, torch.Tensor]:
    """The model's tensors under every key that PEFT may give them in a file."""
    places, adapter = {}, re.escape(model.active_adapter)
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in tree.own_state(module).items():
            key = plain_name(tree.join(prefix, name))
            plain = re.sub(rf"\.{adapter}(?=\.|$)", "", key)
            usual = plain.replace(".modules_to_save.", ".").replace("_vector.weight", "_vector")
            places.update(dict.fromkeys((key, plain, usual), tensor))
    return places


def _converted(
    model: Any, matrices: dict[str, Matrix], places: dict[str, torch.Tensor]
) -> dict[str, Matrix]:
    """Have PEFT convert what transformers 4 saved. Fused experts are made a block at a time."""
    blocks: dict[str, dict[str, Matrix]] = defaultdict(dict)
    for key, matrix in matrices.items():
        if key not in places:
            blocks[tree.block_of(key)][key] = matrix

    @lru_cache(maxsize=1)
    def read(block: str) -> dict[str, torch.Tensor]:
        tensors = {key: matrix.read() for key, matrix in blocks[block].items()}
        return peft_internals.under_current_keys(model, tensors)

    converted = {key: matrix for key, matrix in matrices.items() if key in places}
    for block, stored in blocks.items():
        blanks = {key: torch.empty(m.shape, device="meta") for key, m in stored.items()}
        renamed = {id(blank): stored[key] for key, blank in blanks.items()}
        for key, blank in peft_internals.under_current_keys(model, dict(blanks)).items():
            compute = partial(lambda block, key: read(block)[key], block, key)
            converted[key] = renamed.get(id(blank)) or Computed(tuple(blank.shape), compute, False)
    return converted
