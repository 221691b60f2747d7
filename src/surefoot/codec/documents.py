"""The files that lie beside a model's weights, and how each shows that it was cut short."""

from __future__ import annotations

import json
import re
from typing import Any

from surefoot.codec import protos
from surefoot.codec.wire import MalformedError, RefusedError

_MOST_VALUES = 10_000_000
_SENTENCEPIECE = protos.define(Model="1 pieces bytes*; 2 trainer bytes; 3 normalizer bytes?")
_TAG_START = re.compile(r"\{[{%#]")
_IN_TAG = re.compile(r"""[%}]\}|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|["']""", re.S)
_BLOCK = re.compile(r"[-+]?\s*(end)?(if|for|macro|raw)\b")


def parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        reason = f"it is cut short, or is not JSON from line {error.lineno:,} on"
    except (ValueError, RecursionError):
        reason = "it is not JSON that can be read"
    raise MalformedError(reason)


def require_few_values(data: bytes, most: int) -> None:
    """Two bytes of JSON can take a hundred of memory, so its size in bytes is no limit."""
    if len(data) > most and sum(map(data.count, (b",", b"[", b"{"))) > most:
        raise RefusedError(f"its JSON has over {most:,} values, the most that is parsed")


def parse_object(data: bytes) -> dict[str, Any]:
    require_few_values(data, _MOST_VALUES)
    if not isinstance(value := parse_json(data), dict):
        raise MalformedError("it is not a JSON object")
    return value


def check_sentencepiece(data: bytes) -> None:
    """The normalizer comes after the pieces. Other tokenizers' files go by the same names."""
    is_sentencepiece = data.startswith(b"\n")
    if is_sentencepiece and not protos.parse(_SENTENCEPIECE.Model, data).HasField("normalizer"):
        raise MalformedError("it is cut short")


def check_template(data: bytes) -> None:
    """Finds a cut within a Jinja tag or block. One between two blocks leaves a valid template."""
    text, position, depth = data.decode(errors="replace"), 0, 0
    while start := _TAG_START.search(text, position):
        if start[0] == "{%" and (block := _BLOCK.match(text, start.end())):
            if block[2] == "raw":
                return  # What follows need not be balanced.
            depth += -1 if block[1] else 1
        if (position := _end_of_tag(text, start)) < 0:
            raise MalformedError("it is cut short within a tag")
    if depth > 0:
        raise MalformedError("it is cut short within a block")


def _end_of_tag(text: str, start: re.Match[str]) -> int:
    if start[0] == "{#":
        return text.find("#}", start.end())
    for token in _IN_TAG.finditer(text, start.end()):
        if len(token[0]) == 1:  # A string is never closed.
            break
        if token[0] == ("%}" if start[0] == "{%" else "}}"):
            return token.end()
    return -1


def check_lines(data: bytes, entries: list[Any] | None) -> None:
    """A vocabulary or a list of merges. `entries` are the same ones, from `tokenizer.json`.

    Only they can show a cut: a tokenizer may leave out the final newline, or add lines of its own.
    """
    if not entries:
        return
    lines = data.removesuffix(b"\n").split(b"\n")[b"#version" in data[:12] :]
    if len(lines) < len(entries):
        raise MalformedError(f"it is cut short, with {len(lines):,} of {len(entries):,} lines")
    if len(lines) == len(entries) and not data.endswith(b"\n"):
        parts = entries[-1] if isinstance(entries[-1], list) else entries[-1:]
        whole = " ".join(part for part in parts if isinstance(part, str)).encode(errors="replace")
        if whole != lines[-1] and whole.startswith(lines[-1]):
            raise MalformedError("it is cut short within a line")
