"""The two markers in a folder that another library saves under protection. See docs/format.md."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from surefoot.codec.crc import crc32c
from surefoot.codec.wire import MalformedError, NewerFormatError

SEAL, UNSEALED, PREVIOUS = ".surefoot-seal", ".surefoot-unsealed", ".surefoot-previous"
VERSION = 1
LARGEST = 64 << 20


class SealedFile(NamedTuple):
    size: int
    crc32c: int


class Seal(NamedTuple):
    """Says that one save is whole and flushed."""

    save: str  # a random id
    modified: float  # when its last file was written, by the storage's clock
    files: dict[str, SealedFile]


class Unsealed(NamedTuple):
    """Says that a save, or a deletion, has begun."""

    save: str
    writer: Any  # a process's identity, or None for a deletion
    patterns: list[str]  # of the names that the save may write
    before: dict[str, tuple[int, float]]  # the size and time of each such file that was there
    replaces: bool  # whether there is an earlier set to go back to


def encode(marker: Seal | Unsealed) -> bytes:
    body = {"version": VERSION, **marker._asdict()}
    return json.dumps({**body, "crc32c": _checksum(body)}).encode() + b"\n"


def decode_seal(data: bytes) -> Seal:
    body = _body(data)
    try:
        files = {_name(n): SealedFile(*map(int, file)) for n, file in body["files"].items()}
        return Seal(str(body["save"]), float(body["modified"]), files)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise MalformedError("it is not a seal") from None


def decode_unsealed(data: bytes) -> Unsealed:
    body = _body(data)
    try:
        before = {_name(n): (int(size), float(time)) for n, (size, time) in body["before"].items()}
        patterns = list(map(_name, body["patterns"]))
        return Unsealed(str(body["save"]), body["writer"], patterns, before, bool(body["replaces"]))
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise MalformedError("it is not the marker of a save") from None


def _body(data: bytes) -> dict[str, Any]:
    try:
        body = json.loads(data)
        is_intact = body.pop("crc32c") == _checksum(body)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        is_intact = False
    if not is_intact:
        raise MalformedError("it is cut short, or fails its checksum")
    if body.get("version") != VERSION:
        raise NewerFormatError("it has a later version of the format")
    return dict(body)


def _checksum(body: dict[str, Any]) -> int:
    """Of the values, so that a change of line ends or indentation is no damage."""
    return crc32c(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def _name(name: str) -> str:
    """A marker may come with a download, and must not lead out of its folder."""
    parts = name.replace("\\", "/").split("/")
    if ".." in parts or not parts[0] or name[1:2] == ":" or "\0" in name:
        raise ValueError(name)
    return name
