"""Reads a bundle's tensors, and checks each against the checksum in the index."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from surefoot.codec import blocks, bundle, dtypes, manifest, slices, strings
from surefoot.codec.bundle import Piece
from surefoot.codec.dtypes import Array
from surefoot.codec.table import Table
from surefoot.codec.tensors import Memory, Window
from surefoot.codec.wire import MalformedError
from surefoot.errors import SurefootError
from surefoot.formats import ranges, read_errors, table_files
from surefoot.formats.bundle import INDEX, data_file
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, find, outages

_BATCH_BYTES = 256 << 20  # read at once, of which windows may keep only a little
_MAX_SHARING = 16  # A read allocates so many times what is stored,
_FREE_COPIES = 256 << 20  # or else so much for the copies of tied tensors.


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
        self._index = prefix + INDEX
        self.path = store.locate(prefix)
        self.manifest, self.tree, self.contents = table_files.from_table(store, self._index, _parse)
        self.tensors = self.contents.tensors
        count = self.contents.shard_count
        self.data_files = [data_file(prefix, shard, count) for shard in range(count)]

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        wanted = read_errors.known_names(self.path, names, self.tensors)
        firsts = self._firsts(wanted)
        values = self._fetch(self._store, self._pieces_of(firsts), keep=True)
        with read_errors.explained(self._store, self._index):
            arrays = {name: self._whole(name, values) for name in firsts}
        return self._under_each_name(wanted, arrays) if self._ties else arrays

    @functools.cached_property
    def _ties(self) -> dict[str, str]:
        return bundle.ties_in(self.contents)

    def _firsts(self, names: Iterable[str]) -> list[str]:
        """One name for each tensor, however many it has."""
        return list(dict.fromkeys(self._ties.get(n, n) for n in names) if self._ties else names)

    def _pieces_of(self, names: Iterable[str]) -> list[Piece]:
        return [piece for name in names for piece in self.contents.pieces[name]]

    def _under_each_name(self, names: list[str], arrays: dict[str, Array]) -> dict[str, Array]:
        """Tied names get copies, unless those would dwarf the file. Then they share, read-only."""
        found = {name: arrays[self._ties.get(name, name)] for name in names}
        stored = sum(array.nbytes for array in arrays.values())
        total = sum(array.nbytes for array in found.values())
        copies, seen = total <= max(_MAX_SHARING * stored, _FREE_COPIES), set()
        for name, array in found.items():
            if id(array) in seen and copies:
                found[name] = array.copy()
            elif id(array) in seen:
                array.flags.writeable = False
            seen.add(id(array))
        return found

    @property
    def is_slow(self) -> bool:
        return self._store.is_remote or outages.may_hang(self.path)

    def check(self, names: Iterable[str]) -> None:
        wanted = self._firsts(read_errors.known_names(self.path, names, self.tensors))
        pieces = self._pieces_of(wanted)
        self._require_room(self._store, pieces, keep=True)
        swapped = self.contents.big_endian
        read_pieces(self._store, self.data_files, pieces, swapped, keep=False, cached=True)
        self._require_cover(wanted)

    def is_in_one_piece(self, name: str) -> bool:
        return self.contents.pieces[name][0].extents is None and not self.contents.big_endian

    def read_into(self, targets: Mapping[str, Memory]) -> None:
        pieces = [self.contents.pieces[name][0] for name in targets]
        ranges.read_into(self._store, self.data_files, pieces, list(targets.values()))

    def regions(self, name: str) -> Iterator[tuple[slices.Region, Array]]:
        boxes = blocks.boxes(self.tensors[name].shape)
        for block, box in zip(self.blocks(name), boxes):  # The blocks are checked as they run out.
            yield box, block.reshape(slices.shape_of(box))

    def read_windows(self, windows: Iterable[Window]) -> dict[Window, Array]:
        """Reads only the slices that reach into the windows."""
        found: dict[Window, Array] = {}
        batch: dict[Window, list[Piece]] = {}
        size, ordered = 0, sorted(windows)
        for position, window in enumerate(ordered):
            box = self._box(window)
            pieces = self._pieces_of(self._firsts([window[0]]))
            batch[window] = [p for p in pieces if slices.overlap(self._region(p), box) is not None]
            size += sum(piece.size for piece in batch[window])
            following = ordered[position + 1][0] if position + 1 < len(ordered) else None
            if following is None or (size > _BATCH_BYTES and following != window[0]):
                found.update(self._cut(batch))
                batch, size = {}, 0
        return found

    def _cut(self, batch: dict[Window, list[Piece]]) -> dict[Window, Array]:
        wanted = list({piece for pieces in batch.values() for piece in pieces})
        values = self._fetch(self._store, wanted, keep=True)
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
                with read_errors.explained(self._store, self._index):
                    slices.require_cover(window[0], [region for region, _ in parts], shape)
            # Always a copy, since a view would keep all that was read with it.
            found[window] = np.empty(shape, dtypes.numpy_dtype(self.tensors[window[0]].dtype))
            for region, part in parts:
                found[window][region] = part
        return found

    def _box(self, window: Window) -> slices.Region:
        name, extents = window
        shape = self.tensors[name].shape
        return slices.region((*extents, *[(0, -1)] * (len(shape) - len(extents))), shape)

    def verify(self, copy: Store | None = None) -> None:
        everything = self._pieces_of(self._firsts(self.tensors))
        self._fetch(copy or self._store, everything, keep=False)
        self._require_cover(self.tensors)

    def _require_cover(self, names: Iterable[str]) -> None:
        with read_errors.explained(self._store, self._index):
            for name in names:
                if (pieces := self.contents.pieces[name])[0].extents is not None:
                    regions = [self._region(piece) for piece in pieces]
                    slices.require_cover(name, regions, self.tensors[name].shape)

    def stored_size(self, name: str) -> int:
        return sum(piece.size for piece in self.contents.pieces[name])

    def blocks(self, name: str) -> Iterator[Array]:
        pieces, (dtype, shape) = self.contents.pieces[name], self.tensors[name]
        if not dtypes.BY_NAME[dtype].width:  # Strings parse only as a whole.
            yield from blocks.of_array(self.read([name])[name])
            return
        self._require_sizes(self._store, _ends(pieces))
        regions = [self._region(piece) for piece in pieces]
        with read_errors.explained(self._store, self._index):
            slices.require_cover(name, regions, shape)
        # What successive blocks take from one slice lies back to back, so each is read in order.
        cursors = [ranges.Cursor(self._store, self.data_files, piece) for piece in pieces]
        for box in blocks.boxes(shape):
            parts = []
            for piece, region, cursor in zip(pieces, regions, cursors):
                if (both := slices.overlap(region, box)) is not None:
                    part = piece._replace(shape=slices.shape_of(both))
                    raw = cursor.take(dtypes.byte_count(dtype, part.shape))
                    [values] = _typed([raw], [part], self.contents.big_endian)
                    parts.append((slices.within(both, box), values))
            info = dtypes.TensorInfo(dtype, slices.shape_of(box))
            yield slices.assemble(name, parts, info).reshape(-1)
        for cursor in cursors:
            cursor.check()

    def _region(self, piece: Piece) -> slices.Region:
        return self._box((piece.name, piece.extents or ()))

    def _whole(self, name: str, values: dict[Piece, Array]) -> Array:
        pieces = self.contents.pieces[name]
        if pieces[0].extents is None:
            return values[pieces[0]]
        parts = [(self._region(piece), values[piece]) for piece in pieces]
        return slices.assemble(name, parts, self.tensors[name])

    def _fetch(self, store: Store, pieces: list[Piece], *, keep: bool) -> dict[Piece, Array]:
        self._require_room(store, pieces, keep=keep)
        return read_pieces(store, self.data_files, pieces, self.contents.big_endian, keep=keep)

    def _require_room(self, store: Store, pieces: list[Piece], *, keep: bool) -> None:
        """Checks that the files can hold `pieces`, and adds the files' headers to those."""
        used, needed = {0, *(piece.shard for piece in pieces)}, {}
        for number, shard in enumerate(self.manifest.shards if self.manifest else ()):
            # A worker does not look into the files that hold nothing for it.
            if number in used or not keep:
                needed[number], size = shard.size, shard.header_size
                pieces.append(Piece(number, 0, size, shard.header_crc, "uint8", (size,), name=""))
        needed |= {n: max(end, needed.get(n, 0)) for n, end in _ends(pieces).items()}
        # Tied names are read once. Pieces that overlap in any other way each get memory.
        if keep and sum(piece.size for piece in pieces) > _MAX_SHARING * sum(needed.values()):
            raise read_errors.damage(store, self._index, "its tensors overlap")
        self._require_sizes(store, needed)  # No memory is allocated on the index's word alone.

    def _require_sizes(self, store: Store, needed: dict[int, int]) -> None:
        for number, size in needed.items():
            with read_errors.explained(store, file := self.data_files[number]):
                if (entry := find(store, file)) and entry.size < size:
                    raise MalformedError(f"it is cut short, at {entry.size} bytes of {size}")
            if not entry:
                with read_errors.explained(store, self._index):
                    store.stat(self._index)  # Pruning takes the index first, and that is no damage.
                    raise MalformedError(f"{quoted(file)} is missing")


def read_pieces(
    store: Store,
    files: Sequence[str],
    pieces: Sequence[Piece],
    big_endian: bool = False,
    *,
    keep: bool,
    cached: bool = False,
) -> dict[Piece, Array]:
    """Verifies `pieces`, and returns their values if `keep`. Their sizes must fit the files."""
    values = {}
    fixed = [piece for piece in pieces if dtypes.BY_NAME[piece.dtype].width]
    if keep:
        raws = ranges.read(store, files, fixed)
        values = dict(zip(fixed, _typed(raws, fixed, big_endian)))
    else:
        ranges.verify(store, files, fixed, cached=cached)
    for piece in pieces if len(fixed) < len(pieces) else ():
        if not dtypes.BY_NAME[piece.dtype].width:
            items = read_errors.twice(functools.partial(_strings, store, files, piece, big_endian))
            if keep:
                values[piece] = items
    return values


def _typed(raws: list[Array], pieces: list[Piece], big_endian: bool) -> list[Array]:
    types = {name: dtypes.numpy_dtype(name) for name in {piece.dtype for piece in pieces}}
    arrays = []
    for raw, piece in zip(raws, pieces):
        if big_endian:
            unit = dtypes.BY_NAME[piece.dtype].width // (2 if "complex" in piece.dtype else 1)
            raw.view(f"u{unit}").byteswap(inplace=True)
        try:
            arrays.append(np.ndarray(piece.shape, types[piece.dtype], raw))
        except ValueError as error:
            reason = f"NumPy cannot hold {quoted(piece.name)}: {error}. Upgrade NumPy."
            raise SurefootError(reason) from None
    return arrays


def _strings(store: Store, files: Sequence[str], piece: Piece, big_endian: bool) -> Array:
    """Their checksum is not that of their stored bytes, so they have to be parsed for it."""
    view = memoryview(bytearray(piece.size))
    ranges.fill(store, files[piece.shard], piece.offset, view)
    with contextlib.suppress(MalformedError):
        items, found = strings.decode(piece.dtype, view, math.prod(piece.shape), big_endian)
        if found == piece.crc:
            return np.array(items, object).reshape(piece.shape)
    raise ranges.mismatch(store, files, [piece])


def _ends(pieces: Iterable[Piece]) -> dict[int, int]:
    """How long each data file must be to hold `pieces`."""
    ends: dict[int, int] = {}
    for piece in pieces:
        if (end := piece.offset + piece.size) > ends.get(piece.shard, -1):
            ends[piece.shard] = end
    return ends
