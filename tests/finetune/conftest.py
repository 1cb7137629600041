import pytest

from shardq.finetune import main
from tests.finetune import tiny
from tests.finetune.runs import STEPS
from tests.jobs import Job


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def flags(llama, tmp_path_factory):
    # 57 rows in steps of 7: shares are uneven, and an epoch's last step is a single row.
    return [
        *("--model", str(llama), "--cache-dir", str(tmp_path_factory.mktemp("cache"))),
        *f"--steps {STEPS} --batch-size 7 --seq-len 64 --dtype fp32 --sample-tokens 3".split(),
        *("--save-every", "4", "--eval-every", "10", "--lr", "3e-3"),
    ]


@pytest.fixture(scope="session")
def reference(flags, tmp_path_factory):
    """The folder of a run with `flags` that nothing disturbed."""
    out = tmp_path_factory.mktemp("reference")
    assert main([*flags, "--out", str(out), "--export", "merged", "--tensorboard"]) == 0
    return out


@pytest.fixture
def launch(flags, tmp_path):
    """Starts `flags` and more under torchrun, into `tmp_path / "out"`."""
    jobs = []

    def start(*extra, script="examples/train.py", **how):
        jobs.append(Job(script, *flags, "--out", tmp_path / "out", *extra, **how))
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()
