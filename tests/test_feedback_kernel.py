"""The Triton kernel that rounds a tile of inputs gives what plain torch gives."""

import pytest
import torch

from shardq.kernels import feedback
from shardq.kernels.search import levels

pytest.importorskip("triton")


@pytest.mark.parametrize(("count", "outputs"), [(64, 40), (5, 32), (1, 3)])
def test_matches_the_reference(count, outputs, device):
    from shardq.kernels.triton.feedback import round_tile

    weights, scales = torch.randn(2, count, outputs, device=device)
    scales = (scales + 2 * scales.sign()) * (torch.arange(outputs, device=device) != 1)
    carry = (torch.randn(count, count + 1, device=device) / 8).triu()[:, :count]
    results = []
    for function in (round_tile, feedback.round_tile):
        errors, codes = weights.clone(), torch.empty_like(weights, dtype=torch.uint8)
        function(weights + 0.1, errors, scales, carry, codes, levels(device, "nf4")[:2])
        results.append((codes, errors))
    torch.testing.assert_close(*results)
