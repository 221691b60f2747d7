"""Large files on Linux, past the page cache: filling it takes longer than the disk does."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import queue
import sys

import numpy as np

from surefoot.runtime import threads
from surefoot.storage import progress, retry
from surefoot.storage.descriptors import PlainFile, flush_descriptor

assert sys.platform == "linux"

import fcntl  # noqa: E402

WORTHWHILE_SIZE = 16 << 20
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2 << 20, 4 << 20
_FLUSHED_EARLY = 64 << 20
_PROBE = 64 << 10
_BLOCKS = 6
_THREADS = 3
_ALIGNMENT = 4096
_HUGE_PAGE = 2 << 20
_MADV_WIPEONFORK = 18
_TMPFS = 0x01021994


def _reserve(descriptor: int, size: int) -> bool:
    """False where room cannot be reserved. Raises where there is too little.

    Asking for more than is free would fill the disk, for every process, before it failed.
    """
    before = _free_bytes(descriptor)
    if before is not None and before < size:
        if not _allocate(descriptor, _PROBE):
            return False
        # Some mounts make their free space up. A figure that follows an allocation is real.
        after = _free_bytes(descriptor)
        if after is not None and after != before and after + _PROBE < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return _allocate(descriptor, size)


def _free_bytes(descriptor: int) -> int | None:
    try:
        status = os.fstatvfs(descriptor)
    except OSError:
        return None
    # Root may also use the blocks that the file system holds back.
    return (status.f_bavail if os.geteuid() else status.f_bfree) * status.f_frsize


def _allocate(descriptor: int, size: int) -> bool:
    """False where that is unsupported. (`os.posix_fallocate` would then write every block.)"""
    libc = ctypes.CDLL(None, use_errno=True)
    fallocate = getattr(libc, "fallocate64", None) or libc.fallocate
    if fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)) == 0:
        return True
    code = ctypes.get_errno()
    if retry.is_full(error := OSError(code, os.strerror(code))) or code == errno.EFBIG:
        raise error
    return False


def _is_in_memory(descriptor: int) -> bool:
    status = (ctypes.c_long * 32)()  # A `struct statfs` starts with the kind of file system.
    return ctypes.CDLL(None).fstatfs(descriptor, status) == 0 and status[0] == _TMPFS


def _set_direct(descriptor: int, direct: bool) -> bool:
    try:
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | (os.O_DIRECT if direct else 0))
    except OSError:
        return False
    return True


def _memory(size: int) -> memoryview:
    """In huge pages where it can be: a disk may take them twice as fast as scattered ones."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    try:
        # Direct I/O is unsafe from pages that a forking data loader would share until written.
        memory.madvise(_MADV_WIPEONFORK)
        memory.madvise(mmap.MADV_HUGEPAGE)
    except (OSError, AttributeError):
        return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_SHARED))
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    return memoryview(memory)[start : start + size]


def read_uncached(descriptor: int, offset: int, view: memoryview) -> int:
    """Fills the start of `view` straight from a local disk, if that pays. Returns how much."""
    address = np.frombuffer(view, np.uint8).ctypes.data
    if (address - offset) % _ALIGNMENT or not os.major(os.fstat(descriptor).st_dev):
        return 0
    head = -offset % _ALIGNMENT
    end = len(view) - (len(view) - head) % _ALIGNMENT
    try:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # No reading ahead.
        if _is_cached(descriptor, offset + head, end - head):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_NORMAL)
            return 0
        if os.preadv(descriptor, [view[:head]], offset) < head or not _set_direct(descriptor, True):
            return 0
        return head + os.preadv(descriptor, [view[head:end]], offset + head)
    except (OSError, AttributeError):
        return 0  # The plain read that follows reports what is really wrong.
    finally:
        _set_direct(descriptor, False)


def _is_cached(descriptor: int, offset: int, size: int) -> bool:
    """Going by one page. Asking fetches that page, so it is a different one each time."""
    place = offset + int.from_bytes(os.urandom(4), "little") % size
    try:
        os.preadv(descriptor, [bytearray(1)], place, os.RWF_NOWAIT)
    except BlockingIOError:
        return False
    return True


class DirectFile(PlainFile):
    """The caller copies into aligned blocks, and threads write the blocks out.

    Blocks land out of order, which mounts of buckets refuse. Those cannot reserve room either,
    so where reserving or direct I/O is refused this is a `PlainFile`.
    """

    def __init__(self, descriptor: int, size: int) -> None:
        super().__init__(descriptor)
        self._size = size
        # Touching new memory is slow, so a smaller file gets smaller blocks.
        self._block_size = min(max(_SMALLEST_BLOCK, 1 << (size >> 8).bit_length()), _LARGEST_BLOCK)
        self._begun = False
        self._threads: list[threads.Task] = []
        self._free: queue.SimpleQueue[memoryview] = queue.SimpleQueue()
        self._full: queue.SimpleQueue[tuple[memoryview, int, int] | None] = queue.SimpleQueue()
        self._block: memoryview | None = None
        self._filled = self._offset = 0
        self._error: BaseException | None = None

    def _begin(self) -> None:
        self._begun = True
        # A file system in memory has no cache to pass by, so the blocks would be a second copy.
        if _is_in_memory(self._descriptor):
            # There, reserving adds a tenth to the time, and is only for when room may run out.
            if (_free_bytes(self._descriptor) or 0) < self._size * threads.cores():
                _reserve(self._descriptor, self._size)
            return
        if not (_reserve(self._descriptor, self._size) and _set_direct(self._descriptor, True)):
            return
        memory = _memory(self._block_size * _BLOCKS)
        for start in range(0, len(memory), self._block_size):
            self._free.put(memory[start : start + self._block_size])
        started = (threads.start_helper(self._drain, "disk") for _ in range(_THREADS))
        self._threads.extend(filter(None, started))
        if not self._threads:
            _set_direct(self._descriptor, False)

    def write(self, data: memoryview, /) -> int:
        if not self._begun:
            self._begin()
        if not self._threads:
            return super().write(data)
        if self._error:
            raise self._error
        if self._block is None:
            self._block = self._free.get()
        count = min(len(data), self._block_size - self._filled)
        # NumPy copies without the GIL; a memoryview would hold it.
        np.asarray(self._block)[self._filled : self._filled + count] = np.asarray(data[:count])
        self._filled += count
        if self._filled == self._block_size:
            self._send()
        return count

    def _send(self) -> None:
        if self._block is not None:
            self._full.put((self._block, self._filled + -self._filled % _ALIGNMENT, self._offset))
            self._offset += self._filled
            self._block, self._filled = None, 0

    def _drain(self) -> None:
        while job := self._full.get():
            block, count, offset = job
            try:
                if not self._error:
                    self._write_at(block[:count], offset)
                    # A file of many small tensors leaves the disk idle, so it can flush meanwhile.
                    if self._size < _FLUSHED_EARLY and self._full.empty():
                        flush_descriptor(self._descriptor)
            except BaseException as error:
                self._error = error
            self._free.put(block)

    def _write_at(self, data: memoryview, offset: int) -> None:
        while data:
            try:
                count = os.pwrite(self._descriptor, data, offset)
            except OSError as error:
                # The device wants another alignment, or a short write has spoilt ours.
                if error.errno != errno.EINVAL or not _set_direct(self._descriptor, False):
                    raise
                count = os.pwrite(self._descriptor, data, offset)
            if not count:
                raise OSError(errno.EIO, "The file system accepted no bytes")
            data, offset = data[count:], offset + count
            progress.note()

    def _stop(self) -> None:
        for _ in range(_THREADS):  # Ctrl-C may have kept a started thread off the list.
            self._full.put(None)
        for thread in self._threads:
            thread.join()

    def finish(self, flush: bool) -> None:
        if self._threads:
            self._send()
            self._stop()
            if self._error:
                raise self._error
            os.ftruncate(self._descriptor, self._offset)  # The last block was padded.
        super().finish(flush)

    def close(self) -> None:
        self._stop()  # First, or a late block could land in whichever file gets this descriptor.
        super().close()
