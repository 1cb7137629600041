import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from shardq.nn import loss
from shardq.nn.loss import LogitRule, Logits, token_divergences, token_log_probs
from tests.checks import relative_error


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
@pytest.mark.parametrize("trained", ["", "weight", "bias", "weight bias"])
@pytest.mark.parametrize("rule", [LogitRule(), LogitRule(0.5, 2.0)])
def test_each_token_has_its_own_gradient(device, monkeypatch, rule, trained, dtype, bound):
    monkeypatch.setattr(loss, "_CHUNK_TOKENS", 7)
    shapes = {"hidden": (20, 16), "weight": (101, 16), "bias": (101,)}
    tensors = [
        (0.5 * torch.randn(shape, device=device))
        .to(dtype)
        .requires_grad_(name in f"hidden {trained}")
        for name, shape in shapes.items()
    ]
    targets, upstream = torch.randint(101, (20,), device=device), torch.randn(20, device=device)
    logits = rule.apply(F.linear(*(tensor.float() for tensor in tensors)))
    results = (
        token_log_probs(Logits(*tensors, rule), targets),
        -F.cross_entropy(logits, targets, reduction="none"),
    )
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    ours, expected = ((r, *torch.autograd.grad(r, wanted, upstream)) for r in results)
    assert max(map(relative_error, ours, expected)) < bound


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("trained", ["", "weight", "rows", "whole logits"])
def test_divergences_are_torchs(device, monkeypatch, trained, reverse):
    monkeypatch.setattr(loss, "_CHUNK_TOKENS", 7)
    monkeypatch.setattr(loss, "FLOAT_LOGITS", 3 * 101)
    hidden, weight, values, *taught = (
        torch.randn(shape, device=device)
        for shape in ((20, 16), (101, 16), (2, 16), (20, 8), (101, 8), (101,))
    )
    wanted = [hidden, *{"weight": [weight], "rows": [values]}.get(trained, [])]
    for tensor in wanted:
        tensor.requires_grad_()
    rule, rows = LogitRule(0.5, 2.0), (torch.tensor([3, 50], device=device), values)
    whole = rule.apply(hidden @ weight.index_copy(0, *rows).T)
    own = Logits(whole) if trained == "whole logits" else Logits(hidden, weight, None, rule, rows)
    pair = [(x / 0.7).log_softmax(-1) for x in (whole, F.linear(*taught))]
    results = (
        token_divergences(own.at(0.7), Logits(*taught).at(0.7), reverse),
        F.kl_div(*pair[:: -1 if reverse else 1], reduction="none", log_target=True).sum(-1),
    )
    upstream = torch.randn(20, device=device)
    ours, expected = (
        (r, *torch.autograd.grad(r, wanted, upstream, retain_graph=True)) for r in results
    )
    assert max(map(relative_error, ours, expected)) < 1e-5


@pytest.mark.parametrize("taught", [False, True])
@pytest.mark.parametrize("trained", [False, True])
def test_loss_never_holds_all_logits(trained, taught):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if torch.is_tensor(result):
                self.elements = max(self.elements, result.numel())
            return result

    hidden, weight = torch.randn(5000, 8, requires_grad=True), torch.randn(300, 8)
    logits = Logits(hidden, weight.requires_grad_(trained))
    with Largest() as largest:
        if taught:
            values = token_divergences(logits, Logits(hidden.detach(), -weight.detach()), False)
        else:
            values = token_log_probs(logits, torch.randint(300, (5000,)))
        values.sum().backward()
    assert largest.elements == loss.chunk_tokens(300) * 300 < 5000 * 300 / 2
