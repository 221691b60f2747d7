"""Cuts a tensor of any size into blocks, in C order, however it is sliced and sharded."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from surefoot._zipping import zip_exactly
from surefoot.codec import crc, dtypes, slices
from surefoot.codec.bundle import Piece
from surefoot.codec.dtypes import Array
from surefoot.codec.slices import Region
from surefoot.formats.shards import ShardReader

BLOCK = 1 << 21  # elements


def of_array(whole: Array) -> Iterator[Array]:
    return ((whole[box] if box else whole).reshape(-1) for box in boxes(whole.shape))


def sizes(shape: tuple[int, ...]) -> Iterator[int]:
    """How many elements each block has."""
    return (math.prod(slices.shape_of(box)) for box in boxes(shape))


def of_parts(parts: "list[Part]", shape: tuple[int, ...]) -> Iterator[Array]:
    return (_gather(box, parts) for box in boxes(shape))


class Part:
    """One slice. What successive blocks take from it lies back to back, so it is read in order."""

    def __init__(self, shards: ShardReader, piece: Piece, region: Region) -> None:
        self.piece, self.region = piece, region
        self._shards = shards
        self._offset = piece.offset
        self._crc = 0

    def verifies(self) -> bool:
        """Whether all that was taken matches the checksum."""
        return crc.mask(self._crc) == self.piece.crc

    def take(self, shape: tuple[int, ...]) -> Array:
        raw = np.empty(dtypes.byte_count(self.piece.dtype, shape), np.uint8)
        self._shards.fill(self.piece.shard, self._offset, raw.data)
        self._offset += len(raw)
        self._crc = crc.crc32c(raw.data, self._crc)
        return self._shards.typed(raw, self.piece._replace(shape=shape))


def _gather(box: Region, parts: list[Part]) -> Array:
    block = None
    for part in parts:
        shared = tuple(
            slice(max(a.start, b.start) - a.start, min(a.stop, b.stop) - a.start)
            for a, b in zip_exactly(box, part.region)
        )
        if all(span.start < span.stop for span in shared):
            values = part.take(slices.shape_of(shared))
            if values.shape == slices.shape_of(box):
                block = values
            else:
                block = np.empty(slices.shape_of(box), values.dtype) if block is None else block
                block[shared] = values
    assert block is not None  # The parts cover the tensor.
    return block.reshape(-1)


def boxes(shape: tuple[int, ...]) -> Iterator[Region]:
    """Each is a run of at most `BLOCK` elements in C order."""
    if not shape:
        yield ()
    elif math.prod(shape):
        axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= BLOCK)
        stride = BLOCK // math.prod(shape[axis + 1 :])
        inner = [slice(0, size) for size in shape[axis + 1 :]]
        for outer in itertools.product(*map(range, shape[:axis])):
            for start in range(0, shape[axis], stride):
                rows = slice(start, min(start + stride, shape[axis]))
                yield (*(slice(n, n + 1) for n in outer), rows, *inner)
