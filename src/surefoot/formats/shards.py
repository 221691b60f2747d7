"""Reads and checksums runs of bytes in data files, on several threads, straight into place."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from surefoot import _threads
from surefoot._text import quoted
from surefoot._zipping import zip_exactly
from surefoot.codec import bundle, crc, dtypes, strings
from surefoot.codec.bundle import Piece
from surefoot.codec.dtypes import Array
from surefoot.codec.wire import MalformedError
from surefoot.errors import SurefootError
from surefoot.formats import spans
from surefoot.formats.reading import damage
from surefoot.storage import Store

# Neighbours share an allocation, which gets huge pages and so far fewer page faults. It is
# bounded because an array that the caller keeps also keeps its neighbours' memory.
_SPAN = 64 << 20
_SEGMENT = 4 << 20  # one read, checksummed while it is still in the cache


class _Segment(NamedTuple):
    shard: int
    offset: int
    memory: Array | None  # None when only verifying
    parts: list[tuple[int, int]]  # back to back: a piece's number, and how many of its bytes


class ShardReader:
    def __init__(self, store: Store, files: Sequence[str], big_endian: bool) -> None:
        self._store = store
        self._files = files
        self._big_endian = big_endian

    def read(self, pieces: Sequence[Piece], *, keep: bool = True) -> dict[Piece, Array]:
        """Verifies `pieces`, and returns their values if `keep`. Their sizes must fit the files."""
        values: dict[Piece, Array] = {}
        # The fault may have been in the read and not on the disk, so it has to show twice.
        if failed := self._attempt(self._attempt(pieces, keep, values), keep, values):
            piece = failed[0]
            what = f"tensor {quoted(piece.name)}" if piece.name else "its header"
            more = f", as do {len(failed) - 1} more" if len(failed) > 1 else ""
            reason = f"{what}, at offset {piece.offset}, fails its checksum{more}"
            raise damage(self._store, self._files[piece.shard], reason)
        return values

    def _attempt(
        self, pieces: Sequence[Piece], keep: bool, values: dict[Piece, Array]
    ) -> list[Piece]:
        """Adds what verifies to `values`, and returns what does not."""
        failed = []
        fixed = [piece for piece in pieces if dtypes.BY_NAME[piece.dtype].width]
        fixed.sort(key=lambda piece: piece[:3])
        memory: dict[int, Array] = {}
        segments = [s for span in _spans(fixed) for s in _segments(fixed, span, keep, memory)]
        sums: dict[int, list[int]] = {}
        _threads.for_each(
            lambda n: sums.setdefault(n, self._checksums(segments[n])),
            range(len(segments)),
            self._store.read_threads,
        )
        crcs = [0] * len(fixed)
        for position, segment in enumerate(segments):
            for (number, size), value in zip_exactly(segment.parts, sums[position]):
                crcs[number] = crc.combine(crcs[number], value, size)
        for number, piece in enumerate(fixed):
            if crc.mask(crcs[number]) != piece.crc:
                failed.append(piece)
            elif keep:
                values[piece] = self.typed(memory[number], piece)
        for piece in pieces:
            if not dtypes.BY_NAME[piece.dtype].width:
                if (items := self._read_strings(piece)) is None:
                    failed.append(piece)
                elif keep:
                    values[piece] = items
        return failed

    def fill(self, shard: int, offset: int, view: memoryview) -> None:
        spans.fill(self._store, self._files[shard], offset, view)

    def _checksums(self, segment: _Segment) -> list[int]:
        memory = segment.memory
        if memory is None:
            memory = spans.room(sum(size for _, size in segment.parts), segment.offset)
        view, start, sums = memory.data, 0, []
        self.fill(segment.shard, segment.offset, view)
        for _, size in segment.parts:
            sums.append(crc.crc32c(view[start : start + size]))
            start += size
        return sums

    def typed(self, raw: Array, piece: Piece) -> Array:
        if self._big_endian:
            unit = dtypes.BY_NAME[piece.dtype].width // (2 if "complex" in piece.dtype else 1)
            raw.view(f"u{unit}").byteswap(inplace=True)
        try:
            return raw.view(dtypes.numpy_dtype(piece.dtype)).reshape(piece.shape)
        except ValueError as error:
            raise SurefootError(
                f"NumPy cannot hold {quoted(piece.name)}: {error}. Upgrade NumPy."
            ) from None

    def _read_strings(self, piece: Piece) -> Array | None:
        view = memoryview(bytearray(piece.size))
        self.fill(piece.shard, piece.offset, view)
        try:
            items, found = strings.decode(
                piece.dtype, view, math.prod(piece.shape), self._big_endian
            )
        except MalformedError:
            return None
        return np.array(items, object).reshape(piece.shape) if found == piece.crc else None


def _spans(pieces: list[Piece]) -> Iterator[range]:
    """Groups sorted pieces that lie back to back and would be aligned in one allocation."""
    first = size = 0
    for number, piece in enumerate(pieces):
        follows = piece.shard == pieces[first].shard and piece.offset == pieces[first].offset + size
        fits = size + piece.size <= _SPAN and size % bundle.alignment(piece.dtype) == 0
        if number > first and not (follows and fits):
            yield range(first, number)
            first, size = number, 0
        size += piece.size
    if pieces:
        yield range(first, len(pieces))


def _segments(
    pieces: list[Piece], span: range, keep: bool, memory: dict[int, Array]
) -> Iterator[_Segment]:
    """Cuts a span into reads. If `keep`, allocates it and gives each piece its `memory`."""
    shard, offset = pieces[span[0]][:2]
    total = sum(pieces[number].size for number in span)
    whole = spans.room(total, offset) if keep else None
    parts: list[tuple[int, int]] = []
    start = end = 0
    for number in span:
        size = pieces[number].size
        if whole is not None:
            memory[number] = whole[end : end + size]
        for done in range(0, size, _SEGMENT):
            parts.append((number, min(_SEGMENT, size - done)))
            end += parts[-1][1]
            if end - start >= _SEGMENT or end == total:
                yield _Segment(
                    shard, offset + start, None if whole is None else whole[start:end], parts
                )
                parts, start = [], end
