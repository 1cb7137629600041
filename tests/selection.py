"""A pytest plugin that picks the cases that run, so that no test function hides behind --slow.

Without --slow, slow cases are skipped. But on a CPU, a function that has only slow ones keeps the
first. Distributed tests keep it on two ranks, or, with --record, on the number of ranks that they
turn out to need. `python -m tests.selection RECORD` then fails if a function never ran.
"""

import os
import sys
from collections import defaultdict
from pathlib import Path

import pytest

DISTRIBUTED = Path(__file__).parent / "distributed"
RANKS = int(os.environ.get("WORLD_SIZE", "1"))
# Distributed tests that another number of ranks than two leaves to --slow.
LEFT_TO_TWO_RANKS = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--record",
        type=Path,
        metavar="FILE",
        help="append the test functions that are due and that ran; for one job at a time",
    )


def has_gpu():
    import torch

    return torch.cuda.is_available()


def is_distributed(item):
    return DISTRIBUTED in item.path.parents


def function_of(item):
    return item.nodeid.partition("[")[0]


def skip(item, reason):
    item.add_marker(pytest.mark.skip(reason=reason))


def can_run(item):
    conditions = (condition for mark in item.iter_markers("skipif") for condition in mark.args)
    return not item.get_closest_marker("skip") and not any(conditions)


def is_slow(item):
    on_cpu = item.get_closest_marker("slow_on_cpu") and not has_gpu()
    return bool(item.get_closest_marker("slow") or on_cpu)


def skip_what_cannot_run(items):
    # Their process group would outlive them, and other tests expect none.
    leave_distributed = "RANK" not in os.environ and not all(map(is_distributed, items))
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            skip(item, "needs a CUDA device")
        if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE") == "1":
            skip(item, "HF_HUB_OFFLINE is set")
        if leave_distributed and is_distributed(item):
            skip(item, "distributed: ./run_tests.sh runs it, or name only tests/distributed")


def keeps_a_case(item, record):
    if has_gpu():
        return False
    if not is_distributed(item) or RANKS == 2:
        return True
    # Lines of this job are left out: its ranks read at different times, and must agree.
    earlier = {(event, name) for event, ranks, name in record if ranks != str(RANKS)}
    return ("due", function_of(item)) in earlier and ("ran", function_of(item)) not in earlier


def pytest_collection_modifyitems(config, items):
    skip_what_cannot_run(items)
    if config.getoption("--slow"):
        return
    record, functions = read(config.getoption("--record")), defaultdict(list)
    for item in filter(can_run, items):
        functions[function_of(item)].append(item)
    for cases in functions.values():
        slow = [item for item in cases if is_slow(item) or item.stash.get(LEFT_TO_TWO_RANKS, False)]
        if len(slow) == len(cases) and keeps_a_case(cases[0], record):
            slow.remove(min(cases, key=is_slow))
        for item in slow:
            skip(item, "pass --slow to run it")


def pytest_collection_finish(session):
    write(session.config, "due", filter(can_run, session.items))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" and (not report.skipped or hasattr(report, "wasxfail")):
        write(item.config, "ran", [item])
    return report


def write(config, event, items):
    if (path := config.getoption("--record")) and os.environ.get("RANK", "0") == "0":
        with path.open("a", buffering=1) as file:  # By line, since xdist's workers share the file.
            for name in dict.fromkeys(map(function_of, items)):
                file.write(f"{event}\t{RANKS}\t{name}\n")


def read(path):
    lines = path.read_text().splitlines() if path and path.exists() else []
    return [fields for line in lines if len(fields := line.split("\t")) == 3]


def never_ran(path):
    names = defaultdict(set)
    for event, _, name in read(path):
        names[event].add(name)
    return sorted(names["due"] - names["ran"])


if __name__ == "__main__":
    if hidden := never_ran(Path(sys.argv[1])):
        sys.exit("\n".join(["Every case of these tests skipped. `-rs` shows why:", *hidden]))
