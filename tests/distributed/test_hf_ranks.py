"""What the ranks must agree on, and what one of them may do alone."""

import pytest
import torch

import shardq
from shardq import _world
from tests.hf import calibrated, tiny


@pytest.fixture
def folder(world, shared_path):
    if world.size == 1:
        pytest.skip("needs several ranks")
    if world.rank == 0:
        tiny.save(shared_path / "model", "qwen2")
    _world.gather(None)
    return shared_path / "model"


def test_arguments_that_differ_are_an_error_on_every_rank(world, folder):
    for odd, named in [
        ({"calibration": calibrated.batches()}, "calibration is None on rank 0, but given"),
        ({"adapter": folder}, "adapter"),
        ({"peft_config": None}, "peft_config"),
        ({"peft_config": tiny.lora(lora_alpha=1)}, "peft_config.lora_alpha is 4 on rank 0, but 1"),
        ({"replicate_adapter": True}, "replicate_adapter"),
        ({"vocab_size": 103}, "vocab_size"),
        ({"fsdp_options": {"reshard_after_forward": False}}, "fsdp_options"),
        ({"dtype": torch.bfloat16}, "dtype"),
        ({"block_size": 32}, "block_size=64.*block_size=32"),
        ({"rms_norm_eps": 1.0}, "config.rms_norm_eps"),
        ({"filter_fn": lambda _, name: "mlp" in name}, "q_proj.*dense"),
    ]:
        options = {"peft_config": tiny.lora()} | (odd if world.rank == 1 else {})
        with pytest.raises(ValueError, match=f"ranks differ in from_pretrained: .*{named}"):
            shardq.from_pretrained(folder, **options)

    model = shardq.from_pretrained(folder, peft_config=tiny.lora(), seed=world.rank)
    tiny.assert_same(model, shardq.from_pretrained(folder, peft_config=tiny.lora()))
    with pytest.raises(ValueError, match="ranks differ in export: format"):
        shardq.export(model, folder / "out", "merged" if world.rank else "adapter")
