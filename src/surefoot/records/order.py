"""The order in which one worker gets its records, and the position in it.

Files are dealt to lanes, and a window takes some records from each lane and shuffles them. A
position is where each lane stood when the window began, so it stays small. Saved positions depend
on every rule and constant here: changing one needs a new `VERSION`.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from surefoot.codec.framing import OVERHEAD
from surefoot.errors import DamagedError
from surefoot.records.files import RecordFile
from surefoot.records.scanner import Gap, Stretch, scan
from surefoot.runtime.logging import log

VERSION = 1
LANES = 8
WINDOW_BYTES = 1 << 30


class Part(NamedTuple):
    """The records of a file whose numbers leave `phase` when divided by `stride`."""

    file: RecordFile
    stride: int = 1
    phase: int = 0


class Cursor(NamedTuple):
    part: int = 0
    record: int = 0
    offset: int = 0


class Position(NamedTuple):
    epoch: int = 0
    window: int = 0
    skipped: int = 0  # Damaged records passed in this epoch.
    cursors: tuple[Cursor, ...] = ()  # Empty at the start of an epoch.


class Window(NamedTuple):
    start: Position
    records: list[bytes]
    # The sources are in the order from before shuffling.
    sources: Sequence[tuple[RecordFile, range]] = ()
    order: Sequence[int] = ()

    def source_of(self, index: int) -> tuple[RecordFile, int]:
        index = self.order[index] if self.order else index
        for file, numbers in self.sources:
            if index < len(numbers):
                return file, numbers[index]
            index -= len(numbers)
        raise IndexError(index)


def share(parts: list[Part], worker: int, workers: int) -> list[Part]:
    """Whole files as far as they go round evenly; the rest are shared record by record."""
    even = len(parts) - len(parts) % workers
    return parts[worker:even:workers] + [
        Part(file, stride * workers, phase + stride * ((worker + turn) % workers))
        for turn, (file, stride, phase) in enumerate(parts[even:])
    ]


@dataclasses.dataclass
class Order:
    shuffle: int
    seed: int
    epochs: int | None
    skip_damaged: int
    max_record_bytes: int
    gaps: dict[Gap, None] = dataclasses.field(default_factory=dict)

    def lanes(self, parts: int) -> int:
        return min(LANES, parts, self.shuffle) or 1

    def windows(self, parts: list[Part], worker: int, start: Position) -> Iterator[Window]:
        """`worker` keeps the workers from shuffling alike."""
        while self.epochs is None or start.epoch < self.epochs:
            is_empty = not start.cursors
            for window in self._epoch(parts, worker, start):
                is_empty = False
                yield window
            if is_empty:  # Every later epoch would be empty too, and there may be no last one.
                return
            start = Position(start.epoch + 1)

    def _epoch(self, parts: list[Part], worker: int, start: Position) -> Iterator[Window]:
        epoch, skipped = start.epoch, start.skipped

        def on_gap(gap: Gap) -> None:
            nonlocal skipped
            skipped += gap.lost
            self._report(gap, skipped)

        if self.shuffle:
            parts = [parts[n] for n in self._permutation(len(parts), worker, epoch)]
        count = self.lanes(len(parts))
        lanes = [
            _Lane(parts[n::count], cursor, self.max_record_bytes, on_gap)
            for n, cursor in enumerate(start.cursors or [Cursor()] * count)
        ]
        for number in itertools.count(start.window):
            start = Position(epoch, number, skipped, tuple(lane.cursor for lane in lanes))
            records: list[bytes] = []
            sources = []
            for turn, lane in enumerate(lanes):
                quota = (self.shuffle - len(records)) // (count - turn)
                for file, numbers, taken in lane.take(quota, WINDOW_BYTES // count):
                    records += taken
                    sources.append((file, numbers))
            if not records:
                return
            order = self._permutation(len(records), worker, epoch, number) if self.shuffle else ()
            yield Window(start, [records[n] for n in order] or records, sources, order)

    def _permutation(self, size: int, *context: int) -> list[int]:
        # NumPy keeps the stream of this generator, unlike its newer ones, the same for ever.
        words = [word for n in (self.seed, *context) for word in divmod(n, 1 << 32)]
        return list(np.random.RandomState(words).permutation(size).tolist())

    def _report(self, gap: Gap, skipped: int) -> None:
        if skipped > self.skip_damaged:
            remedy = "pass skip_damaged=N to read past up to N damaged records"
            if self.skip_damaged:
                remedy = f"raise skip_damaged: this makes {skipped}, and it is {self.skip_damaged}"
            raise DamagedError(
                f"{gap}.", path=gap.path, remedy=f"Restore the file from a copy, or {remedy}."
            )
        if gap not in self.gaps:
            self.gaps[gap] = None
            log.warning("%s. Skipping to the next good record.", gap)


class _Lane:
    """Reads its parts one after another. `cursor` is just past the last record taken."""

    def __init__(
        self, parts: list[Part], cursor: Cursor, limit: int, on_gap: Callable[[Gap], None]
    ) -> None:
        self.cursor = cursor
        self._parts, self._limit, self._on_gap = parts, limit, on_gap
        self._scan: Iterator[Stretch | Gap] | None = None
        self._records: list[bytes] = []
        self._used = 0

    def take(self, quota: int, room: int) -> Iterator[tuple[RecordFile, range, list[bytes]]]:
        """`quota` records, or just enough to fill `room` bytes. With no quota, what is near."""
        while room > 0 and self._refill():
            file, stride, phase = self._parts[self.cursor.part]
            part, record, offset = self.cursor
            first = self._used + (phase - record) % stride
            taken = self._records[first : first + quota * stride if quota else None : stride]
            if quota and (room := room - sum(map(len, taken))) <= 0:
                sizes = list(itertools.accumulate(map(len, taken)))
                del taken[bisect.bisect_left(sizes, room + sizes[-1]) + 1 :]
            stop = first + (len(taken) - 1) * stride + 1 if taken else len(self._records)
            passed = self._records[self._used : stop]
            numbers = range(record + first - self._used, record + len(passed), stride)
            offset += sum(map(len, passed)) + OVERHEAD * len(passed)
            self.cursor, self._used = Cursor(part, record + len(passed), offset), stop
            if taken:
                yield file, numbers, taken
                if (quota := quota - len(taken)) <= 0:
                    return

    def _refill(self) -> bool:
        while self._used == len(self._records):
            part, record, offset = self.cursor
            if part >= len(self._parts):
                return False
            self._scan = self._scan or scan(self._parts[part].file, self._limit, record, offset)
            found = next(self._scan, None)
            if found is None:
                self.cursor, self._scan = Cursor(part + 1), None
            elif isinstance(found, Gap):
                self._on_gap(found)
            else:
                self.cursor = Cursor(part, found.record, found.offset)
                self._records, self._used = found.records, 0
        return True
