"""--teacher from the command line."""

import json
import signal

import pytest
from transformers import AutoTokenizer

import shardq
from shardq.finetune import main
from shardq.finetune.settings.options import PROBLEMS
from tests.checks import slow_on_cpu
from tests.finetune import tiny
from tests.finetune.runs import assert_same_run, interfere
from tests.finetune.tiny import metrics


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Wider than the student, with a head that is padded less."""
    folder = tmp_path_factory.mktemp("teacher")
    return str(tiny.make_model(folder, "granite", hidden_size=128, vocab_size=504))


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.csv"
    questions = (json.loads(line)["question"] for line in PROBLEMS.read_text().splitlines())
    path.write_text("question\n" + "".join(f'"{question[:40]}"\n' for question in questions))
    return str(path)


def test_its_own_weights_heal_the_four_bits(flags, llama, tmp_path, capsys):
    assert main([*flags, "--teacher", str(llama), "--lr", "1e-3", "--out", str(tmp_path)]) == 0
    assert "in fp32, on the data's answers" in capsys.readouterr().out
    first, *_, last = metrics(tmp_path, "eval_loss").values()
    assert 0 < last < 0.9 * first
    assert not (tmp_path / "rollouts.jsonl").exists()
    assert main(["eval", str(tmp_path), *flags[2:4]]) == 0
    assert tiny.losses(capsys.readouterr().out)["loss"] == pytest.approx((last, first), abs=1e-4)


@pytest.mark.parametrize(
    ("more", "ranks", "later"),
    [
        ("--data {prompts} --max-new-tokens 8 --batch-size 3", 2, ""),
        slow_on_cpu("--teacher-bits 16 --train-modules lm_head", 3, ""),
        slow_on_cpu("--generations 2 --max-new-tokens 8 --seq-len 128 --cpu-offload", 2, ""),
        slow_on_cpu("--teacher-bits 16", 3, "--context-parallel 3"),
        slow_on_cpu("--data {prompts} --max-new-tokens 8", 4, "--context-parallel 2"),
    ],
)
def test_other_ranks_go_on_with_the_same_run(
    flags, teacher, prompts, launch, tmp_path, monkeypatch, capsys, more, ranks, later
):
    more = ["--teacher", teacher, "--steps", "6", *more.format(prompts=prompts).split()]
    reference, out = tmp_path / "reference", tmp_path / "out"
    assert main([*flags, *more, "--out", str(reference)]) == 0
    samples = "--max-new-tokens" in more
    assert ("on the student's replies" in capsys.readouterr().out) == samples
    assert bool(metrics(reference, "entropy")) == (reference / "rollouts.jsonl").exists() == samples
    losses = metrics(reference, "eval_loss")
    assert losses[6] < losses[0]
    interfere(monkeypatch, 3, lambda _: signal.raise_signal(signal.SIGTERM))
    assert main([*flags, *more, "--out", str(out)]) == 128 + signal.SIGTERM
    launch(*more, *later.split(), "--resume", ranks=ranks).finish()
    assert_same_run(out, reference)


def test_a_run_is_resumed_only_with_its_teacher(flags, teacher, llama, tmp_path, capsys):
    assert main([*flags, "--out", str(tmp_path), "--teacher", teacher, "--steps", "1"]) == 0
    resume = ["--out", str(tmp_path), "--resume", "--steps", "2", *flags[2:4]]
    assert main([*resume, "--teacher", str(llama)]) == 1
    assert "the run had another teacher" in capsys.readouterr().err
    assert main(resume) == 0 and list(metrics(tmp_path)) == [1, 2]


def test_another_tokenizer_is_refused_before_loading(flags, tmp_path, capsys):
    folder = tiny.make_model(tmp_path / "other")
    (folder / "model.safetensors").unlink()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)
    assert main([*flags, "--out", str(tmp_path / "out"), "--teacher", str(folder)]) == 1
    assert "the id of '<think>' is 500 there and None here" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_adapter_is_no_teacher_and_a_quantized_self_a_poor_one(flags, llama, tmp_path, capsys):
    flags = [*flags, "--out", str(tmp_path / "out"), "--steps", "1"]
    (tmp_path / "adapter_config.json").write_text("{}")
    assert main([*flags, "--teacher", str(tmp_path)]) == 1
    assert "is an adapter; make a model of it" in capsys.readouterr().err
    packed = tmp_path / "packed"
    shardq.from_pretrained(llama).save_pretrained(packed)
    AutoTokenizer.from_pretrained(llama).save_pretrained(packed)
    assert main([*flags, "--model", str(packed), "--teacher", str(packed)]) == 0
    assert "is itself quantized" in "".join(capsys.readouterr())
