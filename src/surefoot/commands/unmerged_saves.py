"""Finds saves that never got their names, and merges those that TensorFlow left in `_temp`."""

import contextlib
from typing import NamedTuple

from surefoot.catalog import commit, copy
from surefoot.catalog.entries import Scan
from surefoot.codec import slices, table
from surefoot.codec.bundle import Contents, Piece, index_items
from surefoot.commands import targets
from surefoot.commands.progress import Progress
from surefoot.errors import DamagedError, NotFoundError
from surefoot.formats import bundle, read_errors
from surefoot.formats.base import Reference
from surefoot.formats.bundle.reader import BundleReader, read_pieces
from surefoot.formats.tensorflow import PART_INDEX, TENSORFLOW, state
from surefoot.runtime.logging import log
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import Store, local, staging, write_bytes
from surefoot.storage.staging import Stage


class _Part(NamedTuple):
    file: str  # its data, relative to the run's folder
    size: int
    contents: Contents


def waiting_stages(store: Store) -> list[Stage]:
    """The whole saves that `surefoot run` could not put under their names, oldest first."""

    def pass_over(stage: Stage, error: Exception) -> None:
        log.warning("Passing over the save in %s: %s.", quoted(stage.path), cause(error))

    return staging.sealed_stages(store, pass_over) if isinstance(store, local.LocalStore) else []


def temp_folders(scan: Scan) -> list[str]:
    """Those that hold anything, oldest first."""
    entries, store = scan.listing.entries, scan.listing.store
    found = [n for n in entries if entries[n].is_folder and targets.is_temp_folder(store, n)]
    return sorted(filter(store.list, found), key=lambda n: (TENSORFLOW.step_in(_prefix_of(n)), n))


def _prefix_of(folder: str) -> str:
    return folder.rpartition("_temp")[0]


def recover(scan: Scan, folder: str, progress: Progress) -> tuple[str, bool]:
    """Returns the prefix that holds the save, and whether it is new. The folder is left as it is.

    Raises `DamagedError` if the save was cut off before all its parts were written.
    """
    store, prefix = scan.listing.store, _prefix_of(folder)
    parts = _parts(scan, folder, progress)
    merged = _merge(parts)
    for entry in filter(scan.is_here, scan.checkpoints):
        if entry.about.step == TENSORFLOW.step_in(prefix) and not entry.error:
            with contextlib.suppress(DamagedError):
                known = getattr(entry.reference.open(), "contents", None)
                if known and _fingerprint(known) == _fingerprint(merged):
                    progress.verify(entry)
                    return entry.prefix, False
    prefix = _free_prefix(scan, prefix, parts)
    files = {bundle.data_file(prefix, n, len(parts)): part for n, part in enumerate(parts)}
    target = Reference(TENSORFLOW, store, prefix, (*files, prefix + bundle.INDEX))

    def write_data() -> dict[str, int]:
        for file, part in files.items():
            if file != part.file:
                progress.begin(file, 2 * part.size)
                watched = progress.watching(store)
                copy.copy_checked(watched, part.file, part.size, watched, file)
        return {file: part.size for file, part in files.items()}

    def write_index() -> int:
        write_bytes(store, target.index_file, index := table.build(index_items(merged), {}))
        return len(index)

    commit.commit(target, write_data, write_index)
    target.open()
    return prefix, True


def _parts(scan: Scan, folder: str, progress: Progress) -> list[_Part]:
    store = scan.listing.store
    listing = store.list(folder)
    matches = list(filter(None, map(PART_INDEX.fullmatch, sorted(listing))))
    if not matches or {int(match[1] or 1) for match in matches} != {len(matches)}:
        raise DamagedError(f"{quoted(store.locate(folder))} lacks part of its save.")
    sizes = {f"{folder}/{file}": entry.size for file, entry in listing.items()}
    # Merging renames the data files into place before it writes the index.
    moved = [
        f for f in scan.listing.derived(bundle.members).get(_prefix_of(folder), ()) if ".data-" in f
    ]
    sizes |= {file: scan.listing.entries[file].size for file in moved}
    parts = []
    for match in matches:
        reader = BundleReader(store, f"{folder}/{bundle.split(match[0])[0]}")
        if reader.contents.shard_count != 1 or reader.contents.big_endian:
            raise DamagedError(f"{quoted(reader.path)} is not a part that can be merged.")
        if not (pieces := [piece for each in reader.contents.pieces.values() for piece in each]):
            continue
        end = max(piece.offset + piece.size for piece in pieces)
        places = reader.data_files if reader.data_files[0] in sizes else moved
        for file in (file for file in places if sizes[file] >= end):
            progress.begin(file, end)
            try:
                read_pieces(progress.watching(store), [file], pieces, keep=False)
            except (DamagedError, NotFoundError):
                continue
            parts.append(_Part(file, sizes[file], reader.contents))
            break
        else:
            raise DamagedError(f"The data of {quoted(reader.path)} is missing or damaged.")
    merged = _merge(parts)
    with read_errors.explained(store, folder):
        for name, pieces in merged.pieces.items():
            if pieces[0].extents is not None:
                shape = merged.tensors[name].shape
                regions = [slices.region(piece.extents or (), shape) for piece in pieces]
                slices.require_cover(name, regions, shape)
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


def _free_prefix(scan: Scan, prefix: str, parts: list[_Part]) -> str:
    """Its own, unless that would overwrite a file. The step stays last, where tools look for it."""
    series, candidate, attempt = state.series(prefix), prefix, 0
    while True:
        wanted = {bundle.data_file(candidate, n, len(parts)): p.file for n, p in enumerate(parts)}
        new = [candidate + bundle.INDEX, *(file for file in wanted if file != wanted[file])]
        if not any(map(scan.listing.find, new)):
            return candidate
        attempt += 1
        candidate = f"{series}.recovered{attempt if attempt > 1 else ''}{prefix[len(series) :]}"
