"""Reads runs of bytes in another library's file, on several threads, checking their CRC-32."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from surefoot import _engines, _threads
from surefoot.codec import crc
from surefoot.codec.dtypes import Array
from surefoot.codec.wire import MalformedError
from surefoot.formats.reading import damage, explained
from surefoot.storage import Store

_SEGMENT = 4 << 20  # one read, checksummed while it is still in the cache
_SMALL = 128 << 10  # Copying or skipping so many bytes costs less than another read.
_PAGE = 4096
WIDEST = 16  # bytes in an element


class Span(NamedTuple):
    """It must be known to lie within its file, since memory is allocated on its word."""

    offset: int
    size: int
    crc: int | None = None
    what: str = ""  # for messages, such as "tensor 'w'"


def read(store: Store, file: str, spans: Sequence[Span]) -> list[Array]:
    """Each span's bytes, checked."""
    memory = [room(span.size, span.offset) for span in spans]
    _check(store, file, spans, memory)
    return memory


def peek(store: Store, file: str, spans: Sequence[Span]) -> list[bytes]:
    """The bytes of many small headers, unchecked."""
    found = [b""] * len(spans)

    def read_group(group: list[_Segment]) -> None:
        first = group[0].offset
        view = memoryview(bytearray(group[-1].offset + group[-1].size - first))
        fill(store, file, first, view)
        for offset, size, number, _ in group:
            found[number] = view[offset - first : offset - first + size].tobytes()

    segments = sorted(_Segment(span.offset, span.size, n, 0) for n, span in enumerate(spans))
    _threads.for_each(read_group, _groups(segments), store.read_threads)
    return found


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


def room(size: int, offset: int) -> Array:
    """Memory for the bytes at `offset`, placed so that a disk can fill it directly.

    Workers that read much the same are better off with the page cache.
    """
    if size < _SEGMENT or offset % WIDEST or _engines.detect():
        return np.empty(size, np.uint8)
    memory = np.empty(size + _PAGE, np.uint8)
    start = (offset - memory.ctypes.data) % _PAGE
    return memory[start : start + size]


def fill(store: Store, file: str, offset: int, view: memoryview) -> None:
    with explained(store, file):
        if view and store.read_into(file, offset, view) < len(view):
            if store.stat(file).size < offset + len(view):
                raise MalformedError("it was cut short while being read")
            raise OSError(errno.EIO, "A read ended before the file did")


def _check(store: Store, file: str, spans: Sequence[Span], memory: Sequence[Array | None]) -> None:
    def failing(numbers: Sequence[int]) -> list[int]:
        segments = sorted(
            _Segment(spans[n].offset + start, min(_SEGMENT, spans[n].size - start), n, start)
            for n in numbers
            for start in range(0, spans[n].size, _SEGMENT)
        )
        sums: dict[_Segment, int] = {}

        def read_group(group: list[_Segment]) -> None:
            first, size, number, start = group[0]
            if len(group) == 1 and (whole := memory[number]) is not None:
                view = whole.data[start : start + size]
            else:
                view = room(group[-1].offset + group[-1].size - first, first).data
            fill(store, file, first, view)
            for segment in group:
                offset, size, number, start = segment
                part = view[offset - first : offset - first + size]
                sums[segment] = 0 if spans[number].crc is None else crc.crc32(part)
                if len(group) > 1 and (whole := memory[number]) is not None:
                    whole.data[start : start + size] = part

        _threads.for_each(read_group, _groups(segments), store.read_threads)
        found = dict.fromkeys(numbers, 0)
        for each in segments:
            found[each.number] = crc.combine(found[each.number], sums[each], each.size, crc.ZIP)
        return [n for n in numbers if spans[n].crc not in (None, found[n])]

    # The fault may have been in the read and not on the disk, so it has to show twice.
    if failed := failing(failing(range(len(spans)))):
        span = spans[failed[0]]
        more = f", as do {len(failed) - 1} more" if len(failed) > 1 else ""
        raise damage(store, file, f"{span.what}, at offset {span.offset}, fails its checksum{more}")


class _Segment(NamedTuple):
    offset: int
    size: int
    number: int  # of its span
    start: int  # within its span


def _groups(segments: list[_Segment]) -> list[list[_Segment]]:
    """Small segments that lie close together share one read."""
    groups: list[list[_Segment]] = []
    first = end = -_SEGMENT
    for segment in segments:
        offset, size = segment.offset, segment.size
        if size <= _SMALL and 0 <= offset - end <= _SMALL and offset + size - first <= _SEGMENT:
            groups[-1].append(segment)
        else:
            groups.append([segment])
            first = offset if size <= _SMALL else -_SEGMENT
        end = offset + size
    return groups
