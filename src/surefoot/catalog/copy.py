"""Copies checkpoints and files between any two stores, checked, and in bounded memory.

A copy never replaces different data, and one that was cut off goes on from where it was.
"""

import contextlib
import errno
from collections.abc import Collection, Iterator

from surefoot.catalog import collect, commit, names, sidecars
from surefoot.catalog.entries import Entry
from surefoot.codec.crc import crc32c
from surefoot.errors import DamagedError, NotFoundError, PathError
from surefoot.formats import read_errors
from surefoot.formats.base import Listing
from surefoot.formats.bundle import PENDING
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, find, privacy

_CHUNK = 32 << 20  # A bucket fetches a read this large over several connections.


class Copier:
    """Copies from one folder to another. It raises `OSError` where the target cannot be written."""

    def __init__(self, source: Store, target: Listing) -> None:
        self._source = source
        self._target = target.store
        self._there = target
        self.bytes = 0

    def has(self, file: str, size: int) -> bool:
        """Whether the target has the file already, byte for byte."""
        require_nameable(self._target, file)
        old = self._there.find(file)
        return bool(old and old.size == size and self._begins_alike(file))

    def conflict(self, file: str) -> PathError:
        path = self._target.locate(file)
        reason = f"{quoted(path)} exists with other contents, and is left alone."
        return PathError(reason, path=path, remedy="Move it away, or copy to another folder.")

    def file(self, file: str, size: int, *, may_have_grown: bool = False) -> bool:
        """Copies a file that has no checksum of its own. False if it was there already."""
        if self.has(file, size):
            return False
        # A log that has grown since the last copy loses nothing by being replaced.
        old = self._there.find(file)
        if not (may_have_grown and old and old.size < size and self._begins_alike(file)):
            self._require_free(file)
        copy_checked(self._source, file, size, self._target, file)
        self.bytes += size
        return True

    def checkpoint(self, entry: Entry) -> bool:
        """Copies a checkpoint and its reported metrics. False if it was there already."""
        if entry.error:
            raise entry.error
        copy = entry.reference._replace(store=self._target)
        is_new = not all(map(self._there.find, entry.sizes))
        if is_new:
            index = copy.index_file, entry.sizes[copy.index_file]
            commit.commit(copy, lambda: self._data(entry), lambda: self._index(*index))
            copy.open()
        else:
            try:
                copy.open().verify()
            except DamagedError as error:
                advice = "It is left alone; move that file away, and copy again."
                raise DamagedError(error.reason, path=error.path, remedy=advice) from None
            self._reports(entry)
        if entry.name:
            self._remove(entry.prefix + PENDING)
        return is_new

    def _data(self, entry: Entry) -> dict[str, int]:
        """The index's own checksums vouch for the source and for the copy at once."""
        reader = entry.reference._replace(store=self._source).open()
        sizes = {
            file: size for file, size in entry.sizes.items() if file != entry.reference.index_file
        }
        wanted = [f for f in reader.data_files if f in sizes and not self.has(f, sizes[f])]
        mark = [entry.prefix + PENDING] * bool(entry.name)
        # What stands under an earlier mark is a half-made copy of this very checkpoint.
        was_marked = any(map(self._there.lists_file, mark))
        try:
            for file in wanted if not was_marked else ():
                self._require_free(file)
        except PathError:
            self._remove(*mark)
            raise
        for file in wanted:
            _copy(self._source, file, sizes[file], self._target, file)
        try:
            reader.verify(self._target)
        except (DamagedError, NotFoundError):
            self._remove(*wanted, *mark)
            reader.verify()
            raise OSError(errno.EIO, "The copy reads back differently") from None
        self.bytes += sum(sizes[file] for file in wanted)
        self._reports(entry)
        for file in sizes.keys() - set(reader.data_files):
            self.file(file, sizes[file])
        return sizes

    def _index(self, file: str, size: int) -> int:
        self.file(file, size)
        return size

    def _reports(self, entry: Entry) -> None:
        if entry.reports:
            copy_reports(entry, self._target, sidecars.list_all(self._target))

    def _remove(self, *files: str) -> None:
        for error in collect.apply(self._target, map(collect.leftover, files)).errors:
            raise error

    def _begins_alike(self, file: str) -> bool:
        """Whether the source's file starts with all of the target's."""
        if (old := self._there.entries[file]).is_folder:
            return False
        both = (_chunks(store, file, old.size) for store in (self._source, self._target))
        return all(_equal(a, b) for a, b in zip_exactly(*both))

    def _require_free(self, file: str) -> None:
        if self._there.find(file):
            raise self.conflict(file)


def copy_reports(entry: Entry, target: Store, present: Collection[str]) -> bool:
    """Copies those of a checkpoint's reports that are not `present`. False if there were none."""
    source, copied = entry.reference.store, False
    for file in (names.private(each) for each in entry.reports if each not in present):
        with contextlib.suppress(NotFoundError):  # It has been pruned, with its checkpoint.
            with read_errors.explained(source, file):
                size = source.stat(file).size
            # One that does not verify may still be being written, and is copied the next time.
            if sidecars.read(source, file.removeprefix(names.private("")), size) is not None:
                copy_checked(source, file, size, target, file)
                copied = True
    return copied


def require_absent(store: Store, name: str, remedy: str) -> None:
    """It asks by name, since a listing may lag and a disk may take `W.npz` for `w.npz`."""
    with read_errors.explained(store, name):
        if not name or find(store, name):
            path = store.locate(name)
            raise PathError(f"{quoted(path)} exists, and is left alone.", path=path, remedy=remedy)


def require_nameable(target: Store, name: str) -> None:
    if not target.allows(name):
        reason = f"{quoted(name)} was not copied, as Windows cannot have that name."
        raise PathError(reason, path=name, remedy="Rename it.")


def _chunks(store: Store, name: str, size: int) -> Iterator[memoryview]:
    """The first `size` bytes. Each chunk is good until the next is asked for."""
    buffer = memoryview(bytearray(min(size, _CHUNK)))
    for offset in range(0, size, _CHUNK):
        chunk = buffer[: size - offset]
        with read_errors.explained(store, name):
            if store.read_into(name, offset, chunk) < len(chunk):
                raise OSError(errno.EIO, "It shrank while it was being read")
        yield chunk


def _equal(a: memoryview, b: memoryview) -> bool:
    step = 1 << 20  # Views compare item by item, and bytes at the speed of memory.
    return all(bytes(a[n : n + step]) == bytes(b[n : n + step]) for n in range(0, len(a), step))


def _copy(source: Store, name: str, size: int, target: Store, new_name: str) -> int:
    """Returns the checksum of what was read. The copy shows only once it is whole."""
    crc = 0
    with privacy.no_more_open_than(source, [name]), target.replace(new_name, size) as sink:
        for chunk in _chunks(source, name, size):
            crc = crc32c(chunk, crc)
            sink.write(chunk)
    return crc


def copy_checked(source: Store, name: str, size: int, target: Store, new_name: str) -> None:
    """Reads the copy back, and takes it away again unless it is right."""
    crc, found = _copy(source, name, size, target, new_name), 0
    for chunk in _chunks(target, new_name, target.stat(new_name).size):
        found = crc32c(chunk, found)
    if found != crc:
        collect.apply(target, [collect.leftover(new_name)])
        raise OSError(errno.EIO, "The copy reads back differently")
