"""The copy that lets training go on while a save is written."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import SMALL, Dense, Source, untie
from surefoot.runtime import resources, threads
from surefoot.state.capture import Captured
from surefoot.state.sources import BlockSource, Index

_ALIGNMENT = 64
_JOINED = 16  # small tensors, which are copied as one


class _Copy(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    parts: list[Array]

    def chunks(self) -> Iterator[Array]:
        return iter(self.parts)


class _Block(NamedTuple):
    source: BlockSource
    where: Index
    size: int
    parts: list[Array]  # those of its tensor's copy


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
    """Copies tensors into buffers, which are kept since touching new memory is slow."""

    def __init__(self) -> None:
        self.release()

    def release(self) -> None:
        """Lets go of the buffers. They are freed once the last snapshot is dropped too."""
        self._buffer: Array = np.empty(0, np.uint8)
        self._pinned: list[Array] = []  # for what comes from a device with a stream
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
        copies: dict[str, Source] = dict(captured.tensors)
        on_host: list[_Block] = []
        on_device: list[_Block] = []
        for name, source in captured.tensors.items() if len(small) < len(copies) else ():
            if isinstance(source, BlockSource):
                if not source.frozen:
                    copies[name] = copy = _Copy(source.dtype, source.shape, [])
                    blocks = on_device if source.stream else on_host
                    blocks += [_Block(source, *block, copy.parts) for block in source.blocks()]
            elif name not in small:
                parts = [chunk.copy() for chunk in source.chunks()]
                copies[name] = _Copy(source.dtype, source.shape, parts)
        streams = {block.source.stream for block in on_device if block.source.stream}
        start = _aligned(sum([each.size for each in small.values()]))
        needed = start + sum(_aligned(block.size) for block in on_host)
        sizes = _pinned_sizes([_aligned(block.size) for block in on_device])

        # The buffers are kept only if the copy ends well. After Ctrl-C a thread may yet write.
        buffer, pinned, packed = self._buffer, self._pinned, self._packed
        self.release()
        # What is outgrown goes first, so that the old and the new never exist at once.
        if needed > buffer.size:
            buffer, packed = np.empty(0, np.uint8), None
        kept = list(itertools.takewhile(lambda pair: pair[0].size == pair[1], zip(pinned, sizes)))
        pinned, lacking = [each for each, _ in kept], sizes[len(kept) :]
        if not resources.fits((0 if buffer.size else needed) + sum(lacking)):
            raise MemoryError
        buffer = buffer if buffer.size else np.empty(needed, np.uint8)
        pinned += [next(iter(streams)).pinned(size) for size in lacking]

        packed = _Packed.of(small, buffer, packed)
        copies.update(packed.copies)
        serial = _place(on_device, pinned)
        jobs: list[Callable[[], None]] = [functools.partial(_copy_each, serial, packed, small)]
        for source, index, out in _place(on_host, [buffer[start:]]):
            # For a small block, threads would only fight for the GIL.
            if out.size < SMALL or not source.is_thread_safe:
                serial.append((source, index, out))
            else:
                jobs.append(functools.partial(source.copy, index, out))
        try:
            threads.for_each(lambda job: job(), jobs, max(2, threads.cores()))
        finally:  # Even after an error, no device may be left writing to a buffer.
            for stream in streams:
                stream.synchronize()
        self._buffer, self._pinned, self._packed = buffer, pinned, packed
        return dataclasses.replace(captured, tensors=copies)


def _pinned_sizes(blocks: list[int]) -> list[int]:
    """Buffers that hold these blocks in order. PyTorch rounds each up to a power of two."""
    sizes, left, free = [], sum(blocks), 0
    for size in blocks:
        if size > free:
            free = max(1 << left.bit_length() - 1, 1 << (size - 1).bit_length())
            sizes.append(free)
        left, free = left - size, free - size
    return sizes


def _place(blocks: list[_Block], buffers: list[Array]) -> list[tuple[BlockSource, Index, Array]]:
    """Gives each block the next free bytes, in the first buffer that still has enough."""
    placed, others, free = [], iter(buffers), np.empty(0, np.uint8)
    for source, index, size, parts in blocks:
        if size > free.size:
            free = next(others)
        parts.append(free[:size])
        placed.append((source, index, parts[-1]))
        free = free[_aligned(size) :]
    return placed


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _copy_each(
    blocks: list[tuple[BlockSource, Index, Array]], packed: _Packed, small: dict[str, Dense]
) -> None:
    packed.fill(small)
    for source, index, out in blocks:
        source.copy(index, out)
