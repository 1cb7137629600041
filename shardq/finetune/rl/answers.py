"""The reward that shardq ships. `worker` loads it as a user's file, so it imports no shardq."""

from __future__ import annotations

import re
from fractions import Fraction
from typing import Any

_MARK = re.compile(r"<answer>|####|\banswer(?: is\b:?|\**:)|\\boxed\s*\{", re.IGNORECASE)
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:/\d+)?"
)
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_AROUND = " \t\r\n.,:;!*$%`'\""


def final_answer(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 where a reply's final answer is the record's `answer`, else 0. None if that is empty."""
    replies = (reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions)
    return [
        None if right is None or not str(right).strip() else float(_matches(reply, right))
        for reply, right in zip(replies, answer, strict=True)
    ]


def _matches(reply: str, right: Any) -> bool:
    if "<think>" in (reply := reply.rpartition("</think>")[2]):  # It was cut off while thinking.
        return False
    # Python would write a small float with an exponent.
    right = _plain(f"{right:.15f}" if isinstance(right, float) else str(right))
    right, reply = (_marked(right) or right).strip(_AROUND[:4]), _plain(reply)
    marked = _marked(reply)
    if (number := _number(right.lstrip("$").rstrip(_AROUND))) is None:
        given = marked or reply.strip().rpartition("\n")[2]
        return _words(given) == _words(right)
    # After "the answer is", a number may be followed by its reasons, or by a sum's result.
    found = _NUMBER.findall(marked.rpartition("=")[2])[:1] or _NUMBER.findall(reply)[-1:]
    return bool(found) and _number(found[0]) == number


def _plain(text: str) -> str:
    return _FRACTION.sub(r"\1/\2", text).replace("\u2212", "-").replace("{,}", ",")


def _marked(text: str) -> str:
    """What follows the last mark of an answer, if there is one."""
    if not (marks := list(_MARK.finditer(text))):
        return ""
    rest, depth = text[marks[-1].end() :], 1
    if not marks[-1][0].endswith("{"):
        return rest.partition("</answer>")[0].lstrip("* \t\r\n").partition("\n")[0]
    for at, character in enumerate(rest):
        if not (depth := depth + (character == "{") - (character == "}")):
            return rest[:at]
    return ""


def _number(text: str) -> Fraction | None:
    try:
        return round(Fraction(text.replace(",", "")), 12) if _NUMBER.fullmatch(text) else None
    except (ValueError, ZeroDivisionError):
        return None


def _words(text: str) -> list[str]:
    return text.strip(_AROUND).casefold().split()
