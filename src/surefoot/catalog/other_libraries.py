"""Other libraries' checkpoints in a folder. They are listed and read, and never deleted."""

import dataclasses
import re
from collections.abc import Iterator

from surefoot.catalog.entries import Entry, Scan
from surefoot.codec.manifest import Manifest
from surefoot.errors import DamagedError, NotFoundError, SurefootError
from surefoot.formats import FORMATS, foreign, read_errors
from surefoot.formats.base import Reference
from surefoot.runtime.wording import natural, quoted, some
from surefoot.storage import FileInfo, Store, find, retry

Known = dict[tuple[str, tuple[tuple[str, FileInfo], ...]], Entry]  # by path, and the files' state

_ARRAYS = (".npy", ".npz")
_SAVED = re.compile(r"last|latest|best|checkpoint|ckpt|snapshot|epoch|step|iter")


def examine_all(scan: Scan, known: Known) -> list[Entry]:
    """Oldest first, after those with no step. `known` spares opening unchanged ones again."""
    entries, earlier = [], dict(known)
    known.clear()
    for reference in _references(scan):
        listed = scan.listing.entries if reference.store is scan.listing.store else {}
        try:
            infos = _infos(reference, listed)
            key = reference.path, tuple(infos.items())
            entries.append(entry := earlier.get(key) or _examine(reference, infos))
        except NotFoundError:
            continue  # Its library has pruned it since the listing.
        if entry.condition == "whole":
            known[key] = entry
    if any(map(_is_step_certain, entries)):
        entries = list(map(_without_bare_number, entries))
    return sorted(entries, key=_order)


def _is_step_certain(entry: Entry) -> bool:
    is_recorded = bool(entry.summary and entry.summary.step is not None)
    return is_recorded or (entry.has_step and foreign.says_step(entry.prefix))


def _without_bare_number(entry: Entry) -> Entry:
    """One that cannot be read may have recorded its step, and must not be passed over unnoticed."""
    if entry.error or not entry.has_step or _is_step_certain(entry):
        return entry
    return dataclasses.replace(entry, has_step=False, about=entry.about._replace(step=0))


def examine(reference: Reference) -> Entry:
    return _examine(reference, _infos(reference, {}))


def series(entries: list[Entry], folder: Store) -> list[Entry]:
    """Those that `checkpoints`, `load` and `watch` take for the folder's, oldest first.

    A file with no step may be anything, such as the weights that a run started from. So may arrays
    that lie beside real checkpoints.
    """
    own = [entry for entry in entries if entry.path == folder.locate()]
    stepped = [entry for entry in entries if entry.has_step]
    if own and (own[0].has_step or not stepped):
        return own
    return [e for e in stepped if not e.prefix.endswith(_ARRAYS)] or stepped


def is_named_as_a_save(entry: Entry) -> bool:
    """Whether a watcher takes it. Before a run's first save, its folder may hold only strays.

    The weights that it starts from may record a step, and an array's number may count anything.
    """
    if not isinstance(entry.reference.format, foreign.FileFormat):
        return True
    stem = foreign.stem(entry.prefix).lower()
    is_numbered = entry.reference.format.named_step(entry.prefix) is not None
    is_numbered &= not entry.prefix.endswith(_ARRAYS)
    return "pretrained" not in stem and (is_numbered or bool(_SAVED.search(stem)))


def require_known(entries: list[Entry]) -> None:
    """Raises if one that could not be read may belong to the series."""
    for entry in entries:
        if entry.condition == "unknown" and (error := entry.error):
            is_passing = isinstance(error, OSError) and retry.is_passing(retry.origin(error))
            if entry.has_step or is_passing:
                raise error


def none_has_a_step(entries: list[Entry], folder: Store) -> NotFoundError:
    names = [entry.prefix for entry in reversed(entries)]
    problems = "".join([f"\n{entry.error}" for entry in entries if entry.error][:10])
    return NotFoundError(
        f"There is no checkpoint with a step in {quoted(folder.locate())}, so none is its newest. "
        f"It holds {some(names, 10)}.",
        path=folder.locate(),
        remedy=f"Pass the path of the one that you mean.{problems}",
    )


def _references(scan: Scan) -> Iterator[Reference]:
    here = scan.listing.store
    taken = {here.locate(f) for e in scan.entries if scan.is_here(e) for f in e.reference.files}
    for format in FORMATS.values():
        for reference in format.discover(scan.listing) if format.is_foreign else ():
            paths = {reference.path, *map(reference.store.locate, reference.files)}
            if taken.isdisjoint(paths):
                taken |= paths
                yield reference


def _infos(reference: Reference, listed: dict[str, FileInfo]) -> dict[str, FileInfo]:
    with read_errors.explained(reference.store, reference.prefix):
        found = {file: listed.get(file) or find(reference.store, file) for file in reference.files}
    return {file: info for file, info in found.items() if info}


def _examine(reference: Reference, infos: dict[str, FileInfo]) -> Entry:
    assert isinstance(reference.format, foreign.ForeignFormat)
    modified = max((info.modified for info in infos.values()), default=0.0)
    sizes = {file: info.size for file, info in infos.items()}
    entry = Entry(reference, None, Manifest("", 0, modified, {}, ()), sizes, modified)
    step = reference.format.named_step(reference.prefix)
    try:
        entry.summary = reference.format.open(reference).summary
        step = foreign.step_of(reference, entry.summary)
        entry.metrics = dict(entry.summary.metrics)
        entry.condition, entry.is_described = "whole", True
    except NotFoundError:
        raise
    except SurefootError as error:
        entry.condition = "damaged" if isinstance(error, DamagedError) else "unknown"
        entry.error = error
    entry.about, entry.has_step = entry.about._replace(step=step or 0), step is not None
    return entry


def _order(entry: Entry) -> tuple[object, ...]:
    return entry.has_step, entry.about.step, entry.modified, natural(entry.prefix)
