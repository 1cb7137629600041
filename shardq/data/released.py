"""The fingerprint that shardq 0.1.0 gave to data, mistakes included. Nothing is trained on it.

A run of that version stores only the fingerprint of its tokens and masks. Computing it again is
the one way to tell the same data, now read better, from other data. So never correct this file.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardq.data.corpus import Fingerprint, fit, pack
from shardq.data.read import readers, sources
from shardq.data.records.messages import ROLES
from shardq.data.records.shapes import SHAPES, find_shape
from shardq.data.records.values import as_list, as_text, field_name
from shardq.data.remarks import Remarks
from shardq.data.tokenize.template import with_fixed_date
from shardq.data.tokenize.tokens import Encoded, Encoder

_MARK = "\U0010fffd"
_STAND_IN = {"role": "assistant", "content": _MARK}


def fingerprint(names: Sequence[str], tokenizer: Any, seq_len: int) -> Fingerprint | None:
    """None if that version would have refused the data."""
    from jinja2 import TemplateError

    encoder, found, remarks = Encoder(tokenizer), Fingerprint(), Remarks()
    parts = [part for name in names for part in sources.resolve(name, remarks)]
    try:
        for _, record, _ in readers.read(parts, {}, remarks):
            encoded, is_text = _encode(record, encoder, seq_len)
            if samples := fit(encoded, is_text, seq_len, encoder.bos, {}):
                found.add(*pack(samples))
    except (ValueError, TypeError, KeyError, AttributeError, TemplateError):
        return None
    return found


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    return {field_name(key): item for key, item in value.items() if item is not None}


def _encode(record: Any, encoder: Encoder, seq_len: int) -> tuple[Encoded | None, bool]:
    fields = _fields(record)
    shape = find_shape((n for n in fields if fields[n] != ""), {}) or find_shape(fields, {})
    if shape is None:
        raise ValueError("no known shape")
    if shape == ("text",):
        names, text = set(map(field_name, record)), as_text(fields["text"], "")
        unanswered = any(len(s) == 2 and fields.get(s[0]) and s[1] in names for s in SHAPES)
        return None if unanswered or not text.strip() else encoder.text(text, {}), True
    if len(shape) == 1:
        context, reply = [], _messages(as_list(fields[shape[0]], ""), "")
    else:
        context, reply = map(_messages, [fields[name] for name in shape], ["user", "assistant"])
        extra = as_text(fields.get("input") or fields.get("context") or "", "")
        if context and extra.strip():
            context[-1]["content"] = f"{context[-1]['content']}\n\n{extra}".lstrip("\n")
    system = as_text(fields.get("system"), "")
    if system.strip() and all(message["role"] != "system" for message in context + reply):
        context.insert(0, {"role": "system", "content": system})
    answers = [
        index
        for index, message in enumerate(reply, len(context))
        if message["role"] == "assistant"
        and message.get("weight") != 0
        and (message["content"].strip() or message.get("tool_calls"))
    ]
    tools = as_list(fields["tools"], "") if fields.get("tools") else None
    if not answers:
        return None, False
    return _mask(encoder.tokenizer, context + reply, answers, tools, seq_len), False


def _messages(value: Any, role: str) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        return [{"role": role, "content": as_text(value, "")}]
    messages = []
    for fields in map(_fields, value):
        role = ROLES[field_name(fields.pop("role", None) or fields.pop("from", None))]
        content = fields.pop("content", fields.pop("value", ""))
        if isinstance(content, list):
            content = "".join(as_text(_fields(part)["text"], "") for part in content)
        messages.append({**fields, "role": role, "content": as_text(content, "")})
    return messages


def _common_length(a: str, b: str) -> int:
    return bisect_left(range(len(a)), True, key=lambda i: not b.startswith(a[: i + 1]))


def _mask(tokenizer: Any, chat: list[Any], answers: list[int], tools: Any, limit: int) -> Encoded:
    """An answer was the text that changes when a stand-in takes its place, and its ending."""
    template = with_fixed_date(tokenizer.get_chat_template(tools=tools))

    def render(messages: list[Any]) -> str:
        return tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, tokenize=False
        )

    def skip_blanks(at: int) -> int:
        while at < len(starts) and not text[starts[at] : ends[at]].strip():
            at += 1
        return at

    text, added = render(chat), tokenizer.added_tokens_decoder
    encoding = tokenizer(text, add_special_tokens=False, verbose=False).encodings[0]
    ids, targets = encoding.ids, np.zeros(len(encoding), bool)
    starts, ends = np.array(encoding.offsets[:limit], dtype=np.int64).reshape(-1, 2).T
    for index in answers:
        other = render([*chat[:index], _STAND_IN, *chat[index + 1 :]])
        start = _common_length(text, other)
        end = len(text) - _common_length(text[start:][::-1], other[start:][::-1])
        if not len(inside := np.flatnonzero((ends > start) & (starts < end))):
            break
        last = skip_blanks(inside[-1] + 1)
        if last < len(starts) and ids[last] in added:
            last += 1
        else:
            rest = other[start:].partition(_MARK)[2]
            closing = render([*chat[:index], _STAND_IN]).rpartition(_MARK)[2]
            ending = re.findall(r"\s*.*", rest[: _common_length(closing, rest)])[0].rstrip()
            while last < len(starts) and starts[last] < len(text) - len(rest) + len(ending):
                last += 1
                if ids[last - 1] in added:
                    break
            after = skip_blanks(last)
            if after < len(starts) and ids[after] == tokenizer.eos_token_id:
                last = after + 1
        targets[inside[0] : last] = True
    return np.array(ids), targets
