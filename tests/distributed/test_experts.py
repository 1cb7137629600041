"""Expert parallelism against one process with stock transformers and PEFT."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import shardq
from shardq import NF4Tensor, _world
from shardq.hf.optimize.experts import expert_layers
from shardq.parallel import shards
from tests.hf import mixtures, tiny


@pytest.fixture(autouse=True)
def _several_ranks(world):
    if world.size == 1:
        pytest.skip("tokens travel between ranks")


def saved(world, path, family="qwen3_moe", **fields):
    with _world.together():
        if world.rank == 0:
            mixtures.save(path / "base", family, **fields)
    return path / "base"


def tokens_of(rank, device):
    """Ranks differ in length, and the last has so few tokens that most experts get none of them."""
    count = 2 if rank == _world.size() - 1 else 9 + 2 * rank
    return (torch.arange(count, device=device)[None] * (rank + 2) + 3) % 101


def trained_gradients(model):
    return {n: shards.whole(p.grad) for n, p in model.named_parameters() if p.requires_grad}


def assert_step_is_that_of_one_process(model, folder, world):
    expected = mixtures.stock_twin(model, folder, mixtures.lora(), world.device)
    batches = [tokens_of(rank, world.device) for rank in range(world.size)]
    losses = torch.stack([expected(ids, labels=ids).loss for ids in batches])
    losses.mean().backward()
    loss = model(batches[world.rank], labels=batches[world.rank]).loss
    loss.backward()
    torch.testing.assert_close(loss, losses[world.rank])
    ours, theirs = trained_gradients(model), trained_gradients(expected)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def load(folder, **keywords):
    return shardq.from_pretrained(folder, peft_config=mixtures.lora(), **keywords)


def experts_in_a_forward(model, device):
    """How many experts of the first layer this rank holds while the layer runs."""
    layer, held = next(expert_layers(model)), []

    def count(*_):
        held.append(len(shards.local(layer.experts.down_proj)))

    with layer.experts.register_forward_pre_hook(count), torch.no_grad():
        model(tokens_of(0, device))
    return held[0]


CASES = {
    "uneven": ("qwen3_moe", {"num_experts": 5}, {}),
    "more ranks than experts": ("qwen3_moe", {"num_experts": 2}, {"replicate_adapter": True}),
    "biases": ("gpt_oss", {}, {}),
    "llama 4": ("llama4_text", {}, {"replicate_adapter": True}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("error:shardq leaves")
def test_experts_stay_and_tokens_travel(world, shared_path, case):
    family, fields, keywords = CASES[case]
    folder = saved(world, shared_path, family, **fields)
    model = tiny.perturb_(load(folder, expert_parallel=world.size, **keywords))
    shardq.optimize_(model, activations="keep" if case == "biases" else "recompute").train()
    stack = next(expert_layers(model)).experts.down_proj
    assert isinstance(stack, DTensor) and isinstance(stack.to_local(), NF4Tensor)
    held = _world.gather(experts_in_a_forward(model, world.device))
    assert sum(held) == len(stack) and max(held) == -(-len(stack) // world.size)
    assert_step_is_that_of_one_process(model, folder, world)


@pytest.mark.parametrize("replicas", [1, 2])
def test_composed_with_fsdp_and_hsdp(world, shared_path, replicas):
    if world.size != 4:
        pytest.skip("needs a 2 x 2 mesh")
    folder, mesh = saved(world, shared_path), world.mesh
    if replicas == 2:
        mesh = init_device_mesh(world.device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
    model = tiny.perturb_(load(folder, expert_parallel=2, mesh=mesh))
    assert experts_in_a_forward(model, world.device) == 3
    assert_step_is_that_of_one_process(model, folder, world)


def test_checkpoints_and_exports_move_between_layouts(world, shared_path):
    folder = saved(world, shared_path)
    model = tiny.perturb_(load(folder, expert_parallel=world.size))
    expected = tiny.contents(model)
    degrees = [degree for degree in range(1, world.size + 1) if world.size % degree == 0]
    for degree in degrees:
        shardq.save_checkpoint(shared_path / "checkpoint", model)
        model = load(folder, expert_parallel=degree, search=False, seed=1)
        shardq.load_checkpoint(shared_path / "checkpoint", model)
        torch.testing.assert_close(tiny.contents(model), expected, rtol=0, atol=0)
    shardq.export(model, shared_path / "merged", "merged")
    merged = AutoModelForCausalLM.from_pretrained(shared_path / "merged")
    tiny.assert_same_logits(model, merged.to(world.device), world.device)


def test_a_degree_that_does_not_fit_is_refused_on_every_rank(world, shared_path):
    with pytest.raises(ValueError, match=f"must divide the {world.size} rank"):
        load(saved(world, shared_path), expert_parallel=5)
