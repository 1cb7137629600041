"""--context-parallel, and the host's memory. The tests of --reward and --teacher have their own."""

import signal
from types import SimpleNamespace

import psutil
import pytest

from shardq.finetune import main
from shardq.finetune.settings.options import SAMPLE, fit_hardware, parse
from shardq.finetune.setup import memory, remedies
from tests.checks import slow_on_cpu
from tests.finetune import tiny
from tests.finetune.runs import assert_same_run, interfere
from tests.finetune.tiny import metrics

PAIRS = f"--data {SAMPLE.with_name('preferences.jsonl')} --dpo-beta 0.1 --lr 1e-3"


@pytest.mark.parametrize(
    ("kind", "objective", "ranks", "layout"),
    [
        ("llama", PAIRS, 2, "--context-parallel 2"),
        slow_on_cpu("llama", "", 4, "--context-parallel 2 --shard-size 2 --activations offload"),
        slow_on_cpu("llama", "--train-modules lm_head", 3, "--context-parallel 3 --cpu-offload"),
        slow_on_cpu(
            "mixtral", "--lora-targets q_proj gate", 2, "--context-parallel 2 --expert-parallel 2"
        ),
    ],
    ids=["preferences", "hsdp", "three", "experts"],
)
def test_a_run_goes_on_with_its_sequences_split(
    flags, launch, tmp_path, monkeypatch, kind, objective, ranks, layout
):
    model = tiny.make_model(tmp_path / "model", kind)
    more = ["--model", str(model), "--steps", "6", *objective.split()]
    reference, out = tmp_path / "reference", tmp_path / "out"
    assert main([*flags, *more, "--out", str(reference)]) == 0
    with monkeypatch.context() as patch:
        interfere(patch, 3, lambda _: signal.raise_signal(signal.SIGTERM))
        assert main([*flags, *more, "--out", str(out)]) == 128 + signal.SIGTERM
    output = launch(*more, "--resume", *layout.split(), ranks=ranks).finish()
    assert "each sequence split over" in output and "Despite" not in output
    assert_same_run(out, reference)
    assert metrics(out, "router_loss") == pytest.approx(metrics(reference, "router_loss"), rel=1e-3)
    # One rank cannot split, so it leaves the stored flag out.
    assert main(["--out", str(out), "--resume", "--steps", "7", *flags[2:4]]) == 0
    assert max(metrics(out)) == 7


def test_a_group_takes_the_tokens_of_all_its_ranks():
    flags = ["--data", "a", "--batch-size", "16", "--seq-len", "2048", "--context-parallel", "4"]
    assert fit_hardware(parse(flags), 8, gpu=True).micro_batch_size == 8
    with pytest.raises(ValueError, match="--context-parallel 4 must divide the number of ranks, 6"):
        fit_hardware(parse(flags), 6, gpu=True)
    with pytest.raises(ValueError, match="one a multiple of the other"):
        fit_hardware(parse([*flags, "--expert-parallel", "3"]), 12, gpu=True)


def test_a_family_outside_the_table_is_refused_from_its_config(tmp_path, capsys):
    model = tiny.make_model(tmp_path, "gpt2")
    assert main(["--model", str(model), "--plan", "2", "--context-parallel", "2"]) == 1
    assert "is a gpt2 model; leave the flag out" in capsys.readouterr().err


def test_a_run_that_the_host_cannot_hold_does_not_start(flags, tmp_path, monkeypatch, capsys):
    """Two blocks' inputs: 7 sequences of 64 tokens, 64 wide, rounded up to a power of two."""
    flags = [*flags, "--out", str(tmp_path / "out"), "--steps", "1", "--activations", "offload"]
    free = SimpleNamespace(available=2 * (8 * 64 * 64 * 4) - 1)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: free)
    assert main([*flags, "--sample-tokens", "0"]) == 1
    assert "of the host's memory for each rank" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    free.available += 1
    assert main([*flags, "--sample-tokens", "0"]) == 0
    # Only the sequences that there are count, however long one might be.
    unpacked = ["--out", str(tmp_path / "other"), "--seq-len", "256", "--no-pack"]
    assert main([*flags, *unpacked, "--sample-tokens", "0", "--micro-batch-size", "3"]) == 0


@pytest.mark.parametrize(
    ("groups", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/job/step", "job/memory.max"),
        ("5:cpu,cpuacct:/\n4:memory:/job/step\n0::/", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_host_has_no_more_than_its_cgroup_allows(tmp_path, monkeypatch, groups, file):
    (tmp_path / "own").write_text(groups + "\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 50))
    (limit := tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    limit.write_text("max\n")
    assert memory.free_on_host() == 1 << 50
    limit.write_text(f"{1 << 40}\n")
    assert 0.9 * (1 << 40) < memory.free_on_host() < 1 << 40


def test_the_host_check_counts_a_pairs_two_rows_once(flags, monkeypatch):
    planned = []

    def note(config, options, ranks):
        planned.append(options.sequence_tokens)
        raise KeyError

    monkeypatch.setattr(remedies, "Planner", note)
    options = parse([*flags, "--activations", "offload", "--dpo-beta", "0.1", "--seq-len", "256"])
    with pytest.raises(KeyError):
        remedies.check_host(options, None, SimpleNamespace(longest=lambda: 100))
    assert planned == [100]
