"""The fine-tuning command for `benchmarks.kills`: each rank says in a file what it is doing."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from shardq.finetune import command, main
from shardq.finetune.run import outputs
from shardq.finetune.run.folder import RunFolder
from shardq.finetune.run.step import Stepper

PHASES = {
    "step": [(Stepper, "train")],
    "save": [(RunFolder, "save")],
    "load": [(command, "load_module"), (RunFolder, "restore")],
    "export": [(outputs, "export")],
}


def _announce(owner: Any, name: str, phase: str, log: Any) -> None:
    real = getattr(owner, name)

    def announced(*args: Any, **kwargs: Any) -> Any:
        log.write(f"{phase}\n")
        result = real(*args, **kwargs)
        log.write("between\n")
        return result

    setattr(owner, name, announced)


if __name__ == "__main__":
    with Path(os.environ["PHASE_LOGS"], os.environ["RANK"]).open("w", buffering=1) as file:
        for phase, places in PHASES.items():
            for place in places:
                _announce(*place, phase, file)
        sys.exit(main())
