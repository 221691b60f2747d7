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
from surefoot.storage import paths
from surefoot.storage.protocol import Buffer, Entry, Sink
from surefoot.storage.system import NewFile, System

if sys.platform == "win32":
    from surefoot.storage.windows import WindowsSystem

    SYSTEM: System = WindowsSystem()
else:
    SYSTEM = System()

T = TypeVar("T")

PATIENCE_SECONDS = 1.5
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


def may_be_held(error: OSError) -> bool:
    """Whether another process may be the cause. SMB mounts on Linux report holders too."""
    return error.errno in (errno.EACCES, errno.EBUSY, errno.ETXTBSY)


def is_absent(error: OSError) -> bool:
    """Also true of a path that leads through a file, or whose name Windows cannot have."""
    invalid_name = getattr(error, "winerror", None) == 123
    return invalid_name or isinstance(error, (FileNotFoundError, NotADirectoryError))


def outwait(call: Callable[[], T], seconds: float) -> T:
    """Retries through a passing lock, such as a virus scanner's."""
    deadline, pause = time.monotonic() + seconds, 0.002
    while True:
        try:
            return call()
        except OSError as error:
            if not may_be_held(error) or time.monotonic() >= deadline:
                raise
        time.sleep(pause)
        pause = min(pause * 1.6, 0.05)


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

    def __init__(self, root: str, system: System) -> None:
        self._root = root
        self._system = system
        self._flavour = ntpath if system.windows else posixpath
        self._impatient_until = 0.0

    def locate(self, name: str = "") -> str:
        return str(self._flavour.join(self._root, *name.split("/"))) if name else self._root

    def _native(self, name: str) -> str:
        return paths.extended(self.locate(name)) if self._system.windows else self.locate(name)

    def parent(self) -> "tuple[LocalStore, str]":
        folder, name = self._flavour.split(self._root)
        return LocalStore(folder, self._system), name

    def child(self, name: str) -> "LocalStore":
        return LocalStore(self.locate(name), self._system)

    def list(self, folder: str = "") -> dict[str, Entry]:
        try:
            return outwait(lambda: self._system.scan(self._native(folder)), PATIENCE_SECONDS)
        except OSError as error:
            if is_absent(error):
                return {}
            raise

    def stat(self, name: str) -> Entry:
        try:
            return outwait(lambda: self._system.stat(self._native(name)), PATIENCE_SECONDS)
        except OSError as error:
            if is_absent(error):
                raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None
            raise

    def read_into(self, name: str, offset: int, buffer: bytearray | memoryview) -> int:
        path, view = self._native(name), memoryview(buffer)
        with outwait(lambda: self._system.open_existing(path), PATIENCE_SECONDS) as file:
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
        try:
            file = self._system.open_new(path, size)  # A new name has no holder to outwait.
        except FileNotFoundError:
            self._make_folders(folder)
            file = self._system.open_new(path, size)
        try:
            with contextlib.closing(file):
                sink = _FileSink(file)
                yield sink
                sink.drain()
                file.finish(flush)
            if flush:
                self._system.flush_folder(folder)
        except BaseException:
            if os.getpid() == pid:  # A forked child unwinds this too, as it ends.
                with contextlib.suppress(OSError):
                    self.delete(name)
            raise

    def _make_folders(self, folder: str) -> None:
        above = self._flavour.dirname(folder)
        with contextlib.suppress(FileExistsError):
            try:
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
        self._system.flush_folder(self._flavour.dirname(self._native(name)))

    def _rename(self, source: str, target: str) -> bool:
        """False on a mount that has no rename."""
        try:
            self._if_free(lambda: self._system.rename(self._native(source), self._native(target)))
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
                self._if_free(lambda: self._remove_by_way_of_another_name(path, folder))
            else:
                self._if_free(lambda: self._system.remove(path))
        if flush:
            with contextlib.suppress(FileNotFoundError):
                self._system.flush_folder(folder)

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

    def _if_free(self, call: Callable[[], None]) -> None:
        """Outwaits a passing lock. A holder that stays, stays on many files: it gets one wait."""
        patient = time.monotonic() >= self._impatient_until
        try:
            outwait(call, PATIENCE_SECONDS if patient else 0)
        except OSError as error:
            if patient and may_be_held(error):
                self._impatient_until = time.monotonic() + _IMPATIENT_SECONDS
            raise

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
