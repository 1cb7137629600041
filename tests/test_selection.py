"""Which cases run without --slow, shown on a small suite that has the same plugin."""

import sys
from pathlib import Path

import pytest

# pytester forgets the modules that a run imports, and torch's cannot be imported twice.
import shardq._world  # noqa: F401
from tests import selection

UNIT = """
import pytest
slow = pytest.mark.slow

@pytest.mark.parametrize("case", [pytest.param(0, marks=slow), 1, 2])
def test_mixed(case): pass

@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("case", [0, 1])
def test_slow_on_cpu(case): pass

@pytest.mark.parametrize("case", [
    pytest.param(0, marks=pytest.mark.gpu),
    pytest.param(1, marks=pytest.mark.skipif(True, reason="")),
    pytest.param(2, marks=slow),
    pytest.param(3, marks=slow),
])
def test_quick_only_elsewhere(case): pass

@pytest.mark.gpu
def test_gpu(): pass
"""
DISTRIBUTED = """
import pytest
from tests import selection

@pytest.mark.slow
@pytest.mark.parametrize("case", [0, 1])
def test_any_ranks(case): pass

@pytest.mark.parametrize("case", [pytest.param(0, marks=pytest.mark.slow), 1, 2])
def test_four_ranks(case):
    if selection.RANKS != 4:
        pytest.skip()

def test_five_ranks():
    pytest.skip()
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Returns the cases that passed."""
    pytester.makepyfile(**{"test_unit": UNIT, "distributed/test_ranks": DISTRIBUTED})
    pytester.makeini("[pytest]\nmarkers =\n slow\n slow_on_cpu\n gpu")
    monkeypatch.setattr(selection, "DISTRIBUTED", pytester.path / "distributed")
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    limits = Path(__file__).parent / "distributed/conftest.py"
    (pytester.path / "distributed/conftest.py").write_text(limits.read_text())

    def run(*arguments, ranks=1, gpu=False):
        monkeypatch.setattr(selection, "RANKS", ranks)
        monkeypatch.setattr(selection, "has_gpu", lambda: gpu)
        passed, _, failed = pytester.inline_run(*arguments, plugins=[selection]).listoutcomes()
        assert not failed
        return [report.nodeid.partition("::test_")[2] for report in passed]

    return run


def test_bare_pytest_runs_a_case_of_every_unit_test(run):
    assert run() == ["mixed[1]", "mixed[2]", "slow_on_cpu[0]", "quick_only_elsewhere[2]"]


def test_slow_runs_all_that_can_run(run):
    assert len(run("--slow")) == 7


def test_a_gpu_keeps_no_slow_case(run):
    expected = ["slow_on_cpu[0]", "slow_on_cpu[1]", "quick_only_elsewhere[0]", "gpu"]
    assert run(gpu=True) == ["mixed[1]", "mixed[2]", *expected]


def test_a_distributed_test_runs_on_the_ranks_that_it_needs(run, pytester):
    record = pytester.path / "record"
    passed = {n: run("distributed", f"--record={record}", ranks=n) for n in (2, 3, 1, 4)}
    assert passed == {2: ["any_ranks[0]"], 3: [], 1: [], 4: ["four_ranks[1]"]}
    result = pytester.run(sys.executable, selection.__file__, record)
    assert result.ret and result.errlines[1:] == ["distributed/test_ranks.py::test_five_ranks"]
