"""Watching, disturbing and comparing runs of the command."""

import time

import pytest
import torch
from safetensors.torch import load_file

from shardq.finetune.run.step import Stepper
from tests.finetune.tiny import metrics

STEPS = 24


def wait_for_step(job, out, step):
    while step not in metrics(out):
        assert job.status is None, job.output
        time.sleep(0.01)


def assert_same_run(out, reference):
    assert metrics(out, "tokens") == metrics(reference, "tokens")
    for name in ("loss", "eval_loss", "grad_norm"):
        assert metrics(out, name) == pytest.approx(metrics(reference, name), rel=1e-3)
    for kind in ("adapter", "best"):
        ours, theirs = (load_file(p / kind / "adapter_model.safetensors") for p in (out, reference))
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


def snapshot(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def interfere(monkeypatch, call, action):
    """Have `action` run before the `call`th step that this process takes."""
    real, calls = Stepper.train, iter(range(1, 1000))

    def train(self, *arguments):
        if next(calls) == call:
            action(self)
        return real(self, *arguments)

    monkeypatch.setattr(Stepper, "train", train)
