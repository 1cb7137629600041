"""What programs written against a release rely on. Add to these lists; never take away."""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from shardq import from_pretrained, load_checkpoint
from shardq.finetune import main
from shardq.finetune.settings.options import parse
from tests.finetune.tiny import losses, metrics

NAMES = {
    "shardq": "NF4Tensor linear_nf4 to_nf4 quantize_ load_checkpoint save_checkpoint NF4Config "
    "export from_pretrained generate load_weights_ optimize_ _rebuild_nf4",
    "shardq.hf": "NF4Config export from_pretrained load_weights_",
    "shardq.checkpoint": "CheckpointError is_complete load_checkpoint save_checkpoint",
    "shardq.tensor": "NF4Tensor linear_nf4 to_nf4",
    "shardq.format": "FORMAT_VERSION NF4_VALUES ZERO_CODE RUN BLOCK_SIZES MAX_SCALER_BLOCK_SIZE "
    "RowFormat ceil_div",
    "shardq.convert": "Filter Model default_filter targets quantize_",
    "shardq.finetune": "main",
}
# Those before the star keep their positions too.
ARGUMENTS = {
    "to_nf4": "tensor block_size scaler_block_size * double_quant search table",
    "linear_nf4": "input weight bias *",
    "quantize_": "model * filter_fn calibration quantize_embeddings experts_along_inputs",
    "save_checkpoint": "path model optimizer extra * include_frozen",
    "load_checkpoint": "path model optimizer *",
    "NF4Config": "block_size scaler_block_size * double_quant search skip_modules table",
    "export": "model path format * calibration add_files",
    "from_pretrained": "source * peft_config mesh dtype device seed filter_fn prepare_block "
    "fsdp_options attn_implementation replicate_adapter revision token cache_dir subfolder "
    "local_files_only auto_class vocab_size adapter expert_parallel calibration "
    "context_parallel",
    "optimize_": "model * activations compile compute",
    "generate": "model prompts * max_new_tokens n temperature top_k top_p stop_tokens seed",
    "load_weights_": "model source * device seed",
}
LAYOUT = "columns block_size group double_quant"
OPERATORS = {
    "quantize": f"dense {LAYOUT} search",
    "dequantize": f"packed {LAYOUT} dtype",
    "linear": f"input packed bias {LAYOUT} transposed",
}
FLAGS = (
    "model out export save-every resume data eval-data eval-size seq-len no-pack chat-template "
    "cache-dir dry-run epochs steps batch-size lr warmup weight-decay max-grad-norm lora-rank "
    "lora-alpha lora-targets seed micro-batch-size dtype compile activations cpu-offload "
    "shard-size attention plan eval-every sample-tokens tensorboard "
    "no-compile compute columns config calibrate quantize-embeddings hang-timeout optimizer "
    "dpo-beta adapter expert-rank lora-dropout dora rslora add-tokens train-modules "
    "expert-parallel sample-prompts prompts wandb "
    "data-weights txt disliked early-stopping schedule table "
    "reward reward-weights reward-timeout grpo-loss scale-rewards kl-beta mask-cut-off iterations "
    "clip sampler-correction teacher teacher-bits teacher-kl generations max-new-tokens "
    "temperature context-parallel"
)
_BASE_FLAGS = "model table quantize-embeddings dtype uncalibrated cpu-offload expert-parallel "
_DATA_FLAGS = "data columns txt disliked seq-len cache-dir "
SUBCOMMANDS = {
    "export": _BASE_FLAGS + _DATA_FLAGS + "format out",
    "chat": _BASE_FLAGS + "prompt system max-new-tokens temperature seed",
    "eval": _BASE_FLAGS + _DATA_FLAGS + "dpo-beta micro-batch-size reward teacher max-new-tokens "
    "context-parallel",
}
CHOICES = {
    "table": "nf4 int4 iq4_nl mxfp4 nvfp4",
    "export": "adapter merged bitsandbytes merged-bitsandbytes merged-original gguf merged-gguf "
    "compressed-tensors merged-compressed-tensors",
}
FIXTURES = Path(__file__).parent / "fixtures"
# Each stored run, with its own flags. The later ones take what they lack from the first.
RUNS = {
    "run-v1": "",
    "run-v1-gpt-oss": "",  # Its experts have blocks along their outputs, and no adapter.
    "run-v2": "--calibrate 16 --optimizer adamw-8bit --lora-targets q_proj down_proj",
    "run-v3": "--calibrate 16 --lora-targets q_proj --eval-every 2 --schedule linear",
    "run-v4": "--calibrate 16 --lora-targets q_proj --eval-every 2 --table int4",
}


@pytest.mark.parametrize("module", NAMES)
def test_names(module):
    imported = importlib.import_module(module)
    assert [name for name in NAMES[module].split() if not hasattr(imported, name)] == []


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments(name):
    found = list(inspect.signature(getattr(importlib.import_module("shardq"), name)).parameters)
    positional, keywords = (part.split() for part in ARGUMENTS[name].split("*"))
    assert found[: len(positional)] == positional
    assert set(keywords) <= set(found)


@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name):
    schema = getattr(torch.ops.shardq, name).default._schema
    names = OPERATORS[name].split()
    assert [argument.name for argument in schema.arguments[: len(names)]] == names
    assert all(argument.has_default_value() for argument in schema.arguments[len(names) :])


@pytest.mark.parametrize("subcommand", ["", *SUBCOMMANDS])
def test_flags(capsys, subcommand):
    with pytest.raises(SystemExit, match="0"):
        main([*subcommand.split(), "--help"])
    words = capsys.readouterr().out.replace(",", " ").split()
    flags = SUBCOMMANDS.get(subcommand, FLAGS).split()
    assert [flag for flag in flags if f"--{flag}" not in words] == []


@pytest.mark.parametrize("flag", CHOICES)
def test_choices(flag):
    for choice in CHOICES[flag].split():
        assert choice in getattr(parse([f"--{flag}", choice]), flag)


@pytest.mark.parametrize("run", RUNS)
def test_a_stored_run_resumes_as_if_never_stopped(tmp_path, monkeypatch, capsys, run):
    """Its release stopped this run after step 3, and logged the same run left alone."""
    stored = shutil.copytree(FIXTURES / "run-v1", tmp_path / "stored")  # With the model and data.
    shutil.rmtree(stored / "run")
    monkeypatch.chdir(shutil.copytree(FIXTURES / run, stored, dirs_exist_ok=True))
    flags = (
        "--model model --data data.jsonl --out run --cache-dir cache --steps 6 --batch-size 4 "
        "--seq-len 64 --lr 0.01 --lora-rank 2 --dtype fp32 --sample-tokens 0 --resume "
    ) + RUNS[run]
    assert main(flags.split()) == 0
    assert "resumed   after step 3" in capsys.readouterr().out
    assert_as_logged()
    table = "int4" if run == "run-v4" else "nf4"
    assert json.loads(Path("run/run.json").read_text())["settings"]["table"] == table
    assert_evaluates_to("run", metrics("run", "eval_loss")[6], capsys)


def assert_evaluates_to(adapter, loss, capsys):
    assert main(["eval", adapter, "--cache-dir", "cache"]) == 0
    assert losses(capsys.readouterr().out)["loss"][0] == pytest.approx(loss, abs=6e-5)


@pytest.mark.parametrize("version", [3, 4])
def test_a_stored_adapter_finds_its_calibrated_base(tmp_path, monkeypatch, capsys, version):
    """In version 3 only the run has a record, and from version 4 on the adapter too."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"run-v{version}", tmp_path / "stored"))
    shutil.copytree(FIXTURES / "run-v1/model", "model")
    shutil.copy(FIXTURES / "run-v1/data.jsonl", ".")
    config = Path("run/repeat.yaml")
    config.write_text(config.read_text().replace(f"/tmp/stored{version}", str(Path.cwd())))
    best = json.loads(Path("run/run.json").read_text())["best"]
    assert_evaluates_to("run", best["eval_loss"], capsys)


def assert_as_logged():
    logged = list(map(json.loads, Path("uninterrupted.jsonl").read_text().splitlines()))
    for name in ("loss", "grad_norm", "eval_loss", "tokens"):
        expected = {entry["step"]: entry[name] for entry in logged if name in entry}
        assert metrics("run", name) == pytest.approx(expected, rel=1e-4)


@pytest.fixture
def finished(tmp_path, monkeypatch):
    """A run of version 2 with its cache, best adapter and exports, which its release extended.

    That release read one file twice, trained on a held-out one, and learned disliked answers.
    """
    monkeypatch.chdir(shutil.copytree(FIXTURES / "run-v2-finished", tmp_path / "stored"))
    shutil.copytree(FIXTURES / "run-v1/model", "model")
    config = Path("run/repeat.yaml")
    config.write_text(config.read_text().replace("/tmp/stored", str(Path.cwd())))


def test_a_finished_run_of_version_2_goes_on_from_its_own_settings(finished, capsys):
    merged = Path("run/merged/model.safetensors").read_bytes()
    resume = ["--out", "run", "--resume", "--steps", "6", "--cache-dir", "cache"]
    shutil.copytree("model", "run/bitsandbytes")
    assert main([*resume, "--export", "bitsandbytes"]) == 1
    assert "bitsandbytes is not this run's" in capsys.readouterr().err
    shutil.rmtree("run/bitsandbytes")
    assert main(resume) == 0
    output = capsys.readouterr().out
    for remark in ("read again", "although the label is false", "also holds 3 of the held-out"):
        assert remark in output
    assert_as_logged()
    assert Path("run/merged/model.safetensors").read_bytes() != merged
    assert main(["--config", "run/repeat.yaml", *resume]) == 0  # Now from a record of today.
    assert "resumed   after step 6" in capsys.readouterr().out


def test_a_stored_best_adapter_gives_its_loss(finished):
    flags = "--adapter run/best --out next --steps 1 --disliked skip --cache-dir cache"
    assert main(["--config", "run/repeat.yaml", *flags.split()]) == 0
    best = json.loads(Path("run/run.json").read_text())["best"]
    assert metrics("next", "eval_loss")[0] == pytest.approx(best["eval_loss"], abs=3e-6)
    assert metrics("run", "eval_loss")[0] != pytest.approx(best["eval_loss"], abs=3e-5)


def test_a_checkpoint_with_weights_of_format_version_2_opens():
    stacks = dict(sorted(torch.load(FIXTURES / "format-v2/weights.pt").items()))
    expected = load_file(FIXTURES / "format-v2/decoded.safetensors")
    model = torch.nn.ParameterList(torch.nn.Parameter(w, False) for w in stacks.values())
    for weight in model:
        weight.packed.zero_()
    assert load_checkpoint(FIXTURES / "checkpoint-v2", model) == {"step": 2}
    for name, weight in zip(stacks, model, strict=True):
        assert torch.equal(weight.dequantize(), expected[name])


def test_weights_of_format_version_2_open():
    """A tiny gpt-oss from MXFP4 files: its saved model, its pickled stacks, and their values."""
    stored = FIXTURES / "format-v2"
    model, expected = from_pretrained(stored / "model"), load_file(stored / "decoded.safetensors")
    pickled = torch.load(stored / "weights.pt")
    assert pickled.keys() == expected.keys() and len(expected) == 2
    for name, values in expected.items():
        for weight in (model.get_parameter(name), pickled[name]):
            assert weight.row_format.table == "fp4"
            assert torch.equal(weight.dequantize().cpu(), values)


def test_a_released_adapter_of_gpt_oss_gets_the_base_that_it_was_trained_on():
    stored = FIXTURES / "run-v1-gpt-oss"
    lora = LoraConfig(r=2, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    options = {"peft_config": lora, "dtype": torch.float32}
    model = from_pretrained(stored / "model", **options)
    released = from_pretrained(stored / "model", experts_along_inputs=False, **options)
    stacks = [m.base_model.model.model.layers[0].mlp.experts.down_proj for m in (model, released)]
    assert not torch.equal(*(stack.dequantize() for stack in stacks))
    assert load_checkpoint(stored / "run/checkpoints/step-000003", model)["step"] == 3
    assert torch.equal(*(stack.dequantize() for stack in stacks))
