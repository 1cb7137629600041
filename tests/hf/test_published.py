"""Checkpoints in FP8, MXFP4, NVFP4, INT4, GPTQ and AWQ, against what their own libraries decode."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

import shardq
from shardq.hf.formats.schemes import saved_format
from shardq.hf.load import stream
from shardq.hf.load.build import build, dense_model
from shardq.hf.load.catalog import Catalog
from shardq.hf.load.packing import packings
from shardq.kernels.reference import dequantize
from shardq.tensor.packing import Packing
from tests.hf import published, tiny

pytestmark = pytest.mark.filterwarnings("error:(Quantizing|The model has no place|Copying)")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A kind's checkpoint and its decoded twin, shared between tests: do not change them."""
    made, writers = {}, published.FOUR_BITS | published.EIGHT_BITS

    def folders(kind):
        if kind not in made:
            made[kind] = writers[kind](tmp_path_factory.mktemp(kind) / "model")
        return made[kind]

    return folders


@pytest.fixture(autouse=True)
def _pieces_end_inside_tiles_and_experts(monkeypatch):
    monkeypatch.setattr(stream, "PIECE_ELEMENTS", 64 * 37)


def values(model):
    return {name: p.detach().to("cpu", p.dtype) for name, p in model.named_parameters()}


def assert_holds(model, folder):
    expected = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(values(model), values(expected), rtol=0, atol=0)


def packings_in(model):
    return {name: held for name, p in model.named_parameters() if (held := Packing.of(p))}


@pytest.mark.parametrize("kind", published.FOUR_BITS)
def test_four_bits_are_held_exactly_as_the_config_foretells(kind, files):
    folder, decoded = files(kind)
    model, config = shardq.from_pretrained(folder), AutoConfig.from_pretrained(folder)
    assert_holds(model, decoded)
    held = packings_in(model)
    table = "int4" if kind.startswith(("int4", "gptq", "awq")) else "fp4"
    assert {each.table for each in held.values()} == {table}
    assert held == packings(config, dense_model(config, None)) == packings_in(build(config))


@pytest.mark.parametrize("kind", published.EIGHT_BITS)
def test_fp8_gives_the_bytes_of_its_decoded_weights(kind, files, device):
    folder, decoded = files(kind)
    assert_holds(shardq.from_pretrained(folder, filter_fn=lambda *_: False), decoded)
    model = shardq.from_pretrained(folder)
    tiny.assert_same(model, tiny.loaded_whole(decoded, device))
    assert packings_in(model) == packings_in(build(AutoConfig.from_pretrained(folder)))


def test_transformers_reads_the_same_files(files):
    for kind, options in (
        ("block", {"quantization_config": FineGrainedFP8Config(dequantize=True)}),
        ("mxfp4", {"quantization_config": Mxfp4Config(dequantize=True)}),
    ):
        folder, decoded = files(kind)
        assert_holds(AutoModelForCausalLM.from_pretrained(folder, **options), decoded)


def test_the_last_fp8_tile_may_be_short(tmp_path):
    """As in DeepSeek-V3, where 576 rows have five tiles. Here 64 columns have two, of 48 and 16."""
    folder, _ = published.fp8(tmp_path / "model", "llama", block=(32, 32))
    fields = {"quant_method": "fp8", "weight_block_size": [40, 40]}
    tiny.edit_config(folder, quantization_config=fields)
    stored, key = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    scales = torch.kron(stored[f"{key}_scale_inv"], torch.ones(40, 40))[:128, :64]
    model = shardq.from_pretrained(folder, filter_fn=lambda *_: False, dtype=torch.float32)
    assert torch.equal(model.get_parameter(key).cpu(), stored[key].float() * scales)
    tiny.edit_config(folder, quantization_config={**fields, "weight_block_size": [128, 128]})
    with pytest.raises(ValueError, match=r"weight_scale_inv has shape .* does not fit"):
        shardq.from_pretrained(folder)


def test_fp8_and_four_bits_in_one_file(tmp_path):
    schemes = (
        published.scheme("FP8_DYNAMIC", ["re:.*attn"]),
        published.scheme("NVFP4", ["re:.*mlp"]),
    )
    folder, decoded = published.compressed(tmp_path / "model", "llama", *schemes)
    model, expected = shardq.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(decoded)
    shardq.quantize_(expected, filter_fn=lambda _, name: "attn" in name)
    torch.testing.assert_close(values(model), values(expected), rtol=0, atol=0)
    assert packings_in(model) == packings_in(build(AutoConfig.from_pretrained(folder)))


@pytest.mark.parametrize("kind", ["mxfp4", "int4", "gptq-v2", "modelopt"])
def test_load_weights_gives_nf4_weights_the_stored_table(kind, files):
    folder, decoded = files(kind)
    expected = shardq.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(decoded))
    shardq.quantize_(model, filter_fn=lambda _, name: any(name in n for n in packings_in(expected)))
    assert_holds(shardq.load_weights_(model, folder), decoded)


@pytest.mark.parametrize("kind", ["mxfp4", "int4", "nvfp4-llama4", "awq"])
def test_saving_keeps_the_bytes(kind, files, tmp_path):
    folder, decoded = files(kind)
    model = shardq.from_pretrained(folder)
    model.save_pretrained(tmp_path / "saved")
    config = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert config["quantization_config"]["format_version"] == (
        2 if kind in ("mxfp4", "int4") else 3
    )
    for load in (shardq.from_pretrained, AutoModelForCausalLM.from_pretrained):
        loaded = load(tmp_path / "saved")
        assert packings_in(loaded) == packings_in(model)
        tiny.assert_same(loaded, model)

    def in_nf4():
        names = {name.rpartition(".")[0] for name in packings_in(model)}
        return shardq.from_pretrained(decoded, filter_fn=lambda _, name: name in names)

    shardq.save_checkpoint(tmp_path / "whole", model)
    shardq.load_checkpoint(tmp_path / "whole", loaded := in_nf4())
    tiny.assert_same(loaded, model)
    (loaded := in_nf4()).load_state_dict(model.state_dict())
    tiny.assert_same(loaded, model)
    shardq.save_checkpoint(tmp_path / "adapter", model, include_frozen=False)
    with pytest.raises(shardq.checkpoint.CheckpointError, match="a different one"):
        shardq.load_checkpoint(tmp_path / "adapter", in_nf4())


@pytest.mark.filterwarnings("ignore:.*written dense")
@pytest.mark.parametrize("format", ["merged", "bitsandbytes"])
@pytest.mark.parametrize("kind", ["mxfp4", "int4-rows", "gptq-asymmetric"])
def test_exports_hold_the_same_values(kind, format, files, tmp_path):
    folder, decoded = files(kind)
    shardq.export(shardq.from_pretrained(folder), tmp_path, format)
    assert_holds(AutoModelForCausalLM.from_pretrained(tmp_path), decoded)


def test_mxfp4_scales_that_lie_far_apart(tmp_path):
    key = "model.layers.0.mlp.down_proj.weight"
    schemes = published.scheme("MXFP4A16")
    folder, _ = published.compressed(tmp_path / "model", "llama", schemes, intermediate_size=192)

    def spread(tensors):
        tensors[f"{key}_scale"][0] = torch.tensor([0, 80, 90, 100, 110, 120])
        tensors[f"{key}_packed"][0, :32] = 0x80

    def loaded(**options):
        return values(shardq.from_pretrained(folder, **options))[key]

    tiny.edit_weights(folder, spread)  # Blocks of zeros do not count.
    assert torch.equal(loaded(), loaded(filter_fn=lambda *_: False))
    tiny.edit_weights(folder, lambda tensors: tensors[f"{key}_packed"][0, 16:32].fill_(0x11))
    assert torch.equal(loaded(double_quant=False), loaded(filter_fn=lambda *_: False))
    with pytest.warns(UserWarning, match="held as zeros.*double_quant=False"):
        assert not loaded()[0, :64].any()
    tiny.edit_weights(folder, lambda tensors: tensors[f"{key}_scale"][3].fill_(255))
    with pytest.raises(ValueError, match="weight_scale holds NaN"):
        loaded()


@pytest.mark.parametrize(
    ("kind", "lost", "message"),
    [
        ("block", "experts.1.up_proj.weight_scale_inv", "stored as torch.float8_e4m3fn"),
        ("block", "q_proj.weight_scale_inv", "stored as torch.float8_e4m3fn"),
        ("mxfp4", "down_proj_scales", "needs .*down_proj_scales"),
        ("nvfp4", "q_proj.weight_global_scale", "no .*q_proj.weight_global_scale"),
        ("awq", "q_proj.qzeros", "no .*q_proj.qzeros"),
        ("modelopt", "q_proj.weight_scale_2", "no .*q_proj.weight_scale_2"),
        ("int4-llama4", r"experts.2.up_proj", "separate experts do not make up"),
    ],
)
def test_missing_tensors(kind, lost, message, files, tmp_path):
    folder = shutil.copytree(files(kind)[0], tmp_path / "model")
    tiny.edit_weights(folder, lambda t: [t.pop(key) for key in list(t) if lost in key])
    with pytest.raises(ValueError, match=message):
        shardq.from_pretrained(folder)


@pytest.mark.parametrize("kind", published.EIGHT_BITS)
def test_an_upcast_fp8_weight_that_kept_its_scale_is_named(kind, files, tmp_path):
    folder = shutil.copytree(files(kind)[0], tmp_path / "model")
    stored = load_file(folder / "model.safetensors")
    key = max(key for key, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn)
    tiny.edit_weights(folder, lambda tensors: tensors.update({key: tensors[key].bfloat16()}))
    with pytest.raises(ValueError, match=f"{key} is stored as torch.bfloat16.* {key}_scale"):
        shardq.from_pretrained(folder)


def edit_scheme(folder, **changes):
    fields = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_config(folder, quantization_config=fields | changes)


@pytest.mark.parametrize("kind", ["gptq-asymmetric", "awq", "modelopt"])
def test_any_rows_are_read_alone(kind, files):
    """A shard may begin inside a word that holds eight rows."""
    folder, decoded = files(kind)
    config, name = AutoConfig.from_pretrained(folder), "model.layers.0.self_attn.q_proj.weight"
    (matrix,) = Catalog(folder, dense_model(config, None), saved_format(config)).entries[name].parts
    expected = load_file(decoded / "model.safetensors")[name]
    fmt = matrix.packing.row_format(matrix.shape)
    whole = sum(span.length for span in matrix.spans(0, 64))
    for start, stop in ((0, 1), (3, 5), (7, 9), (13, 24), (56, 64)):
        spans = matrix.spans(start, stop)
        data = [span.read() for span in spans]
        packed = matrix.packed(data, start, stop, fmt)
        for found in (matrix.values(data, start, stop), dequantize(packed, fmt, torch.float32)):
            assert torch.equal(found.to(expected.dtype), expected[start:stop])
        assert sum(span.length for span in spans) < whole / 3


def test_only_asymmetric_weights_pay_for_offsets(files, tmp_path):
    for kind, offsets in (("gptq", False), ("gptq-v2", True)):
        held = packings_in(shardq.from_pretrained(files(kind)[0])).values()
        assert {(each.scale_type, each.offsets) for each in held} == {("float16", offsets)}
    folder = shutil.copytree(files("gptq-v2")[0], tmp_path / "model")
    edit_scheme(folder, sym=True)
    with pytest.raises(ValueError, match="qzeros holds zero points other than 8"):
        shardq.from_pretrained(folder)


def test_groups_count_as_reordered_only_if_they_are(files, tmp_path):
    for kind, changes in (("gptq-rows", {}), ("gptq", {"static_groups": True})):
        folder = shutil.copytree(files(kind)[0], tmp_path / kind)
        edit_scheme(folder, desc_act=True, **changes)
        assert_holds(shardq.from_pretrained(folder), files(kind)[1])
    key = "model.layers.0.mlp.up_proj.g_idx"
    tiny.edit_weights(folder, lambda tensors: tensors.update({key: tensors[key].roll(1)}))
    with pytest.raises(ValueError, match=f"reordered groups .it holds {key}"):
        shardq.from_pretrained(folder)


@pytest.mark.parametrize("kind", ["awq", "gptq", "modelopt"])
def test_an_adapter_learns_as_on_the_decoded_weights(kind, files, device):
    folder, decoded = files(kind)
    lora = tiny.lora(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    options = {"peft_config": lora, "dtype": torch.float32}
    model = shardq.optimize_(shardq.from_pretrained(folder, **options), compile=False)
    dense = shardq.from_pretrained(decoded, filter_fn=lambda *_: False, **options)
    tokens, gradients = torch.arange(16, device=device)[None], []
    for each in (model, dense):
        each.train()(tokens, labels=tokens).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad])
        )
    # The library decodes to 16 bits.
    assert (gradients[0] - gradients[1]).norm() < 0.01 * gradients[1].norm()


def test_gptq_stores_a_conv1d_as_a_linear_layer(files, tmp_path):
    folder, decoded = files("gptq")
    ours, theirs = "transformer.h.0.attn.c_proj.", "model.layers.0.self_attn.q_proj."
    config = AutoConfig.for_model("gpt2", n_embd=64, n_head=2, n_layer=1, vocab_size=16)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    stored = load_file(folder / "model.safetensors")
    packed = {key.replace(theirs, ours): t for key, t in stored.items() if key.startswith(theirs)}
    tiny.edit_weights(tmp_path, lambda t: (t.pop(f"{ours}weight"), t.update(packed)))
    tiny.edit_config(tmp_path, quantization_config=GPTQ | {"group_size": 32})
    with pytest.warns(UserWarning, match="a second time"):
        found = values(shardq.from_pretrained(tmp_path))[f"{ours}weight"]
    expected = load_file(decoded / "model.safetensors")[f"{theirs}weight"].T
    assert (found - expected).norm() < 0.15 * expected.norm()


def test_modelopt_with_fp8_layers(tmp_path):
    folder, decoded = published.stored("modelopt-mixed", tmp_path / "model")
    model, expected = shardq.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(decoded)
    shardq.quantize_(expected, filter_fn=lambda _, name: "down_proj" in name)
    torch.testing.assert_close(values(model), values(expected), rtol=0, atol=0)
    assert packings_in(model) == packings_in(build(AutoConfig.from_pretrained(folder)))


def test_settings_outside_the_config_are_asked_for(files, tmp_path):
    for kind, name in (("gptq", "quantize_config.json"), ("modelopt", "hf_quant_config.json")):
        folder = shutil.copytree(files(kind)[0], tmp_path / kind)
        shutil.copy(files(kind)[1] / "config.json", folder)
        with pytest.raises(ValueError, match=f"Copy the contents of {name}"):
            shardq.from_pretrained(folder)
    tiny.edit_config(folder, quantization_config=json.loads((folder / name).read_text()))
    assert_holds(shardq.from_pretrained(folder), files(kind)[1])


@pytest.mark.parametrize(
    ("kind", "extra", "message"),
    [
        ("awq", "mlp.act.scales", "scaled activations"),
        ("modelopt", "self_attn.q_proj.pre_quant_scale", "scaled inputs"),
        ("modelopt", "mlp.experts.down_proj_weight_scale_2", "fused experts"),
        ("gptq", "self_attn.q_proj.scales", "not in 4 bits with the groups"),
    ],
)
def test_tensors_that_change_the_meaning_are_refused(kind, extra, message, files, tmp_path):
    folder = shutil.copytree(files(kind)[0], tmp_path / "model")
    tiny.edit_weights(folder, lambda t: t.update({f"model.layers.0.{extra}": torch.ones(64)}))
    with pytest.raises(ValueError, match=message):
        shardq.from_pretrained(folder)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def compressed(format="pack-quantized", weights=None, **fields):
    weights = {"type": "int", "num_bits": 4, "group_size": 128, **(weights or {})}
    groups = {"0": {"targets": ["Linear"], "weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": groups,
        **fields,
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quant_method": "hqq"}, "HQQ"),
        (GPTQ | {"desc_act": True}, "reordered groups.*desc_act"),
        (GPTQ | {"bits": 8}, "GPTQ in 8 bits"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "GPTQ in 2 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "layout marlin"),
        (GPTQ | {"rotation": "hadamard"}, "rotated"),
        (GPTQ | {"quant_method": "awq", "version": "GEMV"}, "AWQ in the layout gemv"),
        ({"quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4 experts"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, "incomplete"),
        (compressed(weights={"symmetric": False}), "asymmetric INT4"),
        (compressed(weights={"actorder": "group"}), "reordered groups"),
        (compressed(weights={"num_bits": 8}), "INT8"),
        (compressed(weights={"group_size": 24}), "groups of 24"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "dense"),
        (compressed(sparsity_config={"format": "sparse-bitmask"}), "sparse-bitmask"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "rotated"),
        (compressed(ignore=["re:("]), "incomplete"),
    ],
)
def test_the_config_alone_refuses_other_formats(fields, message):
    config = AutoConfig.for_model("llama", **tiny.FAMILIES["llama"], quantization_config=fields)
    with pytest.raises(ValueError, match=message):
        build(config)
