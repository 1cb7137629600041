"""`from_pretrained`: from a checkpoint's name to a model that is ready to train."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoConfig, GenerationConfig

from shardq import _world
from shardq.hf import hub, tree
from shardq.hf.as_stored import as_stored, stored_dtype
from shardq.hf.build import Filter, build, default_mesh, dense_model
from shardq.hf.catalog import saved_format
from shardq.hf.files import stored_tensors
from shardq.hf.fill import load_weights_
from shardq.kernels import ops
from shardq.parallel import devices, fsdp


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
        dtype = dtype or config.dtype or stored_dtype(folder)
        if getattr(config, "quantization_config", None):
            stored_filter, stored_options = as_stored(folder, dense_model(config, dtype), packed_as)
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
