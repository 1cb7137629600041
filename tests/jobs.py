"""Real torchrun jobs that start in a second.

Importing torch and transformers takes most of a tiny job's time. So one server imports them once,
torchrun is forked from it, and the ranks from torchrun. CUDA does not survive a fork, so with a GPU
all start afresh, as they do for users.
"""

import multiprocessing
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import torch

ROOT = Path(__file__).parents[1]
_WARM = not torch.cuda.is_available()
_context = multiprocessing.get_context("forkserver" if _WARM else "spawn")
if _WARM:
    _context.set_forkserver_preload(["tests.preloaded"])


class Job:
    """`torchrun LAUNCHER --nproc-per-node RANKS SCRIPT ARGUMENTS`, with its output in a file."""

    def __init__(self, script, *arguments, ranks=1, launcher=("--standalone",), env=(), warm=_WARM):
        words = [*launcher, "--nproc-per-node", ranks]
        words += ["--start-method", "fork", "--run-path"] * warm
        words += [ROOT / script, *arguments]
        environment = {k: v for k, v in os.environ.items() if "ALLOC_CONF" not in k}
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": path, **dict(env)}
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        job = (list(map(str, words)), environment, self._log.name)
        self._process = _context.Process(target=_torchrun, args=job)
        self._process.start()
        self.pid = self._process.pid

    @property
    def output(self):
        return Path(self._log.name).read_bytes().decode(errors="replace")

    @property
    def status(self):
        """None while it runs."""
        return self._process.exitcode

    def ranks(self):
        """Their processes, by local rank."""
        children = psutil.Process(self.pid).children()
        return sorted(children, key=lambda child: (child.create_time(), child.pid))

    def wait(self, timeout=240):
        self._process.join(timeout)

    def finish(self, success=True):
        self.wait()
        assert self.status is not None and (self.status == 0) == success, self.output
        return self.output

    def close(self):
        if self.status is None:
            for process in (*self.ranks(), psutil.Process(self.pid)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.join()


def _torchrun(words, environment, log):
    from torch.distributed.run import main

    os.environ.clear()
    os.environ.update(environment)
    # A fork drops torch's thread pool, and autograd's threads would race to make a new one.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(file, stream.fileno())
    main(words)
