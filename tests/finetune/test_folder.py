"""The run's folder: nothing in it is lost, and a run is resumed only as itself."""

import errno
import fcntl
import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from shardq.finetune import main
from shardq.finetune.run import lock
from shardq.finetune.settings import repeat
from shardq.finetune.settings.options import RUN_VERSION, SAMPLE, parse
from shardq.finetune.settings.record import Record
from tests.finetune.runs import STEPS, assert_same_run, interfere, snapshot
from tests.finetune.tiny import metrics


@pytest.fixture
def finished(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "out")


@pytest.fixture
def refusal(flags, capsys):
    """Runs the command, which must fail and leave the folder as it was. Returns its message."""

    def run(out, *extra):
        before = snapshot(out)
        assert main([*flags, "--out", str(out), *map(str, extra)]) == 1
        assert snapshot(out) == before
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("", "holds another run; pass --resume"),
        ("--resume --lr 0.5", "lr was 0.003, not 0.5"),
        ("--resume --dtype bf16", "dtype was fp32, not bf16"),
        ("--resume --lora-dropout 0.1", "lora-dropout was 0.0, not 0.1"),
        ("--resume --eval-size 9", "data was"),
        ("--resume --steps 5", "already at step 24"),
    ],
)
def test_another_run_is_never_overwritten(reference, refusal, extra, message):
    assert message in refusal(reference, *extra.split())


def with_config(llama, folder, **changes):
    file = shutil.copytree(llama, folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act was silu, not gelu"),
        ({"rope_parameters": None, "rope_theta": 500.0}, "rope_theta was 10000.0, not 500.0"),
    ],
)
def test_the_same_weights_under_another_config_are_refused(
    reference, refusal, llama, tmp_path, changes, message
):
    other = with_config(llama, tmp_path / "model", **changes)
    assert message in refusal(reference, "--resume", "--model", other)


def test_a_config_that_only_reads_differently_resumes(flags, finished, llama, tmp_path):
    record = json.loads((finished / "run.json").read_text())
    stored = record["model_config"]  # As transformers 4 would have written it.
    stored["rope_theta"] = stored.pop("rope_parameters")["rope_theta"]
    stored["transformers_version"] = "4.50.0"
    (finished / "run.json").write_text(json.dumps(record))
    moved = with_config(llama, tmp_path / "model", use_cache=False)
    assert main([*flags, "--out", str(finished), "--resume", "--model", str(moved)]) == 0


def test_other_held_out_data_is_refused(flags, refusal, tmp_path):
    lines = SAMPLE.read_text().splitlines(keepends=True)
    for name, part in {"a": lines[:3], "moved": lines[:3], "b": lines[3:6]}.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(part))
    out, start = tmp_path / "out", ["--steps", "1", "--resume", "--eval-data"]
    assert main([*flags, "--out", str(out), *start, str(tmp_path / "a.jsonl")]) == 0
    assert "eval-data was" in refusal(out, *start, tmp_path / "b.jsonl")
    assert main([*flags, "--out", str(out), *start, str(tmp_path / "moved.jsonl")]) == 0


@pytest.mark.parametrize("damage", [None, b"", b'{"version": 2, "sett', b"\xff\x00", b"[]"])
@pytest.mark.slow_on_cpu
def test_the_checkpoints_mend_a_damaged_record(flags, finished, refusal, capsys, damage):
    record = finished / "run.json"
    sound = json.loads(record.read_text())
    record.unlink() if damage is None else record.write_bytes(damage)
    assert "lr was 0.003, not 0.5" in refusal(finished, "--resume", "--lr", "0.5")
    assert main([*flags, "--out", str(finished), "--resume"]) == 0
    assert f"resumed   after step {STEPS}" in capsys.readouterr().out
    assert json.loads(record.read_text()) == sound
    kept = [path.read_bytes() for path in finished.glob("run.json.unreadable-*")]
    assert kept == ([] if damage is None else [damage])


@pytest.mark.parametrize(
    "name",
    [
        *("checkpoints/step-500/model.pt", "run.json", "metrics.jsonl", "training.png"),
        *("generations.jsonl", "repeat.yaml", "best/notes.txt", "adapter/notes.txt"),
    ],
)
def test_a_users_files_are_left_alone(refusal, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"step": 0, "mine": 1}\n')
    assert "choose another --out" in refusal(tmp_path, "--resume")


@pytest.mark.parametrize("name", ["merged", "bitsandbytes", "adapter", "best"])
def test_a_users_own_model_is_not_taken_for_an_export(finished, refusal, llama, name):
    shutil.rmtree(finished / name, ignore_errors=True)
    shutil.copytree(llama, finished / name)
    assert f"{finished / name} is not this run's" in refusal(finished, "--resume")


def test_a_copy_of_another_export_is_the_users_too(finished, refusal):
    shutil.copytree(finished / "merged", finished / "bitsandbytes")
    assert "bitsandbytes is not this run's" in refusal(finished, "--resume")


def test_a_model_put_there_during_the_run_is_kept(flags, llama, tmp_path, monkeypatch, capsys):
    interfere(monkeypatch, 1, lambda _: shutil.copytree(llama, tmp_path / "merged"))
    flags = [*flags, "--out", str(tmp_path), "--steps=1", "--export", "merged", "--resume"]
    assert main(flags) == 1
    assert "merged is not this run's" in capsys.readouterr().err
    assert [*snapshot(tmp_path / "merged").values()] == [
        (llama / path.name).read_bytes() for path in snapshot(tmp_path / "merged")
    ]
    (tmp_path / "merged").rename(tmp_path / "mine")
    assert main(flags) == 0
    assert "resumed   after step 1" in capsys.readouterr().out


WRONG_TYPES = [
    *({"version": v} for v in ("2", 2.5, 0, None)),
    *({"first_version": v} for v in ("2", None, 9)),
    *({"best": v} for v in (3, [], {}, {"step": 1, "eval_loss": "low"})),
    *({"model_config": v} for v in ("llama", [1])),
    *({"settings": v} for v in ({"model": 3}, {"lr": "1"}, {"add_tokens": "a"}, {"data": []})),
    {"id": []},
]


def test_a_record_with_a_field_of_the_wrong_type_is_damaged(flags, finished, refusal):
    sound = json.loads((finished / "run.json").read_text())
    for change in WRONG_TYPES:
        wrong = sound | change | {"settings": sound["settings"] | change.get("settings", {})}
        with pytest.raises((ValueError, KeyError, TypeError)):
            Record.parse(json.dumps(wrong))
    config = sound["model_config"] | {"hidden_size": "wide"}
    (finished / "run.json").write_text(json.dumps(sound | {"model_config": config}))
    assert "run.json cannot be read" in refusal(finished, "--resume")
    (finished / "run.json").write_text(json.dumps(wrong))
    (finished / "checkpoints").rename(finished / "away")
    assert "run.json is damaged" in refusal(finished, "--resume")
    (finished / "away").rename(finished / "checkpoints")
    assert main([*flags, "--out", str(finished), "--resume"]) == 0
    assert json.loads((finished / "run.json").read_text()) == sound


def test_resume_alone_takes_the_runs_settings(flags, reference, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        interfere(patch, 22, lambda _: signal.raise_signal(signal.SIGTERM))
        assert main([*flags, "--out", str(tmp_path / "first"), "--export", "merged"]) == 143
    out = (tmp_path / "first").rename(tmp_path / "moved")
    assert main(["--out", str(out), "--resume"]) == 0
    assert "taken from the run in" in capsys.readouterr().out
    assert_same_run(out, reference)
    assert (out / "merged/config.json").exists() and not (tmp_path / "first").exists()


def test_which_settings_a_resumed_run_takes(flags, finished):
    def completed(*words, ranks=1):
        return repeat.completed(parse([*words, "--out", str(finished), "--resume"]), ranks)

    file = finished / "repeat.yaml"
    file.write_text(file.read_text().replace("lr: 0.003", "lr: 0.5") + "shard-size: 4\n")
    alone = completed(ranks=8)
    assert (alone.lr, alone.steps, alone.save_every, alone.shard_size) == (3e-3, STEPS, 4, 4)
    assert alone.tensorboard and completed(ranks=2).shard_size == 0
    longer = completed("--epochs", "9", "--no-tensorboard", "--batch-size", "7")
    assert (longer.steps, longer.epochs, longer.tensorboard, longer.lr) == (None, 9, False, 3e-3)
    assert not completed(*flags).tensorboard  # A command in full stands as it is.
    file.unlink()
    assert (completed().lr, completed().steps, completed().model) == (3e-3, STEPS, alone.model)


def test_a_picture_put_there_during_the_run_is_kept(flags, tmp_path, monkeypatch, capsys):
    interfere(monkeypatch, 1, lambda _: (tmp_path / "training.png").write_text("mine"))
    assert main([*flags, "--out", str(tmp_path), "--steps", "1"]) == 0
    assert (tmp_path / "training.png").read_text() == "mine"
    assert "no plot was drawn" in capsys.readouterr().out


def test_a_finished_run_without_checkpoints_is_kept(finished, refusal):
    shutil.rmtree(finished / "checkpoints")
    assert "finished run" in refusal(finished, "--resume")


def test_a_newer_run_is_refused(finished, refusal):
    (finished / "run.json").write_text(json.dumps({"version": RUN_VERSION + 1}))
    assert "newer shardq" in refusal(finished, "--resume")


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_failed_write_harms_no_output(flags, tmp_path, capsys):
    """Each limit lets one more of the files through, the tokenizer's among them."""
    flags = [*flags, "--out", str(tmp_path), "--steps=1", "--resume", "--lora-rank=1"]
    assert main([*flags, "--export", "merged", "--lora-targets", "q_proj"]) == 0
    before = snapshot(tmp_path)
    names = ["run.json", "adapter/tokenizer.json", "merged/model.safetensors"]
    sizes = [len(before[tmp_path / name]) for name in names]
    assert len(before[tmp_path / "adapter/adapter_model.safetensors"]) < sizes[1]
    logs = {tmp_path / "metrics.jsonl", tmp_path / "generations.jsonl"}
    for size in sizes:
        with files_of_at_most(size - 1):
            assert main([*flags, "--lora-targets", "q_proj"]) == 1
        assert "error: cannot write" in capsys.readouterr().err
        after = snapshot(tmp_path)
        changed = {p.name for p in before.keys() - logs if before[p] != after[p]}
        assert after.keys() == before.keys() and changed <= {"repeat.yaml", "README.md"}
        assert list(metrics(tmp_path)) == [1]


@pytest.fixture
def no_flock(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)


def test_a_folder_in_use_is_refused(refusal, tmp_path):
    with lock.holding(tmp_path, print):
        assert "in use by a running job" in refusal(tmp_path)


def test_without_flock_a_live_job_keeps_its_folder(no_flock, flags, tmp_path, capsys):
    with lock.holding(tmp_path, print) as check:
        assert main([*flags, "--out", str(tmp_path)]) == 1
        check()
    assert "in use by a running job" in capsys.readouterr().err


def test_without_flock_a_job_killed_on_another_node_gives_way(no_flock, flags, finished, capsys):
    killed = (
        "import filelock, os, socket, sys\n"
        "socket.gethostname = lambda: 'another-node'\n"
        "lease = filelock.SoftFileLease(sys.argv[1], lease_duration=1.0)\n"
        "lease.acquire()\n"
        "os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", killed, finished / ".lease"], check=True)
    assert "another-node" in Path(finished / ".lease").read_text()
    (finished / ".lock").write_text("4242\nanother-node\n")  # As the first release leaves it.
    assert main([*flags, "--out", str(finished), "--resume"]) == 0
    assert "waiting" in capsys.readouterr().out


def test_a_job_taken_for_dead_writes_no_more(no_flock, flags, tmp_path, monkeypatch, capsys):
    def take_over(_):
        (tmp_path / ".lease").unlink()
        (tmp_path / ".lease").write_text("another job")
        time.sleep(lock.LEASE_SECONDS)

    interfere(monkeypatch, 1, take_over)
    assert main([*flags, "--out", str(tmp_path), "--steps", "1"]) == 1
    assert "another job has taken over" in capsys.readouterr().err
    assert not (tmp_path / "checkpoints").exists()
