"""Every rank runs the same tests: `torchrun --nproc-per-node N -m pytest tests/distributed`."""

import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardq import _world
from tests import selection

RANK = int(os.environ.get("RANK", "0"))
WHOLE_MODEL_FILES = {"test_hf_sharded.py", "test_optimize.py", "test_replicas.py"}
# About when weights are gathered, and not how they are cut, so two ranks are enough.
SCHEDULING_TESTS = ("test_graphs_follow", "test_auto_")
# Without a GPU or --slow, other numbers of ranks than two run only the tests whose ids match,
# and those that turn out to need them: see tests/selection.py.
QUICK_ON_CPU = {
    1: "test_fsdp.py|one_rank_is_not_sharded|load_train_and_export.qwen2|those_of_one_process.True",
    3: "test_(fsdp|checkpoint|state_dict|parallel|placements).py|tokens_travel|export.qwen2"
    "|new_head|new_rows|context_parallel.*(adjoint|one_process.(gpt_oss|qwen3_5_text).$)",
    4: "hsdp|hybrid|2x2|between_meshes|integer_reshard",
}


@dataclass
class World:
    rank: int
    size: int
    device: torch.device
    mesh: DeviceMesh


@pytest.fixture(scope="session")
def world():
    device = _world.join(timedelta(seconds=180))
    mesh = init_device_mesh(device.type, (_world.size(),))
    yield World(_world.rank(), _world.size(), device, mesh)
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def device(world):
    return world.device


@pytest.fixture
def shared_path(world):
    """An empty folder with the same path on every rank."""
    path = Path(_world.gather(tempfile.mkdtemp() if world.rank == 0 else None)[0])
    yield path
    _world.gather(None)
    if world.rank == 0:
        shutil.rmtree(path)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # Two and three ranks cover even and uneven shards. What a fourth adds is the 2 x 2 mesh.
    ranks = selection.RANKS
    for item in filter(selection.is_distributed, items):  # The hook gets other folders' tests too.
        is_whole_model = item.path.name in WHOLE_MODEL_FILES and "hsdp" not in item.name
        item.stash[selection.LEFT_TO_TWO_RANKS] = (
            (ranks > 3 and is_whole_model)
            or (ranks > 2 and item.name.startswith(SCHEDULING_TESTS))
            or not (selection.has_gpu() or re.search(QUICK_ON_CPU.get(ranks, ""), item.nodeid))
        )


def pytest_sessionstart(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if RANK and reporter:
        session.config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: SIM115


def pytest_runtest_logreport(report):
    # The other ranks may be waiting in a collective: exit now, so that torchrun stops them.
    if report.failed and _world.size() > 1:
        text = f"\n=== rank {RANK} failed {report.nodeid} ===\n{report.longreprtext}\n"
        print(text, report.capstderr, file=sys.stderr, flush=True)
        os._exit(1)
