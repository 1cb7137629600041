"""The fine-tuning command, `torchrun -m shardq.finetune`. Only its flags and `main` are public."""

from __future__ import annotations

import sys
from collections.abc import Sequence

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments` (default: the command line) and return its exit status."""
    from shardq.finetune.settings.subcommands import parse

    typed = parse(arguments)
    try:
        from shardq.finetune.setup.memory import use_expandable_segments

        # Before PEFT is imported: it imports bitsandbytes if that is installed, which starts CUDA.
        use_expandable_segments()
        from shardq.finetune.command import run
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; in shardq's clone, run: pip install '.[train]'")
    return run(typed)
