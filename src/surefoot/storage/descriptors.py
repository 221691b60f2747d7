"""Open files, which are kept on record so that a forked process holds none of them.

A data loader forks its workers at any moment. A worker that inherited a data file would keep its
space from being freed after it is pruned, and its mount from being unmounted.
"""

import contextlib
import errno
import functools
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, Protocol

from surefoot.runtime import clock, waits
from surefoot.storage import privacy

UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)


_open: set[int] = set()
# These are sets and not a lock, since a signal handler may wait for a thread that needs the lock.
_calls: set[object] = set()
_forks: list[None] = []


@contextlib.contextmanager
def no_fork() -> Iterator[None]:
    """Keeps other threads from forking, while a descriptor is open that is not on record."""
    call, deadline = object(), clock.monotonic() + waits.FORK
    try:
        _calls.add(call)
        while _forks and clock.monotonic() < deadline:
            _calls.discard(call)
            clock.sleep(waits.FORK_POLL)
            _calls.add(call)
        yield
    finally:
        _calls.discard(call)


def open_file(path: str, flags: int) -> int:
    with no_fork():
        descriptor = os.open(path, flags, privacy.mode.get())
        _open.add(descriptor)
    return descriptor


def close(descriptor: int) -> None:
    with no_fork():
        _open.discard(descriptor)
        os.close(descriptor)


class ReadableFile(io.FileIO):
    def __init__(self, path: str) -> None:
        with no_fork():
            super().__init__(path, "r")
            _open.add(self.fileno())

    def close(self) -> None:
        with no_fork():
            if not self.closed:
                _open.discard(self.fileno())
            super().close()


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
        close(self._descriptor)


def flush_descriptor(descriptor: int) -> None:
    if sys.platform == "win32":
        return _flush_on_windows(descriptor)
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # There, fsync stops at the drive's cache.
            return
        except OSError as error:
            # Some mounts have only fsync. After a real failure it would pass, with the data lost.
            if error.errno not in (*UNSUPPORTED, errno.ENOTTY):
                raise
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


if sys.platform == "win32":
    _INVALID_FUNCTION, _NOT_SUPPORTED = 1, 50
    _ACCESS_DENIED, _INVALID_HANDLE, _DISK_FULL = 5, 6, (39, 112, 1295)

    @functools.cache
    def _kernel() -> Any:
        import ctypes

        return ctypes.WinDLL("kernel32", use_last_error=True)

    def _flush_on_windows(descriptor: int) -> None:
        """`os.fsync` reports every failure there as EBADF, even a full disk or a lost share."""
        import ctypes
        import msvcrt

        if _kernel().FlushFileBuffers(ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))):
            return
        if (code := ctypes.get_last_error()) in (_INVALID_FUNCTION, _NOT_SUPPORTED):
            return
        # Python's own table would make a refusal of a bad sector, and EINVAL of most others.
        numbers = {_ACCESS_DENIED: errno.EBADF, _INVALID_HANDLE: errno.EBADF}
        number = errno.ENOSPC if code in _DISK_FULL else numbers.get(code, errno.EIO)
        error = OSError(number, ctypes.FormatError(code).rstrip(". "))
        error.winerror = code
        raise error


def flush_and_close(descriptor: int) -> None:
    try:
        flush_descriptor(descriptor)
    finally:
        close(descriptor)


def _before_fork() -> None:
    _forks.append(None)
    deadline = clock.monotonic() + waits.FORK
    while _calls and clock.monotonic() < deadline:
        clock.sleep(waits.FORK_POLL)


def _after_fork_in_parent() -> None:
    del _forks[-1:]


def _after_fork_in_child() -> None:
    """Each number stays taken, since the child may yet close it. Writing to it fails."""
    _forks.clear()
    _calls.clear()
    if _open:
        nothing = os.open(os.devnull, os.O_RDONLY)
        while _open:
            os.dup2(nothing, _open.pop(), inheritable=False)
        os.close(nothing)


if sys.platform != "win32":
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
