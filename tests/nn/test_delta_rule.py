import os
import subprocess
import sys
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from shardq.nn import delta_rule
from shardq.nn.samples import samples_of
from tests.checks import relative_error


def token_by_token(query, key, value, log_decay, strength):
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
    state, outputs = 0, []
    inputs = (x.float() for x in (query, key, value, log_decay, strength))
    for q, k, v, g, b in zip(*inputs, strict=True):
        state = state * g.exp()[:, None, None] + torch.zeros_like(k[..., None] * v[:, None])
        error = v - (k[..., None] * state).sum(1)
        state = state + k[..., None] * (b[:, None] * error)[:, None]
        outputs.append((q[..., None] * state).sum(1) * q.shape[1] ** -0.5)
    return torch.stack(outputs)


def errors(device, dtype, offsets, size, heads=(2, 4)):
    def draw(*shape):
        return torch.randn(offsets[-1], *shape, device=device)

    query, key = (F.normalize(draw(heads[0], size), dim=2).to(dtype) for _ in range(2))
    inputs = query, key, draw(heads[1], size).to(dtype), -0.1 * draw(heads[1]).exp()
    inputs = [x.requires_grad_() for x in (*inputs, draw(heads[1]).sigmoid().to(dtype))]
    starts = torch.zeros(offsets[-1], dtype=torch.bool)
    starts[offsets[:-1]] = True
    outputs = (
        delta_rule.gated_delta_rule(*inputs, samples_of(starts, device)),
        torch.cat([token_by_token(*(x[a:b] for x in inputs)) for a, b in pairwise(offsets)]),
    )
    upstream = torch.randn_like(outputs[0])
    ours, expected = ((o, *torch.autograd.grad(o, inputs, upstream.to(o))) for o in outputs)
    return list(map(relative_error, ours, expected))


@pytest.mark.parametrize("offsets", [[0, 1, 2, 70, 140], [0, 70, 140], [0, 5]])
def test_each_sample_starts_afresh(device, offsets):
    assert max(errors(device, torch.float32, offsets, 16)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("offsets", [[0, 1, 2, 70, 140, 300], [0, 150, 300]])
def test_fla_forgets_where_a_sample_starts(device, offsets):
    pytest.importorskip("fla")
    assert delta_rule._kernel(device, torch.bfloat16)
    assert max(errors(device, torch.bfloat16, offsets, 128, (16, 32))) < 0.02


@pytest.mark.parametrize("trained", [False, True])
def test_the_convolution_stops_at_a_samples_start(device, trained):
    input = torch.randn(12, 6, device=device, requires_grad=True)
    weight = torch.randn(6, 1, 4, device=device, requires_grad=trained)
    samples = samples_of(torch.tensor([n in (0, 2, 3) for n in range(12)]), device)
    with torch.backends.cudnn.flags(enabled=False):
        parts = [F.conv1d(F.pad(x.T, (3, 0)), weight, groups=6).T for x in input.split([2, 1, 9])]
        outputs = delta_rule.causal_convolution(input, weight, samples), F.silu(torch.cat(parts))
        leaves, upstream = [input, weight][: 1 + trained], torch.randn_like(input)
        torch.testing.assert_close(
            *((o, *torch.autograd.grad(o, leaves, upstream)) for o in outputs)
        )


def test_fla_still_has_the_kernels_whose_tuning_is_cut_short():
    pytest.importorskip("fla")
    # In a process of its own: the interpreter, which the tests turn on, has no autotuner to find.
    code = "import fla.ops.gated_delta_rule, shardq._compat.fla_internals as f; print(*f._tuners())"
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    found = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert set(found.split()) == set(delta_rule.fla_internals._ON_HOPPER)
