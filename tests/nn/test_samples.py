import torch
from hypothesis import given
from hypothesis import strategies as st

from shardq.nn.samples import Unpadding, rounded_count


@given(
    rows=st.lists(st.tuples(st.integers(0, 4), st.integers(1, 5)), min_size=1, max_size=4),
    rounds=st.booleans(),
)
def test_padding_is_dropped_and_put_back(device, rows, rounds):
    first, length = torch.tensor(rows).T[..., None]
    kept, starts = (
        (torch.arange(9) >= first) & (torch.arange(9) < first + length),
        torch.arange(9) == first,
    )
    tokens = Unpadding(kept, starts, rounds, device)
    padded = torch.randn(len(rows), 9, 2, device=device, requires_grad=True)
    flat, samples = tokens.unpad(padded), tokens.samples()
    assert len(flat) == (rounded_count if rounds else int)(int(length.sum()))
    assert samples.cu_seqlens.diff()[: len(rows)].tolist() == length.flatten().tolist()
    assert (
        samples.cu_seqlens[-1] == len(flat) and samples.cu_seqlens.diff().max() <= samples.longest
    )
    assert torch.equal(samples.firsts.unique(), samples.cu_seqlens.unique()[:-1])
    weights = kept[..., None].to(padded).expand_as(padded)
    assert torch.equal(tokens.pad(flat), padded * weights)
    assert torch.equal(torch.autograd.grad(tokens.pad(flat).sum(), padded)[0], weights)


def test_a_few_counts_serve_all_batches_at_little_cost():
    counts = {count: rounded_count(count) for count in range(2048, 4097)}
    assert len(set(counts.values())) == 17
    assert all(count <= rounded < count * 1.0625 for count, rounded in counts.items())
