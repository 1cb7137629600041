"""GRPO from the command line: learning, ranks, resuming, signals and reward functions that fail."""

import json
import os
import signal

import psutil
import pytest
import torch
from safetensors.torch import load_file

from shardq.finetune import main
from shardq.finetune.settings.options import PROBLEMS, parse
from tests.checks import slow_on_cpu
from tests.finetune import scoring, tiny
from tests.finetune.runs import interfere
from tests.finetune.test_cluster import assert_saved_last_step, wait_until
from tests.finetune.tiny import metrics
from tests.jobs import Job

SCORING = scoring.__file__
STEPS = 8


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A tenth of its tokens end a reply, so replies have all lengths."""
    return tiny.make_model(tmp_path_factory.mktemp("talker"), end_tokens=(1, 3, *range(450, 500)))


@pytest.fixture(scope="module")
def common(talker, tmp_path_factory):
    sizes = "--batch-size 3 --generations 4 --max-new-tokens 12 --seq-len 128 --dtype fp32"
    return [
        *("--model", str(talker), "--cache-dir", str(tmp_path_factory.mktemp("cache"))),
        *f"{sizes} --steps {STEPS} --lr 3e-3 --eval-every 4 --sample-tokens 2".split(),
    ]


@pytest.fixture(scope="module")
def flags(common):
    functions = f"{SCORING}:letters", f"{SCORING}:brevity", "final_answer"
    more = "--reward-weights 1 -0.5 2 --iterations 2 --kl-beta 0.1 --save-every 3"
    return [*common, "--reward", *functions, *more.split()]


@pytest.fixture(scope="module")
def reference(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    assert main([*flags, "--out", str(out)]) == 0
    return out


@pytest.fixture
def start():
    jobs = []

    def launch(*arguments, script="examples/train.py", **how):
        jobs.append(Job(script, *arguments, **how))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.close()


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def adapter(out, kind="adapter"):
    return load_file(out / kind / "adapter_model.safetensors")


def assert_same_run(out, reference, exactly=False):
    close = {"rel": 0, "abs": 0} if exactly else {"rel": 2e-3, "abs": 1e-5}
    for name in ("reward", "length", "tokens", "eval_reward", "loss", "kl", "grad_norm"):
        assert metrics(out, name) == pytest.approx(metrics(reference, name), **close), name
    assert lines(out / "rollouts.jsonl") == lines(reference / "rollouts.jsonl")
    for kind in ("adapter", "best"):
        bound = 0 if exactly else 2e-3
        torch.testing.assert_close(adapter(out, kind), adapter(reference, kind), atol=bound, rtol=0)


def test_what_a_run_leaves(reference, capsys):
    first, second = lines(reference / "metrics.jsonl")[1:3]
    wanted = "reward reward_std rewards/letters rewards/letters_std rewards/final_answer length"
    wanted += " cut_off entropy equal_groups generate_seconds reward_seconds train_seconds"
    assert first.keys() >= set(wanted.split())
    assert 0 < first["cut_off"] < 1 < first["length"] < 12 and 5 < first["entropy"] < 6.3
    assert first["sampler_gap"] < 1e-4 and first["kl"] == first["clipped"] == 0
    assert second["kl"] > 0 and second["clipped"] > 0 and "reward" not in second
    assert metrics(reference, "logged/step") == {step + 1: step for step in range(0, STEPS, 2)}

    records = lines(PROBLEMS)
    for entry in lines(reference / "rollouts.jsonl"):
        record = records[int(entry["record"].rpartition(" ")[2]) - 1]
        assert entry["prompt"] == [{"role": "user", "content": record["question"]}]
        assert sum(reply["advantage"] for reply in entry["replies"]) == pytest.approx(0, abs=1e-9)
        for reply in entry["replies"]:
            assert reply["expected"] == record["answer"]
            assert reply["rewards"]["letters"] == scoring.letters([reply["reply"]])[0]
            assert (reply["rewards"]["brevity"] is None) == int(record["answer"]) % 2

    held_out = metrics(reference, "eval_reward")
    best = json.loads((reference / "run.json").read_text())["best"]
    assert best == {"step": max(held_out, key=held_out.get), "eval_reward": max(held_out.values())}
    card = (reference / "best/README.md").read_text()
    assert "Held-out reward" in card and "- scoring.py:letters" in card and SCORING not in card
    assert (reference / "training.png").exists()
    assert main(["eval", str(reference), "--cache-dir", str(reference / "cache")]) == 0
    shown = tiny.losses(capsys.readouterr().out)["reward"]
    assert shown == pytest.approx((held_out[STEPS], held_out[0]), abs=1e-4)


@pytest.mark.slow_on_cpu
def test_the_other_subcommands_take_such_a_run(reference, tmp_path, capsys):
    words = f"export {reference} --format merged-bitsandbytes --out {tmp_path}/4bit"
    assert main([*words.split(), "--cache-dir", str(tmp_path)]) == 0  # Calibrated on its prompts.
    assert (tmp_path / "4bit/config.json").exists()
    capsys.readouterr()
    assert main(["chat", str(reference), "--prompt", "Tide?", "--temperature", "0"]) == 0
    assert capsys.readouterr().out.strip()


def test_eval_never_takes_trained_records_for_held_out_ones(reference, capsys):
    assert main(["eval", str(reference), "--max-new-tokens", "75"]) == 1  # Some prompts drop out.
    assert "held-out ones cannot be found again" in capsys.readouterr().err


def test_an_evaluation_with_no_reward_saves_the_step(common, tmp_path, capsys):
    (tmp_path / "judge.py").write_text(
        "def tires(completions, trainer_state):\n"
        "    return [None if trainer_state.global_step == 4 else len(c) for c in completions]\n"
    )
    flags = [*common, "--out", str(tmp_path / "out"), "--reward", f"{tmp_path}/judge.py:tires"]
    assert main(flags) == 1
    assert "Step 4 is saved" in capsys.readouterr().err


def test_the_reward_rises(common, tmp_path):
    more = f"--reward {SCORING}:letters --steps 25 --generations 8 --lr 1e-2 --eval-every 0"
    assert main([*common, *more.split(), "--out", str(tmp_path)]) == 0
    rewards = list(metrics(tmp_path, "reward").values())
    assert sum(rewards[-5:]) > 1.5 * sum(rewards[:5])


def test_equal_rewards_teach_nothing(common, tmp_path):
    more = f"--reward {SCORING}:constant --steps 2 --eval-size 0 --generations 3"
    assert main([*common, *more.split(), "--out", str(tmp_path)]) == 0
    for name, value in {"equal_groups": 1, "tokens": 0, "grad_norm": 0, "loss": 0}.items():
        assert metrics(tmp_path, name) == {1: value, 2: value}


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("bloom", "--dtype bf16"),  # transformers samples for it, and it cannot pack.
        slow_on_cpu("mixtral", "--dtype fp16 --lora-targets q_proj gate"),
        slow_on_cpu("llama", "--dtype bf16 --compute int8 --lora-dropout 0.1 --temperature 0.6"),
        slow_on_cpu("llama", "--dora --calibrate 4 --table int4 --export merged-original"),
        slow_on_cpu("gemma2", "--train-modules embed_tokens lm_head --activations offload"),
    ],
)
@pytest.mark.filterwarnings("ignore:shardq leaves")
def test_the_sampler_and_the_step_are_one_policy(common, tmp_path, kind, more):
    model = tiny.make_model(tmp_path / "model", kind)
    more += f" --model {model} --reward {SCORING}:letters --steps 3 --out {tmp_path}/out --lr 1e-2"
    assert main([*common, *more.split()]) == 0
    gaps = metrics(tmp_path / "out", "sampler_gap")
    assert len(gaps) == 3 and max(gaps.values()) < (0.1 if "--dtype" in more else 1e-4)
    assert all(metrics(tmp_path / "out", "grad_norm").values())


def test_a_stopped_run_goes_on_as_an_unbroken_one(flags, reference, tmp_path, monkeypatch):
    """First between the two steps of a round, and then between rounds."""
    launches = [[*flags, "--out", str(tmp_path)], *[["--out", str(tmp_path), "--resume"]] * 2]
    launches[1:] = [[*words, *flags[2:4]] for words in launches[1:]]
    for words, call, step in zip(launches, (2, 4), (1, 4), strict=False):
        with monkeypatch.context() as patch:
            interfere(patch, call, lambda _: signal.raise_signal(signal.SIGTERM))
            assert main(words) == 128 + signal.SIGTERM
        assert (tmp_path / f"checkpoints/step-{step:06}").exists()
    assert main(launches[2]) == 0
    # On a GPU, even two unbroken runs differ in their last bits. The rollouts must still be equal.
    assert_same_run(tmp_path, reference, exactly=not torch.cuda.is_available())


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (2, "--micro-batch-size 1"),
        slow_on_cpu(4, "--context-parallel 2"),
        slow_on_cpu(4, "--shard-size 2"),
        slow_on_cpu(3, "--cpu-offload"),
    ],
)
def test_other_ranks_go_on_with_the_same_run(
    flags, reference, tmp_path, monkeypatch, start, ranks, more
):
    interfere(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGTERM))
    assert main([*flags, "--out", str(tmp_path)]) == 128 + signal.SIGTERM
    start(*flags, "--out", tmp_path, "--resume", *more.split(), ranks=ranks).finish()
    assert_same_run(tmp_path, reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--generations 5", "generations was 4, not 5"),
        ("--reward final_answer final_answer final_answer", "reward was ['letters', "),
    ],
)
def test_another_objective_is_another_run(flags, reference, capsys, change, message):
    assert main([*flags, "--out", str(reference), "--resume", *change.split()]) == 1
    assert message in capsys.readouterr().err


FAULTS = {
    "raise": "raised ZeroDivisionError in " + SCORING,
    "hang": "gave no result within 2 seconds",
    "crash": "ended its process, with the status 3",
    "nan": "returned nan for a reply",
    "count": "returned 3 rewards for 4 replies",
    "text": "returned '1' for a reply",
}


@pytest.fixture
def faulty(common, tmp_path):
    """Flags with which every step holds the three records, of which the second may fail."""
    rows = [f"What is {n} and 1?,{n + 1}" for n in (5, 12, 7)]
    (tmp_path / "sums.csv").write_text("\n".join(["Question,Answer", *rows]))
    more = f"--data {tmp_path}/sums.csv --out {tmp_path}/out --steps 3 --reward-timeout 2"
    return [*common, *more.split(), "--reward", "final_answer", f"{SCORING}:faulty"]


@pytest.mark.parametrize("fault", [f if f in ("hang", "nan") else slow_on_cpu(f) for f in FAULTS])
def test_a_failing_function_is_named_and_nothing_is_lost(
    faulty, tmp_path, monkeypatch, capsys, fault
):
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", fault)
        patch.setenv("FAULT_PID", str(tmp_path / "pid"))
        assert main(faulty) == 1
    error = capsys.readouterr().err
    assert f"sums.csv, line 3: --reward {SCORING}:faulty {FAULTS[fault]}" in error
    assert "Step 2 is saved" in error
    assert_saved_last_step(tmp_path / "out")
    if fault == "hang":
        assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert main([*faulty, "--resume"]) == 0
    assert list(metrics(tmp_path / "out")) == [1, 2, 3]


def test_a_function_that_fails_on_one_rank_ends_all(faulty, tmp_path, start):
    output = start(*faulty, ranks=3, env={"FAULT": "raise"}).finish(success=False)
    assert f"error: {tmp_path}/sums.csv, line 3: --reward {SCORING}:faulty raised Zero" in output
    assert max(metrics(tmp_path / "out")) == 2
    assert_saved_last_step(tmp_path / "out")


def slowly(start, common, tmp_path, pause, *more):
    words = [*common, "--reward", f"{SCORING}:letters", "--out", tmp_path / "out", *more]
    env = {"PAUSE": str(pause), "SAMPLING": str(tmp_path / "sampling")}
    return start(*words, script="tests/finetune/slow_sampling.py", ranks=2, env=env)


@pytest.mark.parametrize("rank", [0, slow_on_cpu(1)])
def test_a_signal_cuts_a_long_rollout_short(common, tmp_path, start, rank):
    """Rank 0 has finished by then, and waits. Rank 1 would sample for over eight minutes."""
    job = slowly(start, common, tmp_path, 5, "--max-new-tokens", 100, "--seq-len", 200)
    wait_until((tmp_path / "sampling").exists)
    job.wait(3)
    os.kill(job.ranks()[rank].pid, signal.SIGUSR1)
    wait_until(lambda: "stopped   by SIGUSR1 after step 1" in job.output)
    assert_saved_last_step(tmp_path / "out")
    job.finish(success=False)


@pytest.mark.slow_on_cpu
def test_a_slow_rollout_is_no_hang(common, tmp_path, start):
    slowly(start, common, tmp_path, 1, "--steps", 2, "--hang-timeout", 6).finish()
    assert metrics(tmp_path / "out", "generate_seconds")[2] > 10


def test_a_dry_run_tries_the_functions(flags, capsys):
    assert main([*flags, "--dry-run"]) == 0
    output = capsys.readouterr().out
    assert "57 prompts to train on" in output and "8 of 3 prompts x 4 replies" in output
    assert "final_answer gives 0 to 'The answer is 42.'" in output
    assert output.endswith("End with the number.<|end|>\n<|start|>assistant\n\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--reward missing.py:f", "no such file"),
        (f"--reward {SCORING}:letter", "defines text, letters, brevity"),
        ("--reward no_such_module:f", "raised ModuleNotFoundError"),
        (f"--reward {SCORING}:text", "missing a required argument: 'completion'"),
        ("--reward final_answer --generations 1", "give at least 2"),
        ("--reward final_answer --reward-weights 1 2", "give one for each"),
        ("--reward final_answer --dpo-beta 0.1", "not both"),
        ("--reward final_answer --max-new-tokens 128", "leaves no room for a prompt"),
        ("--reward final_answer --max-new-tokens 127", "are more than --seq-len"),
        ("", "--generations has no effect without --reward or --teacher"),
    ],
)
def test_mistakes_are_found_before_any_weight_is_read(common, capsys, words, message):
    assert main([*common, *words.split(), "--dry-run"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["a b/r.py:f, final_answer m.n:g", "[a b/r.py:f, final_answer, m.n:g]"]
)
def test_functions_in_a_config(tmp_path, text):
    (tmp_path / "a.yaml").write_text(f"reward: {text}\n")
    options = parse(["--config", str(tmp_path / "a.yaml")])
    assert options.reward == ("a b/r.py:f", "final_answer", "m.n:g")


def test_a_users_rollouts_file_is_kept(flags, tmp_path, capsys):
    (tmp_path / "rollouts.jsonl").write_text("mine")
    assert main([*flags, "--out", str(tmp_path)]) == 1
    assert "rollouts.jsonl is not this run's" in capsys.readouterr().err
    assert (tmp_path / "rollouts.jsonl").read_text() == "mine"
