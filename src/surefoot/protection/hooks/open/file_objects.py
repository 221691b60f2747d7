"""The files that `open` gives for a checkpoint: Python's own, which also say what befalls them."""

from __future__ import annotations

import contextlib
import errno
import io
from typing import Any

from surefoot.protection import import_hook, patch
from surefoot.storage import retry


def wrap(rewrite: Any, descriptor: int, file: str | bytes, mode: str, buffering: int) -> io.IOBase:
    raw = FileIO(file, mode, opener=lambda *_: descriptor)
    raw.rewrite, raw.is_bare = rewrite, not buffering
    if not buffering:
        return raw
    size = buffering if buffering > 0 else raw._blksize  # type: ignore[attr-defined]
    opened = (BufferedRandom if "+" in mode else BufferedWriter)(raw, size)
    opened.rewrite = rewrite
    return opened


class _Closing:
    """Notes how a file comes to be closed."""

    rewrite: Any
    closed: Any
    close: Any

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self.rewrite.has_raised = error is not None
        self.close()

    def __del__(self) -> None:
        # A file is also dropped when it was never made, or has given its raw file away.
        with contextlib.suppress(AttributeError, ValueError):
            if not self.closed:
                self._dealloc_warn(self)  # type: ignore[attr-defined]
                self.drop()

    def drop(self) -> None:
        self.rewrite.is_dropped = True
        try:
            self.close()
        except OSError as error:
            if error.errno != errno.EBADF:
                self.rewrite.report_loss(error)


class FileIO(_Closing, io.FileIO):
    is_bare = False  # Without a buffer, each write is as good as a flush.
    is_quiet = False  # The write is part of a flush, or of closing.

    def write(self, data: Any) -> int:
        with self.rewrite.lock:
            count = self._write(data)
            # A short count here would be the full disk's doing, and scripts do not check it.
            while self.is_bare and count < (view := memoryview(data)).nbytes:
                count += self._write(view.cast("B")[count:])
        if not self.is_quiet:
            self.rewrite.note_flush() if self.is_bare else self.rewrite.note_write()
        return count

    def _write(self, data: Any) -> int:
        while True:
            try:
                count = super().write(data)
            except OSError as error:
                self.rewrite.last_write_failed = True
                if not (retry.is_full(error) and self.rewrite.make_room()):
                    raise
            else:
                self.rewrite.last_write_failed = False
                return count

    def truncate(self, size: int | None = None) -> int:
        with contextlib.suppress(OSError):
            self.rewrite.reveal()
        return super().truncate(size)

    def flush_quietly(self) -> None:
        """There is no buffer."""

    def close(self) -> None:
        self.rewrite.close(self)


class _Buffered(_Closing):
    raw: Any
    _is_closing = False

    def flush(self) -> None:
        self.flush_quietly()
        if not self._is_closing:
            self.rewrite.note_flush()

    def flush_quietly(self) -> None:
        self.raw.is_quiet = True
        try:
            super().flush()  # type: ignore[misc]
        finally:
            self.raw.is_quiet = False

    def close(self) -> None:
        self._is_closing = True
        super().close()


class BufferedWriter(_Buffered, io.BufferedWriter):
    pass


class BufferedRandom(_Buffered, io.BufferedRandom):
    pass


def _drop_zip(original: Any, archive: Any) -> None:
    """NumPy closes each `.npz` that it finishes. Older releases drop one that they do not."""
    if isinstance(file := archive.fp, _Closing) and file.rewrite.path.endswith(".npz"):
        file.rewrite.has_raised = True
    original(archive)


import_hook.after("zipfile", lambda module: patch.replace(module.ZipFile, "__del__", _drop_zip))
