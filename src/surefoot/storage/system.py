"""The boundary to the operating system: the few calls that the local store is made of."""

import contextlib
import errno
import io
import os
import shutil
import stat
import sys
from collections.abc import Sequence
from typing import Protocol

from surefoot.storage.protocol import Entry

UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)


class NewFile(Protocol):
    def write(self, data: memoryview, /) -> int:
        """Appends some of `data`, and returns how much."""

    def finish(self, flush: bool) -> None:
        """Ends the writing; if `flush`, returns only once the bytes are on the device."""

    def close(self) -> None: ...


class PlainFile:
    """Written in order through the page cache, which every file system and mount accepts."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def write(self, data: memoryview, /) -> int:
        return os.write(self._descriptor, data)

    def finish(self, flush: bool) -> None:
        if flush:
            flush_descriptor(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


def flush_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync stops at the drive's cache. Some mounts have nothing better.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def _entry(status: os.stat_result) -> Entry:
    is_folder = stat.S_ISDIR(status.st_mode)
    return Entry(0 if is_folder else status.st_size, status.st_mtime, is_folder)


class System:
    """Linux and macOS. Windows and the tests' simulated disk override what differs."""

    windows = False

    def open_existing(self, path: str) -> io.RawIOBase:
        return io.FileIO(path, "r")

    def read_uncached(self, file: io.RawIOBase, offset: int, view: memoryview) -> int:
        """Fills as much of the start of `view` as is better read past the cache, often nothing."""
        if sys.platform == "linux" and len(view) >= 1 << 20 and isinstance(file, io.FileIO):
            from surefoot.storage import direct

            return direct.read_uncached(file.fileno(), offset, view)
        return 0

    def open_new(self, path: str, size: int | None) -> NewFile:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        if sys.platform == "linux" and size is not None:
            from surefoot.storage import direct

            if size >= direct.WORTHWHILE_SIZE:
                return direct.DirectFile(descriptor, size)
        return PlainFile(descriptor)

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def remove(self, path: str) -> None:
        os.remove(path)

    def make_folder(self, path: str) -> None:
        os.mkdir(path)

    def remove_folder(self, path: str) -> None:
        os.rmdir(path)

    def flush_file(self, path: str) -> None:
        """For a file that other code wrote and closed."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            flush_descriptor(descriptor)
        finally:
            os.close(descriptor)

    def names(self, path: str) -> list[str]:
        return os.listdir(path)

    def is_link(self, path: str) -> bool:
        status = os.lstat(path)
        is_junction = getattr(status, "st_reparse_tag", 0) == 0xA0000003
        return stat.S_ISLNK(status.st_mode) or is_junction

    def is_read_only(self, path: str) -> bool:
        return os.path.exists(path) and not os.access(path, os.W_OK)

    def flush_folder(self, path: str) -> None:
        """Makes the names in a folder durable, where the file system has a way to."""
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                flush_descriptor(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EBADF, *UNSUPPORTED):
                raise

    def scan(self, path: str) -> dict[str, Entry]:
        found = {}
        with os.scandir(path) as entries:
            for entry in entries:
                try:
                    found[entry.name] = _entry(entry.stat())
                except OSError:
                    # A broken link or an unreadable file must show, or it would pass for absent.
                    if os.path.lexists(entry.path):
                        found[entry.name] = Entry(0, 0.0)
        return found

    def stat(self, path: str) -> Entry:
        return _entry(os.stat(path))

    def free_space(self, path: str) -> int | None:
        usage = shutil.disk_usage(path)
        return usage.free if usage.total else None  # Mounts of buckets often report all zeros.

    def holders(self, path: str) -> tuple[str, ...]:
        return self.holders_of([path]).get(path, ())

    def holders_of(self, paths: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """Those of `paths` that are open, and where, from one look through the processes."""
        import psutil

        wanted = {os.path.realpath(path): path for path in paths}
        found: dict[str, tuple[str, ...]] = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                for file in wanted.keys() & {file.path for file in process.open_files()}:
                    who = f"{process.name()} (pid {process.pid})"
                    found[wanted[file]] = (*found.get(wanted[file], ()), who)
        return found
