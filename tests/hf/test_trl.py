"""TRL's trainers on two ranks against one process. trl_job.py names the cases and runs them."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import pytest
import torch
import transformers
from packaging.version import Version

from tests.hf import ranks, trl_job

QUICK = ["sft-optimizedlate-plain", "dpo-built-fsdp", "grpo-built-plain", "grpo-optimized-fsdp"]
QUICK += ["sft-best-plain", "reward-late-fsdp"]
QUICK += [f"{kind}-late-plain" for kind in trl_job.OTHER_TRAINERS]
if torch.cuda.is_available():
    QUICK += ["sft-tied-fsdp", "sft-nf4config-fsdp", "sft-bf16-fsdp", "sft-replicated-fsdp"]
    QUICK += ["dpo-late-plain", "dpo-optimized-fsdp", "dpo-nf4config-plain", "sft-bf16-plain"]
    QUICK += ["grpo-late-fsdp", "grpo-nf4config-fsdp", "grpo-optimized-plain", "example"]
CASES = [
    pytest.param(case, marks=() if case in QUICK else pytest.mark.slow)
    for case in trl_job.CASES
    if case != "refusal"
]


def alone(case):
    """The case that one process runs for comparison."""
    return case.replace("-fsdp", "-plain")


def run_all(path, count, cases):
    """A job ends at a failure, so a new one takes the cases that are left."""
    variables = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    variables["HF_DATASETS_CACHE"] = str(path / f"cache-{count}")
    while cases:
        ranks.finish(ranks.start(count, "trl_job.py", path, *cases, **variables), 3000)
        passed = list(takewhile(lambda case: has_passed(path, case, count), cases))
        cases = cases[len(passed) + 1 :]


def outcomes(path, case, count):
    files = (trl_job.outcome_file(path, case, count, rank) for rank in range(count))
    return [torch.load(file) for file in files if file.exists()]


def has_passed(path, case, count):
    return sum("error" not in result for result in outcomes(path, case, count)) == count


@pytest.fixture(scope="module")
def outcome(request, tmp_path_factory):
    """Run the selected cases, in a few jobs side by side if there are cores for that."""
    selected = {
        item.callspec.params["case"]
        for item in request.session.items
        if item.module is request.module and not item.get_closest_marker("skip")
    }
    path = tmp_path_factory.mktemp("trl")
    trl_job.write_inputs(path)
    lanes = min(max(1, len(os.sched_getaffinity(0)) // 4), 4)
    work = {2: sorted(selected), 1: sorted(set(map(alone, selected)) - {"refusal"})}
    with ThreadPoolExecutor(2 * lanes) as pool:
        jobs = [
            pool.submit(run_all, path, count, cases[lane::lanes])
            for count, cases in work.items()
            for lane in range(lanes)
        ]
    for job in jobs:
        job.result()

    def read(case, count):
        results = outcomes(path, case, count)
        for result in results:
            if "error" in result:
                pytest.fail(result["error"], pytrace=False)
        assert len(results) == count, "The job hung or crashed in this case: see its output."
        return results[0]

    return read


def distance(actual, expected):
    assert actual.keys() == expected.keys()
    a, b = (torch.cat([each[name].flatten() for name in expected]) for each in (actual, expected))
    return ((a - b).norm() / b.norm()).item()


def trained_part(adapter):
    """B starts at zero or near it, so a wrong step shows in it most."""
    return {name: value for name, value in adapter.items() if "lora_B" in name}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_train_and_generate_as_one_does(case, outcome):
    two, one = outcome(case, 2), outcome(alone(case), 1)
    if case == "example":
        pytest.skip("its batch grows with the number of ranks")
    if "bf16" in case:
        if case.startswith("grpo"):  # Rounding changes which tokens are drawn.
            assert all(0 < norm < float("inf") for norm in two["grad_norms"])
        else:
            assert two["grad_norms"] == pytest.approx(one["grad_norms"], rel=0.1)
        return
    assert len(two["grad_norms"]) == trl_job.STEPS
    assert two["grad_norms"] == pytest.approx(one["grad_norms"], rel=2e-3)
    assert len(two["eval_losses"]) >= trl_job.STEPS
    assert two["eval_losses"] == pytest.approx(one["eval_losses"], rel=2e-3, abs=1e-5)
    assert distance(two["adapter"], one["adapter"]) < 1e-3
    assert distance(trained_part(two["adapter"]), trained_part(one["adapter"])) < 2e-3
    assert torch.equal(two["tokens"], one["tokens"])


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_ends_where_a_straight_one_does(case, outcome):
    for name, count in ((case, 2), (alone(case), 1)):
        result = outcome(name, count)
        assert result["warned"] == trainer_forgets_the_adapter(name)
        if result["warned"]:
            continue
        limit = 2e-2 if "bf16" in case or case == "example" else 1e-4
        assert distance(result["resumed"], result["adapter"]) < limit
        assert distance(trained_part(result["resumed"]), trained_part(result["adapter"])) < limit


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("case", [pytest.param("refusal", marks=pytest.mark.slow)])
def test_a_sharded_head_that_would_go_unaveraged_is_refused(case, outcome):
    assert "replicate_adapter=True" in outcome(case, 2)["message"]


def trainer_forgets_the_adapter(case):
    """Without FSDP, an older Trainer reloads only TRL's reference adapter, whatever the model."""
    has_reference = case.startswith(("dpo", "grpo")) and case.split("-")[1] in trl_job.WITH_ADAPTER
    is_old = Version(transformers.__version__) < Version("5.23")
    return is_old and has_reference and case.endswith("plain")
