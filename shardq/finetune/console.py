"""Lines for the user, and the last one of a job that fails."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress

from torch.distributed.elastic.multiprocessing.errors import record
from tqdm import tqdm

from shardq import _world

# Terminals act on these, so data must not reach one with them.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(label: str, *lines: str) -> None:
    """Print on rank 0. A terminal that has gone away must not cost the run its checkpoint."""
    if _world.rank() == 0:
        with suppress(OSError):
            for index, line in enumerate(lines):
                tqdm.write(f"{'' if index else label:<10}{printable(line)}")
            sys.stdout.flush()


def say_error(message: str) -> None:
    message = printable(message)
    with suppress(OSError):
        print(f"error: {message}", file=sys.stderr, flush=True)
    if os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # torchrun ends with a long report of its own; this makes the message its last lines.
        with suppress(RuntimeError):
            record(_raise)(message)


def _raise(message: str) -> None:
    raise RuntimeError(message) from None
