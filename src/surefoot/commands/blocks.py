"""Reads a tensor of any size in blocks, in C order, however it is sliced and sharded."""

import errno
import itertools
import math
from collections.abc import Iterator

import numpy as np

from surefoot.codec import crc, dtypes, slices
from surefoot.codec.bundle import Piece
from surefoot.codec.dtypes import Array
from surefoot.codec.slices import Region
from surefoot.commands.inventory import Item
from surefoot.commands.progress import Progress
from surefoot.run import reading
from surefoot.run.bundle_reader import BundleReader
from surefoot.run.shard_reader import ShardReader

BLOCK = 1 << 21  # elements


class Tensors:
    def __init__(self, item: Item, progress: Progress) -> None:
        self._location = item.location._replace(store=progress.watching(item.location.store))
        self.reader = self._location.reader()
        self.infos = self.reader.tensors

    def stored_size(self, name: str) -> int:
        if isinstance(self.reader, BundleReader):
            return sum(piece.size for piece in self.reader.contents.pieces[name])
        return dtypes.byte_count(*self.infos[name])

    def blocks(self, name: str) -> Iterator[Array]:
        """Flat arrays, cut alike for all tensors of one shape.

        A checksum covers a whole tensor, so trust no block until the last has come.
        """
        reader, (dtype, shape) = self.reader, self.infos[name]
        if not (isinstance(reader, BundleReader) and dtypes.BY_NAME[dtype].width):
            whole = reader.read([name])[name]  # Strings, and V1's values, parse only as a whole.
            yield from (
                whole[box].reshape(-1) if box else whole.reshape(-1) for box in _boxes(shape)
            )
            return
        store = self._location.store
        reader.require_data(reader.contents.pieces[name])
        shards = ShardReader(store, reader.files, reader.contents.big_endian)
        with reading.explained(store, self._location.first_file):
            parts = [_Part(shards, piece, shape) for piece in reader.contents.pieces[name]]
            reading.require_cover(name, [part.region for part in parts], shape)
        for box in _boxes(shape):
            yield _gather(box, parts)
        for part in parts:
            if crc.mask(part.crc) != part.piece.crc:
                shards.read([part.piece], keep=False)  # Raises, if the fault is on the disk.
                with reading.explained(store, reader.files[part.piece.shard]):
                    raise OSError(errno.EIO, "It gave different bytes when it was read again")


class _Part:
    """What successive boxes share with a slice lies back to back in it, so it is read in order."""

    def __init__(self, shards: ShardReader, piece: Piece, shape: tuple[int, ...]) -> None:
        self.piece = piece
        self.region = slices.region(piece.extents or ((0, -1),) * len(shape), shape)
        self.crc = 0
        self._shards = shards
        self._offset = piece.offset

    def take(self, shape: tuple[int, ...]) -> Array:
        raw = np.empty(dtypes.byte_count(self.piece.dtype, shape), np.uint8)
        self._shards.fill(self.piece.shard, self._offset, raw.data)
        self._offset += len(raw)
        self.crc = crc.crc32c(raw.data, self.crc)
        return self._shards.typed(raw, self.piece._replace(shape=shape))


def _gather(box: Region, parts: list[_Part]) -> Array:
    block = None
    for part in parts:
        shared = tuple(
            slice(max(a.start, b.start) - a.start, min(a.stop, b.stop) - a.start)
            for a, b in zip(box, part.region, strict=True)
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


def _boxes(shape: tuple[int, ...]) -> Iterator[Region]:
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


def as_numbers(block: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return block.astype(np.complex128 if block.dtype.kind == "c" else np.float64)
