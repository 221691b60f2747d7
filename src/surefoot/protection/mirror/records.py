"""What the mirror holds, and what the local folder last had in common with it. No I/O.

    .surefoot-mirror/NUMBER.json    in the mirror, a `Record`; the highest that is whole counts
    .surefoot-mirror/run-NUMBER-ID  empty; runs are ordered by these names
    .surefoot-mirrored              in the local folder, a `Base`

Each record is a JSON object of its class's fields, with a `version` and a `crc32c` as a seal has.
An `Entry` or a `Version` is a list of its fields. Without any record, the mirror's files are
`found`.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from surefoot.codec import checked_json
from surefoot.codec.crc import crc32c
from surefoot.codec.seal import SEAL
from surefoot.codec.wire import MalformedError
from surefoot.protection.disposal import ASIDE, SPARED
from surefoot.storage import private_names
from surefoot.storage.pinned_files import ChangedError, Stamp

RECORDS = ".surefoot-mirror"  # a folder in the mirror
BASE = ".surefoot-mirrored"  # a file in the local folder
INCOMING = ".surefoot-incoming"  # on either side, for copies that do not have their names yet
SPARED_SETS = f"{ASIDE}/{SPARED}"  # Of all that is aside, only these must outlive the machine.
LARGEST = 256 << 20
_FORMAT = 2
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)

# An entry's state. The first two make up the generation, and only the first is ever deleted.
OWN = "own"  # A run copied it there.
FOUND = "found"  # Somebody else put it there, or edited it.
LEFT = "left"  # The script has deleted it, and the mirror may not.
LOST = "lost"  # It is missing or damaged.


class Version(NamedTuple):
    size: int
    crc32c: int
    link: str = ""  # A link has only this: where it leads, from its own folder.


class Entry(NamedTuple):
    version: Version
    modified: float  # when the script wrote it
    mode: int | None = None
    state: str = OWN
    number: int = 0  # of the record that it came after, which the files of one save share
    earlier: Version | None = None  # what it replaced, which a mount that uploads late may show
    seen: float | None = None  # its time in the mirror when it was last known to be that version


class Record(NamedTuple):
    """Each is written once, under the next number. The fields from `writer` on are work begun."""

    mirror: str  # a random id
    owner: str  # the latest run that has saved
    files: dict[str, Entry]
    writer: str
    staged: dict[str, str]  # for some of `files`, the name in INCOMING that holds them
    outgoing: dict[str, Entry]  # what has yet to give up its name
    pending: dict[str, Entry]  # only in version 1: uploads that count if all have arrived

    @staticmethod
    def new() -> Record:
        return Record(os.urandom(8).hex(), "", {}, "", {}, {}, {})

    def generation(self) -> dict[str, Version]:
        return {n: e.version for n, e in self.files.items() if e.state in (OWN, FOUND)}


class Base(NamedTuple):
    """The mirror's versions that the local files descend from."""

    mirror: str
    number: int  # of the record
    files: dict[str, Version]
    stamps: dict[str, Stamp]  # of each local file when it was seen to be that version
    sent: dict[str, Version]  # Each was on its way, and counts as one of `files` if it has arrived.
    place: tuple[str, ...] = ()  # the mirror's path, and the mount point that it was under

    def against(self, record: Record, number: int) -> Base:
        """None of it holds for another mirror, or for one that has gone back."""
        if self.mirror != record.mirror or self.number > number:
            return Base(record.mirror, 0, {}, {}, {})
        there = record.generation()
        arrived = {name: sent for name, sent in self.sent.items() if there.get(name) == sent}
        stamps = {name: each for name, each in self.stamps.items() if name not in arrived}
        return self._replace(files=self.files | arrived, stamps=stamps, sent={})


class UnsafeError(Exception):
    """A record is intact, and yet no copier wrote it, so nothing falls back past it."""


def version_of(parts: Iterable[bytes | memoryview]) -> Version:
    size, crc = 0, 0
    for part in parts:
        size, crc = size + len(part), crc32c(part, crc)
    return Version(size, crc)


def checked(parts: Iterable[bytes | memoryview], version: Version) -> Iterator[bytes | memoryview]:
    """Passes `parts` on, and raises before they end unless they make up that version."""
    size, crc = 0, 0
    for part in parts:
        size, crc = size + len(part), crc32c(part, crc)
        if size > version.size:
            break
        yield part
    if Version(size, crc) != version:
        raise ChangedError


def is_safe(name: str) -> bool:
    """Whether the name stays inside its folder, and is the script's, a seal or a spared set's."""
    parts = name.split("/")
    own = f"/{name}".replace(f"/{SPARED_SETS}/", "/").removesuffix(f"/{SEAL}")
    is_private = private_names.is_private(own)
    return {"", ".", ".."}.isdisjoint(parts) and "\0" not in name and not is_private


def is_safe_link(name: str, link: str) -> bool:
    """A target in normal form goes up only at its start, so no chain of such links leads out."""
    target = posixpath.normpath(posixpath.join(posixpath.dirname(name), link))
    is_plain = link == posixpath.normpath(link) and "\\" not in link and link[1:2] != ":"
    return is_plain and (target == "." or is_safe(target))


def encode(value: Record | Base) -> bytes:
    return checked_json.encode(_FORMAT, value._asdict())


def decode_record(data: bytes) -> Record:
    body = checked_json.decode(data, (1, _FORMAT))
    try:
        body = _upgraded(body) if body["version"] == 1 else body
        files, outgoing, pending = (
            {name: _entry(*fields) for name, fields in body[key].items()}
            for key in ("files", "outgoing", "pending")
        )
        mirror, owner, writer = (str(body[key]) for key in ("mirror", "owner", "writer"))
        staged = dict(body["staged"])
        names = [*files, *outgoing, *pending, *staged.values()]
        links = [(n, e.version.link) for n, e in (files | pending).items() if e.version.link]
        is_sound = all(map(is_safe, names)) and all(is_safe_link(*each) for each in links)
    except _MALFORMED:
        raise MalformedError("it is not a mirror's record") from None
    if not (is_sound and staged.keys() <= files.keys()):
        raise UnsafeError("it names a file that is outside the folder")
    return Record(mirror, owner, files, writer, staged, outgoing, pending)


def _upgraded(body: dict[str, Any]) -> dict[str, Any]:
    """Version 1 does not say which of its files it found there, so none counts as our own."""
    lost = set(body["lost"])
    files, pending = (
        {n: [e[0], e[1], None, LOST if n in lost else FOUND, 0, e[3]] for n, e in body[k].items()}
        for k in ("files", "pending")
    )
    outgoing = {name: [[0, 0], 0, None, FOUND] for name in body["garbage"]}
    changes = {"files": files, "pending": pending, "outgoing": outgoing, "owner": "", "writer": ""}
    return body | changes


def decode_base(data: bytes) -> Base:
    body = checked_json.decode(data, (1, _FORMAT))
    try:
        files, sent = ({n: _version(*v) for n, v in body[k].items()} for k in ("files", "sent"))
        stamps = {name: Stamp(*fields) for name, fields in body.get("stamps", {}).items()}
        place = tuple(map(str, body.get("place", ())))
        return Base(str(body["mirror"]), int(body["number"]), files, stamps, sent, place)
    except _MALFORMED:
        raise MalformedError("it is not the record of a mirrored folder") from None


def _version(size: Any, crc: Any, link: Any = "") -> Version:
    return Version(int(size), int(crc), str(link))


def _entry(*fields: Any) -> Entry:
    raw: Any = Entry(*fields)
    version, earlier = _version(*raw.version), raw.earlier and _version(*raw.earlier)
    mode = raw.mode and int(raw.mode) & 0o777
    return Entry(version, float(raw.modified), mode, raw.state, int(raw.number), earlier, raw.seen)
