"""What the mirror holds, and what the local folder last had in common with it. No I/O."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from surefoot.codec.crc import crc32c
from surefoot.codec.seal import SEAL, SealedFile
from surefoot.codec.wire import MalformedError, NewerFormatError
from surefoot.storage import staging

RECORDS = ".surefoot-mirror"  # a folder in the mirror
BASE = ".surefoot-mirrored"  # a file in the local folder
INCOMING = ".surefoot-incoming"  # on either side, for copies that do not have their names yet
ASIDE = ".surefoot-aside"  # on either side, for files that were in the way
LARGEST = 256 << 20
_FORMAT = 1
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)

Version = SealedFile  # a file's size and checksum


class Entry(NamedTuple):
    version: Version
    modified: float  # when the script wrote it
    unit: str  # is shared by the files that are of use only together
    earlier: Version | None = None  # what it replaced, which a mount that uploads late may show


class Record(NamedTuple):
    """Each is written once, under the next number. The last three fields are work under way."""

    mirror: str  # a random id
    files: dict[str, Entry]
    lost: list[str]  # those of `files` that the mirror does not hold as recorded
    pending: dict[str, Entry]  # uploads to their own names, which count only if all have arrived
    staged: dict[str, str]  # for some of `files`, the name in INCOMING that holds them
    garbage: list[str]

    @staticmethod
    def new() -> Record:
        return Record(os.urandom(8).hex(), {}, [], {}, {}, [])

    def versions(self) -> dict[str, Version]:
        return {name: entry.version for name, entry in self.files.items()}


class Base(NamedTuple):
    """The mirror's versions that the local files descend from."""

    mirror: str
    number: int  # of the record
    files: dict[str, Version]
    modified: dict[str, float]  # the time of each local file that was seen to be that version
    # Versions that were on their way. Each counts as one of `files` if it has arrived.
    sent: dict[str, Version]
    fetched: dict[str, Version]
    place: tuple[str, ...] = ()  # the mirror's path, and the mount point that it was under

    @staticmethod
    def new(mirror: str = "") -> Base:
        return Base(mirror, 0, {}, {}, {}, {})


def is_safe(name: str) -> bool:
    """Whether the name stays inside its folder, and is none of Surefoot's own but a seal."""
    *folders, last = parts = name.split("/")
    is_private = staging.is_private("/".join(folders) if last == SEAL else name)
    return {"", ".", ".."}.isdisjoint(parts) and "\0" not in name and not is_private


def encode(value: Record | Base) -> bytes:
    body = {"version": _FORMAT, **value._asdict()}
    return json.dumps({**body, "crc32c": _checksum(body)}).encode() + b"\n"


def decode_record(data: bytes) -> Record:
    body = _body(data)
    try:
        files, pending = ({n: _entry(*e) for n, e in body[k].items()} for k in ("files", "pending"))
        staged, lost, garbage = dict(body["staged"]), [*body["lost"]], [*body["garbage"]]
        names = [*files, *pending, *staged.values(), *garbage]
        is_sound = all(map(is_safe, names)) and {*staged, *lost} <= files.keys()
        record = Record(str(body["mirror"]), files, lost, pending, staged, garbage)
    except _MALFORMED:
        raise MalformedError("it is not a mirror's record") from None
    if not is_sound:
        raise UnsafeError("it names a file that is outside the folder")
    return record


class UnsafeError(Exception):
    """A record is intact, and yet no copier wrote it, so nothing falls back past it."""


def decode_base(data: bytes) -> Base:
    body = _body(data)
    try:
        files, sent, fetched = (
            {name: _version(each) for name, each in body[key].items()}
            for key in ("files", "sent", "fetched")
        )
        modified = {name: float(moment) for name, moment in body["modified"].items()}
        place = tuple(map(str, body.get("place", ())))
        return Base(str(body["mirror"]), int(body["number"]), files, modified, sent, fetched, place)
    except _MALFORMED:
        raise MalformedError("it is not the record of a mirrored folder") from None


def _version(value: Any) -> Version:
    return Version(*map(int, value))


def _entry(version: Any, modified: Any, unit: Any, earlier: Any) -> Entry:
    return Entry(_version(version), float(modified), str(unit), earlier and _version(earlier))


def _body(data: bytes) -> dict[str, Any]:
    try:
        body = json.loads(data)
        is_intact = body.pop("crc32c") == _checksum(body)
    except _MALFORMED:
        is_intact = False
    if not is_intact:
        raise MalformedError("it is cut short, or fails its checksum")
    if body.get("version") != _FORMAT:
        raise NewerFormatError("it has a later version of the format")
    return dict(body)


def _checksum(body: dict[str, Any]) -> int:
    return crc32c(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
