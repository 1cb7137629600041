from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from shardq.nn import attention
from tests.checks import relative_error


def one_by_one(query, key, value, starts, window, scale):
    outputs = []
    for start, end in pairwise(starts):
        back = torch.arange(end - start)[:, None] - torch.arange(end - start)
        mask = ((back >= 0) & (back < (window or end))).to(query.device)
        heads = (x.flatten(0, -3)[start:end].transpose(0, 1).float() for x in (query, key, value))
        output = F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs).view(query.shape)


def plain_varlen(query, key, value, starts, _, longest, __, *, scale, window_size, **grouped):
    assert starts.diff().max() <= longest and window_size[1] == 0
    return one_by_one(query, key, value, starts.tolist(), window_size[0] + 1, scale).to(query.dtype)


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("window", [None, 3, 1000])
@pytest.mark.parametrize("starts", [[0, 2, 9, 14, 18], [0, 9, 18], [0, 256, 512]])
def test_samples_see_only_themselves(device, monkeypatch, starts, window, flash):
    if not (flash and device.type == "cuda"):
        monkeypatch.setattr(attention, "has_flash", lambda *_: flash)
        monkeypatch.setattr(attention, "varlen_attn", plain_varlen)
    shapes = [(2, starts[-1] // 2, heads, 16) for heads in (4, 2, 2)]
    heads = [
        torch.randn(s, dtype=torch.bfloat16, device=device, requires_grad=True) for s in shapes
    ]
    boundaries = torch.tensor(starts, dtype=torch.int32, device=device) if len(starts) > 3 else None
    outputs = (
        attention.packed_attention(*heads, boundaries, scale=0.3, window=window),
        one_by_one(*heads, starts, window, 0.3),
    )
    upstream = torch.randn_like(outputs[0])
    ours, expected = ((o, *torch.autograd.grad(o, heads, upstream.to(o))) for o in outputs)
    assert max(map(relative_error, ours, expected)) < 0.02


def test_a_build_with_flash_attention_is_not_a_card_that_runs_it(device, monkeypatch):
    supported = device.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    assert attention._probe_flash.__wrapped__(device, torch.bfloat16, 64) == supported
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(attention, "can_use_flash_attention", lambda _: False)
    assert not attention._probe_flash.__wrapped__(device, torch.bfloat16, 64)
