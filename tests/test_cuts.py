"""The shards that FSDP2 makes of a packed weight join into the bytes of the whole one."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardq import to_nf4
from shardq.tensor.cuts import cut_of
from shardq.tensor.nf4 import as_swapped


def gathered_rows(shards, shape):
    """What each rank ends up with, where `torch.cat` stands for the all-gather."""
    cuts = [cut_of(shard, shape, len(shards)) for shard in shards]
    sent = [cut.payload(shard._rows) for cut, shard in zip(cuts, shards, strict=True)]
    assert len({payload.numel() for payload, _ in sent}) == 1
    for cut, (own, dim) in zip(cuts, sent, strict=True):
        rows = torch.cat([payload.reshape(own.shape) for payload, _ in sent], dim)
        if cut.joined:
            gathered, rows = rows, torch.full(cut.rows_shape, 255, dtype=torch.uint8)
            cut.join(gathered, rows)
        yield rows[: cut.rows_shape[0]]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data())
def test_any_cut_joins_into_the_whole_weight(data):
    ranks = data.draw(st.sampled_from([1, 2, 3, 4, 20]))
    block = data.draw(st.sampled_from([16, 32, 64]))
    leading = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=2))
    # The most that the last ranks can lack while every cut stays on a block edge.
    lacking = data.draw(st.integers(0, ranks - 1))
    columns = ranks * block * data.draw(st.integers(1, 3)) - lacking
    options = {"double_quant": data.draw(st.booleans()), "search": False}
    dense = torch.randn(*leading, columns, generator=torch.Generator().manual_seed(0))
    whole = to_nf4(dense, block, data.draw(st.sampled_from([2, 256])), **options)
    if len(leading) == 2 and data.draw(st.booleans()):
        whole = as_swapped(whole)
    dim = data.draw(st.integers(0, whole.dim() - 1))
    shards = [chunk.clone() for chunk in whole.chunk(ranks, dim)]
    shards += [whole.narrow(dim, 0, 0).clone()] * (ranks - len(shards))
    for rows in gathered_rows(shards, whole.shape):
        assert torch.equal(rows, whole._rows)


def test_scales_too_far_apart_are_dropped_as_in_the_whole_weight():
    dense = torch.randn(3, 6, 64) * 2.0 ** (-8 * torch.arange(6.0))[:, None]
    whole = to_nf4(dense.flatten(1))
    assert not whole.dequantize()[:, -64:].any()
    shards = [to_nf4(half.flatten(1)) for half in dense.chunk(2, 1)]
    for rows in gathered_rows(shards, whole.shape):
        assert torch.equal(rows, whole.packed)
