"""A folder on a disk or a mount."""

import contextlib
import errno
import ntpath
import os
import posixpath
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from surefoot._text import cause, quoted
from surefoot.storage import paths, retry
from surefoot.storage.mounts import MountGuard
from surefoot.storage.protocol import Buffer, Entry, Sink
from surefoot.storage.system import NewFile, System

if sys.platform == "win32":
    from surefoot.storage.windows import WindowsSystem

    SYSTEM: System = WindowsSystem()
else:
    SYSTEM = System()

T = TypeVar("T")

_IMPATIENT_SECONDS = 60.0
_LARGEST_CALL = 8 << 20  # Network shares on Windows refuse very large reads and writes.
_GATHER = 256 << 10
_NAME_KEPT = 50  # characters of a name that go into its staged file's
_CANNOT_RENAME = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV)
_LEFTOVER = re.compile(r"\.(?:(?P<target>.+)\.[0-9a-f]{8}\.surefoot-new|[0-9a-f]{8}\.surefoot-old)")


def is_leftover(name: str, *, of: str) -> bool:
    """Whether an interrupted `delete`, or an interrupted `replace` of `of`, left this name."""
    match = _LEFTOVER.fullmatch(name)
    return match is not None and match["target"] in (None, _shortened(of))


def _shortened(name: str) -> str:
    """Short enough to be added to, and still its own: the names of shards differ at their ends."""
    digest = zlib.crc32(name.encode("utf-8", "replace"))
    return name if len(name) <= _NAME_KEPT else f"{name[: _NAME_KEPT - 8]}{digest:08x}"


class _FileSink:
    def __init__(self, file: NewFile) -> None:
        self._file = file
        self._gathered = bytearray()

    def write(self, data: Buffer) -> None:
        view = memoryview(data)  # type: ignore[arg-type]
        if len(view) < _GATHER:
            self._gathered += view
            if len(self._gathered) >= _GATHER:
                self.drain()
        else:
            self.drain()
            self._write_all(view)

    def drain(self) -> None:
        gathered, self._gathered = self._gathered, bytearray()
        self._write_all(memoryview(gathered))

    def _write_all(self, view: memoryview) -> None:
        while view:
            count = self._file.write(view[:_LARGEST_CALL])
            if not count:
                raise OSError(errno.EIO, "The file system accepted no bytes")
            view = view[count:]


class LocalStore:
    """See `Store` for what each call guarantees."""

    def __init__(self, root: str, system: System, guard: MountGuard | None = None) -> None:
        self._root = root
        self._system = system
        self._guard = guard or MountGuard(system, root)
        self._flavour = ntpath if system.windows else posixpath
        self._impatient_until = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        return LocalStore, (self._root, self._system)  # Another host has other mounts.

    def locate(self, name: str = "") -> str:
        return str(self._flavour.join(self._root, *name.split("/"))) if name else self._root

    def _native(self, name: str) -> str:
        return paths.extended(self.locate(name)) if self._system.windows else self.locate(name)

    def parent(self) -> "tuple[LocalStore, str]":
        folder, name = self._flavour.split(self._root)
        return LocalStore(folder, self._system, self._guard), name

    def child(self, name: str) -> "LocalStore":
        return LocalStore(self.locate(name), self._system, self._guard)

    def _once(self, call: Callable[[], T]) -> T:
        """Calls the system, and lets `FileNotFoundError` through only where it is the truth."""
        try:
            return call()
        except OSError as error:
            if retry.is_absent(error):
                self._guard.require()
            elif isinstance(error, FileNotFoundError):
                raise OSError(errno.ENOTCONN, error.strerror, error.filename) from error
            raise

    def _look(self, call: Callable[[], T]) -> T:
        try:
            return retry.briefly(lambda: self._once(call))
        except OSError as error:
            if retry.is_absent(error):
                raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None
            raise

    def _change(self, call: Callable[[], None]) -> None:
        """A holder or a fault that stays, stays on many files, so it is waited for only once."""

        def guarded() -> None:
            self._guard.require()
            self._once(call)

        patient = time.monotonic() >= self._impatient_until
        try:
            retry.briefly(guarded, None if patient else 0)
        except OSError as error:
            if patient and (retry.may_be_held(error) or retry.is_passing(error)):
                self._impatient_until = time.monotonic() + _IMPATIENT_SECONDS
            raise

    def list(self, folder: str = "") -> dict[str, Entry]:
        def scan() -> dict[str, Entry]:
            entries = self._system.scan(self._native(folder))
            self._guard.require()  # A bare mount point lists without an error.
            return entries

        try:
            return self._look(scan)
        except FileNotFoundError:
            return {}

    def stat(self, name: str) -> Entry:
        return self._look(lambda: self._system.stat(self._native(name)))

    def read_into(self, name: str, offset: int, buffer: bytearray | memoryview) -> int:
        return self._look(lambda: self._read(self._native(name), offset, memoryview(buffer)))

    def _read(self, path: str, offset: int, view: memoryview) -> int:
        with self._system.open_existing(path) as file:
            filled = self._system.read_uncached(file, offset, view)
            file.seek(offset + filled)
            while filled < len(view):
                count = file.readinto(view[filled : filled + _LARGEST_CALL])
                if not count:
                    break
                filled += count
        return filled

    @contextlib.contextmanager
    def create(self, name: str, size: int | None = None, *, flush: bool = True) -> Iterator[Sink]:
        path = self._native(name)
        folder, pid = self._flavour.dirname(path), os.getpid()
        self._guard.require()
        try:
            # A new name has no holder to wait for, and a failed try may have used the name up.
            file = self._once(lambda: self._system.open_new(path, size))
        except FileNotFoundError:
            self._once(lambda: self._make_folders(folder))
            file = self._once(lambda: self._system.open_new(path, size))
        try:
            with contextlib.closing(file):
                sink = _FileSink(file)
                yield sink
                sink.drain()
                file.finish(flush)
            if flush:
                self._once(lambda: self._system.flush_folder(folder))
            self._guard.require()  # The mount may have dropped just before the file was opened.
        except BaseException:
            if os.getpid() == pid:  # A forked child unwinds this too, as it ends.
                with contextlib.suppress(OSError):
                    self.delete(name)
            raise

    def _make_folders(self, folder: str) -> None:
        above = self._flavour.dirname(folder)
        with contextlib.suppress(FileExistsError):
            try:
                self._guard.require()
                self._system.make_folder(folder)
            except FileNotFoundError:
                if above == folder:
                    raise
                self._make_folders(above)
                self._system.make_folder(folder)
        # Otherwise a power cut could take the new folder, with all that was flushed inside it.
        self._system.flush_folder(above)

    @contextlib.contextmanager
    def replace(self, name: str, size: int | None = None) -> Iterator[Sink]:
        folder, base = posixpath.split(name)
        staged = posixpath.join(folder, f".{_shortened(base)}.{os.urandom(4).hex()}.surefoot-new")
        with self.create(staged, size) as sink:
            yield sink
        try:
            if not (renamed := self._rename(staged, name)):
                self.delete(name)
        except BaseException:
            with contextlib.suppress(OSError):
                self.delete(staged)
            raise
        if not renamed:
            self._move_by_copying(staged, name)
        self._look(lambda: self._system.flush_folder(self._flavour.dirname(self._native(name))))

    def _rename(self, source: str, target: str) -> bool:
        """False on a mount that has no rename."""
        try:
            self._change(lambda: self._system.rename(self._native(source), self._native(target)))
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            return False
        return True

    def _move_by_copying(self, source: str, target: str) -> None:
        """The old file is gone by now, so a failure must leave the source."""
        buffer, offset = memoryview(bytearray(_GATHER)), 0
        try:
            with self.create(target) as sink:
                while count := self.read_into(source, offset, buffer):
                    sink.write(buffer[:count])
                    offset += count
        except OSError as error:
            kept = f"{cause(error)}; the new file is whole at {quoted(self.locate(source))}"
            raise OSError(error.errno, kept) from error
        self.delete(source)

    def delete(self, name: str, *, flush: bool = False) -> None:
        path = self._native(name)
        folder = self._flavour.dirname(path)
        with contextlib.suppress(FileNotFoundError):
            if (flush or self._system.windows) and not name.endswith(".surefoot-old"):
                self._change(lambda: self._remove_by_way_of_another_name(path, folder))
            else:
                self._change(lambda: self._system.remove(path))
        if flush:
            with contextlib.suppress(FileNotFoundError):
                self._look(lambda: self._system.flush_folder(folder))

    def _remove_by_way_of_another_name(self, path: str, folder: str) -> None:
        """On Windows and SMB, a deleted file can stay listed, unreadable, while it is open."""
        if self._system.stat(path).is_folder:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        aside = self._flavour.join(folder, f".{os.urandom(4).hex()}.surefoot-old")
        try:
            self._system.rename(path, aside)
        except OSError:
            self._system.remove(path)
        else:
            # The name is free, and `is_leftover` knows this one.
            with contextlib.suppress(OSError):
                self._system.remove(aside)

    def remove_folder(self, name: str) -> None:
        self._guard.require()
        self._once(lambda: self._system.remove_folder(self._native(name)))

    def free_space(self) -> int | None:
        try:
            return self._system.free_space(self._native(""))
        except OSError:
            return None

    def holders(self, name: str) -> tuple[str, ...]:
        try:
            return self._system.holders(self.locate(name))
        except OSError:
            return ()
