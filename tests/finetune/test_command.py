"""The whole command. Launches are slow, so each test checks all that its launch can show."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardq.finetune import main
from shardq.finetune.run.step import Stepper
from shardq.finetune.setup import memory
from tests.finetune import tiny
from tests.finetune.runs import STEPS, assert_same_run, interfere, snapshot, wait_for_step
from tests.finetune.tiny import metrics
from tests.hf import families
from tests.hf.tiny import edit_config


def test_a_run_learns_and_leaves_usable_results(reference, llama):
    held_out = metrics(reference, "eval_loss")
    assert list(held_out) == [0, 10, 20, STEPS]
    assert held_out[STEPS] < held_out[0] - 1
    assert list(metrics(reference, "tokens_per_second")) == list(range(1, STEPS + 1))
    assert min(metrics(reference, "host_gib").values()) > 0
    assert sorted(p.name for p in (reference / "checkpoints").iterdir()) == [
        "step-000020",
        "step-000024",
    ]
    assert (reference / "training.png").read_bytes().startswith(b"\x89PNG")
    assert any((reference / "tensorboard").iterdir())

    ids = AutoTokenizer.from_pretrained(reference / "merged")(
        "Fair winds, sailor!", return_tensors="pt"
    ).input_ids
    base, merged = map(AutoModelForCausalLM.from_pretrained, (llama, reference / "merged"))
    before = base(ids, labels=ids).loss
    adapted = PeftModel.from_pretrained(base, reference / "adapter")
    assert max(adapted(ids, labels=ids).loss, merged(ids, labels=ids).loss) < before - 0.5


@pytest.mark.slow_on_cpu
def test_sigterm_saves_and_three_ranks_resume_as_one(launch, flags, reference, tmp_path):
    out = tmp_path / "out"
    job = launch("--micro-batch-size", "1", "--save-every", "0", ranks=3)
    wait_for_step(job, out, 10)
    os.kill(job.pid, signal.SIGTERM)
    output = job.finish(success=False)
    last = max(metrics(out))
    assert f"by SIGTERM after step {last}" in output
    assert "3 ranks" in output and "bits per NF4 weight" in output and "\r" not in output
    assert [p.name for p in (out / "checkpoints").iterdir()] == [f"step-{last:06}"]
    assert ("expandable segments on" in output) == torch.cuda.is_available()
    frugal = ["--cpu-offload", "--activations", "offload"]
    assert main([*flags, "--out", str(out), "--resume", *frugal]) == 0
    assert_same_run(out, reference)


@pytest.mark.slow_on_cpu
def test_torchrun_restarts_after_a_killed_rank(launch, reference, tmp_path):
    job = launch("--micro-batch-size", "2", ranks=2, launcher=("--standalone", "--max-restarts", 1))
    wait_for_step(job, tmp_path / "out", 6)
    job.ranks()[-1].kill()
    assert "resumed   after step" in job.finish()
    assert_same_run(tmp_path / "out", reference)


@pytest.mark.skipif(0 < torch.cuda.device_count() < 2, reason="two agents cannot share one GPU")
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow_on_cpu
def test_two_nodes_with_hsdp(launch, reference, tmp_path, ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meet = (
            "--nnodes",
            2,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            probe.getsockname()[1],
        )
    jobs = [
        launch(
            *("--shard-size", ranks, "--cache-dir", tmp_path / f"cache{node}"),
            ranks=ranks,
            launcher=(*meet, "--node-rank", node),
        )
        for node in range(2)
    ]
    assert f"sharded in groups of {ranks}" in "".join(job.finish() for job in jobs)
    assert_same_run(tmp_path / "out", reference)


def test_bad_record_stops_every_rank_before_the_model_loads(launch, llama, tmp_path):
    model = shutil.copytree(
        llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{"txt": "oops"}\n')
    job = launch(
        "--model", model, "--data", tmp_path / "bad.jsonl", "--hang-timeout=1e300", ranks=2
    )
    output = job.finish(success=False)
    assert "bad.jsonl, line 2: expected text" in output[-600:]
    assert not (tmp_path / "out").exists()


def test_ctrl_c_then_nan_then_damage_lose_nothing(flags, reference, tmp_path, monkeypatch, capsys):
    flags = [*flags, "--out", str(tmp_path), "--resume"]
    with monkeypatch.context() as patch:
        interfere(patch, 7, lambda _: signal.raise_signal(signal.SIGINT))
        assert main(flags) == 130
    saved = snapshot(tmp_path / "checkpoints")

    def poison(stepper):
        stepper.optimizer.param_groups[0]["params"][0].detach().fill_(torch.nan)

    with monkeypatch.context() as patch:
        interfere(patch, 2, poison)  # At step 8, which would be saved.
        assert main(flags) == 1
    assert "loss is nan at step 8; the checkpoint of step 6 is intact" in capsys.readouterr().err
    assert snapshot(tmp_path / "checkpoints") == saved

    largest = max(
        (tmp_path / "checkpoints/step-000006").rglob("*.distcp"), key=lambda p: p.stat().st_size
    )
    largest.write_bytes(largest.read_bytes()[:-100])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    assert main(flags) == 0
    assert "resumed   after step 4" in capsys.readouterr().out
    assert len(list(tmp_path.glob("checkpoints/step-000006.unreadable-*"))) == 1
    assert_same_run(tmp_path, reference)


def test_one_epoch_without_packing(llama, tmp_path):
    flags = f"--model {llama} --out {tmp_path} --cache-dir {tmp_path}/cache --sample-tokens 0"
    assert main(f"{flags} --no-pack --epochs 1 --batch-size 20 --eval-size 0".split()) == 0
    assert list(metrics(tmp_path)) == [1, 2, 3]


def test_a_last_update_that_diverges_is_not_saved(flags, tmp_path, capsys):
    assert main([*flags, "--out", str(tmp_path), "--steps=1", "--lr=1e30", "--eval-size=0"]) == 1
    assert "nothing was saved" in capsys.readouterr().err and not (tmp_path / "adapter").exists()


def test_resuming_on_another_base_is_refused(flags, reference, tmp_path, capsys):
    other = tiny.make_model(tmp_path, initializer_range=0.2)
    before = snapshot(reference)
    assert main([*flags, "--out", str(reference), "--resume", "--model", str(other)]) == 1
    assert "error" in capsys.readouterr().err
    assert snapshot(reference) == before


def test_a_finished_run_can_be_extended(flags, reference, tmp_path):
    out = shutil.copytree(reference, tmp_path / "out")
    (killed := out / "merged/.export-killed").mkdir()
    assert main([*flags, "--out", str(out), "--resume", "--steps", "26"]) == 0
    assert not killed.exists()
    assert list(metrics(out)) == list(range(1, 27))
    weights = "merged/model.safetensors"
    assert (out / weights).read_bytes() != (reference / weights).read_bytes()


@pytest.mark.slow_on_cpu
def test_stop_during_an_evaluation_keeps_it(flags, reference, tmp_path, monkeypatch):
    flags, real = [*flags, "--out", str(tmp_path), "--resume"], Stepper.evaluate

    def evaluate(self, rows):
        if 10 in metrics(tmp_path):
            signal.raise_signal(signal.SIGTERM)
        return real(self, rows)

    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "evaluate", evaluate)
        assert main(flags) == 143
    assert list(metrics(tmp_path, "eval_loss")) == [0]
    assert main(flags) == 0
    assert_same_run(tmp_path, reference)


def test_out_of_memory_names_flags_and_leaves_the_folder_free(flags, tmp_path, monkeypatch, capsys):
    def run_out(_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    interfere(monkeypatch, 1, run_out)
    assert main([*flags, "--out", str(tmp_path)]) == 1
    message = capsys.readouterr().err
    assert "These flags should fit" in message and "--micro-batch-size 3" in message
    assert main([*flags, "--out", str(tmp_path), "--steps", "1", "--seq-len", "50"]) == 0


@pytest.mark.parametrize(
    ("file", "changes", "status"),
    [
        ("config.json", {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, 1),
        ("config.json", {"auto_map": {"AutoConfig": "mine.Config"}}, 0),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["mine.Tokenizer", None]}}, 0),
    ],
)
def test_nothing_asks_to_run_remote_code(
    flags, llama, tmp_path, monkeypatch, file, changes, status
):
    asked = []
    monkeypatch.setattr("builtins.input", lambda text: asked.append(text) or "n")
    path = shutil.copytree(llama, tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert main([*flags, "--model", str(path.parent), "--dry-run"]) == status
    assert not asked


def test_kimi_k2_trains_with_no_remote_code(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("It asked to run remote code."))
    model = families.save(tmp_path / "model", "deepseek_v3", vocab_size=512)
    tiny.make_tokenizer().save_pretrained(model)
    code = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "remote.Thing")
    edit_config(model, model_type="kimi_k2", auto_map=code)
    config = json.loads((file := model / "tokenizer_config.json").read_text())
    config |= {"auto_map": {"AutoTokenizer": ["remote.Thing", None]}, "tokenizer_class": "Thing"}
    file.write_text(json.dumps(config))
    assert main([*flags, f"--model={model}", f"--out={tmp_path}/out", "--steps=1"]) == 0
    assert list(metrics(tmp_path / "out")) == [1]
    assert main([*flags[2:], f"--adapter={tmp_path}/out/adapter", "--dry-run"]) == 0
    (model / "tokenizer.json").unlink()
    assert main([*flags, f"--model={model}", "--dry-run"]) == 1
    assert "needs code from its repository" in capsys.readouterr().err


def test_dry_run_needs_no_weights(flags, llama, tmp_path, capsys):
    model = shutil.copytree(
        llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    (tmp_path / "a.csv").write_text("Prompt;Completion\nWhy?;Because.\nWho?;\n")
    assert (
        main([*flags, "--model", str(model), "--data", str(tmp_path / "a.csv"), "--dry-run"]) == 0
    )
    output = capsys.readouterr().out
    assert "Why?<|end|>\n<|start|>assistant\n[[Because.<|end|>]]" in output
    assert "1 record skipped" in output and "a.csv, line 3" in output


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--seq-len 300", "more than the 256 positions"),
        ("--shard-size 2", "must divide the number of ranks"),
        ("--eval-size 60", "leaves none of 60 samples"),
        ("--data missing.jsonl", "no such file"),
        ("--lora-targets lm_head", "output head takes no adapter"),
        ("--add-tokens <a> --lora-targets lm_head embed_tokens", "trains rows of lm_head"),
        ("--early-stopping 2 --eval-size 0", "needs held-out samples"),
    ],
)
def test_bad_settings_are_explained(flags, tmp_path, capsys, extra, message):
    assert main([*flags, "--out", str(tmp_path), *extra.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "bad",
    [
        *("--lr nan", "--steps 0", "--steps 2 --epochs 1", "--seq-len 1", "--epochs 1e308"),
        *("--lr 1e300", f"--steps {10**400}", "--lora-rank 1000000000000", "--dpo-beta 0"),
        *("--data-weights 1 2", "--data-weights 0", "--early-stopping 1 --eval-every 0"),
    ],
    ids=lambda bad: bad[:30],
)
def test_bad_flags_are_refused(capsys, bad):
    with pytest.raises(SystemExit, match="2"):
        main(bad.split())
    assert bad.split()[0] in capsys.readouterr().err


@pytest.mark.parametrize("chosen", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_expandable_segments_yield_to_the_users_setting(monkeypatch, chosen):
    environment = {chosen: "max_split_size_mb:64"} if chosen else {}
    expected = dict(environment) or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with monkeypatch.context() as patch:
        patch.setattr(memory.os, "environ", environment)
        patch.setattr(memory.sys, "platform", "linux")
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(torch.cuda, "is_initialized", lambda: False)
        memory.use_expandable_segments()
    assert environment == expected


@pytest.mark.slow_on_cpu
def test_allocator_is_set_before_libraries_that_start_cuda_are_imported():
    script = (
        "import sys, shardq.finetune.setup.memory as memory\n"
        "early = lambda: {'peft', 'bitsandbytes', 'transformers'} & sys.modules.keys()\n"
        "memory.use_expandable_segments = lambda: sys.exit(str(early()))\n"
        "sys.modules['shardq.finetune'].main([])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=tiny.ROOT)
    assert result.stderr.splitlines()[-1] == b"set()"
