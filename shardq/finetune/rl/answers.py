"""The reward that shardq ships. `worker` loads it as a user's file, so it imports no shardq."""

from __future__ import annotations

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

# Before the last line, "####" is a heading.
_MARK = re.compile(
    r"<answer>|####(?=\s*.*\s*$)|\banswer(?: is\b:?|\**:)|\\boxed\s*\{", re.IGNORECASE
)
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:/\d+)?"
)
_FRACTION = re.compile(r"(\d{0,9})\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}")
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
# What TeX and prices add to a number.
_TRIMMINGS = re.compile(r"\\[,!()%]|\\?\$|\^\{?\\circ\}?")
# After a number, these make it a part of an expression or of a list.
_GOES_ON = re.compile(r"\s*(?:[\\^}]|(?:[,+*/-]|or\b)\s*-?\d)")
_AROUND = " \t\r\n.,:;!*%`'\"()"


def final_answer(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 where a reply's final answer is the record's `answer`, or one in its list, else 0."""
    replies = (reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions)
    rewards: list[float | None] = []
    for reply, given in zip(replies, answer, strict=True):
        each = given if isinstance(given, list) else [given]
        right = [text for one in each if one is not None and (text := str(one).strip())]
        rewards.append(float(any(_matches(reply, text) for text in right)) if right else None)
    return rewards


def _matches(reply: str, right: str) -> bool:
    if "<think>" in (reply := reply.rpartition("</think>")[2]):  # It was cut off while thinking.
        return False
    if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d\d?", right):
        right = format(Decimal(right), "f")
    right, reply = _plain(right), _plain(reply)
    right, marked = (_marked(right) or right).strip(), _marked(reply)
    if (number := _number(right.rstrip(_AROUND))) is None:
        given = marked or reply.strip().rpartition("\n")[2]
        return _words(given) == _words(right)
    # After "the answer is", a number may be followed by its reasons, or be a sum's result.
    stated = marked.partition(". ")[0].rpartition("=")[2]
    if first := _NUMBER.search(stated):
        is_alone = "\\" not in stated[: first.start()] and not _GOES_ON.match(stated, first.end())
        return is_alone and _number(first[0]) == number
    return any(_number(last) == number for last in _NUMBER.findall(reply)[-1:])


def _plain(text: str) -> str:
    def fraction(found: re.Match[str]) -> str:
        whole, top, bottom = (int(part or 0) for part in found.groups())
        return f"{whole * bottom + top}/{bottom}"

    text = _TRIMMINGS.sub("", _TEXT.sub(r"\1", text))
    return _FRACTION.sub(fraction, text).replace("\u2212", "-").replace("{,}", ",")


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
