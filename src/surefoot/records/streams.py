"""A record file's bytes, decompressed where need be, through a buffer of bounded size."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable

from surefoot.codec import framing
from surefoot.records.files import RecordFile

BLOCK = 4 << 20
_PIECE = 64 << 10  # Compressed bytes handed to zlib at a time.
_INFLATED = 1 << 20


class Stream:
    """`read(offset, buffer)` is asked for consecutive blocks, and gives 0 bytes at the end."""

    def __init__(self, read: Callable[[int, memoryview], int], offset: int, block: int) -> None:
        self.offset = offset
        self._read, self._block = read, block
        self._buffer = self._held = memoryview(bytearray())

    def peek(self, least: int) -> memoryview:
        """At least so many bytes from `offset` on, unless they end first. Valid until the next."""
        if (filled := len(self._held)) < least:
            if len(self._buffer) < (size := max(least, self._block)):
                self._buffer = memoryview(bytearray(size))
            self._buffer[:filled] = self._held
            while filled < least and (n := self._read(self.offset + filled, self._buffer[filled:])):
                filled += n
            self._held = self._buffer[:filled]
        return self._held

    def advance(self, count: int) -> None:
        """Passes bytes that `peek` has shown."""
        self.offset += count
        self._held = self._held[count:]


class Inflater:
    """Joins a file's gzip members or zlib streams. It ends early, with a `fault`, at damage."""

    def __init__(self, raw: Stream, compression: str) -> None:
        self.fault: str | None = None
        self._raw, self._compression = raw, compression
        self._zlib = zlib.decompressobj(framing.WINDOW_BITS[compression])

    def read(self, _offset: int, buffer: memoryview) -> int:
        while not self.fault:
            piece = self._raw.peek(1)[:_PIECE]
            if self._zlib.eof:
                if not piece:
                    break
                self._zlib = zlib.decompressobj(framing.WINDOW_BITS[self._compression])
            data = self._inflate(piece, min(len(buffer), _INFLATED))
            if data:
                buffer[: len(data)] = data
                return len(data)
            if not (piece or self._zlib.eof or self.fault):
                self.fault = f"its {self._compression} stream is cut short"
        return 0

    def _inflate(self, piece: memoryview, most: int) -> bytes:
        before = self._zlib.copy()
        try:
            data = self._zlib.decompress(piece, most)
        except zlib.error as error:
            detail = str(error).rpartition(": ")[2]
            self.fault = f"its {self._compression} stream is broken ({detail})"
            # A failing call returns no output, so the piece is fed again a byte at a time.
            saved = bytearray()
            with contextlib.suppress(zlib.error):
                for index in range(len(piece)):
                    saved += before.decompress(piece[index : index + 1])
            return bytes(saved[:most])
        left = self._zlib.unused_data if self._zlib.eof else self._zlib.unconsumed_tail
        self._raw.advance(len(piece) - len(left))
        return data


def open_stream(file: RecordFile, offset: int, block: int) -> tuple[Stream, Inflater | None]:
    """Starts at `offset` of the framed bytes, to which a compressed file must be read through."""
    raw = Stream(file.read_into, 0, framing.HEADER if offset else min(block, file.size))
    compression = framing.compression_of(raw.peek(framing.HEADER)[: framing.HEADER])
    if offset:
        raw = Stream(file.read_into, 0 if compression else offset, min(block, file.size))
    if compression is None:
        return raw, None
    inflater = Inflater(raw, compression)
    stream = Stream(inflater.read, 0, _INFLATED)
    while stream.offset < offset and (held := len(stream.peek(1))):
        stream.advance(min(held, offset - stream.offset))
    return stream, inflater
