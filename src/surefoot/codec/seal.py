"""The two markers in a folder that another library saves under protection. See docs/format.md."""

from __future__ import annotations

from typing import Any, NamedTuple

from surefoot.codec import checked_json
from surefoot.codec.wire import MalformedError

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
    return checked_json.encode(VERSION, marker._asdict())


def decode_seal(data: bytes) -> Seal:
    body = checked_json.decode(data, (1, VERSION))
    try:
        files = {_name(name): _sealed_file(*file) for name, file in body["files"].items()}
        return Seal(str(body["save"]), files)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise MalformedError("it is not a seal") from None


def _sealed_file(size: int, checksum: int, blocks: Any = ()) -> SealedFile:
    return SealedFile(int(size), int(checksum), tuple(map(int, blocks)))


def decode_unsealed(data: bytes) -> Unsealed:
    body = checked_json.decode(data, (1, VERSION))
    try:
        if not body["save"].isalnum():  # It is part of a folder's name.
            raise ValueError
        patterns, before = (list(map(_name, body[key])) for key in ("patterns", "before"))
        needs = list(map(_name, body["needs"])) if body["version"] > 1 else None
        facts = bool(body["replaces"]), needs, str(body.get("made", ""))
        return Unsealed(body["save"], body["writer"], patterns, before, *facts)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise MalformedError("it is not the marker of a save") from None


def _name(name: str) -> str:
    """A marker may come with a download, and must not lead out of its folder."""
    parts = name.replace("\\", "/").split("/")
    if ".." in parts or not parts[0] or name[1:2] == ":" or "\0" in name:
        raise ValueError(name)
    return name
