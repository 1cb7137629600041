import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardq.generation.sampler import Sampling, choose


@given(
    words=st.integers(1, 700),
    temperature=st.floats(0.2, 3),
    top_k=st.integers(0, 20),
    top_p=st.sampled_from([1.0, 0.95, 0.5, 1e-6]),
)
def test_even_draws_give_each_token_its_share(device, words, temperature, top_k, top_p):
    torch.manual_seed(words)
    logits, count = 3 * torch.randn(words, device=device), 1000
    draws = torch.arange(1, count + 1, dtype=torch.float64, device=device) / count
    settings = Sampling(1, 1, temperature, top_k, top_p)
    tokens, log_probs = choose(logits.expand(count, -1), draws, settings)

    probs, order = (logits.double() / temperature).softmax(0).sort(descending=True)
    probs = probs[: top_k or None] / probs[: top_k or None].sum()
    probs = probs[probs.cumsum(0) - probs < top_p]
    expected = (
        torch.zeros_like(logits).double().index_put((order[: len(probs)],), probs / probs.sum())
    )
    shares = tokens.bincount(minlength=words) / count
    assert (shares - expected).abs().max() <= 1.01 / count and expected[tokens].min() > 0
    torch.testing.assert_close(log_probs, (logits / temperature).log_softmax(0)[tokens])


@pytest.mark.parametrize("draw", [2.0**-53, 1.0])
def test_no_draw_reaches_a_token_that_has_no_chance(device, draw):
    logits = torch.full((1, 600), -torch.inf, device=device)
    logits[0, 300:303] = 0
    tokens, _ = choose(logits, logits.new_tensor([draw], dtype=torch.float64), Sampling(1))
    assert tokens.item() == (302 if draw == 1 else 300)
