"""What the ranks must agree on, and what one of them may do alone."""

from datetime import timedelta

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, LlamaConfig

import shardq
from shardq import _world
from shardq.finetune.settings.options import fit_hardware, parse
from shardq.finetune.setup.parallelism import sharding_options
from shardq.hf import tree
from tests.hf import calibrated, methods, tiny, weight_sync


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


def adapted(folder, how, config=None, **options):
    config = config or tiny.lora()
    if how == "late":
        torch.manual_seed(0)
        model = get_peft_model(shardq.from_pretrained(folder, **options), config)
    else:
        whole = how == "replicated"
        model = shardq.from_pretrained(
            folder, peft_config=config, replicate_adapter=whole, **options
        )
    weight = tree.base_state(tree.base_model(model))["model.layers.0.mlp.up_proj.weight"]
    assert isinstance(weight, DTensor) and len(weight.to_local()) < len(weight)
    return tiny.perturb_(model).eval()


@pytest.mark.parametrize("options", [{}, {"reshard_after_forward": False}], ids=["usual", "kept"])
@pytest.mark.parametrize("how", ["late", "replicated"])
def test_one_rank_saves_alone_between_any_two_calls(how, options, world, folder, device):
    model, tokens = adapted(folder, how, fsdp_options=options), tiny.TOKENS.to(device)

    def step():
        model.zero_grad()
        return tiny.gradients(model, device)

    evaluate = torch.no_grad()(lambda: model(tokens).logits)
    backbone = torch.no_grad()(lambda: tree.base_model(model).model(tokens).last_hidden_state)
    calls = [backbone, evaluate, lambda: model.generate(input_ids=tokens, max_new_tokens=2), step]
    expected = [call() for call in calls]
    for index in (0, 0, 1, 1, 2, 2, 0, 2, 1, 0, 3, 1, 3, 2, 3):
        torch.testing.assert_close(calls[index](), expected[index])
        if world.rank == 0:
            model.save_pretrained(folder.parent / "alone")


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("how", ["late", "replicated", "sharded"])
def test_vllm_gets_whole_merged_weights(how, fsdp, folder, device):
    model = adapted(folder, how, tiny.lora(target_modules=["q_proj"], use_dora=how != "late"))
    before, logits = tiny.contents(model), tiny.logits(model, device)
    torch.testing.assert_close(
        weight_sync.logits(model, folder, device, fsdp), logits, rtol=0, atol=1e-4
    )
    for merge in (model.merge_adapter, model.merge_and_unload) if how != "sharded" else ():
        with pytest.raises(ValueError, match=r"replicated adapter .* shardq\.export"):
            merge()
    torch.testing.assert_close(tiny.contents(model), before, rtol=0, atol=0)
    assert torch.equal(tiny.logits(model, device), logits)


@pytest.mark.parametrize("how", ["late", "replicated", "sharded"])
def test_vllm_gets_the_whole_adapter(how, folder, device):
    model = adapted(folder, how)
    logits = tiny.logits(model, device)
    served = weight_sync.adapter_logits(model, folder, folder.parent / "sent", device)
    torch.testing.assert_close(served, logits, rtol=0, atol=1e-4)


def test_a_sharded_adapter_merges_as_a_whole_one_does(folder, device):
    model = adapted(folder, "sharded")
    expected = get_peft_model(tiny.loaded_whole(folder, device), tiny.lora())
    trained = {name: value for name, value in tiny.contents(model).items() if "lora_" in name}
    expected.load_state_dict(trained, strict=False)
    with pytest.warns(UserWarning, match="requantizes"):
        model.merge_adapter(), expected.merge_adapter()
    torch.testing.assert_close(
        *(tiny.logits(m, device) for m in (model, expected)), rtol=0, atol=5e-3
    )


@pytest.mark.parametrize("name", ["VERA", "VBLORA", "SHIRA"])
def test_other_methods_export_from_shards(name, world, folder, device):
    model, out = adapted(folder, "late", methods.config(name)), folder.parent
    logits = tiny.logits(model, device)
    shardq.export(model, out / "ours")
    shardq.export(model, out / "merged", "merged")
    merged = AutoModelForCausalLM.from_pretrained(out / "merged").to(device)
    torch.testing.assert_close(tiny.logits(merged, device), logits, rtol=0, atol=1e-4)
    model.save_pretrained(own := out / f"peft-{world.rank}")
    files = (load_file(path / "adapter_model.safetensors") for path in (out / "ours", own))
    torch.testing.assert_close(*files, rtol=0, atol=0)


def test_masks_that_each_rank_would_draw_are_refused(folder):
    config = methods.config("SHIRA")
    config.random_seed = None
    with pytest.raises(ValueError, match="random_seed"):
        adapted(folder, "late", config)


def test_the_commands_hsdp_groups_outwait_its_hang_watch(world):
    if world.size == 1:
        pytest.skip("one rank has no replicas")
    options = fit_hardware(
        parse(["--shard-size", "1", "--hang-timeout", "7200"]), world.size, False
    )
    mesh = sharding_options(options, LlamaConfig(), world.device)["mesh"]
    for group in mesh.get_all_groups():
        assert group._get_backend(world.device).options._timeout == timedelta(hours=4)
