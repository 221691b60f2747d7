"""The copy that lets training go on while a save is written."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from surefoot import _memory
from surefoot._threads import for_each
from surefoot._zipping import zip_exactly
from surefoot.codec.dtypes import Array, byte_count
from surefoot.codec.tensors import SMALL, Dense, Source, untie
from surefoot.state.capturing import Captured
from surefoot.state.sources import BlockSource, Index

_ALIGNMENT = 64
_JOINED = 16  # small tensors, which are copied as one


class _Copy(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    parts: list[Array]

    def chunks(self) -> Iterator[Array]:
        return iter(self.parts)


class _Packed(NamedTuple):
    """The small tensors' copies, back to back. They serve for as long as the structure stays."""

    structure: tuple[list[str], list[str], list[tuple[int, ...]]]
    view: memoryview
    copies: dict[str, Dense]

    @staticmethod
    def of(small: dict[str, Dense], buffer: Array, earlier: _Packed | None) -> _Packed:
        found = small.values()
        structure = list(small), [each[0] for each in found], [each[1] for each in found]
        if earlier and earlier.structure == structure:
            return earlier
        view, copies, start = buffer.data, {}, 0
        for name, (dtype, shape, size, _, _) in small.items():
            copies[name] = Dense(dtype, shape, size, view[start : start + size], None)
            start += size
        return _Packed(structure, view, copies)

    def fill(self, small: dict[str, Dense]) -> None:
        memories, start = [each.memory for each in small.values()], 0
        for first in range(0, len(memories), _JOINED):
            data = b"".join(memories[first : first + _JOINED])
            self.view[start : start + len(data)] = data
            start += len(data)


class Snapshotter:
    """Copies tensors into one buffer, which is kept since touching new memory is slow."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        """Lets go of the buffer. It is freed once the last snapshot is dropped too."""
        self._buffer: Array = np.empty(0, np.uint8)
        self._pinned = False
        self._packed: _Packed | None = None

    def take(self, captured: Captured) -> Captured:
        """Overwrites the previous snapshot, which must have been finished with.

        Raises `MemoryError` if the copy would not fit.
        """
        distinct, ties = untie(captured.tensors)
        if ties:
            once = self.take(dataclasses.replace(captured, tensors=dict(distinct))).tensors
            tied = {name: once[ties.get(name, name)] for name in captured.tensors}
            return dataclasses.replace(captured, tensors=tied)
        small = {name: each for name, each in captured.tensors.items() if type(each) is Dense}
        has_others = len(small) < len(captured.tensors)
        changing = {
            name: source
            for name, source in (captured.tensors.items() if has_others else ())
            if name not in small and not (isinstance(source, BlockSource) and source.frozen)
        }
        sources = changing.values()
        sizes = [byte_count(source.dtype, source.shape) for source in sources]
        offset = _aligned(sum([each.size for each in small.values()]))
        streams = {s.stream for s in sources if isinstance(s, BlockSource) and s.stream}
        needed = offset + sum(map(_aligned, sizes))
        # The buffer is kept only if the copy ends well. After Ctrl-C a thread may yet write to it.
        buffer, pinned, packed = self._buffer, self._pinned, self._packed
        self.release()
        if needed > buffer.size or (streams and not pinned):
            packed = None
            del buffer  # The old buffer goes first, so that two never exist at once.
            if not _memory.fits(needed):
                raise MemoryError
            buffer = next(iter(streams)).pinned(needed) if streams else np.empty(needed, "u1")
            pinned = bool(streams)

        copies: dict[str, Source] = dict(captured.tensors)
        packed = _Packed.of(small, buffer, packed)
        copies.update(packed.copies)
        serial: list[tuple[BlockSource, Index, Array]] = []
        jobs: list[Callable[[], None]] = [functools.partial(_copy_each, serial, packed, small)]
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
                # For a small block, threads would only fight for the GIL.
                if length < SMALL or not source.is_thread_safe or source.stream:
                    serial.append((source, index, part))
                else:
                    jobs.append(functools.partial(source.copy, index, part))
        try:
            for_each(lambda job: job(), jobs)
        finally:  # Even after an error, no device may be left writing to the buffer.
            for stream in streams:
                stream.synchronize()
        self._buffer, self._pinned, self._packed = buffer, pinned, packed
        return dataclasses.replace(captured, tensors=copies)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _copy_each(
    blocks: list[tuple[BlockSource, Index, Array]], packed: _Packed, small: dict[str, Dense]
) -> None:
    packed.fill(small)
    for source, index, out in blocks:
        source.copy(index, out)
