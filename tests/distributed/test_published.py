"""Files whose rows are not the weight's rows, on any number of ranks."""

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import shardq
from shardq import _world
from shardq.parallel import shards
from tests.distributed.test_placements import slow
from tests.hf import published


@pytest.mark.parametrize("kind", ["awq", slow("gptq-asymmetric"), slow("modelopt")])
@pytest.mark.filterwarnings("error:Quantizing")
def test_each_rank_holds_its_rows_exactly(kind, world, shared_path):
    made = published.stored(kind, shared_path / "model") if _world.rank() == 0 else None
    folder, decoded = _world.gather(made)[0]
    model, expected = shardq.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(decoded)
    packed = 0
    for name, weight in model.named_parameters():
        assert isinstance(weight, DTensor)
        shard, first = shards.local(weight), shards.first_index(weight)
        assert len(shard) < len(weight) or world.size == 1
        if isinstance(shard, shardq.NF4Tensor):
            shard, packed = shard.dequantize(), packed + 1
        assert torch.equal(shard.cpu(), expected.get_parameter(name)[first : first + len(shard)])
    assert packed >= 5
