"""Signals and hangs, under real torchrun."""

import os
import pty
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest

from shardq.finetune import main
from shardq.finetune.run import watch
from shardq.finetune.run.watch import Judge, Pulse
from tests.checks import slow_on_cpu
from tests.finetune.runs import assert_same_run, interfere, wait_for_step
from tests.finetune.tiny import metrics
from tests.jobs import ROOT

ENDLESS = ("--steps", 10_000, "--save-every", 0, "--eval-every", 0)


def assert_saved_last_step(out):
    assert [p.name for p in (out / "checkpoints").iterdir()] == [f"step-{max(metrics(out)):06}"]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_every_signal_saves_and_the_run_goes_on_unchanged(flags, reference, tmp_path, monkeypatch):
    flags = [*flags, "--out", str(tmp_path), "--resume", "--save-every", "0"]
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        earlier = signal.signal(number, signal.SIG_DFL)
        with monkeypatch.context() as patch:
            interfere(patch, 6, lambda _, number=number: signal.raise_signal(number))
            assert main(flags) == 128 + number
        signal.signal(number, earlier)
        assert (tmp_path / f"checkpoints/step-{max(metrics(tmp_path)):06}").exists()
    assert main(flags) == 0
    assert_same_run(tmp_path, reference)
    ours, theirs = ((p / "generations.jsonl").read_text() for p in (tmp_path, reference))
    assert ours == theirs


def test_under_nohup_a_dropped_connection_changes_nothing(flags, tmp_path, monkeypatch):
    interfere(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGHUP))
    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert main([*flags, "--out", str(tmp_path), "--steps", "2"]) == 0
    finally:
        signal.signal(signal.SIGHUP, earlier)


@pytest.mark.parametrize(
    ("target", "name", "reason"),
    [
        slow_on_cpu("torchrun", "SIGQUIT", "SIGQUIT"),
        slow_on_cpu("torchrun", "SIGUSR1", "the end of torchrun"),
        ("one rank", "SIGUSR1", "SIGUSR1"),
    ],
)
def test_a_signal_to_any_process_saves(launch, tmp_path, target, name, reason):
    # Forked ranks would get a signal of their own when torchrun dies.
    job = launch(*ENDLESS, ranks=2, **({"warm": False} if "torchrun" in reason else {}))
    wait_for_step(job, tmp_path / "out", 2)
    ranks = job.ranks()
    os.kill(job.pid if target == "torchrun" else ranks[1].pid, signal.Signals[name])
    wait_until(lambda: f"stopped   by {reason} after step" in job.output)
    assert_saved_last_step(tmp_path / "out")
    job.finish(success=False)


@pytest.mark.slow_on_cpu
def test_the_shardq_command_saves_when_its_terminal_goes_away(flags, tmp_path):
    """As with ssh: the terminal closes, which sends SIGHUP and makes every print fail."""
    ours, theirs = pty.openpty()
    script = (
        "import fcntl, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY)\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"  # The tests may run under nohup.
        "from shardq.finetune.launch import main; sys.exit(main())"
    )
    job = subprocess.Popen(
        [sys.executable, "-c", script, *flags, "--out", tmp_path, *map(str, ENDLESS)],
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        cwd=ROOT,
        env=os.environ | {"PET_NPROC_PER_NODE": "2"},
        start_new_session=True,
    )
    os.close(theirs)
    shown = b""
    while 2 not in metrics(tmp_path):
        assert job.poll() is None, shown
        if select.select([ours], [], [], 0.05)[0]:
            shown += os.read(ours, 1 << 16)
    ranks = psutil.Process(job.pid).children()
    os.close(ours)
    job.wait(120)
    assert b"2 ranks" in shown and not psutil.wait_procs(ranks, 60)[1]
    assert_saved_last_step(tmp_path)


@pytest.mark.slow_on_cpu
def test_a_rank_that_hangs_is_named(launch):
    job = launch(*ENDLESS, "--hang-timeout", 4, script="tests/finetune/hanging.py", ranks=3)
    output = job.finish(success=False)
    assert "error: rank 1 (process " in output and "kept the others waiting for 4 seconds" in output
    assert "rank 0 (" not in output and "rank 2 (" not in output
    assert "in train_or_hang" in output


@pytest.mark.slow_on_cpu
def test_a_frozen_rank_is_named(launch, tmp_path):
    job = launch(*ENDLESS, "--hang-timeout", 4, ranks=2)
    wait_for_step(job, tmp_path / "out", 1)
    frozen = job.ranks()[0]
    frozen.suspend()
    wait_until(lambda: "gave no sign of life for 4 seconds" in job.output)
    assert f"error: rank 0 (process {frozen.pid} on " in job.output
    frozen.kill()  # As torchrun would, 30 seconds later.
    job.finish(success=False)


def verdicts(counts_at, finished=()):
    judge = Judge(len(counts_at(0)))
    for look in range(3 * watch.LOOKS):
        beats = [None if rank in finished else look for rank in range(len(counts_at(0)))]
        yield judge.look([Pulse(*pair, "") for pair in zip(beats, counts_at(look), strict=True)])[0]


def test_only_a_rank_that_others_wait_for_hangs():
    assert not any(verdicts(lambda look: [5, 5, 5]))  # All are busy, as when they compile.
    assert not any(verdicts(lambda look: [5, 5 + (look > 2.5 * watch.LOOKS)]))
    assert not any(verdicts(lambda look: [look, look + 3]))
    assert not any(verdicts(lambda look: [5, 5], finished=[1]))
    found = list(verdicts(lambda look: [7, 5, 6]))
    assert not any(found[: watch.LOOKS]) and found[watch.LOOKS] == [1]
