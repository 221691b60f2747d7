"""A file that a script has open, as a store that holds only that file."""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Iterator
from typing import IO, cast

from surefoot.storage.protocol import FileInfo, Store


@contextlib.contextmanager
def as_store(file: IO[bytes], path: str) -> Iterator[Store]:
    """Every name in it stands for the rest of `file`, whose position is put back afterwards.

    It reads through the page cache, so whoever reads the file next does not wait for the disk.
    """
    start = file.tell()
    try:
        yield cast(Store, _OpenFile(file, path, start))
    finally:
        file.seek(start)


class _OpenFile:
    is_remote = False

    def __init__(self, file: IO[bytes], path: str, start: int) -> None:
        self._file, self._path, self._start = file, path, start
        # One thread reads while another checksums, unless seeking back is dear, as it is in gzip.
        self.read_threads = 2 if isinstance(file, (io.BufferedReader, io.BytesIO)) else 1
        self._lock = threading.Lock()
        file.seek(0, os.SEEK_END)
        self._size = file.tell() - start

    def locate(self, name: str = "") -> str:
        return self._path

    def stat(self, name: str) -> FileInfo:
        return FileInfo(self._size, 0.0)

    def read_into(self, name: str, offset: int, buffer: bytearray | memoryview) -> int:
        view, filled = memoryview(buffer), 0
        with self._lock:
            self._file.seek(self._start + offset)
            while filled < len(view) and (count := self._file.readinto(view[filled:])):  # type: ignore[attr-defined]
                filled += count
        return filled

    def holders(self, name: str) -> tuple[str, ...]:
        return ()
