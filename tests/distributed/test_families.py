"""Each family against the stock model on the decoded weights, from loading to its exports."""

import warnings

import pytest
import torch
from peft import PeftModel
from torch.distributed.tensor import DTensor

import shardq
from shardq import NF4Tensor, _world
from shardq.hf import tree
from shardq.hf.adapters import targets
from shardq.hf.load.build import dense_model
from shardq.parallel import shards
from tests.hf import families, tiny

QUICK = ("qwen3_5_moe", "t5")
NAMES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in families.FAMILIES
]


def stock(name, folder, device):
    model = families.FAMILIES[name].model_class.from_pretrained(folder, dtype=torch.float32)
    return model.to(device)


@pytest.mark.parametrize("name", NAMES)
def test_family(name, world, shared_path):
    if world.size > 2:
        pytest.skip("one and two ranks cover this")
    family, device, base = families.FAMILIES[name], world.device, shared_path / "base"
    with _world.together():
        if world.rank == 0:
            families.save(base, name)
    blank = dense_model(families.config_of(name), None)
    lora = targets.lora_config(blank, r=2, lora_alpha=4, task_type=family.task)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The model has no place|The checkpoint has no")
        model = tiny.perturb_(shardq.from_pretrained(base, peft_config=lora))
    assert tree.plain_class(tree.base_model(model)) is family.model_class
    packed = [p for p in model.parameters() if isinstance(shards.local(p), NF4Tensor)]
    assert packed and all(isinstance(weight, DTensor) for weight in packed)
    adapted = {n for n, m in tree.layers(tree.base_model(model)) if tree.is_adapted(m)}
    assert {n.rpartition(".")[0] for n, p in blank.named_parameters() if "experts." in n} <= adapted

    shardq.export(model, shared_path / "adapter")
    shardq.export(model, shared_path / "merged", "merged")
    decoded = tiny.decode_(shardq.quantize_(stock(name, base, device)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        expected = PeftModel.from_pretrained(decoded, shared_path / "adapter", is_trainable=True)
    batch = families.batch_of(name, device)
    if name == "rwkv":  # In eval mode the stock model halves its weights, but not its adapter's.
        decoded.config.rescale_every = 0
        torch.testing.assert_close(
            *(m.eval()(**batch, use_cache=True).loss for m in (model, expected))
        )
        batch["use_cache"] = False  # Even the stock model has no backward through its cache.
    loss, wanted = (m.eval()(**batch).loss for m in (model, expected))
    torch.testing.assert_close(loss, wanted)
    loss.backward()
    wanted.backward()
    ours, theirs = (
        {n: shards.whole(p.grad) for n, p in m.named_parameters() if p.requires_grad}
        for m in (model, expected)
    )
    assert all(gradient.any() for gradient in ours.values())
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)

    merged, report = family.model_class.from_pretrained(
        shared_path / "merged", output_loading_info=True
    )
    assert not any(report.values()), report
    torch.testing.assert_close(merged.to(device)(**batch).loss, loss, rtol=1e-4, atol=1e-4)
    tiny.assert_same(shardq.from_pretrained(base, adapter=shared_path / "adapter"), model)
