import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from shardq.nn import loss
from shardq.nn.loss import LogitRule, token_log_probs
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
        token_log_probs(*tensors, targets, rule),
        -F.cross_entropy(logits, targets, reduction="none"),
    )
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    ours, expected = ((r, *torch.autograd.grad(r, wanted, upstream)) for r in results)
    assert max(map(relative_error, ours, expected)) < bound


@pytest.mark.parametrize("trained", [False, True])
def test_loss_never_holds_all_logits(trained):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if torch.is_tensor(result):
                self.elements = max(self.elements, result.numel())
            return result

    hidden, weight = torch.randn(5000, 8, requires_grad=True), torch.randn(300, 8)
    weight.requires_grad_(trained)
    with Largest() as largest:
        token_log_probs(hidden, weight, None, torch.randint(300, (5000,))).sum().backward()
    assert largest.elements == loss.chunk_tokens(300) * 300 < 5000 * 300 / 2
