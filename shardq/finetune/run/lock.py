"""Keeping two jobs out of one folder, also where the file system has no locks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import SoftFileLease, Timeout, lock_descriptor

# How long a job on another node must show no sign of life before it is taken for dead.
LEASE_SECONDS = 60.0


@contextmanager
def holding(folder: Path, on_wait: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Yields a check that raises if another job has since taken this one for dead.

    `flock` answers at once, but cluster file systems may lack it or keep it to one node. So the
    holder also renews a lease, which a newcomer takes over once it has stopped changing.
    """
    in_use = FileExistsError(f"{folder} is in use by a running job; choose another --out")
    lease = SoftFileLease(folder / ".lease", lease_duration=LEASE_SECONDS, thread_local=False)
    with ExitStack() as held:
        file = held.enter_context((folder / ".lock").open("a"))
        try:
            free = lock_descriptor(file.fileno(), blocking=False)
        except OSError:  # No flock here.
            free = True
        if not free:
            raise in_use
        try:
            lease.acquire(timeout=LEASE_SECONDS / 60)  # Enough to see that a holder here is dead.
        except Timeout:
            on_wait()
            try:
                lease.acquire(timeout=1.5 * LEASE_SECONDS)
            except Timeout:
                raise in_use from None
        held.callback(lease.release)

        def check() -> None:
            if lease.compromise and lease.compromise.reason != "refresh-failed":
                raise FileExistsError(f"another job has taken over {folder}, so this one ends")

        yield check
