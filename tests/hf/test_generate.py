"""`shardq.generate` against each family's own code in transformers."""

from functools import partial

import pytest
import torch

import shardq
from shardq.generation import scheduler
from shardq.generation.sampler import Sampling
from shardq.hf.generate import engine, forward
from shardq.hf.generate.api import complete
from shardq.kernels.generation import reference
from shardq.kernels.grouped import reference as grouped
from tests.checks import slow_on_cpu
from tests.hf import replaying
from tests.hf.generating import PROMPTS, assert_greedy_and_right, assert_right
from tests.hf.pairs import pair
from tests.hf.table import CONFIGS
from tests.hf.test_fast_path import ALL, family_pair

pytestmark = pytest.mark.filterwarnings("error:shardq")
REPLAYED = ("llama", "gpt_oss", "qwen3_5_text")
generate = partial(shardq.generate, max_new_tokens=6, stop_tokens=())


@pytest.fixture(scope="module")
def llama(device):
    return pair(device)


@pytest.fixture
def steps(monkeypatch):
    """The tokens and sequences of each forward."""
    sizes, call = [], forward.Forward.__call__

    def counted(own, tokens, step):
        sizes.append((len(tokens), len(step.slots)))
        return call(own, tokens, step)

    monkeypatch.setattr(forward.Forward, "__call__", counted)
    return sizes


@pytest.fixture
def replays(monkeypatch, device):
    """Graphs, or a tape in their place. Each replay adds to the list."""
    count = []

    class Recorder(
        engine.capture.CudaRecorder if device.type == "cuda" else replaying.TapeRecorder
    ):
        def record(self, function):
            replay, results = super().record(function)
            calls = getattr(replay.__self__, "calls", ())
            waits = [
                call[0]
                for call in calls
                if "_local_scalar" in str(call[0]) or "nonzero" in str(call[0])
            ]
            assert not waits, "a graph cannot wait for the device"
            return lambda: count.append(replay()), results

    monkeypatch.setattr(engine, "recorder_for", lambda like: Recorder(like.device))
    for module, names in (
        (reference, ("attention", "delta_rule")),
        (grouped, ("product", "narrow", "chosen_product")),
    ):
        for name in names:
            monkeypatch.setattr(
                module, name, partial(replaying.as_one_kernel, getattr(module, name))
            )
    return count


@pytest.mark.parametrize("name", ALL)
def test_every_family_gives_the_stock_tokens(device, monkeypatch, name):
    monkeypatch.setattr(scheduler, "PREFILL_TOKENS", 50)
    ours, stock = family_pair(device, name)
    replies = generate(ours, PROMPTS, temperature=0, n=2)
    assert_greedy_and_right(stock, [prompt for prompt in PROMPTS for _ in range(2)], replies)


@pytest.mark.parametrize("name", [n if n in REPLAYED else slow_on_cpu(n) for n in CONFIGS])
def test_replayed_steps_give_the_same(device, replays, name):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    ours, stock = family_pair(device, name, dtype=dtype)
    limits = [12, 7, 12]
    replies = complete(ours, PROMPTS[:3], Sampling(1, stop_tokens=()), limits=limits)
    assert [len(reply.tokens) for reply in replies] == limits
    assert_right(stock, PROMPTS[:3], replies, bound=0.3 if device.type == "cuda" else 1e-4)
    assert len(replays) >= 6
