"""Reads one version of a file that other code may replace, delete or write into meanwhile."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator
from typing import Any

from surefoot.storage import local, paths, progress
from surefoot.storage.protocol import FileInfo

_CHUNK = 1 << 20


class ChangedError(Exception):
    """The file is gone or is being written, so there is nothing to copy just now."""


class Pinned:
    """It keeps its contents if the name is replaced or deleted, and so a slow copy can finish."""

    def __init__(self, path: str, closing: contextlib.ExitStack) -> None:
        try:
            file = local.SYSTEM.open_existing(paths.extended(path) if os.name == "nt" else path)
        except FileNotFoundError:
            raise ChangedError(path) from None
        self._file: Any = closing.enter_context(file)
        self.info, self._was_changed = _info(file), False
        if sys.platform == "win32":  # There an open file cannot be replaced, so it is let go soon.
            with file:
                self._file = closing.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
                with progress.transferring(self.info.size):
                    shutil.copyfileobj(file, self._file, _CHUNK)
                self._was_changed = _info(file) != self.info

    def was_written_into(self) -> bool:
        return self._was_changed if sys.platform == "win32" else _info(self._file) != self.info

    def chunks(self) -> Iterator[bytes]:
        """As many bytes as the file had when it was opened."""
        self._file.seek(0)
        left = self.info.size
        while left:
            progress.proceed()
            if not (chunk := self._file.read(min(left, _CHUNK))):
                raise ChangedError
            left -= len(chunk)
            yield chunk


def _info(file: Any) -> FileInfo:
    status = os.fstat(file.fileno())
    return FileInfo(status.st_size, status.st_mtime)


def being_written(wanted: Collection[str], *, but_by: int = 0) -> set[str]:
    """Those of the paths that some process has open for writing. Only Linux tells."""
    found: set[str] = set()
    if sys.platform == "linux" and wanted:
        import psutil

        real = {os.path.realpath(path): path for path in wanted}
        for pid in set(psutil.pids()) - {but_by}:
            # `psutil.open_files` would `stat` every file, and so hang on any mount that hangs.
            with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
                for link in links:
                    with contextlib.suppress(OSError):
                        path = real.get(os.readlink(link))
                        if path and link.stat(follow_symlinks=False).st_mode & 0o200:
                            found.add(path)
    return found
