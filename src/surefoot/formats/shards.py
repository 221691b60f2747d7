"""Reads and checksums runs of bytes in data files, on several threads, straight into place."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from surefoot import _threads
from surefoot._text import quoted
from surefoot.codec import bundle, crc, dtypes, strings
from surefoot.codec.bundle import Piece
from surefoot.codec.dtypes import Array
from surefoot.codec.wire import MalformedError
from surefoot.errors import SurefootError
from surefoot.formats import spans
from surefoot.formats.reading import damage
from surefoot.storage import Store
from surefoot.storage.local import LocalStore

# Neighbours share an allocation, which gets huge pages and so far fewer page faults. It is
# bounded because an array that the caller keeps also keeps its neighbours' memory.
_SPAN = 64 << 20
_STRIDE = 512 << 10
_SEGMENT = 4 << 20  # one read, on one thread


class _Segment(NamedTuple):
    shard: int
    offset: int
    memory: Array | None  # None when only verifying
    parts: list[tuple[int, int]]  # back to back: a piece's number, and how many of its bytes


class ShardReader:
    def __init__(
        self, store: Store, files: Sequence[str], big_endian: bool, cached: bool = False
    ) -> None:
        """`cached` is for bytes that are read twice, and so go through the system's cache."""
        self._is_cached = cached
        self._store = store
        self._files = files
        self._big_endian = big_endian

    def read(self, pieces: Sequence[Piece], *, keep: bool = True) -> dict[Piece, Array]:
        """Verifies `pieces`, and returns their values if `keep`. Their sizes must fit the files."""
        values: dict[Piece, Array] = {}
        self._twice(pieces, lambda wanted: self._attempt(wanted, keep, values))
        return values

    def read_into(self, targets: Mapping[Piece, Array]) -> None:
        def attempt(pieces: Sequence[Piece]) -> list[Piece]:
            segments = [
                _Segment(piece.shard, piece.offset + start, part, [(number, len(part))])
                for number, piece in enumerate(pieces)
                for start in range(0, piece.size, _SEGMENT)
                for part in [targets[piece][start : start + _SEGMENT]]
            ]
            sums = self._sums(segments, len(pieces))
            return [piece for piece, found in zip(pieces, sums) if found != piece.crc]

        self._twice(sorted(targets), attempt)

    def _twice(
        self, pieces: Sequence[Piece], attempt: Callable[[Sequence[Piece]], list[Piece]]
    ) -> None:
        # The fault may have been in the read and not on the disk, so it has to show twice.
        if (failed := attempt(pieces)) and (failed := attempt(failed)):
            piece = failed[0]
            what = f"tensor {quoted(piece.name)}" if piece.name else "its header"
            more = f", as do {len(failed) - 1} more" if len(failed) > 1 else ""
            reason = f"{what}, at offset {piece.offset}, fails its checksum{more}"
            raise damage(self._store, self._files[piece.shard], reason)

    def _attempt(
        self, pieces: Sequence[Piece], keep: bool, values: dict[Piece, Array]
    ) -> list[Piece]:
        """Adds what verifies to `values`, and returns what does not."""
        failed = []
        fixed = [piece for piece in pieces if dtypes.BY_NAME[piece.dtype].width]
        fixed.sort(key=operator.itemgetter(0, 1, 2))
        memory: dict[int, Array] = {}
        segments = [s for span in _spans(fixed) for s in _segments(fixed, span, keep, memory)]
        for number, (piece, found) in enumerate(zip(fixed, self._sums(segments, len(fixed)))):
            if found != piece.crc:
                failed.append(piece)
            elif keep:
                values[piece] = self.typed(memory[number], piece)
        for piece in pieces if len(fixed) < len(pieces) else ():
            if not dtypes.BY_NAME[piece.dtype].width:
                if (items := self._read_strings(piece)) is None:
                    failed.append(piece)
                elif keep:
                    values[piece] = items
        return failed

    def _sums(self, segments: list[_Segment], count: int) -> list[int]:
        """Reads the segments, and gives the masked checksum of each piece."""
        sums: dict[int, list[int]] = {}
        _threads.for_each(
            lambda n: sums.setdefault(n, self._checksums(segments[n])),
            range(len(segments)),
            self._store.read_threads,
        )
        crcs = [0] * count
        for position, segment in enumerate(segments):
            for (number, size), value in zip(segment.parts, sums[position]):
                crcs[number] = crc.combine(crcs[number], value, size) if crcs[number] else value
        return list(map(crc.mask, crcs))

    def fill(self, shard: int, offset: int, view: memoryview) -> None:
        spans.fill(self._store, self._files[shard], offset, view)

    def _checksums(self, segment: _Segment) -> list[int]:
        if self._is_cached and (found := self._checksums_in_strides(segment)):
            return found
        memory = segment.memory
        if memory is None:
            size = sum(size for _, size in segment.parts)
            # A plain allocation is out of step with the file's pages, and so is read by the cache.
            memory = np.empty(size, "u1") if self._is_cached else spans.room(size, segment.offset)
        view, start, sums = memory.data, 0, []
        self.fill(segment.shard, segment.offset, view)
        for _, size in segment.parts:
            sums.append(crc.crc32c(view[start : start + size]))
            start += size
        return sums

    def _checksums_in_strides(self, segment: _Segment) -> list[int] | None:
        """Checksums each stride while the processor still has it, which saves a third."""
        if not isinstance(self._store, LocalStore) or len(segment.parts) > _SEGMENT // _STRIDE:
            return None
        sums: list[int] = []

        def strides() -> Iterator[memoryview]:
            is_kept, end = segment.memory is not None, 0
            memory = (np.empty(_STRIDE, "u1") if segment.memory is None else segment.memory).data
            for _, size in segment.parts:
                checksum = 0
                for done in range(0, size, _STRIDE):
                    start = end + done if is_kept else 0
                    yield (view := memory[start : start + min(_STRIDE, size - done)])
                    checksum = crc.crc32c(view, checksum)
                sums.append(checksum)
                end += size

        file = self._files[segment.shard]
        return sums if self._store.read_along(file, segment.offset, strides) else None

    def typed(self, raw: Array, piece: Piece) -> Array:
        if self._big_endian:
            unit = dtypes.BY_NAME[piece.dtype].width // (2 if "complex" in piece.dtype else 1)
            raw.view(f"u{unit}").byteswap(inplace=True)
        try:
            return np.ndarray(piece.shape, dtypes.numpy_dtype(piece.dtype), raw)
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
    shard = end = -1
    for number, piece in enumerate(pieces):
        follows = piece.offset == end and piece.shard == shard and size + piece.size <= _SPAN
        if number > first and not (
            follows and (not size % spans.WIDEST or _is_aligned(size, piece))
        ):
            yield range(first, number)
            first, size = number, 0
        size += piece.size
        shard, end = piece.shard, piece.offset + piece.size
    if pieces:
        yield range(first, len(pieces))


def _is_aligned(start: int, piece: Piece) -> bool:
    return start % bundle.alignment(piece.dtype) == 0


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
        if size and end + size - start < _SEGMENT and end + size < total:
            parts.append((number, size))
            end += size
            continue
        for done in range(0, size, _SEGMENT):
            parts.append((number, min(_SEGMENT, size - done)))
            end += parts[-1][1]
            if end - start >= _SEGMENT or end == total:
                yield _Segment(
                    shard, offset + start, None if whole is None else whole[start:end], parts
                )
                parts, start = [], end
