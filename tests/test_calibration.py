"""`quantize_(model, calibration=batches)` on models in plain torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardq import NF4Tensor, quantize_
from shardq.quantize import calibration, solver


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 80), nn.Linear(32, 80), nn.Linear(80, 32)
        self.drop, self.runs = nn.Dropout(0.5), 0

    def forward(self, x, notes):
        self.runs += 1
        x = x + notes.setdefault("first", x)
        return self.down(self.drop(F.silu(self.gate(x)) * self.up(x)))


class Net(nn.Module):
    def __init__(self, wiring="chain"):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.enter, self.leave = nn.Linear(32, 32), nn.Linear(32, 32)
        self.layers = nn.ModuleList(Block() for _ in range(3))
        self.head, self.wiring = nn.Linear(32, 50), wiring

    def forward(self, input_ids, attention_mask=None):
        x, notes, outputs = self.enter(self.embed(input_ids)), {}, []
        for layer in self.layers[:: -1 if self.wiring == "reversed" else 1]:
            x = x + layer(x, notes) if self.wiring == "residual" else layer(x, notes)
            if self.wiring == "in place":
                x *= 2
            outputs.append(x)
        return self.head(self.leave(x + outputs[0] if self.wiring == "skip" else x))


def batches():
    return list(torch.randint(50, (3, 2, 20), generator=torch.Generator().manual_seed(1)))


def packed(model):
    return {name: p.packed for name, p in model.named_parameters() if isinstance(p, NF4Tensor)}


def by_whole_forwards(dense, like):
    """The bytes that the solver gives for moments taken the obvious way."""
    moments, dense = {}, copy.deepcopy(dense).eval()
    for name in packed(like):

        def add(_, args, name=name):
            x = args[0].flatten(0, -2)
            moments[name] = moments.get(name, 0) + x.T @ x

        dense.get_submodule(name.removesuffix(".weight")).register_forward_pre_hook(add)
    with torch.no_grad():
        for batch in batches():
            dense(batch)
        return {
            name: solver.solve(
                dense.get_parameter(name),
                solver.usage_of(total, 120),
                like.get_parameter(name).row_format,
                False,
            )
            for name, total in moments.items()
        }


@pytest.mark.parametrize("wiring", ["chain", "residual", "skip", "in place", "reversed"])
def test_every_weight_sees_the_dense_models_inputs(wiring):
    dense = Net(wiring)
    model = quantize_(copy.deepcopy(dense), calibration=iter(batches()))
    assert len(packed(model)) == 11
    torch.testing.assert_close(packed(model), by_whole_forwards(dense, model))
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    if wiring not in ("residual", "skip"):
        assert [layer.runs for layer in model.layers] == [3, 3, 3]


def test_moments_that_do_not_fit_together_take_several_runs(monkeypatch):
    dense = Net()
    monkeypatch.setattr(calibration, "MOST_MOMENT_BYTES", 1)
    with torch.inference_mode():
        model = quantize_(copy.deepcopy(dense), calibration=batches())
    assert [layer.runs for layer in model.layers] == [9, 9, 9]
    torch.testing.assert_close(packed(model), by_whole_forwards(dense, model))


def test_padding_counts_for_nothing():
    dense, mask = Net(), (torch.arange(25) < 20).expand(2, -1)
    models = [
        quantize_(
            copy.deepcopy(dense),
            calibration=[
                {"input_ids": F.pad(ids, (0, 5), value=pad), "attention_mask": mask}
                for ids in batches()
            ],
        )
        for pad in (0, 7)
    ]
    torch.testing.assert_close(*map(packed, models))


def test_a_sequential_takes_features():
    dense = nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True), nn.Linear(64, 64))
    x = torch.randn(600, 4) @ torch.randn(4, 64)
    plain = quantize_(copy.deepcopy(dense))
    model = quantize_(copy.deepcopy(dense), calibration=x[:500].split(100))
    errors = [F.mse_loss(m(x[500:]), dense(x[500:])) for m in (model, plain)]
    assert errors[0] < 0.3 * errors[1]


def test_what_sees_too_little_keeps_the_plain_bytes():
    dense = Net()
    dense.unused = nn.Linear(32, 32)
    plain = packed(quantize_(copy.deepcopy(dense)))
    with pytest.warns(UserWarning, match="1 of 12 matrices .* unused.weight"):
        model = quantize_(copy.deepcopy(dense), calibration=batches())
    assert [name for name, rows in packed(model).items() if rows.equal(plain[name])] == [
        "unused.weight"
    ]
    with pytest.warns(UserWarning, match="12 of 12 matrices"):
        torch.testing.assert_close(packed(quantize_(dense, calibration=[batches()[0][0]])), plain)


def test_inputs_that_overflow_keep_the_plain_bytes():
    dense = Net()
    dense.layers[1].down.bias.data[0] = torch.inf
    with pytest.warns(UserWarning, match="4 of 11 matrices"):
        quantize_(dense, calibration=batches())


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ([], ValueError, "is empty"),
        ("some text", TypeError, "pass a list of batches"),
        (128, TypeError, "pass a list of batches"),
        (["some text"], TypeError, "batch 0 is 'some text'"),
        ([{"input_ids": [1, 2]}], TypeError, "return_tensors"),
        ([torch.zeros(1, 0, dtype=torch.long)], ValueError, "no tokens"),
        ([*batches(), {"tokens": batches()[0]}], TypeError, "tokens"),
    ],
)
def test_bad_batches_leave_the_model_as_it_was(given, error, message):
    model = Net()
    with pytest.raises(error, match=message):
        quantize_(model, calibration=given)
    assert not packed(model)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


def test_the_meta_device_is_refused():
    with pytest.raises(ValueError, match="meta device"):
        quantize_(Net().to("meta"), calibration=batches())
