"""The reader of a checkpoint whose tensors are joined from pieces that several ranks saved."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from surefoot.codec import blocks, slices, trees
from surefoot.codec.dtypes import Array, TensorInfo, numpy_dtype
from surefoot.codec.slices import Region
from surefoot.codec.wire import RefusedError
from surefoot.formats.foreign import ForeignReader
from surefoot.formats.read_errors import explained, known_names
from surefoot.formats.view_reader import MAX_NAMES
from surefoot.runtime import threads
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import byte_size, printable


class Piece(NamedTuple):
    region: Region
    open: Callable[[], tuple[ForeignReader, str]]  # the reader that has it, and its name there

    def blocks(self) -> Iterator[Array]:
        reader, name = self.open()
        return reader.blocks(name)


class Joined:
    """A tensor whose pieces are known to fill it exactly, and to lie within their files.

    If it `is_flat`, they are runs of its elements, in order. They may have another type than it.
    """

    def __init__(
        self,
        info: TensorInfo,
        slot: trees.Slot,
        pieces: Callable[[], Sequence[Piece]],
        is_flat: bool = False,
    ) -> None:
        self.info, self.slot, self.pieces, self.is_flat = info, slot, pieces, is_flat

    def blocks(self) -> Iterator[Array]:
        dtype, shape, pieces = numpy_dtype(self.info.dtype), self.info.shape, self.pieces()
        if len(pieces) == 1 and not self.is_flat:
            found = pieces[0].blocks()
        elif self.is_flat:
            found = _in_a_row(pieces, shape)
        else:
            found = _side_by_side(pieces, shape, dtype)
        return (block.astype(dtype, copy=False) for block in found)


def unjoined(reader: ForeignReader, leaf: Any, keys: object = ()) -> Any:
    """A leaf of another reader's tree, as a leaf of a `JoinedReader`'s."""
    if not isinstance(leaf, trees.Slot):
        return leaf
    info = reader.tensors[leaf.name]
    piece = Piece(tuple(slice(0, size) for size in info.shape), lambda: (reader, leaf.name))
    return Joined(info, leaf, lambda: [piece])


class JoinedReader(ForeignReader):
    """Its tree is made on first use, since a listing needs only its summary."""

    only: str | None = None  # the entry that stands for the whole tree, if the tree has it

    @abstractmethod
    def value(self) -> dict[Any, Any]:
        """The tree, with a `Joined` for each tensor."""

    @functools.cached_property
    def _contents(self) -> tuple[trees.Plain, dict[str, Joined]]:
        joined: dict[str, Joined] = {}
        repeats: collections.Counter[str] = collections.Counter()
        size = 0

        def place(leaf: Any, keys: tuple[Any, ...]) -> Any:
            nonlocal size
            if type(leaf) is not Joined:
                return leaf
            path = "/".join(map(str, keys)) or "value"
            if (size := size + len(path)) > MAX_NAMES:
                limit = byte_size(MAX_NAMES)
                raise RefusedError(f"its tensors' names are over the limit of {limit}")
            name = path = printable(path)
            while name in joined:
                repeats[path] += 1
                name = f"{path}#{repeats[path] + 1}"
            joined[name] = leaf
            return leaf.slot.renamed(name)

        with explained(self.reference.store, self.reference.index_file):
            value = self.value()
            value = value.get(self.only, value) if self.only else value
            return trees.Plain(trees.rebuild(value, place)), joined

    @property
    def tree(self) -> trees.Plain:  # type: ignore[override]
        return self._contents[0]

    @functools.cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:  # type: ignore[override]
        return {name: each.info for name, each in self._contents[1].items()}

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        wanted = known_names(self.path, names, self.tensors)
        arrays: dict[str, Array] = {}

        def fill(task: tuple[str, Piece]) -> None:
            name, piece = task
            joined = self._contents[1][name]
            if name not in arrays:
                reader, own = piece.open()
                whole = reader.read([own])[own].reshape(joined.info.shape)
                arrays[name] = whole.astype(numpy_dtype(joined.info.dtype), copy=False)
                return
            target = (arrays[name].reshape(-1) if joined.is_flat else arrays[name])[piece.region]
            # The blocks come first, so that they are read to the end, where they are checked.
            for block, box in zip_exactly(piece.blocks(), blocks.boxes(target.shape)):
                target[box] = block.reshape(slices.shape_of(box))

        tasks = []
        for name in wanted:
            joined = self._contents[1][name]
            if len(pieces := joined.pieces()) != 1:
                arrays[name] = np.empty(joined.info.shape, numpy_dtype(joined.info.dtype))
            tasks += [(name, piece) for piece in pieces]
        threads.for_each(fill, tasks, self.reference.store.read_threads)
        return {name: arrays[name] for name in wanted}

    def blocks(self, name: str) -> Iterator[Array]:
        return self._contents[1][known_names(self.path, [name], self.tensors)[0]].blocks()


class _Elements:
    """Hands out the elements of some blocks in other amounts."""

    def __init__(self, source: Iterator[Array]) -> None:
        self._source = source
        self._rest: Array = np.empty(0)

    def take(self, count: int) -> Array:
        parts = []
        while count:
            rest = self._rest if len(self._rest) else next(self._source)
            parts.append(rest[:count])
            self._rest = rest[count:]
            count -= len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def finish(self) -> None:
        """A checksum is compared once the last block has gone."""
        collections.deque(self._source, 0)


def _in_a_row(pieces: Sequence[Piece], shape: tuple[int, ...]) -> Iterator[Array]:
    elements = _Elements(itertools.chain.from_iterable(piece.blocks() for piece in pieces))
    yield from map(elements.take, blocks.sizes(shape))
    elements.finish()


def _side_by_side(
    pieces: Sequence[Piece], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Iterator[Array]:
    """What successive blocks take from a piece lies back to back, so each is read in order."""
    begun: dict[int, _Elements] = {}
    for box in blocks.boxes(shape):
        block: Array = np.empty(slices.shape_of(box), dtype)
        for number, piece in enumerate(pieces):
            if not (shared := slices.overlap(box, piece.region)):
                continue
            if number not in begun:
                begun[number] = _Elements(piece.blocks())
            sizes = slices.shape_of(shared)
            values = begun[number].take(math.prod(sizes)).reshape(sizes)
            if sizes == block.shape:
                block = values
            else:
                block[slices.within(shared, box)] = values
            if all(a.stop == b.stop for a, b in zip_exactly(shared, piece.region)):
                begun.pop(number).finish()
        yield block.reshape(-1)
