"""Finds what a command's path means: folders, a checkpoint, or record files."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from surefoot.catalog import lookup
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.scan import Catalog
from surefoot.codec import framing
from surefoot.codec.wire import UnknownFormatError
from surefoot.errors import DamagedError, NotFoundError, PathError, SurefootError
from surefoot.formats import bundle, read_errors
from surefoot.formats.base import Listing, Reference
from surefoot.formats.tensorflow import TEMP_FOLDER, state
from surefoot.records import streams
from surefoot.records.counts import counts_in
from surefoot.records.files import RecordFile
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, open_store, read_bytes, retry

T = TypeVar("T")

_RECORD_NAME = re.compile(r"\.tfrecords?(-\d+(-of-\d+)?)?(\.gz|\.z)?$|tfevents\.\d")
_LOOK = 1 << 20


def resolve(path: str) -> Store | Reference | RecordFile:
    try:
        return lookup.resolve(path)
    except (DamagedError, UnknownFormatError):
        store, name = open_store(path).parent()
        for file in record_files(Listing(store), only=name):
            return file
        raise


def nothing_at(store: Store, what: str = "checkpoint") -> NotFoundError:
    path = store.locate()
    return NotFoundError(
        f"There is no {what} at {quoted(path)}.", path=path, remedy="Check the path."
    )


def use_entry(path: str, use: Callable[[Entry], T]) -> T:
    """Calls `use` on one checkpoint, or on a folder's newest in which it finds no damage."""

    def use_reference(reference: Reference) -> tuple[Entry, T]:
        reference.open()
        return (entry := Catalog(reference.store).entry(reference)), use(entry)

    used, result = lookup.use_path(path, use_reference)
    meant = used.reference if used.name else lookup.resolve(path)
    if not isinstance(meant, Reference) and (warning := overlooked(Catalog(meant).scan())):
        log.warning("%s", warning)
    return result


def overlooked(scan: Scan) -> SurefootError | None:
    """A warning, if the state file leads readers past a higher step of TensorFlow's."""
    whole = [e for e in scan.checkpoints if e.condition == "whole" and scan.is_here(e)]
    if not (whole and scan.state.latest) or (taken := whole[-1]).name:
        return None
    alike = [entry for entry in whole if state.series(entry.prefix) == state.series(taken.prefix)]
    if (highest := max(alike, key=lambda entry: entry.about.step)).about.step == taken.about.step:
        return None
    return SurefootError(
        f"{quoted(highest.prefix)} has a higher step than {quoted(taken.prefix)}, which the state "
        "file makes the latest.",
        path=highest.path,
        remedy="To go on from the higher, move 'checkpoint' away and run `surefoot repair` on the "
        "folder.",
    )


def is_temp_folder(store: Store, name: str) -> bool:
    if not TEMP_FOLDER.fullmatch(name):
        return False
    with read_errors.explained(store, name):
        return all(file.startswith("part") for file in store.list(name))


def folders(
    top: Store, on_error: Callable[[str, SurefootError], None], *, nearest_first: bool = False
) -> Iterator[tuple[str, Scan]]:
    """`top` and all below it, once each and by relative path, but for hidden and `_temp` folders.

    Links come last, so that a folder goes by its own name. One that leads above `top` is left.
    """
    waiting, links, above = collections.deque([""]), collections.deque[str](), top.identity()
    add_folder = waiting.appendleft if nearest_first else waiting.append
    seen: set[str] = set()
    while waiting or links:
        store = top.child(below) if (below := (waiting or links).pop()) else top
        if (real := store.identity()) in seen or (seen and above.startswith(real)):
            continue
        seen.add(real)
        try:
            scan = Catalog(store).scan()
            for name, info in sorted(scan.listing.entries.items(), reverse=not nearest_first):
                if info.is_folder and name[0] != "." and not is_temp_folder(store, name):
                    with read_errors.explained(store, name):
                        add = links.appendleft if store.is_link(name) else add_folder
                    add(f"{below}/{name}".lstrip("/"))
        except SurefootError as error:
            on_error(store.locate(), error)
        else:
            yield below, scan


def record_files(
    listing: Listing, only: str | None = None, among: Iterable[str] | None = None
) -> Iterator[RecordFile]:
    """The files that start with a record, or are named like a record file.

    One that is asked for by name also counts if its start is damaged and a record follows.
    """
    counts = counts_in(listing.entries)
    among = listing.files if among is None else among
    for name in sorted(among) if only is None else filter(listing.has_file, [only]):
        if bundle.split(name)[1] or (name[0] == "." and only is None):
            continue
        size, count = listing.entries[name].size, min(counts.get(name, []), default=None)
        file = RecordFile(listing.store, name, size, count)
        if count or _RECORD_NAME.search(name) or _starts_with_record(file):
            yield file
        elif only:
            with read_errors.explained(listing.store, name):
                start = read_bytes(listing.store, name, 0, min(size, _LOOK))
            if framing.find_header(memoryview(start)) is not None:
                yield file


def _starts_with_record(file: RecordFile) -> bool:
    if file.size < framing.HEADER:
        return False
    try:
        stream, _ = streams.open_stream(RecordFile(file.store, file.name, file.size), 0, 4096)
        return framing.length_at(stream.peek(framing.HEADER)) is not None
    except (NotFoundError, PathError) as error:
        if retry.is_passing(retry.origin(error)):
            raise
        return False  # It has gone, is growing, or is closed to this user.
