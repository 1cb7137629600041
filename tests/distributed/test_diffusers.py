"""A Flux transformer, from the files that diffusers writes to the ones that it reads."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardq
from shardq import NF4Tensor, _world
from shardq.parallel import shards
from tests.hf import tiny

SIZES = {
    **{"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (8, 12, 12)},
    **{"attention_head_dim": 32, "num_attention_heads": 2},
    **{"joint_attention_dim": 64, "pooled_projection_dim": 64},
}


def output_of(model, device):
    generator = torch.Generator().manual_seed(0)
    shapes = {"hidden_states": (2, 6, 4), "encoder_hidden_states": (2, 5, 64), "timestep": (2,)}
    shapes |= {"pooled_projections": (2, 64), "img_ids": (6, 3), "txt_ids": (5, 3)}
    inputs = {k: torch.rand(shape, generator=generator).to(device) for k, shape in shapes.items()}
    return model(**inputs).sample


def test_flux_loads_shards_trains_and_exports(world, shared_path):
    if world.size > 2:
        pytest.skip("one and two ranks cover this")
    flux, device = pytest.importorskip("diffusers").FluxTransformer2DModel, world.device
    with _world.together():
        if world.rank == 0:
            flux(**SIZES).save_pretrained(shared_path / "transformer", max_shard_size="500KB")
    with torch.device("meta"):
        base = shardq.quantize_(flux(**SIZES))
        model = get_peft_model(base, LoraConfig(r=2, target_modules=["to_q", "to_v", "proj_mlp"]))
    for module in (*base.transformer_blocks, *base.single_transformer_blocks, model):
        fully_shard(module, mesh=world.mesh)
    tiny.perturb_(shardq.load_weights_(model, shared_path, subfolder="transformer"))
    weight = base.transformer_blocks[0].attn.to_k.weight
    assert isinstance(weight, DTensor) and isinstance(weight.to_local(), NF4Tensor)

    shardq.export(model, shared_path / "adapter")
    shardq.export(model, shared_path / "merged", "merged")
    stock = shardq.quantize_(flux.from_pretrained(shared_path / "transformer").to(device))
    expected = PeftModel.from_pretrained(
        tiny.decode_(stock), shared_path / "adapter", is_trainable=True
    )
    outputs = [output_of(each, device) for each in (model, expected)]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.square().mean().backward()
    ours, theirs = (
        {n: shards.whole(p.grad) for n, p in each.named_parameters() if p.requires_grad}
        for each in (model, expected)
    )
    torch.testing.assert_close(ours, theirs)
    merged = flux.from_pretrained(shared_path / "merged").to(device)
    torch.testing.assert_close(output_of(merged, device), outputs[0], rtol=1e-4, atol=1e-4)
    with pytest.raises(FileExistsError, match="holds the model that was loaded"):
        shardq.export(model, shared_path / "transformer", "merged")
