"""Carries ranges of bytes between files and memory, on several threads, for every format.

Each thread takes one range at a time all the way: from the file, through the checksum, to its
place, or back.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Union, cast

import numpy as np

from surefoot.codec import crc
from surefoot.codec.bundle import Piece
from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import Memory
from surefoot.codec.wire import MalformedError
from surefoot.errors import DamagedError
from surefoot.formats.read_errors import damage, explained
from surefoot.runtime import distributed_engines, waits
from surefoot.runtime.threads import cores, for_each
from surefoot.storage import Store, handles
from surefoot.storage.local import LocalStore
from surefoot.storage.protocol import Buffer, Sink

_REQUEST = 4 << 20  # one read, by one thread
_SMALL = 1 << 20  # Smaller ranges share a read.
_GAP = 128 << 10  # Skipping so many bytes costs less than another read.
# Neighbours share an allocation, which gets huge pages and so far fewer page faults. It is
# bounded because an array that the caller keeps also keeps its neighbours' memory.
_ALLOCATION = 64 << 20
_PAGE = 4096
_WIDEST = 16  # bytes in an element


class Range(NamedTuple):
    """It must be known to lie within its file, since memory is allocated on its word."""

    offset: int
    size: int
    crc: int | None = None  # a zip's CRC-32
    what: str = ""  # for messages, such as "tensor 'w'"
    shard: int = 0  # which file, if there are several


# All in one call are of one kind. A bundle's `Piece` has a masked CRC-32C.
Placed = Union[Range, Piece]
Files = Union[str, Sequence[str]]


def stride() -> int:
    """So many bytes are checksummed while they are still in the processor's cache.

    Every stride also takes turns at the GIL, so more threads need longer ones.
    """
    return max(2, cores()) << 18


def read(store: Store, files: Files, ranges: Sequence[Placed]) -> list[Array]:
    """Each range's bytes, checked."""
    reading = _Reading(store, files, ranges, cached=False)
    reading.run(keep=True)
    return cast("list[Array]", [reading.targets[number] for number in range(len(ranges))])


def read_into(
    store: Store, files: Files, ranges: Sequence[Placed], targets: Sequence[Memory]
) -> None:
    """Fills each target from its range, and then checks it. No two targets may overlap."""
    reading = _Reading(store, files, ranges, cached=True)
    reading.targets.update(enumerate(targets))
    reading.run()


def verify(store: Store, files: Files, ranges: Sequence[Placed], *, cached: bool = False) -> None:
    """Like `read`, but keeps nothing. `cached` is for bytes that will be read again."""
    _Reading(store, files, ranges, cached).run()


def peek(store: Store, file: str, ranges: Sequence[Range]) -> list[bytes]:
    """The bytes of many small headers, unchecked."""
    return [raw.tobytes() for raw in read(store, file, [Range(*each[:2]) for each in ranges])]


def chunks(store: Store, file: str, whole: Range, size: int = _REQUEST) -> Iterator[Array]:
    """A range in pieces of `size` bytes. None is to be trusted until the last has come."""
    cursor = Cursor(store, file, whole)
    for start in range(0, whole.size, size):
        yield cursor.take(min(size, whole.size - start))
    cursor.check()


def fill(store: Store, file: str, offset: int, view: memoryview) -> None:
    with explained(store, file):
        if view and store.read_into(file, offset, view) < len(view):
            if store.stat(file).size < offset + len(view):
                raise MalformedError("it was cut short while being read")
            raise OSError(errno.EIO, "A read ended before the file did")


def mismatch(store: Store, files: Files, failed: Sequence[Placed]) -> DamagedError:
    first, more = failed[0], f", as do {len(failed) - 1} more" if len(failed) > 1 else ""
    reason = f"{first.what}, at offset {first.offset}, fails its checksum{more}"
    return damage(store, _file(files, first.shard), reason)


class Cursor:
    """Reads one range from start to end, as much at a time as the caller takes."""

    def __init__(self, store: Store, files: Files, whole: Placed) -> None:
        self._store, self._files, self._whole = store, files, whole
        self._file, self._kind = _file(files, whole.shard), _kind_of(whole)
        self._offset, self._sum = whole.offset, 0

    def take(self, size: int) -> Array:
        raw = np.empty(size, np.uint8)
        fill(self._store, self._file, self._offset, raw.data)
        self._offset += size
        if self._whole.crc is not None:
            self._sum = self._kind.update(raw.data, self._sum)
        return raw

    def check(self) -> None:
        """Raises unless all that was taken matches the checksum."""
        if self._whole.crc not in (None, self._kind.stored(self._sum)):
            verify(self._store, self._files, [self._whole])  # It raises if the disk is at fault.
            with explained(self._store, self._file):
                raise OSError(errno.EIO, "It gave different bytes when it was read again")


class _Kind(NamedTuple):
    update: Callable[..., int]
    polynomial: int
    stored: Callable[[int], int]
    gap: int  # A shared read may skip so many bytes.


def _kind_of(placed: Placed) -> _Kind:
    if isinstance(placed, Piece):
        return _Kind(crc.crc32c, crc.CASTAGNOLI, crc.mask, 0)  # Between pieces lie only pieces.
    return _Kind(crc.crc32, crc.ZIP, int, _GAP)


def _file(files: Files, shard: int) -> str:
    return files if isinstance(files, str) else files[shard]


class _Request:
    """One read: of part of a large range, or of small ranges that lie close together."""

    def __init__(self, shard: int, offset: int, end: int, number: int, is_part: bool) -> None:
        self.shard, self.offset, self.end = shard, offset, end
        self.numbers, self.is_part = [number], is_part
        self.target: Memory | None = None
        self.start = 0  # within the target
        self.sums: list[int] = []  # for each of `numbers`


class _Reading:
    def __init__(self, store: Store, files: Files, ranges: Sequence[Placed], cached: bool) -> None:
        self._store, self._files, self._ranges = store, files, ranges
        self._is_cached, self._stride = cached, stride()
        self._step = max(_REQUEST, 4 * self._stride) if cached else _REQUEST
        self._kind = _kind_of(ranges[0] if ranges else Range(0, 0))
        self._spare: list[Array] = []
        self.targets: dict[int, Memory] = {}  # by the number of a range

    def run(self, keep: bool = False) -> None:
        """With `keep`, it allocates the targets."""
        places = [(each.shard, each.offset) for each in self._ranges]
        numbers = sorted(range(len(places)), key=places.__getitem__)
        # The fault may have been in the read and not on the disk, so it has to show twice.
        if (failed := self._attempt(numbers, keep)) and (failed := self._attempt(failed, keep)):
            raise mismatch(self._store, self._files, [self._ranges[n] for n in failed])

    def _attempt(self, numbers: list[int], keep: bool) -> list[int]:
        """Reads these ranges, and returns those that fail their checksums."""
        store, (_, polynomial, stored, _) = self._store, self._kind
        requests = self._plan(numbers, keep)
        carry = functools.partial(self._carry, keep)
        threads, most = store.read_threads, getattr(store, "most_reads", 0)
        with handles.reused() if len(requests) > threads else contextlib.nullcontext():
            for_each(carry, requests, threads, most)
        sums = dict.fromkeys(numbers, 0)
        for request in requests:
            if request.is_part:
                number, size = request.numbers[0], request.end - request.offset
                sums[number] = crc.combine(sums[number], request.sums[0], size, polynomial)
            else:
                sums.update(zip(request.numbers, request.sums))
        return [n for n, own in sums.items() if self._ranges[n].crc not in (stored(own), None)]

    def _plan(self, numbers: list[int], keep: bool) -> list[_Request]:
        requests: list[_Request] = []
        last, gap = None, self._kind.gap
        for number in numbers:
            each = self._ranges[number]
            shard, offset, end = each.shard, each.offset, each.offset + each.size
            if each.size >= _SMALL or (not keep and number in self.targets):
                requests.append(_Request(shard, offset, end, number, is_part=True))
                last = None
            elif (
                last
                and last.shard == shard
                and offset - last.end <= gap
                and end - last.offset <= _REQUEST
            ):
                last.numbers.append(number)
                last.end = end if end > last.end else last.end
            else:
                requests.append(last := _Request(shard, offset, end, number, is_part=False))
        if keep:
            self._allocate([each for each in requests if each.is_part or self._is_solid(each)])
        return [part for request in requests for part in self._cut(request)]

    def _is_solid(self, request: _Request) -> bool:
        """Whether its ranges can stay where they are read: back to back, and each aligned."""
        end = request.offset
        for each in map(self._ranges.__getitem__, request.numbers):
            # An element's width divides its range's size.
            if each.offset != end or (end % _WIDEST and end % math.gcd(each.size, _WIDEST)):
                return False
            end += each.size
        return True

    def _allocate(self, requests: list[_Request]) -> None:
        left = sum(each.end - each.offset + _PAGE for each in requests)
        free = np.empty(0, np.uint8)
        for request in requests:
            size, offset = request.end - request.offset, request.offset
            if size + _PAGE > free.size:
                free = np.empty(max(size + _PAGE, min(left, _ALLOCATION)), np.uint8)
            is_aligned = not (request.is_part and offset % _WIDEST)
            start = self._start_in(free, offset if is_aligned else 0, size)
            request.target, free = free[start : start + size], free[start + size :]
            left -= size + _PAGE
            if request.is_part:
                self.targets[request.numbers[0]] = request.target

    def _start_in(self, memory: Array, offset: int, size: int) -> int:
        """A disk fills memory directly only if it lies in a page as the bytes do in their file.

        Bytes that are read twice, or by several workers, are better off with the page cache.
        """
        shift = 64 if size >= _SMALL and (self._is_cached or distributed_engines.detect()) else 0
        return int(offset + shift - memory.ctypes.data) % _PAGE

    def _cut(self, whole: _Request) -> Iterator[_Request]:
        if not whole.is_part:
            yield whole
            return
        for offset in range(whole.offset, whole.end, self._step):
            end = min(offset + self._step, whole.end)
            part = _Request(whole.shard, offset, end, whole.numbers[0], is_part=True)
            part.target, part.start = self.targets.get(whole.numbers[0]), offset - whole.offset
            yield part

    def _carry(self, keep: bool, request: _Request) -> None:
        file, first = _file(self._files, request.shard), request.offset
        with self._memory_for(request) as memory:
            if request.is_part:
                request.sums = [self._read_part(file, request, memory.data)]
                return
            fill(self._store, file, first, memory.data)
            wanted = map(self._ranges.__getitem__, request.numbers)
            raws = [memory[(start := each.offset - first) : start + each.size] for each in wanted]
            request.sums = list(map(self._kind.update, raws))
            if keep:
                kept = map(np.copy, raws) if request.target is None else raws
                self.targets.update(zip(request.numbers, kept))

    def _read_part(self, file: str, request: _Request, view: memoryview) -> int:
        """Returns its checksum."""
        checksum, store, stride = 0, self._store, self._stride

        def strides() -> Iterator[memoryview]:
            nonlocal checksum
            for done in range(0, len(view), stride):
                start = 0 if request.target is None else done
                yield (part := view[start : start + min(stride, len(view) - done)])
                checksum = self._kind.update(part, checksum)

        along = self._is_cached and isinstance(store, LocalStore) and store.read_along
        if along and along(file, request.offset, strides):
            return checksum
        fill(store, file, request.offset, view)
        return 0 if self._ranges[request.numbers[0]].crc is None else self._kind.update(view)

    @contextlib.contextmanager
    def _memory_for(self, request: _Request) -> Iterator[Array]:
        target, start, size = request.target, request.start, request.end - request.offset
        if isinstance(target, np.ndarray):
            yield target[start : start + size]
        elif target is not None:
            with target.window(start, size) as memory:
                yield memory
        elif size < _GAP:
            yield np.empty(size, np.uint8)
        else:
            try:
                memory = self._spare.pop()
            except IndexError:  # Mapped, since the allocator would keep some for every thread.
                memory = np.frombuffer(mmap.mmap(-1, self._step + _PAGE), np.uint8)
            start = self._start_in(memory, request.offset, size)
            yield memory[start : start + size]
            self._spare.append(memory)


class Outgoing(NamedTuple):
    file: str
    size: int
    ranges: Iterator[Buffer]  # One thread at a time advances it, while another writes the last.


def write(store: Store, files: Sequence[Outgoing], *, threaded: bool = True) -> None:
    """Writes and flushes the files side by side. After an error, those that were finished stay.

    Each file is written in order, which every kind of storage accepts. That costs nothing, since
    a file system lets only one thread at a time write to a file.
    """
    failures: list[BaseException] = []

    def write_file(each: Outgoing) -> None:
        is_shared = threaded and each.size > 4 * _REQUEST and cores() > len(files)
        with _noting(failures), store.create(each.file, each.size) as sink:
            _relay(each.ranges, sink, 2 if is_shared else 1, failures)

    with _noting(failures):
        for_each(write_file, files, len(files) if threaded else 1)


def _relay(
    ranges: Iterator[Buffer], sink: Sink, threads: int, failures: list[BaseException]
) -> None:
    """A thread lets the next one fetch a range only once its own turn to write has come."""
    fetching, writing = threading.RLock(), threading.RLock()

    def carry(_: int) -> None:
        with _noting(failures):
            while not failures:
                with fetching:
                    if (data := next(ranges, None)) is None:
                        return
                    while not writing.acquire(timeout=waits.WAKE):  # Ctrl-C may have left it held.
                        if failures:
                            return
                try:
                    if not failures:
                        with _noting(failures):
                            sink.write(data)
                finally:
                    writing.release()
                del data

    try:
        with _noting(failures):
            for_each(carry, range(threads), threads)
    finally:
        with writing:  # After Ctrl-C, the file must not be closed under a thread that writes.
            pass
    if failures:
        raise failures[0]


@contextlib.contextmanager
def _noting(failures: list[BaseException]) -> Iterator[None]:
    """One thread's failure stops all the others."""
    try:
        yield
    except BaseException as error:
        failures.append(error)
        raise
