"""A lock among the processes of one user on one machine, which a kill releases."""

import contextlib
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator

from surefoot.storage import progress, retry


@contextlib.contextmanager
def held(key: str) -> Iterator[None]:
    """Waits for the lock. Its file is in the temporary folder for the length of the block."""
    digest = hashlib.sha256(os.fsencode(key)).hexdigest()[:16]
    path = os.path.join(tempfile.gettempdir(), f".surefoot-lock-{digest}")
    with contextlib.ExitStack() as release:
        for _ in retry.attempts():
            progress.proceed()  # Another process's turn is no hang of the storage.
            if _take(path, release):
                break
        yield


if sys.platform == "win32":

    def _take(path: str, release: contextlib.ExitStack) -> bool:
        import msvcrt

        descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            os.close(descriptor)
            return False
        release.callback(os.close, descriptor)  # The file stays, since a waiter may have it open.
        release.callback(msvcrt.locking, descriptor, msvcrt.LK_UNLCK, 1)
        return True

else:

    def _take(path: str, release: contextlib.ExitStack) -> bool:
        import fcntl

        path = f"{path}-{os.getuid()}"
        with contextlib.ExitStack() as opened:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            opened.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    return False  # The last holder removed this file as it left.
            except (BlockingIOError, FileNotFoundError):
                return False
            release.push(opened.pop_all())
        release.callback(_remove, path)
        return True

    def _remove(path: str) -> None:
        with contextlib.suppress(OSError):
            os.remove(path)
