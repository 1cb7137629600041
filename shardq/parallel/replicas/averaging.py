"""Parameters that stay whole on every rank of a sharded model, and are kept equal.

[Note: averaging twice] The mean of gradients that already agree changes nothing. So a backward may
add to averaged gradients and average the sum, and no record of earlier backwards is needed.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardq import _world
from shardq._compat import module_internals, torch_internals
from shardq.parallel.replicas import external
from shardq.parallel.replicas.unmanaged import UnmanagedParameters

_ATTRIBUTE = "_shardq_replicas"


def keep_equal(root: nn.Module, mesh: DeviceMesh, entrances: Iterable[nn.Module] = ()) -> None:
    """Synchronise whatever `root` trains outside FSDP2, now or later. Call it after sharding.

    Such parameters take the first rank's values at their first forward. Their gradients are
    averaged over `mesh` at the end of each backward in which FSDP2 would reduce its own.
    `entrances` are submodules that callers may run without going through `root`.
    """
    replicas = vars(root)[_ATTRIBUTE] = _Replicas(root, mesh)
    for module in dict.fromkeys((root, *entrances)):
        module.register_forward_pre_hook(torch.compiler.disable(replicas.before_forward))
        module.register_forward_hook(torch.compiler.disable(replicas.after_forward))


def synchronize(entrance: nn.Module) -> None:
    """Do now what the next forward would: give new parameters the first rank's values."""
    for hook in module_internals.hooks_of(entrance):
        if module_internals.source_of(hook) == __name__ and hook.__name__ == "before_forward":
            hook(entrance, ())


def take_over(root: nn.Module, parameters: Iterable[nn.Parameter]) -> None:
    """Also keep equal `parameters`, which FSDP2 managed when `keep_equal` was called on `root`."""
    vars(root)[_ATTRIBUTE].unmanaged.forget(set(parameters))


class _Replicas:
    def __init__(self, root: nn.Module, mesh: DeviceMesh) -> None:
        self.root, self.unmanaged, self.ranks = root, UnmanagedParameters(root), mesh.size()
        self.device = torch.device(mesh.device_type)
        self.groups: list[Any] = []
        if self.ranks > 1:
            is_world = mesh.ndim > 1 and self.ranks == dist.get_world_size()
            self.groups = [dist.group.WORLD] if is_world else mesh.get_all_groups()
        self.equal: set[nn.Parameter] = set()
        self.waiting = dict(self.unmanaged.plain)
        self.queued = False
        # Until a backward has been checked: the parameters in its graph that are not replicas.
        self.suspects: set[nn.Parameter] | None = set()

    def before_forward(self, module: nn.Module, args: Any) -> None:
        self.queued = False  # A backward that raised never ran its callback.
        if self.unmanaged.refresh():
            self.suspects = set()
            self.equal &= set(self.unmanaged.plain.values())
            self.waiting = {n: p for n, p in self.unmanaged.plain.items() if p not in self.equal}
            for parameter in self.waiting.values():
                # PEFT puts a new adapter beside the base, which offloading keeps on the host.
                if parameter.device.type == "cpu":
                    parameter.data = parameter.data.to(self.device)
        # Frozen newcomers go along with trained ones: a reference adapter may be a copy of one.
        if any(parameter.requires_grad for parameter in self.waiting.values()):
            self._broadcast(self.waiting)
            self.equal.update(self.waiting.values())
            self.waiting = {}

    def after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        # Not on the parameters: theirs would fire inside reentrant checkpointing's inner backwards.
        if self.groups and torch.is_grad_enabled():
            outputs = [t for t in torch_internals.instances(Tensor, output) if t.grad_fn]
            for tensor in outputs:
                tensor.register_hook(self._on_backward)
            if self.suspects is not None:
                self.suspects |= set(external.behind(outputs)) - self.equal

    def _on_backward(self, grad: Tensor) -> None:
        if not self.queued:
            self.queued = True
            torch_internals.after_backward(self._after_backward)

    def _after_backward(self) -> None:
        self.queued = False
        if not torch_internals.reduces_gradients(self.root):
            return
        if trained := [p for p in self.unmanaged.plain.values() if p.requires_grad]:
            self._average(trained)
        if self.suspects is not None:
            # Queued again, it runs after whatever else may average them, such as FSDP2 or DDP.
            torch_internals.after_backward(self._check_suspects)

    def _check_suspects(self) -> None:
        everyone = _world.gather_over(self.groups, external.describe_gradients(self.suspects or ()))
        if differing := set.union(*everyone) - set.intersection(*everyone):
            raise RuntimeError(
                f"A trainable parameter of shape {min(differing)[0]} feeds the sharded model from "
                "outside it, and its gradient differs between ranks. "
                "Make it a part of the model, or call fully_shard on the module that holds both."
            )
        self.suspects = None

    @torch.no_grad()
    def _average(self, trained: list[nn.Parameter]) -> None:
        """One all-reduce, which also counts the ranks that used each parameter.

        See [Note: averaging twice].
        """
        grads: list[Any] = [parameter.grad for parameter in trained]
        unused = [index for index, grad in enumerate(grads) if grad is None]
        users = torch.ones(len(grads), dtype=torch.float32, device=self.device)
        if unused:
            users[unused] = 0
        for index in unused:
            grads[index] = torch.zeros_like(trained[index])
        flat = torch_internals.flatten([*grads, users])  # At least float32, by promotion.
        for group in self.groups:
            dist.all_reduce(flat, group=group)
        torch_internals.copy_each(grads, torch_internals.unflatten(flat.div_(self.ranks), grads))
        if unused:  # Only then does the host wait for the device.
            shares = flat[-len(grads) :].tolist()
            for index in unused:
                if shares[index]:
                    trained[index].grad = grads[index]

    def _broadcast(self, parameters: dict[str, nn.Parameter]) -> None:
        mine = {(n, tuple(p.shape), str(p.dtype), p.requires_grad) for n, p in parameters.items()}
        everyone = _world.gather_over(self.groups, mine)
        if differing := set.union(*everyone) - set.intersection(*everyone):
            raise RuntimeError(
                f"The ranks added different parameters to a sharded model, such as "
                f"{min(differing)[0]}. Add the same adapters, with the same options, on every rank."
            )
        for dtype in dict.fromkeys(parameter.dtype for parameter in parameters.values()):
            # Through `data`, so that graphs which hold a frozen one stay valid.
            values = [p.data for p in parameters.values() if p.dtype == dtype]
            flat = torch_internals.flatten(values)
            for group in self.groups:
                dist.broadcast(flat, group=group, group_src=0)
            torch_internals.copy_each(values, torch_internals.unflatten(flat, values))
