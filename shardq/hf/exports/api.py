"""Exporting a model for tools that do not have shardq.

All ranks gather one layer, still packed; rank 0 decodes and writes it; then they go on to the
next. So no rank holds the model, and none waits longer than it takes to write one file.
"""

from __future__ import annotations

import copy
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardq import _world
from shardq._compat.transformers_internals import kept_in_float32, loading, should_convert_module
from shardq.hf import agreement, tree
from shardq.hf.adapters import lora_weights
from shardq.hf.exports import adapter, merging
from shardq.hf.exports.writer import Writer
from shardq.hf.formats import bnb, files
from shardq.hf.load import classes
from shardq.hf.load.matching import some
from shardq.parallel import shards
from shardq.quantize.batches import Batch, Calibration, read_batches
from shardq.tensor.nf4 import NF4Tensor

# Marks a model whose embeddings or head came from an adapter's files, and so must go back there.
OWN_ENDS = "_shardq_own_ends"

Format = Literal["adapter", "merged", "bitsandbytes", "merged-bitsandbytes"]
# The work that is left for the writing rank once the collectives before it are done.
Step = Callable[[Writer], None]


def export(
    model: Any,
    path: str | os.PathLike[str],
    format: Format = "adapter",
    *,
    calibration: Calibration | None = None,
    add_files: Callable[[Path], object] | None = None,
) -> None:
    """Write `model` to the folder `path`. If it is sharded, every rank must call this.

    - `"adapter"`: the PEFT adapter alone.
    - `"merged"`: the decoded base plus the active adapter, as a dense model.
    - `"bitsandbytes"`: the NF4 base without the adapter, for transformers with bitsandbytes.
    - `"merged-bitsandbytes"`: the same with the adapter merged in. It needs `calibration`:
      batches like those that the adapter was trained on.

    `add_files(folder)` may write more files, such as a tokenizer's. It runs on the writing rank,
    and they appear in `path` together with the rest, or not at all.
    """
    sharded, base = shards.reshard(model), tree.base_model(model)
    if sharded:
        agreement.require("export", {"format": format, "calibration": agreement.given(calibration)})
    writer = None
    try:
        with shards.together(sharded):
            _check_arguments(format, calibration)
            folder = Path(path).expanduser()
            _check(model, folder, format)
            batches = None if calibration is None else read_batches(calibration, base)
            if not sharded or _world.rank() == 0:
                writer = Writer(folder, files.DIFFUSERS if _is_diffusers(base) else files.USUAL)
        with torch.no_grad():
            if format == "adapter":
                steps = _adapter(model, sharded)
            else:
                steps = _merged(base) if format == "merged" else _bitsandbytes(base, batches)
            for step in steps:
                with shards.together(sharded):
                    if writer:
                        step(writer)
        with shards.together(sharded):
            if writer:
                writer.add_files(add_files)
                writer.commit()
    finally:
        if writer:
            writer.close()


def _check_arguments(format: str, calibration: Any) -> None:
    if format not in get_args(Format):
        raise ValueError(f"format must be one of {', '.join(get_args(Format))}, not {format!r}.")
    if format == "merged-bitsandbytes" and calibration is None:
        raise ValueError(
            "format='merged-bitsandbytes' needs calibration, or 4 bits would round much of the "
            "adapter away. Pass calibration=batches, with some of the training data."
        )
    if format != "merged-bitsandbytes" and calibration is not None:
        raise ValueError(f"format={format!r} rounds nothing to 4 bits. Leave calibration out.")


def _is_diffusers(base: nn.Module) -> bool:
    return hasattr(base, "save_config") and not isinstance(base, PreTrainedModel)


def _check(model: nn.Module, folder: Path, format: str) -> None:
    base = tree.base_model(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("The model has weights on the meta device. Load it before exporting.")
    if format == "adapter":
        if not any(isinstance(module, PeftModel) for module in model.modules()):
            raise ValueError(
                f"{type(base).__name__} has no PEFT adapter to export. "
                "Pass the PeftModel, or use format='merged' or 'bitsandbytes'."
            )
        return
    if not (isinstance(base, PreTrainedModel) or (format == "merged" and _is_diffusers(base))):
        raise TypeError(
            f"format={format!r} needs a transformers model, not {type(base).__name__}. "
            "Use shardq.save_checkpoint."
        )
    if format.startswith("merged") and any(
        module.active_peft_config.is_prompt_learning
        for module in model.modules()
        if isinstance(module, PeftModel)
    ):
        raise ValueError("A learned prompt cannot be merged into weights. Use format='adapter'.")
    if isinstance(base, PreTrainedModel) and base is not model:
        _check_layers_are_stock(base, format)
    if format.endswith("bitsandbytes") and any(
        type(module).__name__ == "Llama4TextExperts" for module in base.modules()
    ):
        raise ValueError(
            "Under bitsandbytes, transformers gives Llama 4's experts another layout, which cannot "
            "hold these weights exactly. Use format='merged'."
        )
    if _origin(base) and folder.resolve() == Path(_origin(base)).resolve():
        raise FileExistsError(f"{folder} holds the model that was loaded. Choose another folder.")
    if (folder / "adapter_config.json").exists():
        raise FileExistsError(
            f"{folder} holds an adapter, which transformers would apply on top of this export. "
            "Choose another folder."
        )


def _check_layers_are_stock(base: Any, format: str) -> None:
    """Some methods, such as adaption prompts, rebuild a layer instead of adding to its weight."""
    state = tree.base_state(base)
    if lost := [name for name in tree.base_state(tree.blank_copy(base)) if name not in state]:
        raise ValueError(
            f"The adapter has replaced the layers that held {some(lost)}, so format={format!r} "
            "cannot give a whole model. Use format='adapter'."
        )


def _adapter(model: nn.Module, sharded: bool) -> Iterator[Step]:
    peft_model = next(module for module in model.modules() if isinstance(module, PeftModel))
    base = tree.base_model(peft_model)
    # The adapter may have been trained against rows that the original model lacks.
    resized = _was_resized(base) or OWN_ENDS in vars(base)
    yield adapter.gather(peft_model, any(_world.gather(resized)) if sharded else resized, sharded)


def _origin(base: Any) -> str:
    """Where the model was loaded from. Its name leaves out the revision and the subfolder."""
    folder = getattr(getattr(base, "hf_quantizer", None), "folder", None)
    return folder or vars(base).get(files.ORIGIN) or getattr(base, "name_or_path", "")


def _was_resized(base: Any) -> bool:
    """Whether the vocabulary differs from that of the model that was loaded."""
    if not isinstance(base, PreTrainedModel) or not base.name_or_path:
        return False
    try:
        original = classes.read_config(_origin(base), local_files_only=True)
    except (OSError, ValueError):
        return False
    sizes = {getattr(c.get_text_config(), "vocab_size", None) for c in (original, base.config)}
    return len(sizes) > 1


def _merged(base: Any) -> Iterator[Step]:
    blank = None if _is_diffusers(base) else tree.blank_copy(base)
    block: dict[str, torch.Tensor] = {}

    def flush(writer: Writer) -> None:
        # Back to the keys of the original checkpoint, which may join tensors within a block.
        writer.add(block if blank is None else loading.revert_weight_conversion(blank, dict(block)))
        block.clear()

    def add(name: str, make: Callable[[], dict[str, torch.Tensor]], writer: Writer) -> None:
        if block and tree.block_of(name) != tree.block_of(next(reversed(block))):
            flush(writer)
        block.update({key: merging.decoded_on_host(tensor) for key, tensor in make().items()})

    untie = merging.ends_differ(base)
    for name, make in merging.gathered(base, merge=True, untie=untie):
        yield partial(add, name, make)
    yield flush
    if blank is None:
        yield lambda writer: base.save_config(writer.staging)
    else:
        yield partial(_write_configs, _export_config(base, untie), base)


def _bitsandbytes(base: Any, batches: list[Batch] | None) -> Iterator[Step]:
    """With `batches`, the adapter is merged in."""
    layers, merge = dict(tree.base_layers(base)), batches is not None
    packed = _held_by_bitsandbytes(base, layers, merge)
    weights = {tree.join(name, "weight"): name for name in packed}
    replaced = None
    if batches is not None:
        adapted = {name for name, layer in tree.layers(base) if tree.is_adapted(layer)}
        changed = [key for key, name in weights.items() if name in adapted]
        replaced = merging.repack(base, changed, batches)

    def add(make: Callable[[], dict[str, Any]], writer: Writer) -> None:
        for key, tensor in make().items():
            if key in weights:
                writer.add(bnb.write_weight(key, tensor))
            else:
                writer.add({key: merging.decoded_on_host(tensor)})

    untie = merge and merging.ends_differ(base)
    for _, make in merging.gathered(base, merge, untie, replaced):
        yield partial(add, make)
    dense = {name: layer for name, layer in layers.items() if name not in packed}
    if decoded := [name for name, layer in dense.items() if _packed_tensors(layer)]:
        warnings.warn(
            f"{len(decoded)} NF4 modules, such as {decoded[0]}, are written dense. bitsandbytes "
            "holds exactly only nn.Linear weights whose rows are whole blocks of 64 or more, and "
            "vLLM takes the layers that it joins only if all or none are packed.",
            stacklevel=3,
        )
    skipped = [
        n for n, m in dense.items() if tree.plain_class(m) is nn.Linear or isinstance(m, Conv1D)
    ]
    config = _export_config(base, untie)
    config.quantization_config = bnb.write_config(config.dtype, skipped, packed)
    yield partial(_write_configs, config, base)


def _packed_tensors(layer: nn.Module) -> dict[str, NF4Tensor]:
    own = {key: shards.local(tensor) for key, tensor in tree.own_state(layer).items()}
    return {key: shard for key, shard in own.items() if isinstance(shard, NF4Tensor)}


def _held_by_bitsandbytes(base: Any, layers: dict[str, nn.Module], merge: bool) -> list[str]:
    """The layers that are written packed. One whose weight is tied to an earlier one is not."""
    kept_dense, seen = kept_in_float32(base), set[int]()
    copied = {name for name, _ in lora_weights.trained_copies(base)} if merge else set()
    able = {}
    for name, layer in layers.items():
        state, weight = tree.own_state(layer), _packed_tensors(layer).get("weight")
        if tree.plain_class(layer) is nn.Linear:
            able[name] = (
                weight is not None
                and id(state["weight"]) not in seen
                and bnb.can_write(weight)
                and should_convert_module(name, kept_dense)
                and not any(f"{name}.".startswith(f"{copy}.") for copy in copied)
            )
        seen.update(map(id, state.values()))
    left_out = {bnb.joined_name(name) for name in able if not able[name]}
    return [name for name in able if bnb.joined_name(name) not in left_out]


def _export_config(model: Any, untie: bool) -> Any:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.architectures = [tree.plain_class(model).__name__]
    config.dtype = next(t.dtype for t in tree.base_state(model).values() if t.is_floating_point())
    for part in (config, config.get_text_config()) if untie else ():
        part.tie_word_embeddings = False
    return config


def _write_configs(config: Any, model: Any, writer: Writer) -> None:
    config.save_pretrained(writer.staging)
    if model.can_generate():
        # save_pretrained would refuse the inconsistent settings that many models ship with.
        model.generation_config.to_json_file(writer.staging / "generation_config.json")
    for name in files.PROCESSOR_CONFIGS if _origin(model) else ():
        if (file := Path(_origin(model), name)).is_file():
            shutil.copyfile(file, writer.staging / name)
