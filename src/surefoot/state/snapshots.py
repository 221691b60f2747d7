"""The copy that lets training go on while a save is written."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from surefoot import _memory
from surefoot._threads import for_each
from surefoot._zipping import zip_exactly
from surefoot.codec.dtypes import Array, byte_count
from surefoot.codec.tensors import Source
from surefoot.state.capturing import Captured
from surefoot.state.sources import BlockSource, Index

_ALIGNMENT = 64
# A smaller block costs more in Python than in copying, so threads would only fight for the GIL.
_SMALL_BYTES = 64 << 10


class _Copy(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    parts: list[Array]

    def chunks(self) -> Iterator[Array]:
        return iter(self.parts)


class Snapshotter:
    """Copies tensors into one buffer, which is kept since touching new memory is slow."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        """Lets go of the buffer. It is freed once the last snapshot is dropped too."""
        self._buffer: Array = np.empty(0, np.uint8)
        self._pinned = False

    def take(self, captured: Captured) -> Captured:
        """Overwrites the previous snapshot, which must have been finished with.

        Raises `MemoryError` if the copy would not fit.
        """
        changing = {
            name: source
            for name, source in captured.tensors.items()
            if not (isinstance(source, BlockSource) and source.frozen)
        }
        sources = changing.values()
        sizes = [byte_count(source.dtype, source.shape) for source in sources]
        streams = {s.stream for s in sources if isinstance(s, BlockSource) and s.stream}
        needed = sum(map(_aligned, sizes))
        # The buffer is kept only if the copy ends well. After Ctrl-C a thread may yet write to it.
        buffer, pinned = self._buffer, self._pinned
        self.release()
        if needed > buffer.size or (streams and not pinned):
            del buffer  # The old buffer goes first, so that two never exist at once.
            if not _memory.fits(needed):
                raise MemoryError
            buffer = next(iter(streams)).pinned(needed) if streams else np.empty(needed, "u1")
            pinned = bool(streams)

        copies: dict[str, Source] = dict(captured.tensors)
        serial: list[tuple[BlockSource, Index, Array]] = []
        jobs: list[Callable[[], None]] = [functools.partial(_copy_each, serial)]
        offset = 0
        for (name, source), size in zip_exactly(changing.items(), sizes):
            out = buffer[offset : offset + size]
            offset += _aligned(size)
            if not isinstance(source, BlockSource):
                copies[name] = _Copy(
                    source.dtype, source.shape, [c.copy() for c in source.chunks()]
                )
                continue
            copies[name] = _Copy(source.dtype, source.shape, [out] if size else [])
            start = 0
            for index, length in source.blocks():
                part = out if length == size else out[start : start + length]
                start += length
                if length < _SMALL_BYTES or not source.is_thread_safe or source.stream:
                    serial.append((source, index, part))
                else:
                    jobs.append(functools.partial(source.copy, index, part))
        try:
            for_each(lambda job: job(), jobs)
        finally:  # Even after an error, no device may be left writing to the buffer.
            for stream in streams:
                stream.synchronize()
        self._buffer, self._pinned = buffer, pinned
        return dataclasses.replace(captured, tensors=copies)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _copy_each(blocks: list[tuple[BlockSource, Index, Array]]) -> None:
    for source, index, out in blocks:
        source.copy(index, out)
