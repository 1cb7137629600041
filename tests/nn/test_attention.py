from itertools import pairwise

import pytest
import torch

from shardq.nn import attention, chunked_attention
from shardq.nn.attention import Scores, attend
from shardq.nn.samples import samples_of
from tests.checks import relative_error


def one_by_one(query, key, value, sinks, offsets, scores):
    """By the definition, in float32."""
    outputs = []
    for start, end in pairwise(offsets):
        q, k, v = (x[start:end].transpose(0, 1).float() for x in (query, key, value))
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        logits = q @ k.mT * scores.scale
        logits = (logits / scores.cap).tanh() * scores.cap if scores.cap else logits
        back = torch.arange(end - start)[:, None] - torch.arange(end - start)
        seen = ((back >= 0) & (back < (scores.window or end))).to(query.device)
        logits = logits.masked_fill(~seen, -torch.inf)
        if sinks is not None:
            logits = torch.cat([logits, sinks[:, None, None].expand(-1, end - start, 1)], 2)
        outputs.append((logits.softmax(2)[..., : end - start] @ v).transpose(0, 1))
    return torch.cat(outputs)


KINDS = {
    "plain": {},
    "sinks": {"sinks": True},
    "capped": {"cap": 2.0},
    "capped with sinks": {"cap": 2.0, "sinks": True},
    "wide": {"size": 512},
    "narrow values": {"size": 192, "value_size": 128},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("window", [None, 3, 70, 1000])
@pytest.mark.parametrize("offsets", [[0, 2, 9, 140, 141, 300], [0, 9, 18], [0, 256, 512]])
def test_samples_see_only_themselves(device, monkeypatch, offsets, window, kind):
    monkeypatch.setattr(chunked_attention, "_MOST_QUERIES", 128)
    settings, dtype = KINDS[kind], torch.bfloat16 if device.type == "cuda" else torch.float32
    size = settings.get("size", 16)
    shapes = [(4, size), (2, size), (2, settings.get("value_size", size))]
    heads = [torch.randn(offsets[-1], *s, dtype=dtype, device=device) for s in shapes]
    sinks = torch.randn(4, device=device) + 1 if settings.get("sinks") else None
    trained = [x.requires_grad_() for x in (*heads, sinks) if x is not None]
    starts = torch.zeros(offsets[-1], dtype=torch.bool)
    starts[offsets[:-1]] = True
    scores = Scores(1.3 * size**-0.5, window, settings.get("cap"))
    outputs = (
        attend(*heads, samples_of(starts, device), scores, sinks),
        one_by_one(*heads, sinks, offsets, scores),
    )
    upstream = torch.randn_like(outputs[0])
    ours, expected = ((o, *torch.autograd.grad(o, trained, upstream.to(o))) for o in outputs)
    assert max(map(relative_error, ours, expected)) < (0.02 if dtype == torch.bfloat16 else 1e-5)


def test_a_build_with_flash_attention_is_not_a_card_that_runs_it(device, monkeypatch):
    supported = device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    assert attention.has_flash.__wrapped__(device, torch.bfloat16, 64) == supported
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(attention, "can_use_flash_attention", lambda _: False)
    assert not attention.has_flash.__wrapped__(device, torch.bfloat16, 64)


def test_torch_still_takes_the_arguments_of_flash_attention():
    """On the meta device, so that a CPU checks the newest torch's signatures."""
    internals = attention.attention_internals
    heads = tuple(torch.empty(8, 2, 64, dtype=torch.bfloat16, device="meta") for _ in range(3))
    settings = torch.empty(3, dtype=torch.int32, device="meta"), 8, 0.1, 4
    output, lse = internals.flash_forward(heads, *settings)
    grads = internals.flash_backward(output, (*heads, output, lse), *settings)
    assert [grad.shape for grad in grads] == [output.shape] * 3


@pytest.mark.parametrize(("length", "whole"), [(512, True), (513, False), (40001, True)])
def test_only_usual_and_long_rows_are_worth_cudnns_plan(monkeypatch, length, whole):
    heads, starts = torch.zeros(length, 1, 8), torch.arange(length) == 0
    monkeypatch.setattr(attention, "has_flash", lambda *_: True)
    monkeypatch.setattr(attention, "_whole", lambda *_: heads + 1)
    monkeypatch.setattr(attention._Attend, "apply", lambda *_: heads)
    output = attend(heads, heads, heads, samples_of(starts, heads.device), Scores(1.0))
    assert bool(output.all()) == whole
