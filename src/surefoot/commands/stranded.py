"""Finds saves that never got their names, and merges those that TensorFlow left in `_temp`."""

import re
from typing import NamedTuple

from surefoot._logging import log
from surefoot._text import cause, quoted
from surefoot.codec import bundle, slices, table
from surefoot.codec.bundle import Contents, Piece
from surefoot.commands import transfer, walking
from surefoot.commands.inventory import Inventory
from surefoot.commands.progress import Progress
from surefoot.errors import DamagedError, NotFoundError
from surefoot.run import names, reading, stock
from surefoot.run.bundle_reader import BundleReader
from surefoot.run.checkpoint import Location
from surefoot.run.shard_reader import ShardReader
from surefoot.storage import Store, local, staging, write_bytes
from surefoot.storage.staging import Stage

_PART = re.compile(r"part(?:-\d{5}-of-(\d{5}))?\.index")


class _Part(NamedTuple):
    file: str  # its data, relative to the run's folder
    size: int
    contents: Contents


def waiting_stages(store: Store) -> list[Stage]:
    """The whole saves that `surefoot run` could not put under their names, oldest first."""

    def pass_over(stage: Stage, error: Exception) -> None:
        log.warning("Passing over the save in %s: %s.", quoted(stage.path), cause(error))

    return staging.sealed_stages(store, pass_over) if isinstance(store, local.LocalStore) else []


def temp_folders(inventory: Inventory) -> list[str]:
    """Those that hold anything, oldest first."""
    entries, store = inventory.folder.entries, inventory.store
    found = [n for n in entries if entries[n].is_folder and walking.is_temp_folder(store, n)]
    return sorted(filter(store.list, found), key=lambda n: (names.step_in(_prefix_of(n)), n))


def _prefix_of(folder: str) -> str:
    return folder.rpartition("_temp")[0]


def recover(inventory: Inventory, folder: str, progress: Progress) -> tuple[str, bool]:
    """Returns the prefix that holds the save, and whether it is new. The folder is left as it is.

    Raises `DamagedError` if the save was cut off before all its parts were written.
    """
    store, prefix = inventory.store, _prefix_of(folder)
    parts = _parts(inventory, folder, progress)
    merged = _merge(parts)
    for item in inventory.own_items:
        if item.about.step == names.step_in(prefix) and not (item.problem or item.location.is_v1):
            known = BundleReader(store, item.prefix).contents
            if _fingerprint(known) == _fingerprint(merged) and not item.damage(progress):
                return item.prefix, False
    prefix = _free_prefix(inventory, prefix, parts)
    for number, part in enumerate(parts):
        if (file := names.data_file(prefix, number, len(parts))) != part.file:
            progress.begin(file, 2 * part.size)
            watched = progress.watching(store)
            transfer.copy_checked(watched, part.file, part.size, watched, file)
    write_bytes(store, prefix + names.INDEX, table.build(bundle.index_items(merged), {}))
    Location(store, prefix).reader()
    return prefix, True


def _parts(inventory: Inventory, folder: str, progress: Progress) -> list[_Part]:
    store = inventory.store
    listing = store.list(folder)
    matches = list(filter(None, map(_PART.fullmatch, sorted(listing))))
    if not matches or {int(match[1] or 1) for match in matches} != {len(matches)}:
        raise DamagedError(f"{quoted(store.locate(folder))} lacks part of its save.")
    sizes = {f"{folder}/{file}": entry.size for file, entry in listing.items()}
    # Merging renames the data files into place before it writes the index.
    moved = [f for f in inventory.members.get(_prefix_of(folder), ()) if ".data-" in f]
    sizes |= {file: inventory.folder.entries[file].size for file in moved}
    parts = []
    for match in matches:
        reader = BundleReader(store, f"{folder}/{names.split(match[0])[0]}")
        if reader.contents.shard_count != 1 or reader.contents.big_endian:
            raise DamagedError(f"{quoted(reader.path)} is not a part that can be merged.")
        if not (pieces := [piece for each in reader.contents.pieces.values() for piece in each]):
            continue
        end = max(piece.offset + piece.size for piece in pieces)
        places = reader.files if reader.files[0] in sizes else moved
        for file in (file for file in places if sizes[file] >= end):
            progress.begin(file, end)
            try:
                ShardReader(progress.watching(store), [file], False).read(pieces, keep=False)
            except (DamagedError, NotFoundError):
                continue
            parts.append(_Part(file, sizes[file], reader.contents))
            break
        else:
            raise DamagedError(f"The data of {quoted(reader.path)} is missing or damaged.")
    merged = _merge(parts)
    with reading.explained(store, folder):
        for name, pieces in merged.pieces.items():
            if pieces[0].extents is not None:
                shape = merged.tensors[name].shape
                regions = [slices.region(piece.extents or (), shape) for piece in pieces]
                reading.require_cover(name, regions, shape)
    return parts


def _merge(parts: list[_Part]) -> Contents:
    merged = Contents(len(parts), {}, {})
    for number, part in enumerate(parts):
        merged.tensors.update(part.contents.tensors)
        for name, pieces in part.contents.pieces.items():
            earlier: list[Piece] = merged.pieces.get(name, []) if pieces[0].extents else []
            merged.pieces[name] = earlier + [piece._replace(shard=number) for piece in pieces]
    return merged


def _fingerprint(contents: Contents) -> set[Piece]:
    pieces = (piece for each in contents.pieces.values() for piece in each)
    return {piece._replace(shard=0, offset=0) for piece in pieces}


def _free_prefix(inventory: Inventory, prefix: str, parts: list[_Part]) -> str:
    """Its own, unless that would overwrite a file. The step stays last, where tools look for it."""
    series, candidate, attempt = stock.series(prefix), prefix, 0
    while True:
        wanted = {names.data_file(candidate, n, len(parts)): p.file for n, p in enumerate(parts)}
        new = [candidate + names.INDEX, *(file for file in wanted if file != wanted[file])]
        if inventory.folder.entries.keys().isdisjoint(new):
            return candidate
        attempt += 1
        candidate = f"{series}.recovered{attempt if attempt > 1 else ''}{prefix[len(series) :]}"
