import pytest
import torch
from peft import PeftModel, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

import shardq
from shardq import _world
from shardq.hf import tree
from shardq.hf.formats import files
from tests.checks import slow_on_cpu
from tests.hf import tiny


@pytest.fixture
def saved(world, shared_path):
    def folder(family="llama", **options):
        if world.rank == 0:
            tiny.save(shared_path / family, family, **options)
        _world.gather(None)
        return shared_path / family

    return folder


def unsharded(path, device, config=None, dtype=None):
    """What one process with no group would load."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(path), dtype=dtype or torch.float32
        )
    shardq.quantize_(model)
    model = get_peft_model(model, config) if config else model
    return shardq.load_weights_(model, path, device=device).eval()


def assert_sharded(model, ranks):
    state = tree.base_state(tree.base_model(model))
    assert tiny.packed_names(model)
    for name in tiny.packed_names(model):
        assert isinstance(state[name], DTensor)
        assert len(state[name].to_local()) <= -(-len(state[name]) // ranks)


def assert_trains_alike(model, expected, device):
    torch.testing.assert_close(
        tiny.gradients(tiny.perturb_(model), device),
        tiny.gradients(tiny.perturb_(expected), device),
        rtol=1e-3,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"use_dora": True}),
        ("gemma2", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        slow_on_cpu("gpt2", {"use_dora": True, "fan_in_fan_out": True}),
        slow_on_cpu("mixtral", {"target_modules": ["q_proj"]}),
        ("qwen3_moe", {}),
    ],
)
def test_load_train_and_export(family, options, saved, shared_path, world):
    path = saved(family)
    model = shardq.from_pretrained(path, peft_config=tiny.lora(**options))
    expected = unsharded(path, world.device, tiny.lora(**options))
    assert_sharded(model, world.size)
    tiny.assert_same(model, expected)
    assert_trains_alike(model, expected, world.device)

    tiny.logits(model, world.device)  # Leaves the root gathered.
    for format in ("adapter", "merged"):
        shardq.export(model, shared_path / format, format)
    if world.rank == world.size - 1:
        merged = AutoModelForCausalLM.from_pretrained(shared_path / "merged").to(world.device)
        tiny.assert_same_logits(merged, expected, world.device)
        base = tiny.loaded_whole(path, world.device)
        again = PeftModel.from_pretrained(base, shared_path / "adapter")
        tiny.assert_same_logits(again, expected, world.device)


def test_a_rank_reads_only_its_rows(saved, world, monkeypatch):
    path, read, read_into = saved(), [], files.Span.read_into
    monkeypatch.setattr(
        files.Span, "read_into", lambda span, out: read.append(span.length) or read_into(span, out)
    )
    model = shardq.from_pretrained(path)
    total = sum(tensor.nbytes for tensor in load_file(path / "model.safetensors").values())
    assert sum(_world.gather(sum(read))) == total
    assert sum(read) <= 1.05 * total / world.size
    tiny.assert_same(model, tiny.loaded_whole(path, world.device))


def test_packed_checkpoints_load_on_any_world(saved, shared_path, world):
    path = saved()
    expected = AutoModelForCausalLM.from_pretrained(
        path, quantization_config=shardq.NF4Config(), device_map={"": world.device}
    )
    if world.rank == 0:
        expected.save_pretrained(shared_path / "packed")
    _world.gather(None)
    model = shardq.from_pretrained(shared_path / "packed")
    assert_sharded(model, world.size)
    tiny.assert_same(model, expected)
    with pytest.raises(ValueError, match=r"shardq\.export"):
        model.save_pretrained(shared_path / "refused")

    shardq.export(model, shared_path / "bnb", "bitsandbytes")
    again = shardq.from_pretrained(shared_path / "bnb")
    for name in sorted(tiny.packed_names(expected)):
        values = again.get_parameter(name).full_tensor().dequantize()
        assert torch.equal(values, expected.get_parameter(name).dequantize())


def test_cpu_offload_with_checkpointed_blocks(saved, shared_path, world):
    path, config = saved(), tiny.lora(use_dora=True)
    policy = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    model = shardq.from_pretrained(
        path,
        peft_config=config,
        device=world.device,
        prepare_block=checkpoint_wrapper,
        fsdp_options={"offload_policy": policy},
    )
    model.config.use_cache = False
    assert {p.to_local().device.type for p in model.parameters()} == {"cpu"}
    assert {buffer.device for buffer in model.buffers()} == {world.device}
    expected = unsharded(path, world.device, config)
    tiny.assert_same(model, expected)
    assert_trains_alike(model, expected, world.device)
    shardq.export(model, shared_path / "merged", "merged")
    merged = AutoModelForCausalLM.from_pretrained(shared_path / "merged").to(world.device)
    tiny.assert_same_logits(merged, expected, world.device)


def test_hsdp_with_mixed_precision(saved, world):
    if world.size % 2:
        pytest.skip("needs an even number of ranks")
    shape, names = (2, world.size // 2), ("replicate", "shard")
    path, config = saved("qwen2"), tiny.lora(bias="all")
    model = shardq.from_pretrained(
        path,
        peft_config=config,
        dtype=torch.bfloat16,
        mesh=init_device_mesh(world.device.type, shape, mesh_dim_names=names),
        fsdp_options={"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    )
    assert_sharded(model, shape[1])
    expected = unsharded(path, world.device, config, torch.bfloat16)
    actual, wanted = tiny.contents(model), tiny.contents(expected)
    assert all(torch.equal(actual[name], wanted[name]) for name in wanted if "bias" not in name)
    losses = [tiny.gradients(m, world.device)[0] for m in (model, expected)]
    assert losses[0] == pytest.approx(losses[1], abs=0.02)


@pytest.mark.parametrize("adapter", [False, True])
def test_generate_with_ranks_that_stop_at_different_times(adapter, saved, world):
    path, config = saved("qwen2"), tiny.lora(init_lora_weights=False) if adapter else None
    model = shardq.from_pretrained(path, peft_config=config)
    expected = unsharded(path, world.device, config)
    options = {"input_ids": tiny.TOKENS.to(world.device) + world.rank}
    options["max_new_tokens"] = 2 + world.rank % 2
    tokens = model.generate(**options)
    assert torch.equal(tokens, expected.generate(**options, synced_gpus=False))
    tiny.assert_same(model, expected)


def test_transformers_then_peft_then_fully_shard(saved, world):
    def load(path):
        torch.manual_seed(0)
        base = AutoModelForCausalLM.from_pretrained(
            path,
            dtype=torch.bfloat16,
            quantization_config=shardq.NF4Config(),
            device_map={"": world.device},
        )
        model = get_peft_model(prepare_model_for_kbit_training(base), tiny.lora(use_dora=True))
        model.add_adapter("other", tiny.lora(init_lora_weights=False))
        return model

    path = saved()
    model, expected = load(path), load(path)
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=world.mesh)
    assert_sharded(model, world.size)
    assert_trains_alike(model, expected, world.device)
    with model.disable_adapter(), expected.disable_adapter():
        tiny.assert_same_logits(model, expected, world.device)
    for each in (model, expected):
        each.set_adapter("other")
    tiny.assert_same_logits(model, expected, world.device)


def test_an_error_on_one_rank_reaches_all(saved, shared_path, world):
    path, key = saved(), "model.layers.0.mlp.up_proj.weight"
    model = shardq.from_pretrained(path)
    with pytest.raises(OSError, match=r"config\.json"):
        shardq.export(model, path / "config.json" / "out", "merged")
    if world.rank == 0:
        tiny.edit_weights(path, lambda tensors: tensors[key][-1].fill_(torch.inf))
    _world.gather(None)
    with pytest.raises(ValueError, match=key):
        shardq.from_pretrained(path)
    with pytest.raises(FileNotFoundError, match="typo"):
        shardq.from_pretrained(shared_path / "typo" if world.rank == 0 else path)


@pytest.mark.parametrize("replicate", [False, True])
def test_mixed_precision_leaves_a_float32_router_alone(replicate, saved, world, monkeypatch):
    experts = {"moe_intermediate_size": 32, "moe_num_experts": 4, "moe_k": 2}
    monkeypatch.setitem(tiny.FAMILIES, "ernie4_5_moe", {**tiny.FAMILIES["llama"], **experts})
    path, seen = saved("ernie4_5_moe"), {}
    model = shardq.from_pretrained(
        path,
        peft_config=tiny.lora(target_modules=["q_proj"]),
        replicate_adapter=replicate,
        fsdp_options={"mp_policy": MixedPrecisionPolicy(torch.bfloat16)},
    )
    mlp = model.get_base_model().model.layers[1].mlp
    mlp.register_forward_pre_hook(
        lambda module, _: seen.update(
            router=module.gate.weight.cpu().clone(),
            bias=module.gate.moe_statics.e_score_correction_bias.dtype,
            experts=module.experts.down_proj.dtype,
        )
    )
    tiny.logits(model, world.device)
    stored = load_file(path / "model.safetensors")["model.layers.1.mlp.gate.weight"]
    torch.testing.assert_close(seen["router"], stored, rtol=0, atol=0)
    assert (seen["bias"], seen["experts"]) == (torch.float32, torch.bfloat16)
