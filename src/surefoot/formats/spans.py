"""Reads runs of bytes in another library's file, on several threads, checking their CRC-32."""

import errno
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from surefoot import _threads
from surefoot.codec import crc
from surefoot.codec.dtypes import Array
from surefoot.codec.wire import MalformedError
from surefoot.formats.reading import damage, explained
from surefoot.storage import Store

_SEGMENT = 4 << 20  # one read, checksummed while it is still in the cache


class Span(NamedTuple):
    """It must be known to lie within its file, since memory is allocated on its word."""

    offset: int
    size: int
    crc: int | None = None
    what: str = ""  # for messages, such as "tensor 'w'"


def read(store: Store, file: str, spans: Sequence[Span]) -> list[Array]:
    """Each span's bytes, checked."""
    memory = [np.empty(span.size, np.uint8) for span in spans]
    _check(store, file, spans, memory)
    return memory


def verify(store: Store, file: str, spans: Sequence[Span]) -> None:
    """Like `read`, but keeps nothing."""
    _check(store, file, spans, [None] * len(spans))


def chunks(store: Store, file: str, span: Span, size: int = _SEGMENT) -> Iterator[Array]:
    """A span in pieces of `size` bytes. None is to be trusted until the last has come."""
    checksum = 0
    for start in range(0, span.size, size):
        chunk = np.empty(min(size, span.size - start), np.uint8)
        fill(store, file, span.offset + start, chunk.data)
        checksum = 0 if span.crc is None else crc.crc32(chunk.data, checksum)
        yield chunk
    if span.crc not in (None, checksum):
        verify(store, file, [span])  # This raises if the fault is on the disk.
        with explained(store, file):
            raise OSError(errno.EIO, "It gave different bytes when it was read again")


def fill(store: Store, file: str, offset: int, view: memoryview) -> None:
    with explained(store, file):
        if view and store.read_into(file, offset, view) < len(view):
            if store.stat(file).size < offset + len(view):
                raise MalformedError("it was cut short while being read")
            raise OSError(errno.EIO, "A read ended before the file did")


def _check(store: Store, file: str, spans: Sequence[Span], memory: Sequence[Array | None]) -> None:
    def failing(numbers: Sequence[int]) -> list[int]:
        segments = [(n, start) for n in numbers for start in range(0, spans[n].size, _SEGMENT)]
        sums: dict[tuple[int, int], tuple[int, int]] = {}

        def read_segment(segment: tuple[int, int]) -> None:
            number, start = segment
            span, whole = spans[number], memory[number]
            size = min(_SEGMENT, span.size - start)
            view = (np.empty(size, np.uint8) if whole is None else whole[start : start + size]).data
            fill(store, file, span.offset + start, view)
            sums[segment] = 0 if span.crc is None else crc.crc32(view), size

        _threads.for_each(read_segment, segments, store.read_threads)
        found = dict.fromkeys(numbers, 0)
        for segment in segments:
            found[segment[0]] = crc.combine(found[segment[0]], *sums[segment], crc.ZIP)
        return [n for n in numbers if spans[n].crc not in (None, found[n])]

    # The fault may have been in the read and not on the disk, so it has to show twice.
    if failed := failing(failing(range(len(spans)))):
        span = spans[failed[0]]
        more = f", as do {len(failed) - 1} more" if len(failed) > 1 else ""
        raise damage(store, file, f"{span.what}, at offset {span.offset}, fails its checksum{more}")
