"""Writes a new local file: small writes are gathered, and large writes are cut into calls."""

from __future__ import annotations

import errno
import functools

from surefoot.storage import progress
from surefoot.storage.descriptors import NewFile
from surefoot.storage.protocol import Buffer

LARGEST_CALL = 8 << 20  # Network shares on Windows refuse very large reads and writes.
_GATHER = 256 << 10


class FileSink:
    def __init__(self, file: NewFile) -> None:
        self._file = file
        self._gathered = bytearray()
        self.size = 0

    def write(self, data: Buffer) -> None:
        view = memoryview(data)  # type: ignore[arg-type]
        self.size += len(view)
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
            progress.proceed()
            part = view[:LARGEST_CALL]
            count = progress.call(functools.partial(self._file.write, part), len(part))
            if not count:
                raise OSError(errno.EIO, "The file system accepted no bytes")
            view = view[count:]
