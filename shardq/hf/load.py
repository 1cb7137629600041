"""Loading a checkpoint so that each rank reads and quantizes only its own rows."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from shardq import _world
from shardq._compat import torch_internals, transformers_internals
from shardq.hf import adapters, hub, stream, tree
from shardq.hf.build import Filter, build, default_mesh, dense_model
from shardq.hf.catalog import Catalog, Entry, saved_format
from shardq.hf.files import stored_tensors
from shardq.hf.quantizer import NF4Config, options_of
from shardq.kernels import ops
from shardq.parallel import devices, fsdp, shards
from shardq.quantize import convert
from shardq.tensor.nf4 import NF4Tensor


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    peft_config: Any = None,
    replicate_adapter: bool = False,
    mesh: DeviceMesh | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    filter_fn: Filter | None = None,
    prepare_block: Callable[[Any], Any] | None = None,
    fsdp_options: dict[str, Any] | None = None,
    attn_implementation: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    subfolder: str = "",
    local_files_only: bool = False,
    **options: Any,
) -> Any:
    """Load a causal language model in NF4, in eval mode; sharded if there is a process group.

    Args:
        source: A folder or a hub id, with safetensors weights.
        peft_config: A `LoraConfig`. The result is then a `PeftModel`.
        replicate_adapter: Keep the adapter in float32 and whole on every rank, outside FSDP2,
            which makes small steps faster. One rank then runs without FSDP2.
        mesh: What to shard over; by default all ranks. Two dimensions give HSDP.
        dtype: The dtype of the computation and the dense weights; by default the checkpoint's.
        device: Where the model runs; by default this rank's GPU, if there is one.
        seed: Decides the adapter's starting values, which are the same on every mesh.
        filter_fn: Chooses the modules to quantize, as in `quantize_`.
        prepare_block: Called on each transformer block before it is sharded, to compile it or
            checkpoint its activations. A module that it returns replaces the block.
        fsdp_options: Keywords for `fully_shard`.
        attn_implementation: As in transformers, like `revision`, `token`, `cache_dir`,
            `subfolder` and `local_files_only`.
        **options: Keywords for `to_nf4`. A quantized checkpoint supplies their defaults.
    """
    elsewhere = mesh is not None and device and torch.device(device).type != mesh.device_type
    # Before any collective, which NCCL runs on the current GPU.
    place = devices.select(mesh.device_type if mesh and (elsewhere or not device) else device)
    if mesh is None and dist.is_initialized():
        mesh = default_mesh(place)
    where = hub.HubOptions(revision, token, cache_dir, subfolder, local_files_only)
    folder = hub.fetch(source, where, collective=True)
    with _world.together():
        if elsewhere:
            raise ValueError(f"device is {device}, but mesh is on {place.type}. Pass only one.")
        stored_tensors(folder)  # Missing or damaged weights are the first thing to report.
        config = AutoConfig.from_pretrained(folder)
        config.name_or_path = hub.model_name(source)
        packed_as = saved_format(config)
        dtype = dtype or config.dtype or _stored_dtype(folder)
        if getattr(config, "quantization_config", None):
            stored_filter, stored_options = _as_stored(
                folder, dense_model(config, dtype), packed_as
            )
            filter_fn, options = filter_fn or stored_filter, {**stored_options, **options}
        ops.warm_up(place)
    with _world.together():
        model = build(
            config,
            peft_config=peft_config,
            replicate_adapter=replicate_adapter,
            mesh=mesh,
            dtype=dtype,
            filter_fn=filter_fn,
            prepare_block=prepare_block,
            fsdp_options=fsdp_options,
            attn_implementation=attn_implementation,
            **options,
        )
        base = tree.base_model(model)
        base.hf_quantizer.folder = folder
        for adapter in getattr(base, "peft_config", {}).values():
            adapter.revision = adapter.revision or revision
        with suppress(OSError):  # The file is optional.
            base.generation_config = GenerationConfig.from_pretrained(folder)
    home = "cpu" if fsdp.offloads(fsdp_options or {}) else place
    return load_weights_(model, folder, device=home, seed=seed).eval()


def _stored_dtype(source: str) -> torch.dtype:
    dtypes = (tensor.dtype for tensor in stored_tensors(source).values())
    return next((dtype for dtype in dtypes if dtype.is_floating_point), torch.float32)


def _as_stored(
    source: str, model: nn.Module, packed_as: NF4Config | None
) -> tuple[Filter, dict[str, Any]]:
    """The choice of modules, and the options, that keep a quantized checkpoint's values."""
    catalog = Catalog(source, model, packed_as)
    packed = {name for name, entry in catalog.entries.items() if entry.parts[0].quantized}
    options = options_of(packed_as) if packed_as else {}
    if catalog.bnb_block_size:
        options = {"block_size": catalog.bnb_block_size, "double_quant": False}
    if not packed_as:
        # bitsandbytes leaves fused experts dense only because it cannot quantize them.
        packed |= {n for m, key, n in convert.targets(model) if getattr(m, key).dim() == 3}
    modules = {name.rpartition(".")[0] for name in packed}
    return (lambda _, name: name in modules), options


def load_weights_(
    model: Any,
    source: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    seed: int = 0,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    subfolder: str = "",
    local_files_only: bool = False,
) -> Any:
    """Fill `model` from the safetensors checkpoint in a folder or on the hub, and return it.

    The model may be quantized, adapted with LoRA and sharded, in that order; if it is sharded,
    every rank must call this. Parameters on the meta device are created on `device`: by default
    the mesh's, or this rank's GPU if any. Pass `"cpu"` under `CPUOffloadPolicy`. An adapter that
    has no values yet gets its starting ones from `seed`. The other keywords are transformers'.
    """
    sharded = shards.reshard(model)
    base = tree.base_model(model)
    emptied = _was_emptied(base, sharded)
    in_base = {id(p) for _, m in tree.base_layers(base) for p in m.parameters(recurse=False)}
    in_adapter = {name: p for name, p in model.named_parameters() if id(p) not in in_base}
    new_adapter = bool(in_adapter) and (emptied or any(p.is_meta for p in in_adapter.values()))
    meshes = (p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
    compute = torch.device(next(meshes).device_type) if sharded else None

    where = hub.HubOptions(revision, token, cache_dir, subfolder, local_files_only)
    source = hub.fetch(source, where, collective=sharded)

    with shards.together(sharded), torch.no_grad():
        if new_adapter:
            for config in getattr(base, "peft_config", {}).values():
                adapters.check_config(config)
        blank = tree.blank_copy(base) if isinstance(base, PreTrainedModel) else base
        if blank is base:
            _refuse_blank_buffers(base)
        catalog = Catalog(source, blank, _source_format(source))
        # Checked first, so that a wrong checkpoint leaves the model as it was.
        _report(catalog, _match(catalog, base, new_adapter, source))
        home = torch.device(device or compute or devices.select())
        _allocate(model, home, compute or home)
        if blank is not base:
            _compute_buffers(base, blank)
        matches = _match(catalog, base, new_adapter, source)
        stream.transfer([piece for match in matches for piece in stream.pieces(*match)], compute)

    if new_adapter:
        with torch.no_grad():
            done = adapters.initialise(base, seed) | {id(tensor) for _, _, tensor in matches}
        if left := [name for name, p in model.named_parameters() if id(p) not in done]:
            raise ValueError(
                f"No starting values are known for {_some(left)}. "
                "Load the model first, then add this adapter."
            )
    return model


def _source_format(source: str) -> NF4Config | None:
    if not os.path.exists(os.path.join(source, "config.json")):
        return None
    fields, _ = PreTrainedConfig.get_config_dict(source)
    return saved_format(PreTrainedConfig(quantization_config=fields.get("quantization_config")))


def _was_emptied(model: nn.Module, sharded: bool) -> bool:
    """Whether `to_empty` made the weights, and so left garbage in the adapter."""
    parts = [shards.local(p) for p in model.parameters() if not p.is_meta]
    packed = [part.packed for part in parts if isinstance(part, NF4Tensor)]
    emptied = bool(packed) and not any(rows.any() for rows in packed)
    return all(_world.gather(emptied)) if sharded else emptied


def _match(
    catalog: Catalog, model: nn.Module, with_copies: bool, source: str
) -> list[tuple[str, Entry, torch.Tensor]]:
    """Each distinct tensor of the model, with the entry that fills it."""
    state = list(tree.base_state(model).items())
    for prefix, module in adapters.trained_copies(model) if with_copies else ():
        state += tree.base_state(module, prefix).items()
    tied = defaultdict(list)
    for name, tensor in state:
        tied[id(tensor)].append(name)
    # A trained copy of a tied head is filled from the embedding, like the head itself.
    aliases: dict[str, list[str]] = {}
    for names in tied.values():
        aliases.update({name: names for name in names if name not in aliases})

    matches, missing = [], []
    for tensor in {id(tensor): tensor for _, tensor in state}.values():
        name = tied[id(tensor)][0]
        stored = [alias for alias in aliases[name] if alias in catalog.entries]
        if not stored:
            missing.append(name)
            continue
        entry, *others = (catalog.entries[alias] for alias in stored)
        if entry.shape != tuple(tensor.shape):
            raise ValueError(
                f"{name} has shape {entry.shape} in {source}, but {tuple(tensor.shape)} in the "
                "model. Build the model from the config saved with these weights."
            )
        if any(not _same_start(entry, other) for other in others):
            raise ValueError(
                f"The model ties {' and '.join(stored)}, but they differ in {source}. "
                "Set tie_word_embeddings to false in its config."
            )
        shards.first_index(tensor)
        matches.append((name, entry, tensor))
    if missing:
        raise ValueError(
            f"{source} has no tensor for {_some(missing)}. "
            "Check that the download is whole and that the model has the same architecture."
        )
    return matches


def _same_start(a: Entry, b: Entry) -> bool:
    return torch.equal(a.parts[0].read(limit=256).float(), b.parts[0].read(limit=256).float())


def _report(catalog: Catalog, matches: list[tuple[str, Entry, torch.Tensor]]) -> None:
    requantized = [
        name
        for name, entry, tensor in matches
        if isinstance(shard := shards.local(tensor), NF4Tensor)
        and any(part.quantized and not part.fits(shard.row_format) for part in entry.parts)
    ]
    if requantized:
        warnings.warn(
            f"Quantizing {_some(requantized)} a second time, which adds error: the stored blocks "
            "cross or transpose rows, or the model has another block_size or double_quant. "
            "A 16-bit checkpoint avoids this.",
            stacklevel=3,
        )
    if catalog.unused:
        warnings.warn(f"The model has no place for {_some(catalog.unused)}.", stacklevel=3)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _allocate(model: nn.Module, home: torch.device, compute: torch.device) -> None:
    """Like `to_empty`, but only for what is on the meta device, and keeping ties."""
    places = defaultdict(list)
    for module in model.modules():
        for name, tensor in module.named_buffers(recurse=False, remove_duplicate=False):
            places[id(tensor)].append((module, name))
    for (module, name), *others in places.values():
        if getattr(module, name).is_meta:
            buffer = torch.empty_like(getattr(module, name), device=compute)
            for owner, key in ((module, name), *others):
                setattr(owner, key, buffer)
    if not any(parameter.is_meta for parameter in model.parameters()):
        return
    places.clear()
    for module in model.modules():
        for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            places[id(tensor)].append((module, name))

    def create(tensor: torch.Tensor) -> torch.Tensor:
        # Nothing would fetch a parameter outside FSDP2 from the host.
        device = home if isinstance(tensor, DTensor) else compute
        return torch.empty_like(tensor, device=device) if tensor.is_meta else tensor

    torch_internals.convert_tensors(model, create)
    for (module, name), *others in places.values():
        for owner, key in others:
            setattr(owner, key, getattr(module, name))


def _compute_buffers(model: nn.Module, blank: Any) -> None:
    """Set the buffers that no checkpoint holds, such as rotary frequencies, the stock way."""
    for module in blank.modules():
        for name, buffer in torch_internals.transient_buffers(module).items():
            # NaN shows up a buffer that the model's initialisation does not know.
            filler = torch.nan if buffer.is_floating_point() else 0
            setattr(module, name, torch.full_like(buffer, filler, device="cpu"))
    for parameter in blank.parameters():
        # Even on the meta device, drawing them is slow.
        transformers_internals.mark_initialised(parameter)
    blank.initialize_weights()
    for prefix, module in (*tree.base_layers(model), *adapters.trained_copies(model)):
        for name, buffer in torch_internals.transient_buffers(module).items():
            value = blank.get_buffer(tree.join(prefix, name))
            if value.isnan().any():
                raise ValueError(
                    f"{tree.join(prefix, name)} is not stored, and the model's _init_weights does "
                    "not set it. Load this model through transformers with shardq.NF4Config."
                )
            buffer.copy_(value)


def _refuse_blank_buffers(model: nn.Module) -> None:
    for prefix, module in model.named_modules():
        for name, buffer in torch_internals.transient_buffers(module).items():
            if buffer.is_meta:
                raise ValueError(
                    f"{tree.join(prefix, name)} is on the meta device, and no checkpoint holds a "
                    "non-persistent buffer. Give it its values before loading."
                )
