"""FSDP2's all-gather hooks. A shard sends one tensor, its packed rows, with codes and scales.

[Note: gathered storage] FSDP2 frees and refills one buffer for each weight. The gathered NF4Tensor
is made once, as a view of that buffer, so it holds values only between a gather and a reshard. The
same goes for the second buffer of [Note: joined weights].

[Note: unused gathers] Backward prefetches groups that it may never use, such as frozen embeddings.
FSDP2 frees their buffers at its end, after a wait that does nothing on CUDA: it gives a
`torch.cuda.Event` to a `torch.Stream` (torch 2.11 to 2.14). With a slow rank, such a gather lands
in the weights of the next forward. So a backward that gathers NF4 weights ends with a real wait.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from shardq._compat import fsdp_internals, torch_internals
from shardq.tensor.cuts import Cut, cut_of
from shardq.tensor.nf4 import FUNCTIONS, NF4Tensor, handles

_checked: WeakSet[nn.Module] = WeakSet()
_guarded_backward = -1


def wait_for_uploads(shards: Iterable[Tensor]) -> None:
    """Call before writing to shards: FSDP2's copies of offloaded ones may still be queued."""
    if any(torch_internals.local_part(shard.detach()).is_pinned() for shard in shards):
        torch.cuda.synchronize()


def _check(shard: NF4Tensor, whole: Sequence[int], module: nn.Module) -> None:
    """All ranks raise here alike, before the collective."""
    plans = torch_internals.fsdp_plans(module, NF4Tensor)
    if shard.shape[1:] != whole[1:] or any(dim for dim, _ in plans):
        fsdp_internals.require_any_dimension()
    if any(isinstance(p, NF4Tensor) and p.dim() == 1 for p in (shard, *_local_parameters(module))):
        raise NotImplementedError(
            "fully_shard cannot shard a 1-D NF4 parameter, which is a single packed row. "
            "Keep it dense, or pass it in ignored_params."
        )
    if any(to_subgroup for _, to_subgroup in plans):
        raise NotImplementedError(
            "fully_shard cannot use an integer reshard_after_forward with packed NF4 weights. "
            "Pass True or False, or use a 2-D mesh (HSDP) to gather within a node."
        )
    _checked.add(module)


def _local_parameters(module: nn.Module) -> list[Tensor]:
    """This rank's shards of those of the module's own parameters that are sharded."""
    own = module.parameters(recurse=False)
    return [shard for p in own if (shard := torch_internals.local_part(p)) is not p]


@handles(FUNCTIONS, "fsdp_pre_all_gather")
class _PreAllGather:
    # FSDP2 inspects the hook before every gather, which for a method costs more than the hook.
    __signature__ = inspect.signature(lambda mesh, size, stride, module, policy: None)

    def __init__(self, shard: NF4Tensor) -> None:
        self.shard = shard

    def __call__(
        self, mesh: Any, size: Sequence[int], stride: Any, module: nn.Module, policy: Any
    ) -> tuple[tuple[Any, ...], Cut]:
        if module not in _checked:
            _check(self.shard, size, module)
        cut = cut_of(self.shard, size, mesh.size())
        return (fsdp_internals.all_gather_input(*cut.payload(self.shard._rows), cut.uneven),), cut


def _guard_backward(device: torch.device) -> None:
    """See [Note: unused gathers]."""
    global _guarded_backward
    if (number := torch_internals.backward_number()) not in (-1, _guarded_backward):
        _guarded_backward = number
        torch_internals.after_backward(partial(_wait_for_gathers, device))


def _wait_for_gathers(device: torch.device) -> None:
    backend, streams = torch.get_device_module(device), torch_internals.fsdp_gather_streams()
    for stream in streams:
        if getattr(stream, "device", None) == device:
            backend.current_stream(device).wait_stream(stream)
    if not streams:
        backend.synchronize(device)


@handles(FUNCTIONS, "fsdp_post_all_gather")
def _post_all_gather(
    shard: NF4Tensor, gathered: Tensor, cut: Cut, dtype: torch.dtype, out: Tensor | None
) -> tuple[NF4Tensor, tuple[Tensor, ...]] | None:
    _guard_backward(gathered.device)
    if out is None:  # The first gather; see [Note: gathered storage].
        if cut.joined:
            _join(cut, gathered, rows := gathered.new_empty(cut.rows_shape))
        else:
            rows = gathered[: cut.rows_shape[0]]
        weight = NF4Tensor(rows, cut.fmt, dtype, shard._form, swapped=shard._swapped)
        return weight, (rows,) if cut.joined else ()
    whole: Any = torch_internals.local_part(out)
    if type(whole) is NF4Tensor and not (
        whole._format.same_layout(cut.fmt) and whole._form == shard._form
    ):
        raise RuntimeError(
            f"A sharded NF4 weight changed from {whole._format} to {cut.fmt} after its first "
            "forward. Load with assign=False, or load before the first forward."
        )
    if cut.joined:
        # Through `data`, or backward would take the refill for a change to what it saved.
        _join(cut, gathered, whole._rows.data)
    return None


def _join(cut: Cut, gathered: Tensor, rows: Tensor) -> None:
    cut.join(gathered, rows)
    # Or the weight would be held twice. FSDP2 allocates this buffer before each gather.
    gathered.untyped_storage().resize_(0)
