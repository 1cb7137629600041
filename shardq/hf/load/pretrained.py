"""`from_pretrained`: from a checkpoint's name to a model that is ready to train."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from transformers import GenerationConfig

from shardq import _world
from shardq.hf import agreement, tree
from shardq.hf.exports.api import OWN_ENDS
from shardq.hf.formats.files import stored_tensors
from shardq.hf.formats.schemes import saved_format
from shardq.hf.load import classes, hub
from shardq.hf.load.as_stored import as_stored, combined, stored_dtype
from shardq.hf.load.blueprint import draw_up
from shardq.hf.load.build import Filter, build, default_mesh
from shardq.hf.load.fill import fill_
from shardq.hf.optimize.api import optimize_, optimized_parts
from shardq.kernels import ops
from shardq.parallel import devices, fsdp, shards
from shardq.quantize.batches import Calibration, read_batches
from shardq.tensor.packing import Packing

# The keywords that say how weights are packed. Any others are fields of the model's config.
_PACKING = (
    *("block_size", "scaler_block_size", "double_quant", "search", "table"),
    *("quantize_embeddings", "experts_along_inputs"),
)


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    auto_class: Any = None,
    vocab_size: int | None = None,
    peft_config: Any = None,
    adapter: str | os.PathLike[str] | None = None,
    replicate_adapter: bool = False,
    mesh: DeviceMesh | None = None,
    expert_parallel: int = 1,
    context_parallel: int = 1,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    filter_fn: Filter | None = None,
    calibration: Calibration | None = None,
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
    """Load a transformers model in NF4, in eval mode; sharded if there is a process group.

    Args:
        source: A folder or a hub id, with safetensors weights.
        auto_class: An auto class or a model class. By default the class that the checkpoint names,
            unless the adapter's `task_type` needs another head.
        vocab_size: Resize the embeddings and the head. New rows are the mean of the stored ones.
        peft_config: A `LoraConfig`. The result is then a `PeftModel`.
        adapter: The folder or hub id of a LoRA adapter to go on training. `peft_config`, if
            given, takes the place of its stored config.
        replicate_adapter: Keep the adapter in float32 and whole on every rank, outside FSDP2,
            which makes small steps faster. One rank then runs without FSDP2.
        mesh: What to shard over; by default all ranks. Two dimensions give HSDP.
        expert_parallel: The number of ranks that each layer's experts are spread over.
        context_parallel: The number of neighbouring ranks that pass the same batch, and split its
            tokens. Above 1, the model has been through `optimize_`.
        dtype: The dtype of the computation and the dense weights; by default the checkpoint's.
        device: Where the model runs; by default this rank's GPU, if there is one.
        seed: Decides how the adapter and a new head start, which is the same on every mesh.
            The first rank's counts.
        filter_fn: Chooses the modules to quantize, as in `quantize_`.
        calibration: Batches of token ids, or dicts of inputs, by which the codes are chosen.
        prepare_block: Called on each transformer block before it is sharded, to compile it or
            checkpoint its activations. A module that it returns replaces the block.
        fsdp_options: Keywords for `fully_shard`.
        attn_implementation: As in transformers, like `revision`, `token`, `cache_dir`,
            `subfolder` and `local_files_only`.
        **options: Keywords for `to_nf4`, such as `table`, whose defaults a quantized checkpoint
            supplies, and fields of the model's config, such as `num_labels`.
    """
    elsewhere = mesh is not None and device and torch.device(device).type != mesh.device_type
    # Before any collective, which NCCL runs on the current GPU.
    place = devices.select(mesh.device_type if mesh and (elsewhere or not device) else device)
    # These two add collectives of all ranks; the rest matter only within a mesh.
    optional = {"adapter": agreement.given(adapter), "calibration": agreement.given(calibration)}
    agreement.require("from_pretrained", optional)
    arguments = {
        "mesh": mesh and mesh.mesh.tolist(),
        "vocab_size": vocab_size,
        "peft_config": agreement.given(peft_config),
        "replicate_adapter": replicate_adapter,
        "expert_parallel": expert_parallel,
        "context_parallel": context_parallel,
        "prepare_block": agreement.given(prepare_block),
        "fsdp_options": fsdp_options or None,
    }
    agreement.require("from_pretrained", arguments, mesh)
    seed = _world.gather(seed)[0 if mesh is None else int(mesh.mesh.min())]
    if mesh is None and dist.is_initialized():
        mesh = default_mesh(place)
    where = hub.HubOptions(revision, token, cache_dir, subfolder, local_files_only)
    folder = hub.fetch(source, where, collective=True)
    adapter_folder = None if adapter is None else hub.fetch_adapter(adapter, where, collective=True)
    overrides = {name: options.pop(name) for name in list(options) if name not in _PACKING}
    with _world.together():
        if elsewhere:
            raise ValueError(f"device is {device}, but mesh is on {place.type}. Pass only one.")
        stored_tensors(folder)  # Missing or damaged weights are the first thing to report.
        config = classes.overridden(classes.read_config(folder), overrides)
        config.name_or_path = hub.model_name(source)
        packed_as = saved_format(config)
        dtype = dtype or config.dtype or stored_dtype(folder)
        chosen = draw_up(
            folder,
            config,
            dtype,
            attn_implementation=attn_implementation,
            auto_class=auto_class,
            vocab_size=vocab_size,
            peft_config=peft_config,
            adapter_folder=adapter_folder,
            relabelled="num_labels" in overrides or "id2label" in overrides,
            seed=seed,
        )
        if getattr(config, "quantization_config", None):
            stored_filter, stored_options = as_stored(folder, chosen.stock, packed_as)
            filter_fn = filter_fn or stored_filter
            options = combined(packed_as, stored_options, options)
        ops.warm_up(place)
    with _world.together():
        model = build(
            config,
            auto_class=chosen.auto_class,
            vocab_size=chosen.vocab_size,
            peft_config=chosen.peft_config,
            replicate_adapter=replicate_adapter,
            mesh=mesh,
            expert_parallel=expert_parallel,
            context_parallel=context_parallel,
            dtype=dtype,
            filter_fn=filter_fn,
            prepare_block=prepare_block,
            fsdp_options=fsdp_options,
            attn_implementation=attn_implementation,
            new_heads=chosen.new_heads,
            **options,
        )
        base = tree.base_model(model)
        base.hf_quantizer.folder = folder
        if chosen.adapter and chosen.adapter.replaces_ends(model):
            vars(base)[OWN_ENDS] = True
        batches = None if calibration is None else read_batches(calibration, base)
        for adapter_config in getattr(base, "peft_config", {}).values():
            adapter_config.revision = adapter_config.revision or revision
        if base.can_generate():
            with suppress(OSError):  # The file is optional.
                base.generation_config = GenerationConfig.from_pretrained(folder)
    home = "cpu" if fsdp.offloads(fsdp_options or {}) else place
    agreement.require("from_pretrained", _outline(model), mesh)
    fill_(model, folder, home, seed, chosen.amend, chosen.adapter, batches)
    if chosen.adapter:
        with _world.together():
            chosen.adapter.check_finite(model)
    model.eval()
    if context_parallel > 1:
        with _world.together():
            summary = optimized_parts(optimize_(model)).fast_path
            if summary.startswith("off"):
                raise ValueError(
                    f"context_parallel={context_parallel} needs shardq's fast path, which is "
                    f"{summary}. Change that, or leave context_parallel out."
                )
    return model


def _outline(model: Any) -> dict[str, Any]:
    """What the checkpoint and the other arguments came to. Paths may differ between nodes."""
    base = tree.base_model(model)
    outline = {"dtype": base.config.dtype, "the class": tree.plain_class(base)}
    configs = {"config": base.config.to_dict()}
    if base is not model:
        configs["peft_config"] = vars(model.active_peft_config)
    for prefix, fields in configs.items():
        shared = (key for key in fields if not key.endswith(("name_or_path", "_version")))
        outline |= {f"{prefix}.{key}": fields[key] for key in shared}
    for name, parameter in model.named_parameters():
        outline[name] = [parameter.shape, Packing.of(shards.local(parameter)) or "dense"]
    return outline
