"""TFRecord framing: a length, its checksum, the payload, its checksum. Nothing marks the end."""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np

from surefoot.codec.crc import crc32c, mask, masked_crc
from surefoot.codec.dtypes import Array

HEADER = 12
OVERHEAD = 16
WINDOW_BITS = {"gzip": 31, "zlib": 15}  # How `zlib` names the two wrappers.

_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_SMALL = 1024  # For smaller records, copying the span to bytes is faster than a view for each.


def frame(payload: bytes) -> bytes:
    length = _LENGTH.pack(len(payload))
    return b"".join(
        (length, _CHECKSUM.pack(masked_crc(length)), payload, _CHECKSUM.pack(masked_crc(payload)))
    )


def length_at(data: bytes | memoryview) -> int | None:
    """The payload's size, if `data` starts with a whole header that passes its checksum."""
    if len(data) < HEADER or masked_crc(data[:8]) != _CHECKSUM.unpack_from(data, 8)[0]:
        return None
    return int(_LENGTH.unpack_from(data)[0])


def compression_of(head: bytes | memoryview) -> str | None:
    """Goes by a file's first `HEADER` bytes."""
    if len(head) < 2 or length_at(head) is not None:  # A length can look like either wrapper.
        return None
    if head[:3] == b"\x1f\x8b\x08":
        return "gzip"
    zlib_like = head[0] & 0x8F == 8 and (head[0] << 8 | head[1]) % 31 == 0
    # Four zero bytes mean a damaged length, and not a zlib stream.
    return "zlib" if zlib_like and head[4:8] != bytes(4) else None


def split(span: memoryview, limit: int) -> tuple[list[bytes], int]:
    """The verified records of up to `limit` bytes that `span` starts with, and their extent."""
    unpack, last, position = _LENGTH.unpack_from, len(span) - OVERHEAD, 0
    small = last >= 0 and unpack(span)[0] < _SMALL
    data: Any = bytes(span) if small else span
    records = []
    while position <= last:
        start = position + HEADER
        position += unpack(data, position)[0]
        if position > last:
            break
        position += OVERHEAD
        records.append(data[start : position - 4])
    if not records:
        return [], 0
    if not small:
        records = list(map(memoryview.tobytes, records))

    # The lengths were followed on trust, so nothing counts from the first bad checksum on.
    lengths = np.fromiter(map(len, records), np.int64, len(records))
    ends = np.cumsum(lengths + OVERHEAD)
    words = _words(span, "<u4")
    checksums = np.fromiter(map(crc32c, records), np.uint32, len(records))
    good = (_masked(checksums) == words[ends - 4]) & (lengths <= limit)
    good &= _length_checksums(lengths) == words[ends - lengths - 8]
    count = len(records) if good.all() else int(good.argmin())
    del records[count:]
    return records, int(ends[count - 1]) if count else 0


def find_header(span: memoryview) -> int | None:
    """Where the first header that passes its checksum starts. Lengths from 2**40 do not count."""
    if len(span) < HEADER:
        return None
    lengths, checksums = _words(span[:-4], "<u8"), _words(span[8:], "<u4")
    (places,) = np.nonzero((lengths < 1 << 40) & (checksums != 0))
    places = places[_length_checksums(lengths[places]) == checksums[places]]
    return int(places[0]) if len(places) else None


def _words(span: memoryview, dtype: str) -> Array:
    """The number that starts at each byte."""
    return np.ndarray(len(span) - np.dtype(dtype).itemsize + 1, dtype, span, strides=(1,))


def _masked(checksums: Array) -> Array:
    masked: Array = (checksums >> 15 | checksums << 17) + np.uint32(mask(0))
    return masked


def _length_checksums(lengths: Array) -> Array:
    """A CRC is affine, so each byte of a length adds a share that can be looked up."""
    digits = lengths.astype("<u8").view(np.uint8).reshape(-1, 8)
    checksums = np.full(len(lengths), crc32c(bytes(8)), np.uint32)
    for place in range((int(lengths.max(initial=0)).bit_length() + 7) // 8):
        checksums ^= _shares(place).take(digits[:, place])
    return _masked(checksums)


@functools.cache
def _shares(place: int) -> Array:
    zero = crc32c(bytes(8))
    return np.array([crc32c(_LENGTH.pack(n << 8 * place)) ^ zero for n in range(256)], np.uint32)
