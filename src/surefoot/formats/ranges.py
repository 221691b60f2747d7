"""Carries ranges of bytes between files and memory, on several threads, for every format.

Each thread takes one range at a time all the way: from the file, through the checksum, to its
place, or back.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Union

import numpy as np

from surefoot import _engines, _threads
from surefoot.codec import crc
from surefoot.codec.bundle import Piece
from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import Memory
from surefoot.codec.wire import MalformedError
from surefoot.errors import DamagedError
from surefoot.formats.reading import damage, explained
from surefoot.storage import Store
from surefoot.storage.local import LocalStore
from surefoot.storage.protocol import Buffer, Sink

_REQUEST = 4 << 20  # one read, by one thread
_SMALL = 1 << 20  # Smaller ranges share a read, and are copied out of it.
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
    return max(2, _threads.cores()) << 18


def read(store: Store, files: Files, ranges: Sequence[Placed]) -> list[Array]:
    """Each range's bytes, checked."""
    memory = _allocate(ranges)
    _Reading(store, files, ranges, memory, cached=False).run()
    return memory


def read_into(
    store: Store, files: Files, ranges: Sequence[Placed], targets: Sequence[Memory]
) -> None:
    """Fills each target from its range, and then checks it. No two targets may overlap."""
    _Reading(store, files, ranges, targets, cached=True).run()


def verify(store: Store, files: Files, ranges: Sequence[Placed], *, cached: bool = False) -> None:
    """Like `read`, but keeps nothing. `cached` is for bytes that will be read again."""
    _Reading(store, files, ranges, [None] * len(ranges), cached).run()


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


def _kind_of(placed: Placed) -> _Kind:
    if isinstance(placed, Piece):
        return _Kind(crc.crc32c, crc.CASTAGNOLI, crc.mask)
    return _Kind(crc.crc32, crc.ZIP, int)


def _file(files: Files, shard: int) -> str:
    return files if isinstance(files, str) else files[shard]


class _Request:
    """One read: of part of a large range, or of small ranges that lie close together."""

    def __init__(self, shard: int, offset: int, end: int, number: int, is_part: bool) -> None:
        self.shard, self.offset, self.end = shard, offset, end
        self.numbers, self.is_part = [number], is_part
        self.sums: list[int] = []  # for each of `numbers`


class _Reading:
    def __init__(
        self,
        store: Store,
        files: Files,
        ranges: Sequence[Placed],
        targets: Sequence[Memory | None],
        cached: bool,
    ) -> None:
        self._store, self._files, self._ranges, self._targets = store, files, ranges, targets
        self._is_cached, self._stride = cached, stride()
        self._step = max(_REQUEST, 4 * self._stride) if cached else _REQUEST
        self._spare: list[Array] = []
        self._kind = _kind_of(ranges[0] if ranges else Range(0, 0))

    @functools.cached_property
    def _is_direct(self) -> bool:
        return not (self._is_cached or _engines.detect())

    def run(self) -> None:
        places = [(each.shard, each.offset) for each in self._ranges]
        numbers = sorted(range(len(places)), key=places.__getitem__)
        # The fault may have been in the read and not on the disk, so it has to show twice.
        if (failed := self._attempt(numbers)) and (failed := self._attempt(failed)):
            raise mismatch(self._store, self._files, [self._ranges[n] for n in failed])

    def _attempt(self, numbers: list[int]) -> list[int]:
        """Reads these ranges, and returns those that fail their checksums."""
        requests, store, (_, polynomial, stored) = self._plan(numbers), self._store, self._kind
        _threads.for_each(
            self._carry, requests, store.read_threads, getattr(store, "most_reads", 0)
        )
        sums = dict.fromkeys(numbers, 0)
        for request in requests:
            if request.is_part:
                number, size = request.numbers[0], request.end - request.offset
                sums[number] = crc.combine(sums[number], request.sums[0], size, polynomial)
            else:
                sums.update(zip(request.numbers, request.sums))
        return [n for n, found in sums.items() if self._ranges[n].crc not in (None, stored(found))]

    def _plan(self, numbers: list[int]) -> list[_Request]:
        requests: list[_Request] = []
        step, last = self._step, None
        for number in numbers:
            each = self._ranges[number]
            shard, offset, end = each.shard, each.offset, each.offset + each.size
            if each.size >= _SMALL:
                cuts = range(offset, end, step)
                requests += [_Request(shard, n, min(n + step, end), number, True) for n in cuts]
                last = None
            elif (
                last
                and last.shard == shard
                and offset - last.end <= _GAP
                and end - last.offset <= _REQUEST
            ):
                last.numbers.append(number)
                last.end = max(last.end, end)
            else:
                requests.append(last := _Request(shard, offset, end, number, False))
        return requests

    def _carry(self, request: _Request) -> None:
        file, size = _file(self._files, request.shard), request.end - request.offset
        if request.is_part:
            whole, target = self._ranges[request.numbers[0]], self._targets[request.numbers[0]]
            with _window(target, request.offset - whole.offset, size) as memory:
                update = _no_sum if whole.crc is None else self._kind.update
                request.sums = [self._read_part(file, request.offset, size, memory, update)]
            return
        with self._scratch(size, request.offset) as shared:
            fill(self._store, file, request.offset, shared.data)
            for number in request.numbers:
                each, target = self._ranges[number], self._targets[number]
                start = each.offset - request.offset
                raw = shared[start : start + each.size]
                request.sums.append(self._kind.update(raw.data))
                if isinstance(target, np.ndarray):
                    target[:] = raw
                elif target is not None:
                    with target.window(0, each.size) as memory:
                        memory[:] = raw

    def _read_part(
        self, file: str, offset: int, size: int, memory: Array | None, update: Callable[..., int]
    ) -> int:
        """Returns the checksum. Without `memory`, the bytes are not kept."""
        checksum, store, stride = 0, self._store, self._stride

        def strides(view: memoryview) -> Iterator[memoryview]:
            nonlocal checksum
            for done in range(0, size, stride):
                start = 0 if memory is None else done
                yield (part := view[start : start + min(stride, size - done)])
                checksum = update(part, checksum)

        with self._scratch(size if memory is None else 0, offset) as scratch:
            view = (scratch if memory is None else memory).data
            along = self._is_cached and isinstance(store, LocalStore) and store.read_along
            if along and along(file, offset, lambda: strides(view)):
                return checksum
            fill(store, file, offset, view)
            return update(view, 0)

    @contextlib.contextmanager
    def _scratch(self, size: int, offset: int) -> Iterator[Array]:
        """Mapped, since the allocator would keep a few such buffers for every thread, for good."""
        if size < _GAP:
            yield np.empty(size, np.uint8)
            return
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = np.frombuffer(mmap.mmap(-1, self._step + _PAGE), np.uint8)
        # Memory that is out of step with the file's pages is filled through the cache.
        start = (offset + (0 if self._is_direct else 64)) % _PAGE
        yield memory[start : start + size]
        self._spare.append(memory)


def _no_sum(data: memoryview, checksum: int) -> int:
    return 0


def _window(
    target: Memory | None, start: int, size: int
) -> contextlib.AbstractContextManager[Array | None]:
    if target is None or isinstance(target, np.ndarray):
        return contextlib.nullcontext(None if target is None else target[start : start + size])
    return target.window(start, size)


def _allocate(ranges: Sequence[Placed]) -> list[Array]:
    """A large range is placed in a page as it is in the file, so that a disk can fill it directly.

    Workers that read much the same are better off with the page cache.
    """
    found: list[Array] = []
    sizes = [each.size for each in ranges]
    is_direct = max(sizes, default=0) >= _SMALL and not _engines.detect()
    left = sum([size + (_PAGE if size >= _SMALL else _WIDEST) for size in sizes])
    block, address, end = np.empty(0, np.uint8), 0, 0
    for each, size in zip(ranges, sizes):
        unit = _PAGE if size >= _SMALL else _WIDEST
        if end + unit + size > block.size:
            block = np.empty(max(unit + size, min(left, _ALLOCATION)), np.uint8)
            address, end = block.ctypes.data, 0
        place = each.offset if is_direct and not each.offset % _WIDEST else 0
        start = end + (place - address - end) % unit
        end, left = start + size, left - unit - size
        found.append(block[start:end])
    return found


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
        is_shared = threaded and each.size > 4 * _REQUEST and _threads.cores() > len(files)
        with _noting(failures), store.create(each.file, each.size) as sink:
            _relay(each.ranges, sink, 2 if is_shared else 1, failures)

    _threads.for_each(write_file, files, len(files) if threaded else 1)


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
                    while not writing.acquire(timeout=0.05):  # Ctrl-C may have left it held.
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
            _threads.for_each(carry, range(threads), threads)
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
