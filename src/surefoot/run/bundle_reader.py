"""Reads a V2 checkpoint, Surefoot's or TensorFlow's."""

from collections.abc import Iterable
from typing import Any

from surefoot._text import quoted
from surefoot.errors import NotFoundError
from surefoot.formats import bundle, manifest, slices
from surefoot.formats.bundle import Piece
from surefoot.formats.dtypes import Array
from surefoot.formats.table import Table
from surefoot.formats.wire import MalformedError
from surefoot.run import names, reading
from surefoot.run.shard_reader import ShardReader
from surefoot.storage import Store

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

    def verify(self) -> None:
        self._fetch([p for pieces in self.contents.pieces.values() for p in pieces], keep=False)
        with reading.explained(self._store, self._index):
            for name, pieces in self.contents.pieces.items():
                if pieces[0].extents is not None:
                    regions = [self._region(piece) for piece in pieces]
                    reading.require_cover(name, regions, self.tensors[name].shape)

    def _region(self, piece: Piece) -> slices.Region:
        return slices.region(piece.extents or (), self.tensors[piece.name].shape)

    def _whole(self, name: str, values: dict[Piece, Array]) -> Array:
        pieces = self.contents.pieces[name]
        if pieces[0].extents is None:
            return values[pieces[0]]
        parts = [(self._region(piece), values[piece]) for piece in pieces]
        return reading.assemble(name, parts, self.tensors[name])

    def _fetch(self, pieces: list[Piece], *, keep: bool) -> dict[Piece, Array]:
        needed: dict[int, int] = {}
        for number, (size, header_size, crc) in enumerate(
            self.manifest.shards if self.manifest else ()
        ):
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
                present = self._store.list()
            missing = next((self.files[n] for n in needed if self.files[n] not in present), None)
            if missing is None:
                raise
            raise reading.damage(
                self._store, self._index, f"{quoted(missing)} is missing"
            ) from None

    def _require_size(self, file: str, needed: int) -> None:
        with reading.explained(self._store, file):
            if (size := self._store.stat(file).size) < needed:
                raise MalformedError(f"it is cut short, at {size} bytes of {needed}")
