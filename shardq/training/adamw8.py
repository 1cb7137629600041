"""AdamW with bitsandbytes' 8-bit moments, for sharded parameters, resumable on any mesh.

bitsandbytes' own optimizers know nothing of DTensor, so this one calls their kernels on each rank's
shard. A moment is a byte for each value, sharded like the parameter, and a scale for each block of
the shard. Blocks thus depend on the mesh. A state dict holds every shard's scales with its place,
and a rank that loads other rows than were saved together rounds its moments once more.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from bitsandbytes import functional as bnb
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardq.format import ceil_div
from shardq.parallel import shards

_BLOCK = 256  # Fixed in bitsandbytes' kernels.
_MOMENTS = ("exp_avg", "exp_avg_sq")
# Before its scales, a shard's entry in a state dict gives its first row and how many it has.
_HEADER = 2


class AdamW8bit(torch.optim.Optimizer):
    """The parameters in `exact` keep their moments in float32."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        lr: float,
        weight_decay: float,
        exact: Collection[nn.Parameter] = (),
    ) -> None:
        defaults = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay}
        super().__init__(parameters, defaults)
        self._exact = set(exact)
        device = shards.local(self.param_groups[0]["params"][0]).device
        self._tables = [bnb.create_dynamic_map(signed).to(device) for signed in (True, False)]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    state = self.state[parameter]
                    state.update({} if state else self._new_state(parameter))
                    state["step"] += 1
                    if shards.local(parameter).numel():
                        self._update(parameter, state, group)

    def _new_state(self, parameter: Tensor) -> dict[str, Any]:
        shard, exact = shards.local(parameter), parameter in self._exact
        dtype = torch.float32 if exact else torch.uint8
        state: dict[str, Any] = {m: torch.zeros_like(parameter, dtype=dtype) for m in _MOMENTS}
        if not exact:
            state["scales"] = shard.new_zeros(len(_MOMENTS), ceil_div(shard.numel(), _BLOCK))
        return {"step": 0, **state}

    def _update(self, parameter: Any, state: dict[str, Any], group: dict[str, Any]) -> None:
        first, second = (shards.local(state[name]) for name in _MOMENTS)
        (beta1, beta2), shard = group["betas"], shards.local(parameter)
        arguments = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        arguments |= {"beta1": beta1, "beta2": beta2, "beta3": 0.0, "alpha": 0.0}
        arguments |= {"state1": first, "state2": second, "step": state["step"]}
        arguments |= {"g": shards.local(parameter.grad).contiguous(), "p": shard}
        if "scales" in state:
            arguments |= dict(zip(("qmap1", "qmap2"), self._tables, strict=True))
            arguments |= dict(zip(("absmax1", "absmax2"), state["scales"], strict=True))
            bnb.optimizer_update_8bit_blockwise("adam", **arguments)
        else:
            bnb.optimizer_update_32bit("adam", **arguments)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for index, parameter in enumerate(self._parameters()):
            if "scales" in (state := saved["state"].get(index, {})):
                saved["state"][index] = state | {"scales": _placed(state["scales"], parameter)}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch would cast the moments' bytes to the parameters' dtype.
        super().load_state_dict({**state_dict, "state": {}})
        for index, parameter in enumerate(self._parameters()):
            if state := dict(state_dict["state"].get(index, {})):
                if "scales" in state:
                    state["scales"] = self._own_scales(parameter, state)
                self.state[parameter] = state

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _own_scales(self, parameter: Tensor, state: dict[str, Any]) -> Tensor:
        """The scales of this rank's blocks. If those are new, rounds `state` to them."""
        shard, first = shards.local(parameter), shards.first_index(parameter)
        entries = shards.whole(state["scales"]).to(shard.device)
        places = entries[:, 0, :_HEADER].long().tolist()
        blocks, width = ceil_div(shard.numel(), _BLOCK), parameter.shape[1:].numel()
        if [first, len(shard)] in places or not blocks:
            own = places.index([first, len(shard)]) if blocks else 0
            return entries[own, :, _HEADER : _HEADER + blocks].clone()
        stored = shard.new_empty(len(_MOMENTS), shard.numel())  # Each value's scale when saved.
        for (start, rows), entry in zip(places, entries, strict=True):
            low, high = max(start, first), min(start + rows, first + len(shard))
            if low < high:
                values = torch.arange(low * width, high * width, device=shard.device)
                block = (values - start * width) // _BLOCK
                stored[:, values - first * width] = entry[:, _HEADER + block]
        scales = []
        for name, table, scale in zip(_MOMENTS, self._tables, stored, strict=True):
            codes = shards.local(state[name]).view(-1)
            moment = table[codes.long()] * scale
            rounded, new = bnb.quantize_blockwise(moment, table, blocksize=_BLOCK)
            codes.copy_(rounded)
            scales.append(new.absmax)
        return torch.stack(scales)


def _placed(scales: Tensor, parameter: Tensor) -> Tensor:
    """This shard's entry in a tensor that has one for each shard of `parameter`."""
    count = 1
    if isinstance(parameter, DTensor):
        sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        count = math.prod(size for size, placement in sizes if not placement.is_replicate())
    largest = ceil_div(len(parameter), count) * parameter.shape[1:].numel()
    entry = scales.new_zeros(1, len(scales), _HEADER + ceil_div(largest, _BLOCK))
    entry[..., 0], entry[..., 1] = shards.first_index(parameter), len(shards.local(parameter))
    entry[0, :, _HEADER : _HEADER + scales.shape[1]] = scales
    if isinstance(parameter, DTensor):
        return DTensor.from_local(entry, parameter.device_mesh, parameter.placements)
    return entry
