"""Finding out whether the GPU waits for the host, which is when CUDA graphs pay.

It depends on the model, the batch, the card and the host, so it is watched and not predicted. Where
the GPU is the limit, the host runs further and further ahead, and ends a backward with most of it
still queued. Where the host is, the GPU has caught up by then.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

# In a row: a pass that compiles kernels or plans a new shape also keeps the GPU waiting.
_WAITING_PASSES = 2


class Pace:
    def __init__(self) -> None:
        self._waits: Counter[int] = Counter()  # By a pass's number of tokens.
        self._slower_up_to = 0
        self._mark: Any = None

    def __reduce__(self) -> Any:
        return Pace, ()

    def host_is_slower(self, tokens: int) -> bool:
        return tokens <= self._slower_up_to

    def reach_last_block(self, device: torch.device) -> None:
        """Call it when backward has one block left."""
        if device.type == "cuda":
            self._mark = torch.cuda.current_stream(device).record_event()

    def end_pass(self, tokens: int) -> None:
        mark, self._mark = self._mark, None
        if not self.host_is_slower(tokens):  # Once replayed, passes no longer show it.
            self._waits[tokens] = self._waits[tokens] + 1 if mark and mark.query() else 0
            if self._waits[tokens] >= _WAITING_PASSES:  # Fewer tokens give the GPU even less to do.
                self._slower_up_to = tokens
