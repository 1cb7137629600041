"""A chat template, given messages in the form that it expects.

Templates disagree on that form and do not declare it, so it is found by rendering small probes.
"""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from shardq.data.records.messages import REASONING_FIELDS, Call, Message

# Some templates print today's date, which would change a run's data overnight.
_TODAY = datetime(2025, 1, 1)
MARK = re.compile(r"zq9k(\d+)k9qz")


def mark(number: int) -> str:
    """A word that no text holds and no filter changes. Below 10 it is a valid call id, too."""
    return f"zq9k{number}k9qz"


# The parts of probes. Whatever a template prints between two marks is its own text.
SYSTEM = Message("system", mark(0))
QUESTION = Message("user", mark(1))
ANSWER = Message("assistant", mark(2))
THOUGHT = Message("assistant", mark(2), reasoning=mark(3))
CALL = Message("assistant", "", calls=[Call(mark(4), {"key": mark(5)}, {"id": mark(6)})])
RESULT = Message("tool", mark(7), others={"name": mark(4), "tool_call_id": mark(6)})
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}}
_TOOL = {"name": "probe_tool", "description": "Probe", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]


def with_fixed_date(source: str) -> str:
    """`source` with its own `strftime_now`, as transformers passes no functions to templates."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[aAbBcdeFHIjmMpSTwxXyYzZ]", source)))
    filters = "".join(f" | replace('{code}', '{_TODAY.strftime(code)}')" for code in codes)
    # The line break, which Jinja trims, leaves the template's first line at the start of a line.
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{source}"


class _CallForm(NamedTuple):
    nested: bool  # Under the key "function".
    as_string: bool  # The arguments.
    keeps_content: bool  # Even when it is empty.


class Template:
    def __init__(
        self, tokenizer: Any, source: str, with_tools: bool, settings: dict[str, Any]
    ) -> None:
        self.source = with_fixed_date(source)
        self._tokenizer, self._settings = tokenizer, settings
        self._probe_tools = _TOOLS if with_tools else None
        self._read_fields: dict[tuple[str, str], bool] = {}
        self._in_parts = False
        if not self._prints_text():
            self._in_parts = True  # Those of vision models take content only as a list of parts.
            self._in_parts = self._prints_text()

    def render(self, messages: list[Message], tools: Any, **settings: Any) -> str:
        form = self._call_form if any(message.calls for message in messages) else None
        return self._render(messages, tools, form, settings)

    def probe(self, messages: list[Message], **settings: Any) -> str | None:
        """The rendering, or None if the template refuses these messages."""
        try:
            return self.render(messages, self._probe_tools, **settings)
        except ValueError:
            return None

    @property
    def knows_calls(self) -> bool:
        return self._call_form is not None

    @cached_property
    def knows_tools(self) -> bool:
        return "probe_tool" in (self.probe([QUESTION, ANSWER]) or "")

    def mentions(self, variable: str) -> bool:
        return variable in self.source

    def looks_up(self, field: str) -> bool:
        """Whether the template looks up a field of this name in anything."""
        return bool(re.search(rf"""[.'"]{re.escape(field)}\b""", self.source))

    def reads(self, role: str, name: str) -> bool:
        """Whether the field `name` of a message with this `role` changes what is printed."""
        if name not in self.source:
            return False
        if (role, name) not in self._read_fields:
            chat = [QUESTION, CALL, RESULT, ANSWER] if role == "tool" else [QUESTION, ANSWER]
            chat = [SYSTEM, *chat] if role == "system" else chat
            given = [replace(m, others={name: mark(8)}) if m.role == role else m for m in chat]
            self._read_fields[role, name] = self.probe(given) != self.probe(chat)
        return self._read_fields[role, name]

    def _prints_text(self) -> bool:
        text = self.probe([QUESTION, ANSWER]) or ""
        return QUESTION.content in text and ANSWER.content in text

    @cached_property
    def _call_form(self) -> _CallForm | None:
        (call,) = CALL.calls
        printed: dict[_CallForm, str] = {}
        for form in map(_CallForm._make, product((True, False), (False, True), (True, False))):
            with suppress(ValueError):
                text = self._render([QUESTION, CALL], self._probe_tools, form, {})
                if call.name in text:
                    printed[form] = text

        def faults(form: _CallForm) -> tuple[int, ...]:
            text = printed[form]
            lost = call.arguments["key"] not in text
            garbled = repr(call.arguments) in text or '\\"key\\"' in text
            # An empty content can add an empty block of text; a missing one can lose the stop.
            with_content = printed.get(form._replace(keeps_content=True), text)
            cut = MARK.split(text)[-1] != MARK.split(with_content)[-1]
            return lost, garbled, not form.nested, form.as_string, cut, len(text)

        return min(printed, key=faults, default=None)

    def _render(
        self, messages: list[Message], tools: Any, form: _CallForm | None, settings: dict[str, Any]
    ) -> str:
        form = form or _CallForm(nested=True, as_string=False, keeps_content=True)
        spelled = [self._spell(message, form) for message in messages]
        try:
            return self._tokenizer.apply_chat_template(
                spelled,
                tools=tools,
                chat_template=self.source,
                tokenize=False,
                **{**self._settings, **settings},
            )
        except RecursionError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the model's chat template refuses this chat: {error}") from error

    def _spell(self, message: Message, form: _CallForm) -> dict[str, Any]:
        spelled = {**message.others, "role": message.role}
        if message.content or not message.calls or form.keeps_content:
            text = message.content
            spelled["content"] = [{"type": "text", "text": text}] if self._in_parts else text
        if message.reasoning:
            spelled.update(dict.fromkeys(REASONING_FIELDS, message.reasoning))
        if message.calls:
            spelled["tool_calls"] = [_spell_call(call, form) for call in message.calls]
        return spelled


def _spell_call(call: Call, form: _CallForm) -> dict[str, Any]:
    arguments = call.arguments
    if form.as_string and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    function = {"name": call.name, "arguments": arguments}
    if form.nested:
        return {"type": "function", **call.others, "function": function}
    return {**call.others, **function}
