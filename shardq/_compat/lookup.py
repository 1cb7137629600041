"""Finding a private name in such a way that its loss breaks only the feature that needs it."""

from __future__ import annotations

import pkgutil
from typing import Any, NoReturn


class _Missing:
    def __init__(self, path: str) -> None:
        self.path = path

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        library = self.path.replace(":", ".").partition(".")[0]
        raise RuntimeError(
            f"shardq needs {self.path} here, which this release of {library} lacks. "
            f"Upgrade shardq, or install an earlier {library}."
        )


def find(path: str) -> Any:
    """The object at "module:name", or else a false stand-in that says what to do when called."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _Missing(path)
