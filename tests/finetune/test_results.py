"""What a user reads after a run: generations, the best adapter, the card, and Weights & Biases."""

import json
import shutil
import signal

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from transformers import AutoConfig, get_scheduler

from shardq.finetune import main
from shardq.finetune.run.step import Stepper, learning_rate
from shardq.finetune.settings.options import SAMPLE, parse
from shardq.finetune.setup import inputs
from tests.finetune.runs import STEPS, interfere, snapshot
from tests.finetune.tiny import metrics

WEIGHTS = "adapter_model.safetensors"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_evaluation_generates_for_several_prompts(reference):
    generations = lines(reference / "generations.jsonl")
    assert [g["step"] for g in generations] == [step for step in (0, 10, 20, STEPS) for _ in "abc"]
    first, last = generations[:3], generations[-3:]
    assert [g["prompt"] for g in first] == [g["prompt"] for g in last]
    assert len({g["prompt"] for g in first}) == 3
    assert [g["reply"] for g in first] != [g["reply"] for g in last]


def test_the_best_adapter_outlasts_worse_ones_and_a_resume(flags, tmp_path, monkeypatch):
    losses = iter([3.0, 2.0, 1.0, 1.0, 1.5, 2.5])  # Resuming repeats the evaluation of step 2.
    monkeypatch.setattr(Stepper, "evaluate", lambda *_: {"loss": next(losses)})
    flags = [*flags, "--out", str(tmp_path), "--eval-every", "1", "--resume"]
    assert main([*flags, "--steps", "2"]) == 0
    at_step_2 = (tmp_path / "adapter" / WEIGHTS).read_bytes()
    assert main([*flags, "--steps", "4"]) == 0
    assert (tmp_path / "best" / WEIGHTS).read_bytes() == at_step_2
    assert (tmp_path / "adapter" / WEIGHTS).read_bytes() != at_step_2
    assert json.loads((tmp_path / "run.json").read_text())["best"] == {"step": 2, "eval_loss": 1.0}
    assert "- Step: 2\n" in (tmp_path / "best/README.md").read_text()
    assert (tmp_path / "best/tokenizer.json").exists()


def test_the_best_adapter_outlasts_a_restart_with_no_checkpoint(
    flags, llama, tmp_path, monkeypatch, capsys
):
    losses = iter([3.0, 2.0, float("nan"), *[3.0, float("nan")] * 2, float("nan")])
    monkeypatch.setattr(Stepper, "evaluate", lambda *_: {"loss": next(losses)})
    monkeypatch.chdir(llama.parent)
    cache = flags[2:4]
    flags = [*flags, "--model", llama.name, "--out", str(tmp_path), "--eval-every=1", "--resume"]
    assert main(flags) == 1
    best = snapshot(tmp_path / "best")
    assert "- Step: 1\n" in (tmp_path / "best/README.md").read_text()
    assert not (tmp_path / "checkpoints").exists()

    assert main([*flags, "--steps", "9"]) == 1
    monkeypatch.chdir(tmp_path)
    for _ in range(2):  # The second ends before its first step, which leaves the log empty.
        assert main(["--config", "repeat.yaml", "--resume", *cache]) == 1
    assert capsys.readouterr().err.count("eval_loss is nan") == 4
    assert main(["--config", "repeat.yaml", "--lr", "0.1", *cache]) == 1
    assert "holds another run" in capsys.readouterr().err
    assert snapshot(tmp_path / "best") == best


def test_early_stopping_counts_across_a_resume(flags, tmp_path, monkeypatch, capsys):
    losses = [3.0, 3.5, 2.0, 2.5, 2.0, 1.0]
    monkeypatch.setattr(
        Stepper, "evaluate", lambda *_: {"loss": losses[max(metrics(tmp_path), default=0)]}
    )
    flags = [*flags, "--out", str(tmp_path), "--eval-every=1", "--save-every=0", "--resume"]
    flags += ["--early-stopping=2", "--sample-tokens=0"]
    with monkeypatch.context() as patch:
        interfere(patch, 4, lambda _: signal.raise_signal(signal.SIGTERM))
        assert main(flags) == 143
    for _ in range(2):
        assert main(flags) == 0
        assert "early, after step 4" in capsys.readouterr().out
    assert list(metrics(tmp_path)) == [1, 2, 3, 4]
    assert "- Step: 2\n" in (tmp_path / "best/README.md").read_text()
    assert "- Step: 4\n" in (tmp_path / "adapter/README.md").read_text()


def test_each_held_out_file_has_a_loss(flags, tmp_path):
    records = SAMPLE.read_text().splitlines(keepends=True)
    files = {"a/dev.jsonl": records[:2], "b/dev.jsonl": records[2:9], "both.jsonl": records[:9]}
    for name, part in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(part))

    def first_evaluation(out, *names):
        extra = ["--out", tmp_path / out, "--eval-data", *(tmp_path / name for name in names)]
        assert main([*flags, "--steps=1", "--sample-tokens=0", *map(str, extra)]) == 0
        return lines(tmp_path / out / "metrics.jsonl")[0]

    apart = first_evaluation("apart", "a/dev.jsonl", "b/dev.jsonl")
    assert apart.keys() == {"step", "eval_loss", "eval_loss/a/dev.jsonl", "eval_loss/b/dev.jsonl"}
    assert apart["eval_loss"] == pytest.approx(first_evaluation("all", "both.jsonl")["eval_loss"])
    alone = first_evaluation("one", "b/dev.jsonl")["eval_loss"]
    assert apart["eval_loss/b/dev.jsonl"] == pytest.approx(alone)


@pytest.mark.parametrize("schedule", ["linear", "constant"])
def test_schedules_fall_as_those_of_transformers_do(schedule):
    options = parse(["--lr", "1", "--warmup", "4", "--schedule", schedule])
    kind = {"constant": "constant_with_warmup"}.get(schedule, schedule)
    theirs = get_scheduler(kind, torch.optim.SGD([torch.zeros(1)]), 4, 20).lr_lambdas[0]
    expected = [0.25, 0.5, 0.75, 1, *map(theirs, range(4, 20))]  # Theirs wastes a step on zero.
    assert [learning_rate(options, step, 20) for step in range(1, 21)] == pytest.approx(expected)


def test_the_card_records_the_run_and_keeps_the_users_words(flags, reference, llama, tmp_path):
    card = ModelCard.load(reference / "adapter/README.md")
    assert card.data.library_name == "peft" and f"`{llama.name}`" in card.text
    assert json.loads((reference / "run.json").read_text())["settings"]["data"] in card.text
    config = yaml.safe_load(card.text.split("```yaml")[1].split("```")[0])
    names = {"model": llama.name, "out": reference.name}  # A card is published, so it has no paths.
    assert config == yaml.safe_load((reference / "repeat.yaml").read_text()) | names
    assert str(llama.parent) not in card.content

    file = shutil.copytree(reference, tmp_path / "out") / "adapter/README.md"
    file.write_text(file.read_text().replace("# A LoRA", "# My LoRA") + "Ahoy.\n")
    assert main([*flags, "--out", str(tmp_path / "out"), "--resume", "--steps", "25"]) == 0
    text = file.read_text()
    assert "# My LoRA" in text and text.endswith("Ahoy.\n")
    assert text.count("- Step:") == 1 and "- Step: 25" in text and "steps: 25" in text


@pytest.mark.hub
def test_a_hub_model_has_a_revision():
    AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert len(inputs.revision("HuggingFaceTB/SmolLM2-135M-Instruct")) == 40


def test_wandb_gets_the_metrics_in_one_run(flags, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    out = tmp_path / "out"
    flags = [*flags, "--out", str(out), "--steps", "4", "--resume", "--wandb"]
    try:
        with monkeypatch.context() as patch:
            interfere(patch, 3, lambda _: signal.raise_signal(signal.SIGTERM))
            assert main(flags) == 143
        assert main(flags) == 0
    finally:
        wandb.teardown()

    files = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    run_id = json.loads((out / "run.json").read_text())["id"]
    assert [file.name for file in files] == [f"run-{run_id}.wandb"] * 2
    assert [entry for file in files for entry in history(file)] == lines(out / "metrics.jsonl")
    assert list(metrics(out, "host_gib")) == [1, 2, 3, 4]


def history(file):
    """The rows in a small offline log: a header, then records that each have one of their own."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = file.read_bytes(), 7
    assert len(data) < 1 << 15  # Longer logs are cut into blocks.
    while at < len(data):
        size = int.from_bytes(data[at + 4 : at + 6], "little")
        record, at = Record.FromString(data[at + 7 : at + 7 + size]), at + 7 + size
        row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
        if row:
            yield {name: value for name, value in row.items() if not name.startswith("_")}
