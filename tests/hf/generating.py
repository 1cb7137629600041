"""Prompts, and checks of replies against a stock model's forward on the whole text."""

import torch


def prompts_of(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, 100, (length,), generator=generator).tolist() for length in lengths]


# Replies cross the end of a page, start on one, and follow a single token.
PROMPTS = prompts_of(61, 1, 9, 64)


@torch.no_grad()
def stock_logits(stock, prompt, tokens):
    ids = torch.tensor([prompt + tokens[:-1]], device=next(stock.parameters()).device)
    return stock.eval()(input_ids=ids, use_cache=False).logits[0, -len(tokens) :].float().cpu()


def assert_right(stock, prompts, replies, temperature=1.0, bound=1e-4):
    for prompt, reply in zip(prompts, replies, strict=True):
        log_probs = (stock_logits(stock, prompt, reply.tokens) / temperature).log_softmax(1)
        expected = log_probs[range(len(reply.tokens)), reply.tokens]
        torch.testing.assert_close(torch.tensor(reply.log_probs), expected, atol=bound, rtol=0)


def assert_greedy_and_right(stock, prompts, replies):
    assert_right(stock, prompts, replies)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.tokens == stock_logits(stock, prompt, reply.tokens).argmax(1).tolist()
