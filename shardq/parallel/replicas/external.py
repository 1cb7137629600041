"""Catching trained parameters that feed a sharded model from outside it, and drift apart."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def behind(outputs: Iterable[Tensor]) -> list[nn.Parameter]:
    """The plain parameters that a backward from `outputs` reaches."""
    found, seen = [], set()
    pending = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += (earlier for earlier, _ in node.next_functions)
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and not isinstance(leaf, DTensor):
            found.append(leaf)
    return found


def describe_gradients(parameters: Iterable[nn.Parameter]) -> set[tuple[tuple[int, ...], str]]:
    """Shapes and norms, to compare between ranks. FSDP2's gathered copies keep no gradient."""
    grads = (p.grad for p in parameters if p.grad is not None)
    # As text, so that NaN equals NaN.
    return {(tuple(g.shape), repr(g.to_dense().norm(dtype=torch.float64).item())) for g in grads}
