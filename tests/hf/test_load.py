import warnings

import pytest
import torch
from peft import IA3Config, get_peft_model
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Chunk, Transpose, WeightConverter

import shardq
from shardq.hf.load import catalog, stream
from shardq.hf.optimize.experts import use_grouped_experts_
from tests.hf import tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_equals_loading_whole_and_quantizing(family, saved, device):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The model has no place|Quantizing")
        model = shardq.from_pretrained(saved(family))
    expected = tiny.loaded_whole(saved(family), device)
    assert tiny.packed_names(model)
    tiny.assert_same(model, expected)
    use_grouped_experts_(expected)  # It sums in another order than transformers.
    assert torch.equal(tiny.logits(model, device), tiny.logits(expected, device))
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    assert (head.weight is embedding.weight) == model.config.tie_word_embeddings


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_many_files_small_pieces_and_options(family, tmp_path, device, monkeypatch):
    tiny.save(tmp_path, family, save_options={"max_shard_size": "100KB"})
    assert (tmp_path / "model.safetensors.index.json").exists()
    monkeypatch.setattr(stream, "PIECE_ELEMENTS", 2500)
    options = {"dtype": torch.bfloat16, "block_size": 32, "double_quant": False, "search": False}
    model = shardq.from_pretrained(tmp_path, **options)
    tiny.assert_same(model, tiny.loaded_whole(tmp_path, device, **options))


def test_experts_stored_fused(tmp_path, saved):
    tiny.save(tmp_path, "qwen3_moe", save_options={"save_original_format": False})
    tiny.assert_same(shardq.from_pretrained(tmp_path), shardq.from_pretrained(saved("qwen3_moe")))


def test_conversions_that_do_not_keep_rows(tmp_path, saved, monkeypatch):
    def fuse(tensors):
        for mlp in ("model.layers.0.mlp", "model.layers.1.mlp"):
            halves = [tensors.pop(f"{mlp}.{name}_proj.weight") for name in ("gate", "up")]
            tensors[f"{mlp}.both.weight"] = torch.cat(halves)
            tensors[f"{mlp}.out.weight"] = tensors.pop(f"{mlp}.down_proj.weight").t().contiguous()

    expected = shardq.from_pretrained(saved())
    tiny.edit_weights(tiny.save(tmp_path), fuse)
    extra = [
        WeightConverter("both.weight", ["gate_proj.weight", "up_proj.weight"], [Chunk(0)]),
        WeightConverter("out.weight", "down_proj.weight", [Transpose(0, 1)]),
    ]
    monkeypatch.setattr(
        catalog, "conversions_of", lambda m: get_model_conversion_mapping(m) + extra
    )
    tiny.assert_same(shardq.from_pretrained(tmp_path), expected)


def test_keys_without_the_prefix_and_a_config_without_a_dtype(tmp_path, saved):
    def strip(tensors):
        for key in list(tensors):
            tensors[key.removeprefix("transformer.")] = tensors.pop(key)

    tiny.edit_weights(tiny.save(tmp_path, "gpt2"), strip)
    tiny.edit_config(tmp_path, dtype=None)
    tiny.assert_same(shardq.from_pretrained(tmp_path), shardq.from_pretrained(saved("gpt2")))


def test_tied_weight_stored_under_the_other_name(tmp_path, saved):
    def move(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    tiny.edit_weights(tiny.save(tmp_path, "qwen2"), move)
    tiny.assert_same(shardq.from_pretrained(tmp_path), shardq.from_pretrained(saved("qwen2")))


def test_generation_config_and_filter(tmp_path):
    GenerationConfig(eos_token_id=[5, 6]).save_pretrained(tiny.save(tmp_path))
    model = shardq.from_pretrained(tmp_path, filter_fn=lambda _, name: name.endswith("up_proj"))
    assert model.generation_config.eos_token_id == [5, 6]
    assert tiny.packed_names(model) == {f"model.layers.{i}.mlp.up_proj.weight" for i in (0, 1)}


@pytest.mark.parametrize("emptied", [False, True])
def test_load_weights_into_a_model_built_by_hand(emptied, saved, device):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(saved("qwen2")))
    model = get_peft_model(shardq.quantize_(model), tiny.lora())
    if emptied:
        model.to_empty(device=device)
        model.tie_weights()
    assert shardq.load_weights_(model, saved("qwen2")) is model
    tiny.assert_same(model, shardq.from_pretrained(saved("qwen2"), peft_config=tiny.lora()))


def test_load_weights_keeps_a_trained_adapter(saved):
    config = tiny.lora(modules_to_save=["lm_head"])
    model = tiny.perturb_(shardq.from_pretrained(saved(), peft_config=config))
    before = tiny.contents(model)
    model.get_base_model().model.norm.weight.data.zero_()
    shardq.load_weights_(model, saved())
    torch.testing.assert_close(tiny.contents(model), before, rtol=0, atol=0)


def test_load_weights_into_a_plain_module(tmp_path, device):
    dense = nn.Sequential(nn.Linear(70, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
    save_file(dense.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = shardq.quantize_(
            nn.Sequential(nn.Linear(70, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))
        )
    tiny.assert_same(shardq.load_weights_(model, tmp_path), shardq.quantize_(dense.to(device)))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"init_lora_weights": "gaussian", "use_rslora": True}),
        ("llama", {"use_dora": True}),
        ("llama", {"use_dora": True, "target_modules": ["embed_tokens", "lm_head"]}),
        ("gpt2", {"use_dora": True, "fan_in_fan_out": True}),
        ("gemma2", {"modules_to_save": ["lm_head", "embed_tokens"]}),
        ("qwen2", {"target_modules": ["q_proj"], "modules_to_save": ["o_proj"]}),
        ("mixtral", {}),
    ],
)
def test_a_new_adapter_changes_nothing_and_can_learn(family, options, saved, device):
    model = shardq.from_pretrained(saved(family), peft_config=tiny.lora(**options))
    packed = {name.removesuffix(".weight") for name in tiny.packed_names(model)}
    keep = None if family == "mixtral" else lambda _, name: name in packed
    base = shardq.from_pretrained(saved(family), filter_fn=keep)
    tiny.assert_same_logits(model, base, device)
    _, gradients = tiny.gradients(model, device)
    assert all(g.any() for name, g in gradients.items() if "lora_B" in name)


def test_adapter_is_drawn_as_peft_draws_it_and_only_from_the_seed(saved, device):
    def down(model):
        return torch.cat([v.flatten() for k, v in tiny.contents(model).items() if "lora_A" in k])

    config, state = tiny.lora(r=16), torch.get_rng_state()
    first, again, other = (
        down(shardq.from_pretrained(saved(), peft_config=config, seed=seed)) for seed in (0, 0, 1)
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first, again) and not torch.equal(first, other)
    stock = down(get_peft_model(tiny.loaded_whole(saved(), device), config))
    assert first.std().item() == pytest.approx(stock.std().item(), rel=0.03)


KEY = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(KEY), f"no tensor for {KEY}"),
        (lambda t: t.update({KEY: t[KEY][:5].clone()}), rf"{KEY} has shape \(5, 64\)"),
        (lambda t: t[KEY][3].fill_(torch.nan), f"Cannot load {KEY}"),
        (lambda t: t.update({KEY: t[KEY].to(torch.int8)}), f"{KEY} is stored as torch.int8"),
        (
            lambda t: t.update({KEY: t[KEY].to(torch.float8_e4m3fn)}),
            "nothing says how to decode it",
        ),
        (lambda t: t.update({"lm_head.weight": torch.ones(101, 64)}), "ties .* but they differ"),
    ],
)
def test_bad_tensors(edit, message, tmp_path):
    tiny.edit_weights(tiny.save(tmp_path, "qwen2"), edit)
    with pytest.raises(ValueError, match=message):
        shardq.from_pretrained(tmp_path)


@pytest.mark.parametrize("part", ["w1", "w2"])
def test_a_missing_expert(part, tmp_path):
    key = f"model.layers.0.block_sparse_moe.experts.1.{part}.weight"
    tiny.edit_weights(tiny.save(tmp_path, "mixtral"), lambda tensors: tensors.pop(key))
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts"):
        shardq.from_pretrained(tmp_path)


def test_unused_tensors_warn(tmp_path):
    tiny.edit_config(tiny.save(tmp_path), num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"no place for model\.layers\.1"):
        shardq.from_pretrained(tmp_path)


def test_bad_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        shardq.from_pretrained(tmp_path / "typo")
    tiny.save(tmp_path, save_options={"max_shard_size": "200KB"})
    file = sorted(tmp_path.glob("*.safetensors"))[-1]
    with pytest.raises(ValueError, match="is a file"):
        shardq.from_pretrained(file)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{file.name} is damaged"):
        shardq.from_pretrained(tmp_path)
    file.unlink()
    with pytest.raises(OSError, match=file.name):
        shardq.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(FileNotFoundError, match="Only safetensors"):
        shardq.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"peft_config": IA3Config()}, ValueError, "Only a LoraConfig"),
        ({"peft_config": tiny.lora(init_lora_weights="pissa")}, ValueError, "'pissa'"),
        ({"fsdp_options": {"reshard_after_forward": False}}, ValueError, "process group"),
        ({"dtype": "bf16"}, TypeError, "'bf16'"),
        ({"blocksize": 64}, TypeError, "blocksize"),
        ({"skip_modules": ["q_proj"]}, TypeError, "skip_modules"),
        ({"block_size": 0}, ValueError, "block_size"),
    ],
)
def test_bad_arguments(options, error, message, saved):
    with pytest.raises(error, match=message):
        shardq.from_pretrained(saved(), **options)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2"])
@pytest.mark.slow_on_cpu
def test_real_models(name, device):
    # Two blocks are packed: quantizing them all twice takes a minute on a small CPU.
    def some(module, module_name):
        return (".0." in module_name or ".11." in module_name) and "norm" not in module_name

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The model has no place")
        model = shardq.from_pretrained(name, filter_fn=some, search=False)
    assert len(tiny.packed_names(model)) >= 8
    expected = tiny.loaded_whole(name, device, filter_fn=some, search=False)
    actual, wanted = tiny.contents(model), tiny.contents(expected)
    assert actual.keys() == wanted.keys()
    assert all(torch.equal(actual[key], wanted[key]) for key in wanted)


def test_loftq_is_refused_with_what_to_use(saved):
    config = tiny.lora()
    config.init_lora_weights = "loftq"  # PEFT would ask for SciPy.
    with pytest.raises(ValueError, match="Pass calibration=batches instead"):
        shardq.from_pretrained(saved(), peft_config=config)
