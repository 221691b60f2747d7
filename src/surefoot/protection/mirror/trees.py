"""Looks at a folder or a bucket: which files are published, and which belong together."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterable, Iterator

from surefoot.codec import documents
from surefoot.codec.crc import crc32c
from surefoot.codec.seal import SEAL, UNSEALED, Seal
from surefoot.errors import DamagedError, PathError, SurefootError
from surefoot.formats import FORMATS, foreign, seals
from surefoot.formats.base import Reference
from surefoot.formats.files import IMPOSTOR
from surefoot.protection.disposal import TOMBSTONE
from surefoot.protection.mirror import plans, records
from surefoot.protection.mirror.records import Version
from surefoot.storage import FileInfo, Store, files, find, patterns, read_bytes, staging

_CHUNK = 32 << 20  # A bucket fetches so much in several requests at once.
_LARGEST_JSON = 64 << 20


class Tree:
    """One look. Surefoot's private files are left out, except for seals."""

    def __init__(self, store: Store, earlier: Tree | None = None) -> None:
        self.files: dict[str, FileInfo] = {}
        self.units: dict[str, str] = {}
        self.seals: dict[str, Seal] = {}
        self.unsealed: dict[str, list[str]] = {}  # folders where a set is being saved or pruned
        self.staging: list[str] = []  # folders where a save waits for its name
        self.linked: list[str] = []  # links to folders, which are not followed
        self._store = store
        self._look("", earlier)
        for name, seal in sorted(self.seals.items(), key=lambda item: -item[0].count("/")):
            self.units |= dict.fromkeys([name, *self.members(name, seal)], name)

    def _look(self, folder: str, earlier: Tree | None) -> None:
        store, listing = self._store, self._store.list(folder)
        if UNSEALED in listing:
            marker = seals.read_unsealed(store.child(folder))
            self.unsealed[folder] = [*marker.patterns, SEAL] if marker else ["**"]
        if any(staging.NAME.fullmatch(n) or n.endswith(".surefoot-draft") for n in listing):
            self.staging.append(folder)
        for base, info in listing.items():
            name = posixpath.join(folder, base)
            if not records.is_safe(name) or f".{base}{TOMBSTONE}" in listing:
                continue
            if info.is_folder:
                with contextlib.suppress(FileNotFoundError):
                    self.linked.append(name) if store.is_link(name) else self._look(name, earlier)
            elif not self.is_unsealed(name) and (info.size or self._is_plain_file(name)):
                self.files[name], self.units[name] = info, plans.unsealed_unit(name)
                if base == SEAL:
                    known = earlier and earlier.files.get(name) == info and earlier.seals.get(name)
                    if seal := known or seals.read_seal(store.child(folder)):
                        self.seals[name] = seal

    def _is_plain_file(self, name: str) -> bool:
        """A pipe, a socket and a broken link are all listed as empty files."""
        store = self._store
        return store.is_remote or not (
            files.is_special(store.locate(name)) or not find(store, name)
        )

    def is_unsealed(self, name: str) -> bool:
        return any(
            name.startswith(start := posixpath.join(folder, ""))
            and patterns.matches(written, name[len(start) :])
            for folder, written in self.unsealed.items()
        )

    @staticmethod
    def members(name: str, seal: Seal) -> dict[str, Version]:
        return {posixpath.join(posixpath.dirname(name), n): v for n, v in seal.files.items()}

    def is_complete(self, unit: str) -> bool:
        seal = self.seals.get(unit)
        return not seal or self.members(unit, seal).keys() <= self.files.keys()


def chunks(store: Store, name: str) -> Iterator[memoryview]:
    """Each is valid until the next is taken."""
    buffer, offset = memoryview(bytearray(min(store.stat(name).size + 1, _CHUNK))), 0
    while count := store.read_into(name, offset, buffer):
        yield buffer[:count]
        if count < len(buffer):
            return
        offset += count


def version_of(parts: Iterable[bytes | memoryview]) -> Version:
    size, crc = 0, 0
    for part in parts:
        size, crc = size + len(part), crc32c(part, crc)
    return Version(size, crc)


class MismatchedError(Exception):
    """What was read is not the version that was wanted."""


def checked(parts: Iterable[bytes | memoryview], version: Version) -> Iterator[bytes | memoryview]:
    """Passes `parts` on, and raises before they end unless they make up that version."""
    size, crc = 0, 0
    for part in parts:
        size, crc = size + len(part), crc32c(part, crc)
        if size > version.size:
            break
        yield part
    if (size, crc) != version:
        raise MismatchedError


def is_complete(store: Store, name: str) -> bool | None:
    """By the file's format. None if it has none that Surefoot knows."""
    size = store.stat(name).size
    try:
        if name.endswith(".json") and size <= _LARGEST_JSON:
            documents.parse_json(read_bytes(store, name, 0, size))
            return True
        sample = foreign.sample_of(store, name, size)
        for each in FORMATS.values():
            if (
                isinstance(each, foreign.FileFormat)
                and each is not IMPOSTOR
                and each.claims(sample)
            ):
                each.open(Reference(each, store, name, (name,)))
                return True
    except DamagedError:
        return False
    except PathError:
        raise
    except SurefootError:
        pass  # What Surefoot declines to read may well be whole.
    return None


def would_spoil(local: Store, remote: Store, name: str) -> bool:
    """Whether the local file is cut short, as by a kill, and the mirror's is not."""
    if not (there := find(remote, name)) or not there.size:
        return False
    return (not local.stat(name).size and plans.kind(name, name) == plans.Kind.CHECKPOINT) or (
        not is_complete(local, name) and is_complete(remote, name) is True
    )
