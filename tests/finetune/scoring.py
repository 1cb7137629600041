"""Reward functions as users write them, and some that fail."""

import asyncio
import os
import signal
import time
from pathlib import Path


def text(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def letters(completions, **_):
    return [sum(map(text(c).count, "aeiou")) / max(len(text(c)), 1) for c in completions]


async def brevity(completion_ids, answer, log_metric, log_extra, trainer_state, **_):
    await asyncio.sleep(0)
    log_metric("step", trainer_state.global_step)
    log_extra("expected", answer)
    pairs = zip(completion_ids, answer, strict=True)
    return [None if int(right) % 2 else -sum(ids) % 3 for ids, right in pairs]


def constant(completions):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # As math_verify does, which needs a main thread.
    print("functions may print")
    return [0.1] * len(completions)


def faulty(completions, answer, trainer_state, **_):
    """Fails as $FAULT says, on the record whose answer is 13, once two steps are done."""
    rewards, fault = letters(completions), os.environ.get("FAULT")
    if not fault or "13" not in answer or trainer_state.global_step < 2:
        return rewards
    if fault == "hang":
        Path(os.environ["FAULT_PID"]).write_text(str(os.getpid()))
        time.sleep(3600)
    if fault == "crash":
        os._exit(3)
    if fault == "raise":
        return [1 / 0]
    return {"nan": [float("nan"), *rewards[1:]], "count": rewards[1:], "text": ["1", *rewards[1:]]}[
        fault
    ]
