"""Judges a folder by the markers that `surefoot run` left in it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.codec import documents
from surefoot.codec import seal as codec
from surefoot.codec.crc import crc32c
from surefoot.codec.dtypes import Array
from surefoot.codec.seal import PREVIOUS, SEAL, UNSEALED, Seal, SealedFile, Unsealed
from surefoot.codec.wire import MalformedError
from surefoot.errors import DamagedError
from surefoot.formats import reading
from surefoot.formats.foreign import ForeignReader
from surefoot.storage import FileInfo, Store, find, patterns, read_bytes

T = TypeVar("T")

_SEGMENT = 1 << 19  # One read is checksummed while it is still in the processor's cache.
_TEXT = (".json", ".txt", ".md", ".jinja", ".py", ".yaml", ".yml")
_COPYING_SECONDS = 60.0  # A copy gives the files new times, some later than the seal's.
_LAST_WRITE_SECONDS = 1.5  # A writer may die so long after it last touched its marker.


def checksum(folder: Store, name: str) -> SealedFile:
    buffer, size, crc = memoryview(bytearray(_SEGMENT)), 0, 0
    while count := folder.read_into(name, size, buffer):
        size, crc = size + count, crc32c(buffer[:count], crc)
    return SealedFile(size, crc)


def read_seal(folder: Store) -> Seal | None:
    """None also if it is damaged, which says nothing of the files that it listed."""
    try:
        return _read(folder, SEAL, codec.decode_seal)
    except DamagedError as error:
        log.warning("%s Its folder is judged without it.", error.reason)
        return None


def read_unsealed(folder: Store) -> Unsealed | None:
    """None also if it is torn: nothing else is changed until the marker is whole."""
    try:
        return _read(folder, UNSEALED, codec.decode_unsealed)
    except DamagedError:
        return None


def _read(folder: Store, name: str, decode: Callable[[bytes], T]) -> T | None:
    def attempt() -> T | None:
        with reading.explained(folder, name):
            try:
                size = min(folder.stat(name).size, codec.LARGEST)
                return decode(read_bytes(folder, name, 0, size))
            except FileNotFoundError:
                return None

    return reading.twice(attempt)


def changed_since(folder: Store, marker: Unsealed) -> dict[str, FileInfo]:
    found = patterns.matching(folder, marker.patterns)
    return {name: info for name, info in found.items() if marker.before.get(name) != info[:2]}


def is_outlived(folder: Store, marker: Unsealed, last: str) -> bool:
    """Whether an unprotected run has saved here, up to its `last` file, since the writer died."""
    with reading.explained(folder, ""):
        touched, changed = find(folder, UNSEALED), changed_since(folder, marker)
    times = [info.modified for name, info in changed.items() if not name.startswith(".tmp")]
    return bool(touched and last in changed and min(times) > touched.modified + _LAST_WRITE_SECONDS)


def unfinished(folder: Store, marker: Unsealed) -> DamagedError:
    path = folder.locate()
    what = "its save has not finished" if marker.writer else "it is partly deleted"
    remedy = f"To accept it as it is, delete {quoted(folder.locate(UNSEALED))}."
    if marker.replaces:
        remedy = (
            f"The save before it is kept in {quoted(folder.locate(PREVIOUS))}, and is put back "
            f"when a script under `surefoot run` loads the folder. {remedy}"
        )
    return DamagedError(f"{quoted(path)} is incomplete: {what}.", path=path, remedy=remedy)


def in_force(folder: Store, last: str = "") -> Seal | None:
    """The folder's seal, unless it has been saved over since. Compares sizes, and reads no tensor.

    `last` is the file that the folder's library writes last.
    """
    seal, marker = read_seal(folder), read_unsealed(folder)
    if marker and not (seal and seal.save == marker.save):
        if is_outlived(folder, marker, last):
            return None
        raise unfinished(folder, marker)
    if not seal:
        return None
    with reading.explained(folder, ""):
        found = {name: info for name in seal.files if (info := find(folder, name))}
        if _is_saved_over(seal, folder.stat(SEAL), found):
            return None
    for name, sealed in seal.files.items():
        if name not in found:
            raise _damage(folder, name, "it is missing")
        if (size := found[name].size) != sealed.size and not name.endswith(_TEXT):
            raise _damage(folder, name, f"it has {size:,} bytes, and had {sealed.size:,}")
    return seal


def _is_saved_over(seal: Seal, own: FileInfo, found: dict[str, FileInfo]) -> bool:
    """A save writes every file again, but for an index that it no longer needs. Damage does not."""
    is_copy = abs(own.modified - seal.modified) > 0.001
    since = own.modified + (_COPYING_SECONDS if is_copy else 0.001)
    times = [info.modified for name, info in found.items() if not name.endswith(".index.json")]
    return len(seal.files) > 1 and min(times, default=since) > since


def verify(folder: Store, seal: Seal, names: Iterable[str] | None = None) -> None:
    for name in seal.files if names is None else names:
        reading.twice(functools.partial(_verify_file, folder, name, seal.files[name]))


def _verify_file(folder: Store, name: str, sealed: SealedFile) -> None:
    with reading.explained(folder, name):
        found = checksum(folder, name)
        if found == sealed:
            return
        is_text = name.endswith(_TEXT) and 0 < found.size <= codec.LARGEST
        is_edited = is_text and _parses(name, read_bytes(folder, name, 0, found.size))
    if not is_edited:
        raise _damage(folder, name, "it fails its checksum")
    path = quoted(folder.locate(name))
    log.warning("%s has been edited since it was saved, and is taken as it is.", path)


def _parses(name: str, data: bytes) -> bool:
    try:
        data.decode()
        if name.endswith(".json"):
            documents.parse_json(data)
        elif name.endswith(".jinja"):
            documents.check_template(data)
    except (MalformedError, UnicodeDecodeError):
        return False
    return b"\0" not in data


def _damage(folder: Store, name: str, reason: str) -> DamagedError:
    damage = reading.damage(folder, name, reason)
    remedy = f"{damage.remedy} To accept it as it is, delete {quoted(folder.locate(SEAL))}."
    return DamagedError(damage.reason, path=damage.path, remedy=remedy)


class SealedReader(ForeignReader):
    """Adds a seal's checksums to a reader whose files may have none of their own."""

    def __init__(self, reader: ForeignReader, seal: Seal, names: Sequence[str]) -> None:
        """`names` are the files that `reader` takes for the checkpoint's."""
        super().__init__(reader.reference)
        self._reader, self._seal = reader, seal
        self._folder = self.reference.store.child(self.reference.prefix)
        self._unsealed = [name for name in names if name not in seal.files]
        self._unchecked = [] if reader.summary.checksummed else [*seal.files]
        covers = not any(name.endswith(".safetensors") for name in self._unsealed)
        self.summary = reader.summary._replace(checksummed=covers or reader.summary.checksummed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def _checked(self) -> ForeignReader:
        """A checksum covers a whole file, so the files are read before any tensor is returned."""
        verify(self._folder, self._seal, self._unchecked)
        self._unchecked = []
        return self._reader

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        return self._checked().read(names)

    def blocks(self, name: str) -> Iterator[Array]:
        return self._checked().blocks(name)

    def stored_size(self, name: str) -> int:
        return self._reader.stored_size(name)

    def verify(self, copy: Store | None = None) -> None:
        verify(self._folder, self._seal)
        self._unchecked = []
        if self._unsealed:
            self._reader.verify(copy)
