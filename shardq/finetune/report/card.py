"""The adapter's model card. shardq keeps one section of it current; the rest is the user's."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from shardq.finetune.settings.options import Options

NAME = "README.md"
_START, _END = b"<!-- shardq rewrites from here -->", b"<!-- shardq rewrites up to here -->"


def write(options: Options, facts: dict[str, Any], config: str, earlier: Path) -> bytes:
    """The card with `facts` and the run's `config`, keeping what else the file `earlier` says."""
    rows = (f"- {name}: {fact}" for name, fact in facts.items() if fact is not None)
    section = "\n".join(
        ["", "## Training", "", *rows, "", "The config that repeats the run:", "", "```yaml"]
    )
    ours = _START + f"{section}\n{config}```\n".encode() + _END
    text = earlier.read_bytes() if earlier.exists() else _opening(options).encode()
    before, _, rest = text.partition(_START)
    _, found, after = rest.partition(_END)
    return before + ours + after if found else text + b"\n" + ours + b"\n"


def _opening(options: Options) -> str:
    methods = {"dpo": options.dpo_beta, "grpo": options.reward, "distillation": options.teacher}
    metadata = ModelCardData(
        # The hub refuses a card whose base is not one of its models.
        base_model=None if os.path.isdir(options.model) else options.model,
        library_name="peft",
        pipeline_tag="text-generation",
        tags=["lora", "shardq", next((tag for tag, used in methods.items() if used), "sft")],
    )
    return f"---\n{metadata.to_yaml()}\n---\n\n# A LoRA adapter for {Path(options.model).name}\n"
