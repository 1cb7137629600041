"""A file of prompts to generate from, tokenized as the training data is."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from shardq.data.read import readers, sources
from shardq.data.records import shapes
from shardq.data.records.messages import Message, parse_messages, refuse_media
from shardq.data.records.shapes import Columns
from shardq.data.records.values import as_text
from shardq.data.remarks import Notes, Remarks, blame
from shardq.data.tokenize.tokens import Encoder

_CHATS = ("messages", "conversations")
_QUESTIONS = ("prompt", "instruction", "question", "text")


def read(
    name: str, encoder: Encoder, columns: Columns, as_chats: bool
) -> list[tuple[str, list[int]]]:
    """Each prompt's place and tokens. With `as_chats`, plain text is a user's question."""
    remarks, prompts = Remarks(), []
    header = {"text": columns.get("prompt", "prompt")}  # Lets a table have this column alone.
    for place, record, _ in readers.read(sources.resolve(name, remarks), header, remarks):
        with blame(place):
            prompts.append((place, _encode(record, encoder, columns, as_chats)))
    if not prompts:
        raise ValueError(f"{name} holds no prompts; write one on each line")
    return prompts


def _encode(record: Any, encoder: Encoder, columns: Columns, as_chats: bool) -> list[int]:
    names, filled = shapes.read_fields(record)
    notes: Notes = {}
    fields = shapes.rename_fields(filled, names, columns, notes)
    name = next((name for name in (*_CHATS, *_QUESTIONS) if name in fields), None)
    if name is None:
        found = ", ".join(names)[:200] or "no fields"
        raise ValueError(f"expected a prompt, question, text or messages; found {found}")
    refuse_media(fields, "the record")
    if name in _CHATS:
        asked = parse_messages(fields[name], name, notes)
    elif as_chats or shapes.holds_messages(fields[name]):
        asked = shapes.with_history(shapes.question(fields, name, notes), fields, notes)
    else:
        return encoder.opening(as_text(fields[name], name))
    while asked and asked[-1].role == "assistant":
        asked.pop()
    if not asked:
        raise ValueError("the chat holds no question; add a user's message")
    # The prompt is whatever would come before the loss on an answer.
    messages = [replace(message, learned=False) for message in asked]
    chat = shapes.frame([*messages, Message("assistant", "Yes", True)], fields)
    ids, targets = encoder.chat(encoder.render(chat, notes), sys.maxsize)
    return ids[: targets.argmax()].tolist()
