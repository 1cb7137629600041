"""CUDA graphs where there is a GPU. Elsewhere a stand-in with their rules: a replay repeats the
recorded operators on the recorded tensors, and runs no Python of the model's."""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shardq.training import budget, graphs


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, *call in self.calls:
            args, kwargs, written = tree_map_only(torch.Tensor, lambda t: t.data, call)
            result = func(*args, **kwargs)
            for target, source in zip(tree_leaves(written), tree_leaves(result), strict=True):
                if torch.is_tensor(target) and not func._schema.is_mutable:
                    target.copy_(source)


class TapeRecorder:
    def __init__(self, device):
        pass

    def rehearse(self, function):
        function()

    def record(self, function):
        with Tape() as tape:
            results = function()
        return tape.replay, results


def count_replays(monkeypatch, device):
    """Turn graphs on, and return a list that grows with each replayed forward or backward."""
    if device.type != "cuda":
        roomy = SimpleNamespace(usable=lambda: 1e12, allocated=int, peak=int, pooled=int)
        monkeypatch.setattr(budget, "gauge_for", lambda _: roomy)
        monkeypatch.setattr(graphs, "CudaRecorder", TapeRecorder)
    loads, load = [], graphs._Recording.load
    monkeypatch.setattr(graphs._Recording, "load", lambda *args: loads.append(load(*args)))
    return loads
