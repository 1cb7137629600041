import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from shardq import to_nf4
from shardq.hf.optimize.linears import Products
from shardq.nn import lora
from shardq.nn.int8 import measure
from shardq.nn.lora import Projection, project
from tests.checks import relative_error, saved_for_backward


def make(device, columns, parts):
    """`parts` are (outputs, rank, whether there is a bias); rank 0 is no adapter."""

    def draw(*shape):
        return (0.1 * torch.randn(shape, device=device)).requires_grad_()

    return [
        Projection(
            to_nf4(draw(outputs, columns)),
            draw(outputs) if bias else None,
            *((draw(rank, columns), draw(outputs, rank), 0.3 + index) if rank else ()),
        )
        for index, (outputs, rank, bias) in enumerate(parts)
    ]


def by_definition(input, projections):
    input = input.float()
    outputs = [
        F.linear(input, p.weight.dequantize(), p.bias)
        + (0 if p.down is None else F.dropout(input, p.dropout) @ p.down.T @ p.up.T * p.scale)
        for p in projections
    ]
    return torch.cat(outputs, -1)


def errors(input, projections, peaks=None):
    """The relative error of the output, then of each gradient."""
    trained = [input, *(t for p in projections for t in p[1:4] if t is not None)]
    with torch.random.fork_rng([input.device] if input.is_cuda else []):
        ours = project(input, projections, peaks)
    outputs = ours, by_definition(input, projections)
    upstream = torch.randn_like(outputs[0])
    results = [(out, *torch.autograd.grad(out, trained, upstream.to(out))) for out in outputs]
    return [relative_error(*pair) for pair in zip(*results, strict=True)]


PARTS = st.tuples(st.integers(2, 70), st.sampled_from([0, 1, 16, 20]), st.booleans())


@given(columns=st.integers(2, 130), parts=st.lists(PARTS, min_size=1, max_size=3))
def test_any_shapes_give_the_definition(device, columns, parts):
    input = torch.randn(2, 5, columns, device=device, requires_grad=True)
    assert max(errors(input, make(device, columns, parts))) < 1e-4


@pytest.mark.parametrize(("int8", "bound"), [(False, 0.01), (True, 0.02)])
@pytest.mark.parametrize(
    "parts", [[(128, 16, False)], [(192, 4, True), (64, 0, False), (64, 8, True)]]
)
def test_16_and_8_bits_are_close(device, parts, int8, bound):
    input = torch.randn(3, 50, 320, device=device)
    input[..., 7] *= 30  # An outlier, as real activations have.
    projections = make(device, 320, parts)
    peaks = measure([p.weight for p in projections], torch.bfloat16) if int8 else None
    assert max(errors(input.bfloat16().requires_grad_(), projections, peaks)) < bound


def test_odd_shapes_stay_in_16_bits_when_int8_is_asked_for(device):
    input = torch.empty(0, device=device)
    for columns, outputs in ((64, 70), (70, 64), (64, 64)):
        weight = make(device, columns, [(outputs, 0, False)])[0].weight
        assert (Products(True).peaks_for("", [weight], input) is None) == (columns != outputs)


@pytest.mark.parametrize("int8", [False, True])
def test_each_adapter_drops_its_own_input(device, int8):
    projections = make(device, 64, [(64, 4, True), (64, 0, False), (128, 2, False)])
    projections = [p if p.down is None else p._replace(dropout=0.5) for p in projections]
    input = torch.randn(3, 8, 64, device=device, requires_grad=True)
    peaks = measure([p.weight for p in projections], input.dtype) if int8 else None
    assert max(errors(input, projections, peaks)) < (0.02 if int8 else 1e-5)


def test_int8_leaves_a_small_adapter_its_precision(device):
    (p,), input = make(device, 128, [(128, 16, False)]), torch.randn(9, 128, device=device)
    peaks, adapted = measure([p.weight], input.dtype), p._replace(scale=1e-3)
    update = project(input, [adapted], peaks) - project(input, [Projection(p.weight)], peaks)
    assert relative_error(update, 1e-3 * input @ p.down.T @ p.up.T) < 0.01


def test_autocast_chooses_the_dtype(device):
    projections, input = make(device, 64, [(8, 2, True)]), torch.randn(4, 64, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        output = project(input, projections)
        output.sum().backward()
    assert output.dtype == torch.bfloat16 and projections[0].down.grad.dtype == torch.float32
    assert relative_error(output, by_definition(input, projections)) < 0.01


def test_no_weight_is_saved_and_the_last_product_is_not_recomputed(device, monkeypatch):
    projections = make(device, 64, [(64, 2, False)])
    input = torch.randn(4, 64, device=device, requires_grad=True)
    _, saved = saved_for_backward(lambda: project(input, projections))
    assert [tuple(t.shape) for t in saved] == [(4, 64), (2, 64), (64, 2)]
    calls, forward = [], lora.Joined.forward
    monkeypatch.setattr(lora.Joined, "forward", lambda *args: calls.append(forward(*args)))

    def twice(x):
        return project(project(x, projections), projections)

    checkpoint(twice, input, use_reentrant=False).sum().backward()
    assert len(calls) == 3


def test_a_recomputed_block_can_decode_once_for_backward_and_holds_nothing(device, monkeypatch):
    first, last = make(device, 64, [(64, 2, True)]), make(device, 64, [(8, 3, False)])
    input = torch.randn(4, 64, device=device, requires_grad=True)
    decoded, decode = [], lora.Joined.merged_weight

    def counted(*args):
        weight = decode(*args)
        decoded.append(weakref.ref(weight))
        return weight

    def block(x):
        return project(project(x, first), last)

    monkeypatch.setattr(lora.Joined, "merged_weight", counted)
    results = []
    for function, decodes in ((lora.saving_decoded()(block), 4), (block, 5)):
        decoded.clear()
        output = checkpoint(function, input, use_reentrant=False)
        assert [weight() for weight in decoded] == [None, None]
        results.append(torch.autograd.grad(output.square().sum(), (input, *first[0][1:4])))
        assert [weight() for weight in decoded] == [None] * decodes
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_wrong_width_is_refused(device):
    with pytest.raises(ValueError, match=r"\(4, 60\) does not fit"):
        project(torch.ones(4, 60, device=device), make(device, 64, [(8, 2, False)]))
