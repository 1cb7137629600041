import copy

import pytest
import torch
from peft import get_peft_model, prepare_model_for_kbit_training
from transformers import AutoConfig, AutoModelForCausalLM

import shardq
from tests.hf import tiny


def quantized(path, device, **options):
    return AutoModelForCausalLM.from_pretrained(
        path, device_map={"": device}, quantization_config=shardq.NF4Config(), **options
    )


def adapted(path, device, config, **options):
    """A model with a perturbed adapter, and the same on dense weights."""
    model = tiny.perturb_(get_peft_model(quantized(path, device, **options), config)).eval()
    return model, tiny.decode_(copy.deepcopy(model))


def assert_same_gradients(model, dense, device):
    actual, expected = tiny.gradients(model, device), tiny.gradients(dense, device)
    assert all(gradient.any() for gradient in expected[1].values())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_gradients_match_dense(family, dora, saved, device):
    config = tiny.lora(use_dora=dora, fan_in_fan_out=family == "gpt2")
    assert_same_gradients(*adapted(saved(family), device, config), device)


@pytest.mark.parametrize("dora", [False, True])
def test_prepared_bf16_model_trains_and_keeps_its_bytes(dora, saved, device):
    base = quantized(saved(), device, dtype=torch.bfloat16)
    weights = {name: base.get_parameter(name) for name in tiny.packed_names(base)}
    before = {name: weight.packed.clone() for name, weight in weights.items()}
    config = tiny.lora(use_dora=dora, lora_dropout=0.05)
    model = get_peft_model(prepare_model_for_kbit_training(base), config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02)
    losses = []
    for _ in range(4):
        losses.append(tiny.gradients(model, device)[0])
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.2
    assert tiny.packed_names(model) == weights.keys()
    assert all(torch.equal(weights[name].packed, before[name]) for name in weights)


def test_several_adapters_and_disabling(saved, device):
    model, _ = adapted(saved(), device, tiny.lora())
    first = tiny.logits(model, device)
    model.add_adapter("other", tiny.lora(use_dora=True))
    model.set_adapter("other")
    tiny.perturb_(model)
    assert not torch.allclose(tiny.logits(model, device), first)
    tiny.assert_same_logits(model, tiny.decode_(copy.deepcopy(model)), device)
    with model.disable_adapter():
        tiny.assert_same_logits(model, quantized(saved(), device), device)
    model.set_adapter("default")
    assert torch.equal(tiny.logits(model, device), first)


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize(
    ("family", "dora"), [("llama", False), ("llama", True), ("mixtral", False)]
)
def test_merge_requantizes_and_warns(family, dora, safe, saved, device):
    model, dense = adapted(saved(family), device, tiny.lora(use_dora=dora))
    names = tiny.packed_names(model)
    with pytest.warns(UserWarning, match="export"):
        merged = model.merge_and_unload(safe_merge=safe)
    dense = dense.merge_and_unload(safe_merge=safe)
    assert tiny.packed_names(merged) == names
    for name in names:
        expected = shardq.to_nf4(dense.get_parameter(name).detach())
        assert torch.equal(merged.get_parameter(name).packed, expected.packed), name


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_match_dense_and_save_no_dense_weight(family, implementation, saved, device):
    config = tiny.lora(target_modules=["q_proj"])
    model, dense = adapted(saved(family), device, config, experts_implementation=implementation)
    names = tiny.packed_names(model)
    assert sum("experts" in name for name in names) == 4
    assert not any("mlp.gate" in name for name in names)

    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        model(tiny.TOKENS[:1, :5].to(device))
    experts = model.get_base_model().model.layers[1].mlp.experts
    sizes = {tuple(sorted(p.shape[1:])) for p in experts.parameters()}
    floats = [t for t in kept if type(t) is torch.Tensor and t.is_floating_point()]
    assert floats and not sizes & {tuple(sorted(t.shape[-2:])) for t in floats}
    assert_same_gradients(model, dense, device)


def test_lora_on_experts_and_generate(saved, device):
    model, dense = adapted(saved("mixtral"), device, tiny.lora())
    assert any("experts" in name for name, p in model.named_parameters() if p.requires_grad)
    names = tiny.packed_names(model)
    assert_same_gradients(model, dense, device)
    assert tiny.packed_names(model) == names
    tokens = tiny.TOKENS.to(device)
    assert torch.equal(*(m.generate(tokens, max_new_tokens=4) for m in (model, dense)))


@pytest.mark.parametrize("load", [shardq.from_pretrained, quantized, tiny.loaded_whole])
def test_gemma_3n_trains_with_the_weights_that_it_clamps_left_dense(load, tmp_path, device):
    fields = {"vocab_size_per_layer_input": 101, "hidden_size_per_layer_input": 16}
    fields |= {"layer_types": ["sliding_attention", "full_attention"], "laurel_rank": 8}
    fields |= {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]}
    config = AutoConfig.for_model("gemma3n_text", **tiny.FAMILIES["llama"], **fields)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    base = load(tmp_path, device=device)
    assert tiny.packed_names(base) and not [n for n in tiny.packed_names(base) if ".altup." in n]
    model = tiny.perturb_(get_peft_model(base, tiny.lora(target_modules=["q_proj"]))).train()
    assert_same_gradients(model, tiny.decode_(copy.deepcopy(model)), device)
