"""Running a script of this folder as one process, or as the ranks of a job."""

import os
import subprocess
import sys
import time
from pathlib import Path

from torch.distributed import TCPStore

ROOT = Path(__file__).parents[2]
_stores = []


def start(count, script, *arguments, **variables):
    """Ranks start as if each had its own host, which lets NCCL put them on one GPU."""
    paths = [str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])]
    shared = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    if count == 1:
        return [subprocess.Popen(command, env=shared)]
    # Held here, as by torchrun: a port that is only chosen may be taken before rank 0 listens.
    _stores.append(store := TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False))
    shared |= {
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
    }
    return [
        subprocess.Popen(command, env={**shared, "RANK": str(rank), "NCCL_HOSTID": f"rank-{rank}"})
        for rank in range(count)
    ]


def finish(processes, seconds=150):
    """Their exit codes. All are killed after `seconds`, or soon after one fails."""
    deadline = time.monotonic() + seconds
    try:
        while time.monotonic() < deadline and None in [p.poll() for p in processes]:
            if any(process.returncode for process in processes):
                deadline = min(deadline, time.monotonic() + 2)
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
    return [process.wait() for process in processes]
