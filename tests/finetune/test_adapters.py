"""What the command can train: each kind runs sharded, resumes on other ranks, and exports."""

import json
import shutil
import signal

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardq import from_pretrained
from shardq.finetune import main
from shardq.finetune.settings.options import SAMPLE
from tests.checks import slow_on_cpu
from tests.finetune import tiny
from tests.finetune.runs import interfere, snapshot
from tests.finetune.tiny import metrics
from tests.hf.tiny import assert_same_logits, decode_, loaded_whole

SHORT = ["--steps", "4", "--sample-tokens", "0"]
WEIGHTS = "adapter/adapter_model.safetensors"


def run(flags, out, *extra, status=0):
    assert main([*flags, *SHORT, "--out", str(out), *map(str, extra)]) == status
    return out


def stop_after_step_2(monkeypatch, flags, out, *extra):
    with monkeypatch.context() as patch:
        interfere(patch, 3, lambda _: signal.raise_signal(signal.SIGTERM))
        return run(flags, out, *extra, status=143)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    file = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    records = [
        {"prompt": f"Tide {i}?", "chosen": " High" + " aye" * (i % 3), "rejected": " No idea."}
        for i in range(60)
    ]
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny.make_model(
        tmp_path_factory.mktemp("tied"), vocab_size=500, tie_word_embeddings=True
    )


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    sizes = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    folder = tmp_path_factory.mktemp("experts")
    return tiny.make_model(folder, "qwen3_moe", router_aux_loss_coef=0.1, **sizes)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held_out")
    (folder / "a.txt").write_text("Ahoy! Fair winds, sailor!")  # One rank gets none of it.
    (folder / "b.txt").write_text("Ahoy! The sea is salt. Fair winds, sailor!\n" * 9)
    return folder


KINDS = {
    "dora": "--dora --rslora --calibrate 16",
    "tokens": "--model {tied} --add-tokens Arr Ahoy --quantize-embeddings",
    "preferences": "--data {pairs} --dpo-beta 0.2 --adapter {reference}/adapter",
    "experts": "--model {experts} --expert-rank 2 --train-modules gate",
    "modules": "--model {tied} --train-modules embed_tokens norm",
    "8-bit": "--optimizer adamw-8bit",
    "controls": "--data-weights 1.5 --eval-data {held_out}/a.txt {held_out}/b.txt "
    "--schedule linear --early-stopping 9",
}


@pytest.mark.parametrize(
    "kind", [kind if kind == "experts" else slow_on_cpu(kind) for kind in KINDS]
)
def test_two_ranks_resume_what_one_began(request, launch, flags, tmp_path, monkeypatch, kind):
    names = [
        name
        for name in ("tied", "pairs", "reference", "experts", "held_out")
        if f"{{{name}}}" in KINDS[kind]
    ]
    extra = KINDS[kind].format(**{name: request.getfixturevalue(name) for name in names}).split()
    alone = run(flags, tmp_path / "alone", *extra)
    out = stop_after_step_2(monkeypatch, flags, tmp_path / "out", *extra)
    extra += ["--expert-parallel", "2"] * (kind == "experts")
    output = launch(*SHORT, *extra, "--resume", "--export", "merged", ranks=2).finish()
    assert "resumed   after step 2" in output
    for name in ("loss", "grad_norm", "eval_loss", "margin", "router_loss", "expert_load_max"):
        assert metrics(out, name) == pytest.approx(metrics(alone, name), rel=2e-3, abs=1e-5)
    torch.testing.assert_close(*(load_file(p / WEIGHTS) for p in (out, alone)), atol=2e-3, rtol=0)
    assert metrics(out, "eval_loss")[4] < metrics(out, "eval_loss")[0]
    assert bool(metrics(out, "router_loss")) == (kind == "experts")
    merged = AutoModelForCausalLM.from_pretrained(out / "merged")
    is_tied = merged.lm_head.weight is merged.model.embed_tokens.weight
    assert is_tied == (kind in ("tokens", "modules"))


@pytest.mark.slow_on_cpu
def test_a_resumed_run_draws_the_same_masks(flags, tmp_path, monkeypatch):
    extra = ("--lora-dropout", "0.5")
    out = stop_after_step_2(monkeypatch, flags, tmp_path / "out", *extra)
    resumed = metrics(run(flags, out, *extra, "--resume"), "grad_norm")
    assert resumed == pytest.approx(metrics(run(flags, tmp_path / "whole", *extra), "grad_norm"))
    assert resumed != pytest.approx(metrics(run(flags, tmp_path / "none"), "grad_norm"), rel=0.01)


def test_only_the_new_tokens_rows_change(flags, tied, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text(SAMPLE.read_text().replace(" the ", " <sea> "))
    extra = ("--model", tied, "--data", data, "--add-tokens", "<sea>", "--export", "merged")
    out = run(flags, tmp_path / "out", *extra)
    assert AutoTokenizer.from_pretrained(out / "adapter").convert_tokens_to_ids("<sea>") == 500
    merged, stock = (AutoModelForCausalLM.from_pretrained(p) for p in (out / "merged", tied))
    rows, before = merged.lm_head.weight, stock.lm_head.weight
    assert torch.equal(rows[:500], before) and (rows[500] - before.mean(0)).abs().max() > 1e-3
    base = decode_(loaded_whole(tied, "cpu"))
    base.resize_token_embeddings(501)
    assert_same_logits(PeftModel.from_pretrained(base, out / "adapter"), merged, "cpu")


def test_an_adapter_goes_on_from_where_it_was(flags, reference, tmp_path, capsys):
    extra = ("--adapter", reference / "adapter")
    *_, last = metrics(reference, "eval_loss").values()
    assert metrics(run(flags, tmp_path / "on", *extra), "eval_loss")[0] == pytest.approx(last)
    run(flags, tmp_path / "other", *extra, "--lora-rank", "4", status=1)
    assert "keeps the shape that it has" in capsys.readouterr().err


def test_an_adapter_brings_its_base(flags, reference, llama, tmp_path, capsys):
    rest = [*flags[2:], "--adapter", str(reference / "adapter")]
    *_, last = metrics(reference, "eval_loss").values()
    out = run(rest, tmp_path / "out", "--steps", "1")
    assert metrics(out, "eval_loss")[0] == pytest.approx(last)
    assert "warning" not in capsys.readouterr().out
    other = tiny.make_model(tmp_path / "other", initializer_range=0.2)
    assert main([*rest, "--model", str(other), "--dry-run"]) == 0
    assert f"was trained on {llama}, not on {other}" in capsys.readouterr().out


def test_an_adapters_base_is_found_from_another_folder(flags, reference, llama, tmp_path, capsys):
    out = shutil.copytree(reference, tmp_path / "out")
    config = out / "adapter/adapter_config.json"
    config.write_text(config.read_text().replace(str(llama), f"./{llama.name}"))
    flags = [*flags[2:], "--adapter", str(out / "adapter"), "--dry-run"]
    assert main(flags) == 0
    (out / "repeat.yaml").unlink()
    assert main(flags) == 0
    (out / "run.json").unlink()
    assert main(flags) == 1
    assert "for which --model can name another: no such file" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    ["tokenizer.json", "tokenizer_config.json", "adapter_config.json", "adapter_model.safetensors"],
)
def test_a_cut_file_of_an_adapter_is_named(flags, reference, tmp_path, capsys, name):
    file = shutil.copytree(reference / "adapter", tmp_path / "adapter") / name
    file.write_bytes(file.read_bytes()[:100])
    run(flags, tmp_path / "out", "--adapter", file.parent, status=1)
    assert str(file) in capsys.readouterr().err


def test_a_nan_in_an_adapter_is_not_blamed_on_the_rate(flags, reference, tmp_path, capsys):
    shutil.copytree(reference / "adapter", tmp_path / "adapter")
    tensors = load_file(reference / WEIGHTS)
    next(iter(tensors.values()))[0, 0] = torch.nan
    save_file(tensors, tmp_path / WEIGHTS)
    run(flags, tmp_path / "out", "--adapter", tmp_path / "adapter", status=1)
    message = capsys.readouterr().err
    assert str(tmp_path / "adapter") in message and "--lr" not in message


def test_an_adapter_with_new_tokens_goes_on(flags, tied, tmp_path):
    extra = ("--model", tied, "--steps", "1")
    first = run(flags, tmp_path / "first", *extra, "--add-tokens", "Ahoy", "<sea>")
    second = run(flags, tmp_path / "second", *extra, "--adapter", first / "adapter")
    assert metrics(second, "eval_loss")[0] == pytest.approx(metrics(first, "eval_loss")[1])


def test_a_rate_that_is_too_high_for_dpo_is_noted(flags, pairs, capsys):
    for rate, noted in ("2e-4", True), ("1e-5", False):
        assert main([*flags, f"--data={pairs}", "--dpo-beta=0.1", "--lr", rate, "--dry-run"]) == 0
        assert ("far too high for DPO" in capsys.readouterr().out) == noted


def test_the_calibrated_base_is_stored_once(flags, reference, tmp_path, monkeypatch, capsys):
    extra = ("--calibrate", "40", "--export", "merged", "bitsandbytes", "merged-bitsandbytes")
    out = stop_after_step_2(monkeypatch, flags, tmp_path / "out", *extra)
    assert metrics(out, "eval_loss")[0] != metrics(reference, "eval_loss")[0]
    base = snapshot(out / "calibrated-base")
    (out / "calibrated-base").rename(tmp_path / "away")
    run(flags, out, *extra, "--resume", status=1)
    assert "restore that folder" in capsys.readouterr().err
    (tmp_path / "away").rename(out / "calibrated-base")
    run(flags, out, *extra, "--resume")
    assert snapshot(out / "calibrated-base") == base

    def loaded(name):
        return decode_(from_pretrained(out / name, device="cpu"))

    adapted = PeftModel.from_pretrained(loaded("bitsandbytes"), out / "adapter")
    assert_same_logits(adapted, AutoModelForCausalLM.from_pretrained(out / "merged"), "cpu")
    assert (out / "merged-bitsandbytes/tokenizer.json").exists()


def test_a_base_from_a_launch_that_never_trained_is_reused_or_cleared(
    flags, tmp_path, monkeypatch, capsys
):
    with monkeypatch.context() as patch:
        for _ in range(2):
            interfere(patch, 1, lambda _: signal.raise_signal(signal.SIGTERM))
            run(flags, tmp_path, "--calibrate", "16", status=143)
            patch.undo()
    output = capsys.readouterr().out
    assert output.count("calibrating on 16 samples") == output.count("calibrated, from") == 1
    assert not (run(flags, tmp_path) / "calibrated-base").exists()
