"""Building without weights, as one rank of a simulated world."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig

import shardq
from shardq.hf.load import build
from shardq.parallel.replicas.unmanaged import UnmanagedParameters
from tests.hf import tiny


@pytest.fixture
def eight_fake_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    yield
    dist.destroy_process_group()


def test_only_packed_weights_and_ends_are_sharded(saved, eight_fake_ranks, device, monkeypatch):
    config = AutoConfig.from_pretrained(saved())
    model = build.build(config, peft_config=tiny.lora(), replicate_adapter=True)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert len(build.block_places(model)) == 2
    assert sum(isinstance(p, DTensor) for p in model.parameters()) == 2 * 7 + 2

    shardq.load_weights_(model, saved())
    tokens = tiny.TOKENS.to(device)
    model(tokens, labels=tokens).loss.backward()
    model.zero_grad()
    monkeypatch.setattr(UnmanagedParameters, "_take", lambda _: pytest.fail("walked it again"))
    model(tokens, labels=tokens).loss.backward()
    assert all(type(p.grad) is torch.Tensor for p in model.parameters() if p.requires_grad)


def test_the_keyword_without_a_process_group(saved, device):
    options = {"peft_config": tiny.lora(modules_to_save=["lm_head"]), "dtype": torch.bfloat16}
    model = shardq.from_pretrained(saved(), replicate_adapter=True, **options)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    model.set_requires_gradient_sync(False)
    tiny.assert_same_logits(model, shardq.from_pretrained(saved(), **options), device)
