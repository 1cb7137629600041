"""Exporting a model for tools that do not have shardq.

All ranks gather one layer, still packed; rank 0 decodes and writes it; then they go on to the
next. So no rank holds the model, and none waits longer than it takes to write one file.
"""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from peft import PeftModel
from torch import nn
from transformers import AutoConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from shardq import _world
from shardq._compat import torch_internals
from shardq._compat.transformers_internals import kept_in_float32, loading, should_convert_module
from shardq.hf import bnb, tree
from shardq.hf.writer import Writer
from shardq.parallel import shards
from shardq.tensor.nf4 import NF4Tensor

# Merging holds a few fp32 copies of a weight; larger weights than this are merged on the CPU.
_DEVICE_MERGE_ELEMENTS = 1 << 27

# Marks a model whose embeddings or head came from an adapter's files, and so must go back there.
OWN_ENDS = "_shardq_own_ends"

# The work that is left for the writing rank once the collectives before it are done.
Step = Callable[[Writer], None]


def export(
    model: Any,
    path: str | os.PathLike[str],
    format: Literal["adapter", "merged", "bitsandbytes"] = "adapter",
    *,
    add_files: Callable[[Path], object] | None = None,
) -> None:
    """Write `model` to the folder `path`. If it is sharded, every rank must call this.

    - `"adapter"`: the PEFT adapter alone.
    - `"merged"`: the decoded base plus the active adapter, as a dense transformers model.
    - `"bitsandbytes"`: the NF4 base without the adapter, for transformers with bitsandbytes.

    `add_files(folder)` may write more files, such as a tokenizer's. It runs on the writing rank,
    and they appear in `path` together with the rest, or not at all.
    """
    formats = {"adapter": _adapter, "merged": _merged, "bitsandbytes": _bitsandbytes}
    sharded = shards.reshard(model)
    writer = None
    try:
        with shards.together(sharded):
            if format not in formats:
                raise ValueError(f"format must be one of {', '.join(formats)}, not {format!r}.")
            folder = Path(path).expanduser()
            _check(model, folder, format)
            if not sharded or _world.rank() == 0:
                writer = Writer(folder)
        with torch.no_grad():
            for step in formats[format](model):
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
    if not isinstance(base, PreTrainedModel):
        raise TypeError(
            f"format={format!r} needs a transformers model, not {type(base).__name__}. "
            "Use shardq.save_checkpoint."
        )
    if format == "merged" and any(
        module.active_peft_config.is_prompt_learning
        for module in model.modules()
        if isinstance(module, PeftModel)
    ):
        raise ValueError("A learned prompt cannot be merged into weights. Use format='adapter'.")
    if format == "bitsandbytes" and any(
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


def _adapter(model: nn.Module) -> Iterator[Step]:
    peft_model = next(module for module in model.modules() if isinstance(module, PeftModel))
    in_base = {id(tensor) for tensor in tree.base_state(tree.base_model(model)).values()}
    base, state = tree.base_model(model), {}
    resized = _was_resized(base) or OWN_ENDS in vars(base)
    if shards.reshard(model):
        resized = any(_world.gather(resized))
    if resized:  # The adapter was trained against rows that the original model lacks.
        in_base -= {id(p) for end in tree.ends(base) for p in end.parameters()}
    named = (*peft_model.named_parameters(remove_duplicate=False), *peft_model.named_buffers())
    for name, tensor in named:
        # PEFT picks from these; of the base it may want the biases.
        if id(tensor) not in in_base or name.endswith("bias"):
            state[torch_internals.plain_name(name)] = _dense(shards.whole(tensor))

    def write(writer: Writer) -> None:
        # PEFT looks keys up by module name, so it gets the modules without their wrappers.
        plain = _clone(peft_model, torch.detach)
        with writer.writing():
            plain.save_pretrained(
                str(writer.staging), state_dict=state, save_embedding_layers=resized
            )

    yield write


def _origin(base: Any) -> str:
    """Where the model was loaded from. Its name leaves out the revision and the subfolder."""
    return getattr(getattr(base, "hf_quantizer", None), "folder", None) or base.name_or_path


def _was_resized(base: Any) -> bool:
    """Whether the vocabulary differs from that of the model that was loaded."""
    if not isinstance(base, PreTrainedModel) or not base.name_or_path:
        return False
    try:
        original = AutoConfig.from_pretrained(_origin(base), local_files_only=True)
    except (OSError, ValueError):
        return False
    sizes = {getattr(c.get_text_config(), "vocab_size", None) for c in (original, base.config)}
    return len(sizes) > 1


def _merged(model: nn.Module) -> Iterator[Step]:
    base = tree.base_model(model)
    blank = tree.blank_copy(base)
    config = _export_config(base)
    block: dict[str, torch.Tensor] = {}

    def flush(writer: Writer) -> None:
        # Back to the keys of the original checkpoint, which may join tensors within a block.
        writer.add(loading.revert_weight_conversion(blank, dict(block)))
        block.clear()

    def add(name: str, make: Callable[[], dict[str, torch.Tensor]], writer: Writer) -> None:
        if block and tree.block_of(name) != tree.block_of(next(reversed(block))):
            flush(writer)
        block.update(make())

    untie = _ends_differ(base)
    if untie:
        for part in (config, config.get_text_config()):
            part.tie_word_embeddings = False
    seen: set[int] = set()
    for name, layer in tree.layers(base):
        if tree.is_adapted(layer):
            # Tied layers with a tied adapter merge to the same values, which are written once.
            tensors = {key: id(t) for key, t in tree.base_state(layer, name).items()}
            keys = {key for key, tensor in tensors.items() if untie or tensor not in seen}
            seen.update(tensors.values())
            if keys:
                yield partial(add, name, partial(_merge, name, _clone(layer, shards.whole), keys))
        elif state := _unseen(layer, set() if untie else seen):
            yield partial(add, name, partial(_decode, name, state))
    yield flush
    yield partial(_write_configs, config, base)


def _ends_differ(base: Any) -> bool:
    """Whether the adapter changes the embeddings or the head in a way that the other lacks."""
    if not any(map(tree.is_adapted, ends := tree.ends(base))):
        return False
    frozen = {id(tensor) for tensor in tree.base_state(base).values()}
    return len({frozenset(map(id, end.parameters())) - frozen for end in ends}) > 1


def _unseen(layer: nn.Module, seen: set[int]) -> dict[str, torch.Tensor]:
    """The layer's own tensors, gathered, without those tied to an earlier one."""
    state = {key: t for key, t in tree.own_state(layer).items() if id(t) not in seen}
    seen.update(map(id, state.values()))
    return {key: shards.whole(tensor) for key, tensor in state.items()}


def _clone(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """An unsharded copy of `module` with converted tensors. FSDP2 forbids `deepcopy`."""
    clone = object.__new__(tree.plain_class(module))
    for key, value in vars(module).items():
        vars(clone)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
    vars(clone).pop("__deepcopy__", None)  # That would gather from the sharded module.
    for name, parameter in module.named_parameters(recurse=False):
        clone.register_parameter(name, nn.Parameter(convert(parameter), requires_grad=False))
    for name, child in module.named_children():
        clone.add_module(name, _clone(torch_internals.unwrap(child), convert))
    return clone


def _merge(name: str, layer: nn.Module, keys: set[str]) -> dict[str, torch.Tensor]:
    """Have PEFT merge an fp32 copy of the layer, then round once."""
    dtypes = {key: tensor.dtype for key, tensor in tree.base_state(layer, name).items()}
    on_cpu = max(parameter.numel() for parameter in layer.parameters()) > _DEVICE_MERGE_ELEMENTS

    def to_fp32(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().cpu() if on_cpu else tensor.detach()
        if isinstance(tensor, NF4Tensor):
            return tensor.dequantize(torch.float32)
        return tensor.to(torch.float32, copy=True)

    dense = _clone(layer, to_fp32)
    if hasattr(type(dense), "unload_and_optionally_merge_module"):
        dense = dense.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=None
        )
    else:
        dense.merge()
    state = tree.base_state(dense, name)
    merged = {key: t.detach().to(dtypes[key]) for key, t in state.items() if key in keys}
    for key, tensor in merged.items():
        if not tensor.isfinite().all():
            raise ValueError(
                f"{key} has NaN or infinite values once merged. "
                "Training may have diverged: export an earlier checkpoint."
            )
    return {key: tensor.cpu() for key, tensor in merged.items()}


def _decode(name: str, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {tree.join(name, key): _dense(tensor) for key, tensor in state.items()}


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, NF4Tensor):
        return tensor.cpu()
    dense = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    step = max(1, _DEVICE_MERGE_ELEMENTS * len(dense) // dense.numel())
    for rows, packed in zip(dense.split(step), tensor.split(step), strict=True):
        rows.copy_(packed.dequantize())
    return dense


def _bitsandbytes(model: nn.Module) -> Iterator[Step]:
    base = tree.base_model(model)
    kept_dense = kept_in_float32(base)
    packed, skipped, decoded = [], [], []
    seen: set[int] = set()

    def add(name: str, state: dict[str, Any], pack: bool, writer: Writer) -> None:
        if pack:
            writer.add(bnb.write_weight(tree.join(name, "weight"), state.pop("weight")))
        writer.add(_decode(name, state))

    for name, layer in tree.base_layers(base):
        state = _unseen(layer, seen)
        weight = state.get("weight")
        is_linear = tree.plain_class(layer) is nn.Linear
        pack = (
            is_linear
            and isinstance(weight, NF4Tensor)
            and bnb.can_write(weight)
            and should_convert_module(name, kept_dense)
        )
        if pack:
            packed.append(name)
        elif is_linear or isinstance(layer, Conv1D):
            skipped.append(name)
        if not pack and any(isinstance(tensor, NF4Tensor) for tensor in state.values()):
            decoded.append(name)
        if state:
            yield partial(add, name, state, pack)
    if decoded:
        warnings.warn(
            f"{len(decoded)} NF4 modules, such as {decoded[0]}, are written dense. bitsandbytes "
            "holds exactly only nn.Linear weights whose rows are whole blocks of 64 or more.",
            stacklevel=3,
        )
    # transformers takes each entry as a prefix or a suffix, so some have to be anchored.
    skipped = [
        name if all(should_convert_module(other, [name]) for other in packed) else f"{name}$"
        for name in skipped
    ]
    config = _export_config(base)
    config.quantization_config = bnb.write_config(config.dtype, skipped)
    yield partial(_write_configs, config, base)


def _export_config(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.architectures = [tree.plain_class(model).__name__]
    config.dtype = next(t.dtype for t in tree.base_state(model).values() if t.is_floating_point())
    return config


def _write_configs(config: Any, model: Any, writer: Writer) -> None:
    config.save_pretrained(writer.staging)
    if model.can_generate():
        # save_pretrained would refuse the inconsistent settings that many models ship with.
        model.generation_config.to_json_file(writer.staging / "generation_config.json")
