"""The two markers in a folder that another library saves under protection. See docs/format.md."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from surefoot.codec.crc import crc32c
from surefoot.codec.wire import MalformedError, NewerFormatError

SEAL, UNSEALED, PREVIOUS = ".surefoot-seal", ".surefoot-unsealed", ".surefoot-previous"
VERSION = 2
LARGEST = 64 << 20
BLOCKS = 8


class SealedFile(NamedTuple):
    size: int
    crc32c: int
    blocks: tuple[int, ...] = ()  # the checksum of each eighth of the file; version 1 has none


class Seal(NamedTuple):
    """Says that one save is whole and flushed."""

    save: str  # a random id
    files: dict[str, SealedFile]


class Unsealed(NamedTuple):
    """Says that a save, or a deletion, has begun."""

    save: str
    writer: Any  # a process's identity, or None for a deletion
    patterns: list[str]  # of the names that the save may write
    before: list[str]  # the files that were in its way
    replaces: bool  # whether those are an earlier set, to go back to
    needs: list[str] | None  # the files that are written last; version 1 does not say
    made: str  # the folder's name, if the folder was made for this save

    @property
    def previous(self) -> str:
        """The folder that the files in `before` are moved to."""
        return PREVIOUS if self.needs is None else f"{PREVIOUS}-{self.save}"


def encode(marker: Seal | Unsealed) -> bytes:
    body = {"version": VERSION, **marker._asdict()}
    return json.dumps({**body, "crc32c": _checksum(body)}).encode() + b"\n"


def decode_seal(data: bytes) -> Seal:
    body = _body(data)
    try:
        files = {_name(name): _sealed_file(*file) for name, file in body["files"].items()}
        return Seal(str(body["save"]), files)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise MalformedError("it is not a seal") from None


def _sealed_file(size: int, checksum: int, blocks: Any = ()) -> SealedFile:
    return SealedFile(int(size), int(checksum), tuple(map(int, blocks)))


def decode_unsealed(data: bytes) -> Unsealed:
    body = _body(data)
    try:
        if not body["save"].isalnum():  # It is part of a folder's name.
            raise ValueError
        patterns, before = (list(map(_name, body[key])) for key in ("patterns", "before"))
        needs = list(map(_name, body["needs"])) if body["version"] > 1 else None
        facts = bool(body["replaces"]), needs, str(body.get("made", ""))
        return Unsealed(body["save"], body["writer"], patterns, before, *facts)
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
    if body.get("version") not in (1, VERSION):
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
