"""The scheduler, with a cache that stores each token itself in place of its key."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardq.generation import scheduler
from shardq.generation.cache import PAGE, Cache
from shardq.generation.runner import Runner, rounded_rows
from shardq.generation.sampler import Sampling


def next_token(text):
    return sum(place * token for place, token in enumerate(text, 1)) % 11


@settings(max_examples=60)
@given(
    shapes=st.lists(
        st.tuples(st.sampled_from([1, 5, 63, 64, 65, 130]), st.integers(1, 70)), max_size=4
    ),
    n=st.integers(1, 3),
    slots=st.integers(1, 6),
    pages=st.integers(4, 9),
    chunk=st.sampled_from([40, 2048]),
)
def test_every_sample_sees_its_own_tokens_whatever_the_room(shapes, n, slots, pages, chunk):
    cache = Cache([], slots, pages, 4, torch.float32, torch.device("cpu"))
    pool = torch.full((pages + 1, PAGE), -1)
    cache.pools = [[pool]]

    def forward(tokens, step):
        assert len(tokens) <= max(chunk, slots)
        pool.view(-1)[step.places] = tokens
        lengths = (step.positions[step.starts[1:] - 1] + 1).tolist()
        rows = pool[cache.table[step.slots]].flatten(1).tolist()
        return torch.eye(11)[[next_token(row[:n]) for row, n in zip(rows, lengths, strict=True)]]

    prompts = [tuple((3 * place + length) % 11 for place in range(length)) for length, _ in shapes]
    greedy = Sampling(1, n, temperature=0)
    samples = scheduler.samples_of(prompts, greedy, [most for _, most in shapes])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "PREFILL_TOKENS", chunk)
        runner = Runner(forward, cache, samples, greedy)
        while runner.has_work():
            runner.step()
    for sample in samples:
        text = list(sample.prompt)
        for _ in range(sample.most):
            text.append(next_token(text))
        assert [*sample.prompt, *sample.reply.tokens] == text


def test_a_reply_that_outgrows_the_cache_is_an_error():
    greedy = Sampling(100, temperature=0)
    cache = Cache([], 1, 1, 1, torch.float32, torch.device("cpu"))
    samples = scheduler.samples_of([(1, 2)], greedy)
    runner = Runner(lambda tokens, step: torch.ones(1, 3), cache, samples, greedy)
    with pytest.raises(MemoryError, match=r"prompts\[0\] has 65 tokens with 63 new ones"):
        while runner.has_work():
            runner.step()


def test_few_sizes_of_graphs_waste_few_rows():
    sizes = {count: rounded_rows(count) for count in range(1, 257)}
    assert len(set(sizes.values())) <= 16
    assert all(count <= size < min(2 * count, count + 32) for count, size in sizes.items())
