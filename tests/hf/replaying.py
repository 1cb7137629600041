"""CUDA graphs where there is a GPU. Elsewhere a stand-in with their rules: a replay repeats the
recorded operators on the recorded tensors, and runs no Python of the model's."""

from functools import partial
from types import SimpleNamespace
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from shardq.kernels.grouped import reference as grouped
from shardq.training import budget, capture, pace, recording


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func is torch.ops.aten.empty_like.default):
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.autocast("cpu", enabled=False)  # A graph's kernels were chosen when it was recorded.
    def replay(self):
        for func, *call in self.calls:
            args, kwargs, written = tree_map_only(torch.Tensor, lambda t: t.data, call)
            result = func(*args, **kwargs)
            for target, source in zip(tree_leaves(written), tree_leaves(result), strict=True):
                if torch.is_tensor(target) and not is_mutable(func):
                    target.copy_(source)


def is_mutable(func):
    return hasattr(func, "_schema") and func._schema.is_mutable


def as_one_kernel(function, *args):
    """The experts' reference reads sizes on the host, where Triton's twin reads them on replay."""
    tape = _get_current_dispatch_mode()
    if not isinstance(tape, Tape):
        return function(*args)
    earlier, result = len(tape.calls), function(*args)
    tape.calls[earlier:] = [(function, args, {}, result)]
    return result


class TapeRecorder:
    def __init__(self, device):
        pass

    def rehearse(self, function):
        with torch.random.fork_rng([]):
            function()

    def record(self, function):
        with torch.random.fork_rng([]), Tape() as tape:
            results = function()
        return tape.replay, results

    def borrow(self, tensor):
        return tensor


def count_replays(monkeypatch, device):
    """Turn graphs on, and return a list that grows with each replayed forward or backward."""
    if device.type != "cuda":
        roomy = SimpleNamespace(usable=lambda: 1e12, allocated=int, peak=int, pooled=int)
        monkeypatch.setattr(budget, "gauge_for", lambda _: roomy)
        monkeypatch.setattr(capture, "CudaRecorder", TapeRecorder)
        for name in ("product", "narrow", "outer"):
            monkeypatch.setattr(grouped, name, partial(as_one_kernel, getattr(grouped, name)))
    # As on a slow host, whatever else this machine is doing.
    caught_up = SimpleNamespace(query=lambda: True)
    monkeypatch.setattr(
        pace.Pace, "reach_last_block", lambda own, _: vars(own).update(_mark=caught_up)
    )
    loads, load = [], recording.Recording.load

    def counted(own, tensors):
        loads.append(load(own, tensors))
        if own.addresses:  # A tape would follow weights that have moved, and a graph would not.
            weights = map(recording._plain, tensors[own.input_count :])
            assert tuple(weight.data_ptr() for weight in weights) == own.addresses
        if isinstance(own.pool.recorder, TapeRecorder):  # As graphs that share a pool may do.
            for later in made:
                if later.pool is own.pool and later.number > own.number and later.resident:
                    for activation in later.activations:
                        activation.fill_(255)

    made, record = WeakSet(), recording.Recording.__init__

    def noted(own, call, pool, keeps, resident, in_place):
        own.addresses = None
        record(own, call, pool, keeps, resident, in_place)
        own.addresses = in_place and call.addresses()
        made.add(own)

    monkeypatch.setattr(recording.Recording, "load", counted)
    monkeypatch.setattr(recording.Recording, "__init__", noted)
    return loads
