"""Joining a job on machines unlike this one: several nodes, and other numbers of GPUs."""

import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from shardq import _world

ROOT = Path(__file__).parents[1]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

RANK_SCRIPT = """
import os, socket, sys
from datetime import timedelta

socket.sethostname(sys.argv[1])
import torch, torch.distributed as dist
from shardq import _world

_world.join(timedelta(seconds=60))
total = torch.tensor(_world.rank() + 1)
dist.all_reduce(total, group=dist.new_group([0, 1]))
print(total.item(), _world.gather(os.environ.get("GLOO_SOCKET_IFNAME")))
dist.destroy_process_group()
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


@pytest.fixture
def nodes():
    """Two network namespaces joined by a cable. Each also has an interface that leads nowhere."""
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs ip and unshare")
    names, made = [f"shardq-{uuid.uuid4().hex[:8]}" for _ in range(2)], []
    try:
        try:
            for name in names:
                ip("netns", "add", name)
                made.append(name)
                ip("-n", name, "link", "add", "spare", "type", "veth", "peer", "name", "stub")
            peer = ("peer", "name", "cable1", "netns", names[1])
            ip("link", "add", "cable0", "netns", names[0], "type", "veth", *peer)
            ip("netns", "exec", names[0], "unshare", "--uts", "--mount", "true")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        for node, name in enumerate(names):
            ip("-n", name, "address", "add", f"198.51.100.{node + 1}/24", "dev", "spare")
            ip("-n", name, "address", "add", f"192.0.2.{node + 1}/24", "dev", f"cable{node}")
            for interface in ("lo", "spare", f"cable{node}"):
                ip("-n", name, "link", "set", interface, "up")
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


@pytest.mark.parametrize(
    ("master", "own_address", "interfaces"),
    [
        ("node0", "127.0.1.1", ["cable0", "cable1"]),
        pytest.param("192.0.2.1", "127.0.1.1", ["cable0", "cable1"], marks=pytest.mark.slow),
        pytest.param("node0", "192.0.2.{}", [None, None], marks=pytest.mark.slow),
    ],
    ids=["debian-by-name", "debian-by-address", "routable-names"],
)
def test_two_nodes(nodes, master, own_address, interfaces, tmp_path):
    ranks = []
    try:
        for node, namespace in enumerate(nodes):
            hosts = tmp_path / f"hosts{node}"
            hosts.write_text(
                f"127.0.0.1 localhost\n{own_address.format(node + 1)} node{node}\n"
                f"192.0.2.{2 - node} node{1 - node}\n"
            )
            environment = os.environ | {
                **{"RANK": str(node), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"},
                **{"MASTER_ADDR": master, "MASTER_PORT": "29500", "CUDA_VISIBLE_DEVICES": ""},
                "PYTHONPATH": str(ROOT),
            }
            environment.pop("GLOO_SOCKET_IFNAME", None)
            command = ["ip", "netns", "exec", namespace, "unshare", "--uts", "--mount"]
            command += ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
            command += [sys.executable, "-c", RANK_SCRIPT, f"node{node}"]
            ranks.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
        for rank in ranks:
            assert rank.communicate(timeout=120)[0].decode().endswith(f"3 {interfaces}\n")
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


@pytest.fixture
def environment(monkeypatch):
    variables = {"RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    monkeypatch.setattr(os, "environ", variables)
    return variables


def beside(**others):
    """An exchange with one other rank, which gives these texts, or else the same as this one."""
    return lambda topic, text: [text, others.get(topic, text)]


def test_nodes_on_one_host_stay_on_loopback(environment):
    _world._make_gloo_reachable(beside())
    assert "GLOO_SOCKET_IFNAME" not in environment


def test_a_node_with_no_way_out_stops_every_rank(environment, monkeypatch):
    with pytest.raises(OSError, match="node1 is lost"):
        _world._make_gloo_reachable(beside(problem="node1 is lost"))
    monkeypatch.setattr(_world, "_own_address_towards", lambda host: "")
    with pytest.raises(OSError, match=r"Set GLOO_SOCKET_IFNAME .* 192\.0\.2\.2"):
        _world._make_gloo_reachable(beside(address="192.0.2.2"))
    environment["GLOO_SOCKET_IFNAME"] = "chosen"
    _world._make_gloo_reachable(beside(address="192.0.2.2"))
    assert environment["GLOO_SOCKET_IFNAME"] == "chosen"


@pytest.mark.parametrize(
    ("other", "shared"), [("here GPU-a", True), ("here GPU-b", False), ("there GPU-a", False)]
)
@pytest.mark.parametrize("one_node", [True, False])
def test_a_gpu_is_shared_only_if_two_ranks_hold_it(
    other, shared, one_node, environment, monkeypatch
):
    environment["LOCAL_WORLD_SIZE"] = "2"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    card = SimpleNamespace(uuid="GPU-a")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(_world.socket, "gethostname", lambda: "here")
    _world._let_ranks_share_gpus(beside(card=other), torch.device("cuda", 0), one_node)
    assert _world.gpu_is_shared() == ("NCCL_IB_DISABLE" in environment) == shared
    assert (environment.get("NCCL_SOCKET_IFNAME") == "lo") == (shared and one_node)


WITH_ONE_GPU = """
import runpy, sys, torch

torch.cuda.device_count = lambda: 1
join = torch.distributed.init_process_group

def join_as_beside_a_gpu(backend=None, **options):
    # Where there is a GPU, torch's default serves CUDA tensors alone.
    join(backend or "cuda:gloo", **options)

torch.distributed.init_process_group = join_as_beside_a_gpu
torch.distributed.device_mesh.init_process_group = join_as_beside_a_gpu
runpy.run_path(sys.argv[1])
"""


@pytest.mark.slow_on_cpu
def test_the_minimal_example_with_more_ranks_than_gpus(tmp_path):
    (tmp_path / "rank.py").write_text(WITH_ONE_GPU)
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", tmp_path / "rank.py"]
    output = subprocess.check_output(
        [*command, ROOT / "examples/minimal.py"], text=True, env=os.environ | {"PYTHONPATH": ROOT}
    )
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]
    assert losses[-1] < losses[0] / 2
