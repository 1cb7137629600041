"""Counting what was skipped, changed or left unused, so that nothing is lost in silence."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

UNUSED = "with fields that are not used"
_MOST_NAMES = 8

# What happened to one record: phrases that follow "3 records", each with the names that it is
# about, such as those of the unused fields.
Notes = dict[str, list[str]]


def note(notes: Notes, phrase: str, *names: str) -> None:
    notes.setdefault(phrase, []).extend(names)


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Put `place` before the message of a ValueError."""
    try:
        yield
    except RecursionError:
        raise ValueError(f"{place}: the record is nested too deeply; flatten it") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


@dataclass
class _Tally:
    first_place: str
    count: int = 0
    names: list[str] = field(default_factory=list)


class Remarks:
    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str], _Tally] = {}

    def add(
        self, noun: str, phrase: str, place: str, names: Iterable[str] = (), count: int = 1
    ) -> None:
        tally = self._tallies.setdefault((noun, phrase), _Tally(place))
        tally.count += count
        # One more than is shown, to know whether there are others.
        tally.names = list(dict.fromkeys([*tally.names, *names]))[: _MOST_NAMES + 1]

    def merge(self, later: Remarks) -> None:
        for (noun, phrase), tally in later._tallies.items():
            self.add(noun, phrase, tally.first_place, tally.names, tally.count)

    def lines(self) -> list[str]:
        lines = []
        for (noun, phrase), tally in self._tallies.items():
            names = [name[:40] for name in tally.names[:_MOST_NAMES]]
            names += ["..."] * (len(tally.names) > _MOST_NAMES)
            listed = f": {', '.join(names)}" if names else ""
            counted = f"{tally.count:,} {noun}{'s' * (tally.count > 1)}"
            lines.append(f"{counted} {phrase}{listed} (first: {tally.first_place})")
        return lines
