"""Exporting a model for tools that do not have shardq.

All ranks gather one layer, still packed; rank 0 decodes and writes it; then they go on to the
next. So no rank holds the model, and none waits longer than it takes to write one file.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from shardq import _world
from shardq._compat.transformers_internals import loading
from shardq._exports import CALIBRATED, EXACT_TABLES, FORMATS, Format
from shardq.hf import agreement, tree
from shardq.hf.exports import adapter, base_files, bitsandbytes, compressed, merging
from shardq.hf.exports.original import OWN_ENDS, Original, origin
from shardq.hf.exports.writer import Step, Writer
from shardq.hf.formats import files
from shardq.hf.load.matching import some
from shardq.parallel import shards
from shardq.quantize.batches import Batch, Calibration, read_batches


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
    - `"merged-original"`: the same on the original weights, read again from their files.
    - `"gguf"`: the packed base exactly, and the adapter as a LoRA file, for llama.cpp and Ollama.
    - `"compressed-tensors"`: the packed base exactly, without the adapter, for vLLM and others.
    - `"bitsandbytes"`: the NF4 base without the adapter, for transformers with bitsandbytes.
    - `"merged-gguf"`, `"merged-compressed-tensors"`, `"merged-bitsandbytes"`: those with the
      adapter merged in. They need `calibration`: batches like those that it was trained on.

    `add_files(folder)` may write more files, such as a tokenizer's. It runs on the writing rank,
    and they appear in `path` together with the rest, or not at all. GGUF takes its tokenizer
    from them, or else from the base's files.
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
            steps = _steps(model, format, batches, add_files, sharded)
            if not sharded or _world.rank() == 0:
                writer = Writer(folder, files.DIFFUSERS if _is_diffusers(base) else files.USUAL)
        with torch.no_grad():
            for step in steps:
                with shards.together(sharded):
                    if writer:
                        step(writer)
        with shards.together(sharded):
            if writer:
                writer.commit()
    finally:
        if writer:
            writer.close()


def _steps(
    model: Any,
    format: str,
    batches: list[Batch] | None,
    add_files: Callable[[Path], object] | None,
    sharded: bool,
) -> Iterator[Step]:
    """It refuses what it can at once. The collectives come as the steps are drawn."""
    base, own_files = tree.base_model(model), partial(Writer.add_files, write=add_files)
    if format == "adapter":
        return chain(_adapter(model, sharded), [own_files])
    if format.endswith("gguf"):
        from shardq.hf.exports.llama_cpp.steps import GgufExport

        return chain([own_files], GgufExport(base, format).steps(batches))
    if format.endswith("compressed-tensors"):
        weights = compressed.CompressedExport(base, format).steps(batches)
    elif format.endswith("bitsandbytes"):
        weights = bitsandbytes.steps(base, batches)
    else:
        weights = _merged(base, None if format == "merged" else Original(base, format))
    return chain(weights, [own_files, partial(base_files.copy_tokenizer, base)])


def check_export(model: nn.Module, folder: Path, format: str) -> None:
    """Raise what `export` would raise before it writes, so that a run can ask before it trains."""
    batches: Any = [] if format in CALIBRATED else None
    _check_arguments(format, batches)
    _check(model, folder, format)
    _steps(model, format, batches, None, sharded=False)  # No step is drawn.


def _check_arguments(format: str, calibration: Any) -> None:
    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {format!r}.")
    if format in CALIBRATED and calibration is None:
        raise ValueError(
            f"format={format!r} needs calibration, or 4 bits would round much of the "
            "adapter away. Pass calibration=batches, with some of the training data."
        )
    if format not in CALIBRATED and calibration is not None:
        raise ValueError(f"format={format!r} rounds nothing to 4 bits. Leave calibration out.")
    package = format.removeprefix("merged-")
    if package in EXACT_TABLES and find_spec(package.replace("-", "_")) is None:
        raise ImportError(f"format={format!r} needs a package: pip install {package}")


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
    if origin(base) and folder.resolve() == Path(origin(base)).resolve():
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
    resized = base_files.was_resized(base) or OWN_ENDS in vars(base)
    yield adapter.gather(peft_model, any(_world.gather(resized)) if sharded else resized, sharded)


def _merged(base: Any, source: Original | None) -> Iterator[Step]:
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
    for name, make in merging.gathered(base, merge=True, untie=untie, source=source):
        yield partial(add, name, make)
    yield flush
    if blank is None:
        yield lambda writer: base.save_config(writer.staging)
    else:
        yield partial(base_files.write_configs, base_files.config_of(base, untie), base)
