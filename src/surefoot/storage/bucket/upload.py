"""Writes one object, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
from typing import Any

from surefoot.storage import progress
from surefoot.storage.bucket import errors
from surefoot.storage.bucket.client import Client
from surefoot.storage.protocol import Buffer

_SMALL = 1 << 20
_PART = 8 << 20
_MOST_PARTS = 10_000  # on S3 and GCS; Azure allows more
_PARTS_IN_FLIGHT = 8
_SLOW_LINK = 10  # A home's uplink is so many times slower than a slow disk.
_MARK = "surefoot"  # the metadata that tells this upload from any other of the same name


def part_size(size: int | None) -> int:
    return 2 * _PART if size is None else max(_PART, -(-size // _MOST_PARTS))


class Upload:
    """A `Sink` that holds a bounded number of parts in memory. End it by `finish` or `abandon`."""

    def __init__(self, client: Client, key: str, size: int | None) -> None:
        self._client = client
        self._key = key
        self._part = part_size(size)
        self._mark = os.urandom(8).hex()
        self._gathered = bytearray()
        self._writer: Any = None
        self._broken = False
        self._in_flight = 0  # the most bytes that one call may have to wait for

    def write(self, data: Buffer) -> None:
        view = memoryview(data)  # type: ignore[arg-type]
        # A little at a time, since obstore copies all that it is given before it sends any.
        for start in range(0, len(view), _SMALL):
            self._gathered += view[start : start + _SMALL]
            if len(self._gathered) >= _SMALL:
                self._drain()

    def _drain(self) -> None:
        if self._broken:  # The caller went on after an error, and would publish a file with a gap.
            raise OSError(errno.EIO, "An earlier write to this file failed")
        self._broken = True
        progress.proceed()
        self._in_flight = min(self._in_flight + len(self._gathered), _PARTS_IN_FLIGHT * self._part)
        with self._client.request(), self._sending():
            self._writer = self._writer or self._client.open_writer(
                self._client.store_for_uploads,
                self._key,
                attributes={_MARK: self._mark},
                buffer_size=self._part,
                max_concurrency=_PARTS_IN_FLIGHT,
            )
            gathered, self._gathered = self._gathered, bytearray()
            self._writer.write(gathered)
        self._broken = False

    def _sending(self) -> contextlib.AbstractContextManager[None]:
        return progress.transferring(_SLOW_LINK * self._in_flight)

    def abandon(self) -> None:
        """Has the service drop the parts that it has, which it would otherwise charge for."""
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(OSError), self._client.request():
                writer.__exit__(OSError, OSError(), None)  # Its only way to abort.

    def finish(self) -> None:
        progress.proceed()
        if self._writer or self._broken:
            self._drain()
        writer, self._writer = self._writer, None  # One that has begun to close cannot abort.
        try:
            with self._client.request(), self._sending():
                if writer:
                    writer.close()
                else:
                    data = bytes(self._gathered)
                    self._client.store.put(self._key, data, attributes={_MARK: self._mark})
        except OSError as error:
            # Even a refusal may answer only a retry, after a first try whose reply was lost.
            if not self._has_arrived():
                if error.errno in errors.UNCERTAIN:
                    self._client.doubt(self._key)
                raise

    def _has_arrived(self) -> bool:
        with contextlib.suppress(OSError), self._client.request(of_file=True):
            found = self._client.store.get(self._key, options={"head": True})
            return bool(found.attributes.get(_MARK) == self._mark)
        return False
