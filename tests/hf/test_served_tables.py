"""`table=` through the loaders, saved models, checkpoints and the fast step."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import shardq
from shardq.format import SERVED
from shardq.kernels.reference import read_parts
from shardq.tensor.packing import Packing, repack_
from tests.checks import relative_error
from tests.hf import published, tiny
from tests.hf.calibrated import batches, share_of_equal_bytes

each_table = pytest.mark.parametrize("table", SERVED)
pytestmark = pytest.mark.filterwarnings("error:(Quantizing|Copying|These weights)")
STORED = Path(__file__).parents[1] / "fixtures" / "format-v3"


def weights_of(model):
    return {n: p for n, p in model.named_parameters() if isinstance(p, shardq.NF4Tensor)}


def tables_of(model):
    return {weight.row_format.served_as for weight in weights_of(model).values()}


@each_table
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_every_way_of_loading_gives_the_same_bytes(table, family, saved, device, tmp_path):
    path = saved(family)
    expected = tiny.loaded_whole(path, device, table=table)
    assert tables_of(expected) == {table}
    model = shardq.from_pretrained(path, table=table)
    tiny.assert_same(model, expected)
    config = shardq.NF4Config(table=table)
    stock = AutoModelForCausalLM.from_pretrained(path, quantization_config=config)
    tiny.assert_same(stock, expected)
    blank = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path))
    tiny.assert_same(shardq.load_weights_(shardq.quantize_(blank, table=table), path), expected)

    model.save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (fields["format_version"], fields["table"]) == (3, table)
    for load in (shardq.from_pretrained, AutoModelForCausalLM.from_pretrained):
        tiny.assert_same(load(tmp_path), expected)


def test_layers_that_servers_fuse_share_a_tensor_scale(tmp_path):
    name = "model.layers.0.self_attn.k_proj.weight"
    tiny.edit_weights(tiny.save(tmp_path), lambda tensors: tensors[name][-1].mul_(100))
    found = {
        name: read_parts(weight.packed, weight.row_format).tensor_scales.unique().item()
        for name, weight in weights_of(shardq.from_pretrained(tmp_path, table="nvfp4")).items()
    }
    assert {found[name.replace("k_proj", other)] for other in ("q_proj", "v_proj")} == {found[name]}
    assert found[name] > 16 * found[name.replace("layers.0", "layers.1")]


def test_shapes_that_a_table_cannot_hold_stay_dense(saved, tmp_path):
    path, config = saved("qwen2"), shardq.NF4Config(table="int4")
    for load in (
        lambda: AutoModelForCausalLM.from_pretrained(path, quantization_config=config),
        lambda: shardq.from_pretrained(path, table="int4"),
    ):
        with pytest.warns(UserWarning, match=r"stay dense.*0\.mlp\.down_proj\.weight \(and 1 like"):
            model = load()
        assert len(weights_of(model)) == 12
        assert not any("down_proj" in name for name in weights_of(model))
    model.save_pretrained(tmp_path)
    tiny.assert_same(shardq.from_pretrained(tmp_path), model)
    with pytest.warns(UserWarning, match="blocks along the outputs.*c_attn"):
        assert tables_of(shardq.from_pretrained(saved("gpt2"), table="int4")) == {"int4"}


def test_a_4_bit_checkpoint_keeps_its_table(saved, tmp_path):
    model = shardq.from_pretrained(saved())
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="table='int4' does not apply"):
        tiny.assert_same(shardq.from_pretrained(tmp_path, table="int4"), model)


@each_table
def test_calibration_while_loading(table, saved, device):
    path, given = saved("mixtral"), batches()
    ours = tiny.contents(shardq.from_pretrained(path, table=table, calibration=given))
    whole = tiny.contents(tiny.loaded_whole(path, device, table=table, calibration=given))
    assert share_of_equal_bytes(ours, whole) > 0.95
    plain = tiny.contents(tiny.loaded_whole(path, device, table=table))
    assert share_of_equal_bytes(ours, plain) < 0.9


@each_table
def test_a_checkpoint_brings_its_table(table, saved, tmp_path):
    model = shardq.from_pretrained(saved("qwen3_moe"), table=table)
    shardq.save_checkpoint(tmp_path / "whole", model)
    other = shardq.from_pretrained(saved("qwen3_moe"))
    shardq.load_checkpoint(tmp_path / "whole", other)
    tiny.assert_same(other, model)


@pytest.mark.parametrize("include_frozen", [False, True])
def test_checkpoints_of_published_nvfp4_in_version_2_still_open(include_frozen, tmp_path):
    folder, _ = published.FOUR_BITS["nvfp4"](tmp_path / "model")
    options = {"peft_config": tiny.lora(target_modules=["q_proj"])}
    old, new = (shardq.from_pretrained(folder, **options) for _ in range(2))
    values = {name: weight.dequantize(torch.float32) for name, weight in weights_of(new).items()}
    for name, weight in weights_of(old).items():
        assert weight.row_format.scale_bytes == 1
        repack_(weight, replace(Packing.of(weight), scale_type=None))
        assert weight.copy_(new.get_parameter(name)).row_format.version == 2
    shardq.save_checkpoint(tmp_path / "run", old, include_frozen=include_frozen)
    shardq.load_checkpoint(tmp_path / "run", new)
    for name, weight in weights_of(new).items():
        assert torch.equal(weight.dequantize(torch.float32), values[name])


def test_weights_of_format_version_3_open():
    """A saved model in NVFP4, and a pickled weight of each scale type, with their values."""
    expected = load_file(STORED / "decoded.safetensors")
    weights = weights_of(shardq.from_pretrained(STORED / "model")) | torch.load(
        STORED / "weights.pt"
    )
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        assert weight.row_format.version == 3
        assert torch.equal(weight.dequantize().cpu(), expected[name])


@each_table
@pytest.mark.parametrize("compute", [None, "int8"])
def test_the_fast_step(table, compute, tmp_path, device):
    path = tiny.save(tmp_path, dtype=torch.bfloat16, hidden_size=128, head_dim=32)
    plain, fast = (
        shardq.from_pretrained(path, table=table, peft_config=tiny.lora()) for _ in range(2)
    )
    for model in (plain, fast):
        tiny.perturb_(model)
    shardq.optimize_(fast, compute=compute)
    found = [tiny.gradients(model.train(), device)[1] for model in (fast, plain)]
    ours, theirs = (torch.cat([g.flatten() for g in each.values()]) for each in found)
    assert relative_error(ours, theirs) < 0.06
