"""Finding a private name in such a way that its loss breaks only the feature that needs it."""

from __future__ import annotations

import pkgutil
import sys
from typing import Any, NoReturn

TESTED_VERSIONS = {"torch": "2.11 to 2.16", "transformers": "5.17 to 5.27", "peft": "0.21 to 0.22"}


def unexpected(library: str, problem: str) -> RuntimeError:
    """The error for a private API that has changed. Ranks share a release, so all of them raise."""
    installed = getattr(sys.modules.get(library), "__version__", "unknown")
    works = f": {TESTED_VERSIONS[library]} work" if library in TESTED_VERSIONS else ""
    return RuntimeError(
        f"{problem} (this is {library} {installed}). "
        f"Upgrade shardq, or install an earlier {library}{works}."
    )


class Missing:
    def __init__(self, path: str) -> None:
        self.path = path

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        library = self.path.replace(":", ".").partition(".")[0]
        raise unexpected(library, f"shardq needs {self.path} here, which this release lacks")


def find(path: str) -> Any:
    """The object at "module:name", or else a false stand-in that says what to do when called."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return Missing(path)
