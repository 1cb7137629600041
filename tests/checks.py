"""Assertions shared by the tests."""

import pytest
import torch

from shardq import NF4Tensor


def assert_same_bytes(actual, expected):
    assert isinstance(actual, NF4Tensor), type(actual)
    assert actual.shape == expected.shape
    assert actual.row_format.same_layout(expected.row_format)
    assert torch.equal(actual.packed.cpu(), expected.packed.cpu())


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def saved_for_backward(function):
    """Run `function`, and return its result with the tensors that autograd kept."""
    saved = []

    def keep(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        return function(), saved


def dense_elements(tensors):
    """The size of the largest floating-point tensor that is not packed."""
    dense = [t for t in tensors if t.is_floating_point() and not isinstance(t, NF4Tensor)]
    return max((t.numel() for t in dense), default=0)


def slow_on_cpu(*values):
    """A case for `parametrize` that a machine with no GPU runs only with --slow."""
    return pytest.param(*values, marks=pytest.mark.slow_on_cpu)
