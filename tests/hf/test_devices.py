"""Choosing a rank's GPU, with a stand-in for a machine of four on which CUDA has started."""

from types import SimpleNamespace

import pytest
import torch

import shardq
from shardq.kernels import ops
from shardq.parallel import devices


@pytest.fixture
def gpus(monkeypatch):
    state = SimpleNamespace(current=0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.current)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(state, "current", index))
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    return state


@pytest.mark.parametrize(
    ("local_rank", "current", "asked", "expected"),
    [(2, 0, None, 2), (2, 0, "cuda", 2), (5, 0, None, 1), (2, 1, None, 1), (2, 1, "cuda:0", 0)],
)
def test_a_rank_takes_its_own_gpu(local_rank, current, asked, expected, gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    gpus.current = current
    assert devices.select(asked) == torch.device("cuda", expected)
    assert gpus.current == expected


def test_a_lone_process_keeps_its_current_gpu(gpus):
    assert (devices.select("cuda:3").index, devices.select().index, gpus.current) == (3, 0, 0)
    with pytest.raises(ValueError, match=r"cuda:4.*4 GPUs"):
        devices.select("cuda:4")


@pytest.mark.parametrize(("asked", "expected"), [(None, 2), ("cuda:3", 3)])
def test_from_pretrained_selects_before_it_uses_a_gpu(asked, expected, saved, gpus, monkeypatch):
    def stop(device):
        raise InterruptedError(f"{device}, with {gpus.current} current")

    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setattr(ops, "warm_up", stop)
    with pytest.raises(InterruptedError, match=f"cuda:{expected}, with {expected} current"):
        shardq.from_pretrained(saved(), device=asked)
