"""Open files that the many reads of one load take turns with.

Opening a file on a mount is a request to its server, and drops what other threads have just read.
"""

from __future__ import annotations

import contextlib
import contextvars
import io
import os
import sys
from collections.abc import Iterator

from surefoot.storage import progress
from surefoot.storage.system import System


class _Idle:
    def __init__(self) -> None:
        self.by_path: dict[str, list[io.RawIOBase]] = {}
        self.is_over = False

    def close(self) -> None:
        for files in list(self.by_path.values()):
            with contextlib.suppress(IndexError):  # A late thread may be closing them too.
                while True:
                    with contextlib.suppress(OSError):
                        files.pop().close()


_idle: contextvars.ContextVar[_Idle | None] = contextvars.ContextVar("idle", default=None)


@contextlib.contextmanager
def reused() -> Iterator[None]:
    """Until the block ends, a file that this thread or its helpers have read stays open."""
    token = _idle.set(idle := _Idle())
    try:
        yield
    finally:
        _idle.reset(token)
        idle.is_over = True
        if idle.by_path:
            with contextlib.suppress(OSError):  # The reads have said whether the storage hangs.
                progress.call(idle.close)


@contextlib.contextmanager
def borrowed(system: System, path: str) -> Iterator[io.RawIOBase]:
    """A handle that no other thread is using. One that has met an error is never used again."""
    if (idle := _idle.get()) is None or idle.is_over:
        with system.open_existing(path) as file:
            yield file
        return
    try:
        file, is_new = idle.by_path.setdefault(path, []).pop(), False
    except IndexError:
        file, is_new = system.open_existing(path), True
    try:
        if sys.platform == "linux" and is_new and system.mount_of(path).kind.startswith("fuse"):
            # The threads keep the mount busy. Its read-ahead would then fetch a page at a time.
            with contextlib.suppress(OSError):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        yield file
    except BaseException:
        idle.close()  # After an outage, the other handles are stale too.
        file.close()
        raise
    idle.by_path[path].append(file)
    if idle.is_over:
        idle.close()
