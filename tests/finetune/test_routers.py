"""The routers' auxiliary loss and the experts' load, against the stock model's."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from peft import PeftModel

from shardq import _world, export
from shardq.finetune.run.step import Stepper
from shardq.parallel import shards
from tests.finetune import tiny
from tests.finetune.test_model import load
from tests.hf.tiny import decode_, loaded_whole, perturb_

WEIGHT, EXPERTS = 0.5, 6
KINDS = {
    "qwen3_moe": ("gate", {"num_experts": EXPERTS, "moe_intermediate_size": 64}),
    "gpt_oss": ("router", {"num_local_experts": EXPERTS}),
}
ROWS = [np.arange(5, 5 + count) * 3 for count in (14, 5, 9)]
SEQUENCES = [[(ids, np.ones(len(ids), bool))] for ids in ROWS]


@pytest.fixture(scope="module", autouse=True)
def _group():
    _world.join()
    yield
    dist.destroy_process_group()


def make(folder, kind, **changes):
    sizes = {"num_experts_per_tok": 2, "router_aux_loss_coef": WEIGHT, **KINDS[kind][1]}
    return tiny.make_model(folder, kind, **sizes, **changes)


@pytest.mark.parametrize(("kind", "activations"), [("qwen3_moe", "recompute"), ("gpt_oss", "keep")])
def test_a_trained_router_gets_the_models_own_loss(tmp_path, device, kind, activations):
    folder = make(tmp_path / "base", kind)
    flags = f"--train-modules {KINDS[kind][0]} --activations {activations} --max-grad-norm 0"
    model, options = load(folder, device, *flags.split(), "--micro-batch-size", "2")
    export(perturb_(model.module), tmp_path / "adapter")
    stepper, ours = Stepper(model, options), {}
    stepper.optimizer.step = lambda: ours.update(
        (n, shards.local(p.grad).cpu())
        for n, p in model.module.named_parameters()
        if p.requires_grad
    )
    logged = stepper.train(SEQUENCES, 0.0, 1)

    base = decode_(loaded_whole(folder, "cpu"))
    stock = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).eval()
    tokens, loss, balance, load_ = sum(map(len, ROWS)), 0, 0, 0
    for ids in (torch.from_numpy(row)[None] for row in ROWS):
        output = stock(ids, output_router_logits=True)
        logits = output.logits[0, :-1]
        loss += torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="sum")
        balance += output.aux_loss * ids.numel() / tokens
        chosen = torch.stack(output.router_logits).topk(2).indices.flatten(1)
        load_ += torch.nn.functional.one_hot(chosen, EXPERTS).sum(1).float()
    loss = loss / (tokens - len(ROWS))
    (loss + WEIGHT * balance).backward()
    expected = {
        "loss": loss.item(),
        "router_loss": balance.item(),
        "expert_load_max": (load_.amax(1) / load_.mean(1)).mean().item(),
        "experts_idle": (load_ == 0).float().mean().item(),
    }
    assert {name: logged[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    theirs = {name: stock.get_parameter(name).grad for name in ours}
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def test_a_frozen_router_adds_nothing_whatever_its_config_says(tmp_path, device):
    logged = [
        Stepper(
            *load(make(tmp_path / str(on), "qwen3_moe", output_router_logits=on), device)
        ).train(SEQUENCES, 0.0, 1)
        for on in (False, True)
    ]
    assert logged[0] == logged[1] and "router_loss" not in logged[0]
    assert logged[0]["expert_load_max"] > 1
