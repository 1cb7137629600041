"""The run's folder: nothing in it is lost, and a run is resumed only as itself."""

import errno
import fcntl
import json
import resource
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from shardq.finetune import main
from shardq.finetune.run import lock
from shardq.finetune.settings.options import SAMPLE
from tests.finetune.runs import STEPS, interfere, snapshot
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


def test_a_picture_put_there_during_the_run_is_kept(flags, tmp_path, monkeypatch, capsys):
    interfere(monkeypatch, 1, lambda _: (tmp_path / "training.png").write_text("mine"))
    assert main([*flags, "--out", str(tmp_path), "--steps", "1"]) == 0
    assert (tmp_path / "training.png").read_text() == "mine"
    assert "no plot was drawn" in capsys.readouterr().out


def test_a_finished_run_without_checkpoints_is_kept(finished, refusal):
    shutil.rmtree(finished / "checkpoints")
    assert "finished run" in refusal(finished, "--resume")


def test_a_newer_run_is_refused(finished, refusal):
    (finished / "run.json").write_text(json.dumps({"version": 3}))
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
