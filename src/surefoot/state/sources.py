"""Tensors' bytes, a bounded block at a time."""

from __future__ import annotations

import ctypes
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from surefoot.codec.dtypes import BY_NAME, Array
from surefoot.codec.tensors import SMALL, Dense, Source

# A block is well under a chunk's limit, since an allocator holds on to several freed blocks.
BLOCK_BYTES = 4 << 20
_STRINGS_PER_CHUNK = 4096

Index = tuple["int | slice", ...]


class Stream(Protocol):
    """A device's queue, whose copies to the host finish some time after they are asked for."""

    def pinned(self, size: int) -> Array:
        """Allocates host memory that the device can copy to directly."""

    def synchronize(self) -> None: ...


class BlockSource(ABC):
    """A tensor of fixed-width elements, whose blocks can be read in any order."""

    stream: Stream | None = None
    is_thread_safe = True  # Whether two threads may read such tensors at once.
    frozen = False  # Whether its bytes cannot change while it lives, so that it needs no snapshot.

    def __init__(self, dtype: str, shape: tuple[int, ...], width: int, viewed: bool) -> None:
        # Blocks that are views cost no memory, and memcpy is faster on large ones.
        self._limit = BLOCK_BYTES * (8 if viewed else 1)
        self._extent, self._width = shape, width
        self.size = math.prod(shape) * width
        known = dtype in BY_NAME
        self.dtype = dtype if known else "uint8"
        self.shape = shape if known else (*shape, width)

    @abstractmethod
    def read(self, index: Index) -> Array:
        """A block's little-endian bytes. The empty index is the whole tensor."""

    def location(self) -> Hashable:
        """Equal for two living sources of one type and shape only if they read the same memory."""
        return id(self)

    def copy(self, index: Index, out: Array) -> None:
        """Where there is a `stream`, `out` is filled only once that has been synchronized."""
        out[:] = self.read(index)

    def blocks(self, limit: int | None = None) -> Iterator[tuple[Index, int]]:
        """Each block's index and size in bytes, in C order."""
        limit = limit or self._limit
        if self.size <= limit or not self._extent:
            if self.size:
                yield (), self.size
            return
        # Cut along the first axis whose rows fit in a block.
        axis, row = 0, self.size // self._extent[0]
        while row > limit and axis + 1 < len(self._extent):
            axis += 1
            row //= self._extent[axis]
        length, step = self._extent[axis], max(1, limit // row)
        for outer in itertools.product(*map(range, self._extent[:axis])):
            for start in range(0, length, step):
                stop = min(start + step, length)
                yield (*outer, slice(start, stop)), (stop - start) * row

    def chunks(self) -> Iterator[Array]:
        if 0 < self.size <= self._limit:  # Most tensors fit in one block, and need no generator.
            return iter((self.read(()),))
        return (self.read(index) for index, _ in self.blocks())


class ArraySource(BlockSource):
    """A NumPy array, or anything whose slices NumPy can convert."""

    def __init__(self, array: Any, dtype: str, width: int, frozen: bool = False) -> None:
        viewed = isinstance(array, np.ndarray) and array.flags.c_contiguous and not _may_swap(array)
        super().__init__(dtype, tuple(array.shape), width, viewed)
        self._array, self._viewed, self.frozen = array, viewed, frozen

    def read(self, index: Index) -> Array:
        block = np.asarray(self._array[index] if index else self._array)
        if not self._viewed and _may_swap(block):
            block = block.astype(block.dtype.newbyteorder("<"), order="C", copy=False)
        return block.ravel().view(np.uint8)

    def location(self) -> Hashable:
        array = self._array
        if isinstance(array, np.ndarray) and self.size > SMALL:
            return array.ctypes.data, array.strides, array.dtype, self.frozen
        return id(array)


def tie(tensors: dict[str, Source]) -> dict[str, Source]:
    """Gives the names that stand for the same memory one source, so that it is written once."""
    locations = list(map(_location, tensors.values()))
    if len(set(locations)) == len(locations):
        return tensors
    firsts: dict[Hashable, Source] = {}
    return {
        name: firsts.setdefault((location, source.dtype, source.shape), source)
        for (name, source), location in zip(tensors.items(), locations)
    }


def _location(source: Source) -> Hashable:
    if type(source) is Dense:  # Asking NumPy for an address takes as long as saving the array.
        memory = source.memory
        return id(memory) if type(memory) is np.ndarray else ctypes.addressof(memory)
    return source.location() if isinstance(source, BlockSource) else id(source)


class Part(NamedTuple):
    """What one device holds of a sharded tensor, as do `replicas - 1` others."""

    start: tuple[int, ...]
    source: BlockSource
    replica: int
    replicas: int


class Sharded(NamedTuple):
    """A tensor that is spread over workers, with this worker's parts of it."""

    dtype: str
    shape: tuple[int, ...]
    parts: list[Part]

    @property
    def is_thread_safe(self) -> bool:
        return all(part.source.is_thread_safe for part in self.parts)

    def chunks(self) -> Iterator[Array]:
        """Only where this worker has it all."""
        return self.parts[0].source.chunks()


def sharded(dtype: str, shape: tuple[int, ...], width: int, parts: list[Part]) -> Sharded:
    if dtype in BY_NAME:
        return Sharded(dtype, shape, parts)
    return Sharded("uint8", (*shape, width), parts)


class StringSource:
    def __init__(self, array: Array, dtype: str = "string") -> None:
        self.dtype = dtype
        self.shape: tuple[int, ...] = array.shape
        self._array = array

    def chunks(self) -> Iterator[Array]:
        items = iter(self._array.flat)
        count = max(1, min(_STRINGS_PER_CHUNK, BLOCK_BYTES // max(1, self._array.itemsize)))
        while batch := [_as_bytes(item) for item in itertools.islice(items, count)]:
            yield np.array(batch, object)


def _may_swap(array: Array) -> bool:
    return array.dtype.byteorder == ">" or array.dtype.names is not None


def _as_bytes(item: str | bytes) -> bytes:
    return item.encode("utf-8", "surrogatepass") if isinstance(item, str) else bytes(item)
