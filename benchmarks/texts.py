"""Text that comes with Python and with Debian, cut so that held-out parts really are unseen."""

from __future__ import annotations

from pathlib import Path
from pydoc_data.topics import topics

import torch

LICENCES = Path("/usr/share/common-licenses")


def reference() -> dict[str, str]:
    """The Python language reference. The solver's constants were chosen on "tuning" alone."""
    # Several topics repeat one section.
    paragraphs = list(dict.fromkeys(p for text in topics.values() for p in text.split("\n\n")))
    parts: dict[str, list[str]] = {"training": [], "tuning": [], "held out": []}
    turns = ("training",) * 3 + ("tuning",) + ("training",) * 3 + ("held out",)
    for turn, start in enumerate(range(0, len(paragraphs), 60)):
        parts[turns[turn % len(turns)]] += paragraphs[start : start + 60]
    return {name: "\n\n".join(part) for name, part in parts.items()}


def licences(names: tuple[str, ...] = ("GPL-3", "GFDL-1.3")) -> str:
    """Another kind of text. The solver's constants were chosen on Apache-2.0 and MPL-2.0."""
    return "\n\n".join((LICENCES / name).read_text() for name in names)


def windows(tokenizer, text: str, count: int, length: int) -> torch.Tensor:
    """`count` evenly spaced runs of `length` token ids, none of which overlap."""
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) < count * length:
        raise ValueError(f"The text has {len(ids)} tokens, too few for {count} x {length}.")
    starts = torch.linspace(0, len(ids) - length, count).long()
    return torch.stack([ids[start : start + length] for start in starts])
