"""Reads a V2 checkpoint, Surefoot's or TensorFlow's."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from surefoot._text import quoted
from surefoot.codec import bundle, dtypes, manifest, slices
from surefoot.codec.bundle import Piece
from surefoot.codec.dtypes import Array
from surefoot.codec.table import Table
from surefoot.codec.tensors import Window
from surefoot.codec.wire import MalformedError
from surefoot.errors import NotFoundError
from surefoot.run import names, reading
from surefoot.run.shard_reader import ShardReader
from surefoot.storage import Store, find

_BATCH_BYTES = 256 << 20  # read at once, of which windows may keep only a little
_MAX_SHARING = 16


def _parse(table: Table) -> tuple[manifest.Manifest | None, Any, bundle.Contents]:
    found = manifest.read(table)  # First, so that a newer format is never taken for damage.
    contents = bundle.parse_index(table.items())
    if found and len(found.shards) != contents.shard_count:
        raise MalformedError("its manifest and its header disagree")
    return found, found and manifest.read_tree(table), contents


class BundleReader:
    """Holds the parsed index, and no handle."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._index = prefix + names.INDEX
        self.path = store.locate(prefix)
        self.manifest, self.tree, self.contents = reading.from_table(store, self._index, _parse)
        self.tensors = self.contents.tensors
        count = self.contents.shard_count
        self.files = [names.data_file(prefix, shard, count) for shard in range(count)]

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        wanted = reading.known_names(self.path, names, self.tensors)
        values = self._fetch([p for name in wanted for p in self.contents.pieces[name]], keep=True)
        with reading.explained(self._store, self._index):
            return {name: self._whole(name, values) for name in wanted}

    def read_windows(self, windows: Iterable[Window]) -> dict[Window, Array]:
        """Reads only the slices that reach into the windows."""
        found: dict[Window, Array] = {}
        batch: dict[Window, list[Piece]] = {}
        size, ordered = 0, sorted(windows)
        for position, window in enumerate(ordered):
            box = self._box(window)
            pieces = self.contents.pieces[window[0]]
            batch[window] = [p for p in pieces if slices.overlap(self._region(p), box) is not None]
            size += sum(piece.size for piece in batch[window])
            following = ordered[position + 1][0] if position + 1 < len(ordered) else None
            if following is None or (size > _BATCH_BYTES and following != window[0]):
                found.update(self._cut(batch))
                batch, size = {}, 0
        return found

    def _cut(self, batch: dict[Window, list[Piece]]) -> dict[Window, Array]:
        values = self._fetch(list({p for pieces in batch.values() for p in pieces}), keep=True)
        found = {}
        for window, pieces in batch.items():
            box, parts = self._box(window), []
            for piece in pieces:
                region = self._region(piece)
                both = slices.overlap(region, box) or ()
                part = values[piece][slices.within(both, region)]
                parts.append((slices.within(both, box), part))
            shape = slices.shape_of(box)
            if 0 not in shape:
                with reading.explained(self._store, self._index):
                    reading.require_cover(window[0], [region for region, _ in parts], shape)
            # Always a copy, since a view would keep all that was read with it.
            found[window] = np.empty(shape, dtypes.numpy_dtype(self.tensors[window[0]].dtype))
            for region, part in parts:
                found[window][region] = part
        return found

    def _box(self, window: Window) -> slices.Region:
        name, extents = window
        shape = self.tensors[name].shape
        return slices.region((*extents, *[(0, -1)] * (len(shape) - len(extents))), shape)

    def verify(self) -> None:
        self._fetch([p for pieces in self.contents.pieces.values() for p in pieces], keep=False)
        with reading.explained(self._store, self._index):
            for name, pieces in self.contents.pieces.items():
                if pieces[0].extents is not None:
                    regions = [self._region(piece) for piece in pieces]
                    reading.require_cover(name, regions, self.tensors[name].shape)

    def require_data(self, pieces: Iterable[Piece]) -> None:
        """Raises `DamagedError` unless the data files are long enough to hold `pieces`."""
        ordered = sorted(pieces, key=lambda piece: piece.offset + piece.size)
        for piece in {piece.shard: piece for piece in ordered}.values():  # One look at each file.
            file = self.files[piece.shard]
            try:
                self._require_size(file, piece.offset + piece.size)
            except NotFoundError:
                self._fetch([piece], keep=False)  # It tells damage from pruning.

    def with_data_in(self, store: Store) -> "BundleReader":
        """Reads a copy of the data files, which can so be verified before it has an index."""
        other = copy.copy(self)
        other._store = store
        return other

    def _region(self, piece: Piece) -> slices.Region:
        return self._box((piece.name, piece.extents or ()))

    def _whole(self, name: str, values: dict[Piece, Array]) -> Array:
        pieces = self.contents.pieces[name]
        if pieces[0].extents is None:
            return values[pieces[0]]
        parts = [(self._region(piece), values[piece]) for piece in pieces]
        return reading.assemble(name, parts, self.tensors[name])

    def _fetch(self, pieces: list[Piece], *, keep: bool) -> dict[Piece, Array]:
        needed: dict[int, int] = {}
        used = {0, *(piece.shard for piece in pieces)}
        for number, (size, header_size, crc) in enumerate(
            self.manifest.shards if self.manifest else ()
        ):
            if keep and number not in used:  # Or every worker would look into every other's file.
                continue
            needed[number] = size
            pieces.append(Piece(number, 0, header_size, crc, "uint8", (header_size,), name=""))
        for piece in pieces:
            needed[piece.shard] = max(needed.get(piece.shard, 0), piece.offset + piece.size)
        # Tied weights may share bytes, but each gets memory of its own.
        if keep and sum(piece.size for piece in pieces) > _MAX_SHARING * sum(needed.values()):
            raise reading.damage(self._store, self._index, "its tensors overlap")
        try:
            for number, size in needed.items():  # Before any memory is allocated on their word.
                self._require_size(self.files[number], size)
            shards = ShardReader(self._store, self.files, self.contents.big_endian)
            return shards.read(pieces, keep=keep)
        except NotFoundError:
            # Pruning takes the index first, so with the index still there this is damage.
            with reading.explained(self._store, self._index):
                self._store.stat(self._index)
                files = (self.files[number] for number in needed)
                missing = next((file for file in files if not find(self._store, file)), None)
            if missing is None:
                raise
            raise reading.damage(
                self._store, self._index, f"{quoted(missing)} is missing"
            ) from None

    def _require_size(self, file: str, needed: int) -> None:
        with reading.explained(self._store, file):
            if (size := self._store.stat(file).size) < needed:
                raise MalformedError(f"it is cut short, at {size} bytes of {needed}")
