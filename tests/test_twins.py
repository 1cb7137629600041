"""A kernel that gives a wrong result, or none, gives way to its reference."""

import sys
from types import SimpleNamespace

import pytest
import torch

from shardq import to_nf4
from shardq.kernels import feedback, grouped
from shardq.kernels.grouped import reference
from shardq.kernels.search import levels
from shardq.kernels.twins import twins_of


@pytest.fixture
def twins(monkeypatch):
    def make(slow, agrees, **functions):
        monkeypatch.setitem(sys.modules, "fast", SimpleNamespace(__all__=[*functions], **functions))
        return twins_of(slow, "fast", agrees)

    return make


def product_of(kernels, count):
    weight, ends = to_nf4(torch.eye(32).repeat(2, 1)), torch.tensor([1, count])
    input, out = torch.arange(count * 32.0).view(count, 32), torch.empty(count, 32)
    stack = weight.packed.view(2, 32, -1)
    kernels.product(input, None, stack, weight.row_format, False, ends, None, None, out)
    return input, out


@pytest.mark.parametrize("fault", [0.0, torch.nan])
@pytest.mark.usefixtures("fallback_allowed")
def test_a_product_that_is_wrong_only_for_many_tokens(twins, fault):
    calls = []

    def product(input, *rest):
        calls.append(len(input))
        reference.product(input, *rest)
        rest[-1][40:, 3] = fault

    kernels = twins(reference, grouped.agrees, product=product)
    for count in (4, 5):
        torch.testing.assert_close(*product_of(kernels, count))
    with pytest.warns(UserWarning, match="product failed .its result is not the reference's"):
        torch.testing.assert_close(*product_of(kernels, 41))
    torch.testing.assert_close(*product_of(kernels, 42))
    assert calls == [4, 4, 5, 41]


def test_in_the_other_tests_no_kernel_may_give_way(twins):
    kernels = twins(reference, grouped.agrees, product=lambda *args: None)
    for _ in range(2):  # Nor after a caller has caught the error.
        with pytest.raises(RuntimeError, match=r"SHARDQ_KERNELS=triton forbids .* product failed"):
            product_of(kernels, 4)


@pytest.mark.parametrize("sound", [True, False])
def test_rounding_is_compared_on_copies(sound):
    def fast(wanted, errors, scales, carry, *rest):
        feedback.round_tile(wanted, errors, scales, carry * sound, *rest)

    weights, carry = torch.randn(8, 40), torch.randn(8, 8).triu()
    codes, table = torch.zeros(8, 40, dtype=torch.uint8), levels(weights.device, "nf4")[:2]
    args = weights.clone(), weights.clone(), torch.full_like(weights, 3), carry, codes, table
    assert feedback.agrees(fast, feedback.round_tile, args) == sound
    assert torch.equal(args[0], weights) and torch.equal(args[1], weights) and not codes.any()
