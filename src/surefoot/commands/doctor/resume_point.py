"""`doctor`'s look at other libraries' checkpoints: what is broken, and where to go on from."""

from __future__ import annotations

import dataclasses
import re
from typing import NamedTuple

from surefoot.catalog import step_folders
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.other_libraries import series
from surefoot.codec.seal import UNSEALED
from surefoot.commands import foreign_checkpoints, targets
from surefoot.commands.progress import Progress
from surefoot.errors import NotFoundError, SurefootError
from surefoot.formats import foreign, seals
from surefoot.formats.tensorflow import state
from surefoot.storage import Store

# These bound the look below a folder, which may be a whole disk, or hold a data set of arrays.
MOST_FOLDERS, MOST_IN_A_FOLDER = 2000, 1000
_LAST = re.compile(r"(?<![a-z])(last|latest)(?![a-z])", re.IGNORECASE)


class Newest(NamedTuple):
    """A folder's newest checkpoint that was read to its end without a fault."""

    path: str
    format: str | None
    step: int | None
    time: float
    bytes: int
    checksummed: bool
    resume: str  # the code by which its library goes on from it, if that is known


@dataclasses.dataclass
class Examination:
    checkpoints: int = 0
    headers_only: int = 0
    newest: list[Newest] = dataclasses.field(default_factory=list)  # the last written first
    errors: list[SurefootError] = dataclasses.field(default_factory=list)
    hopeless: list[str] = dataclasses.field(default_factory=list)  # folders with no whole one
    unchecked: foreign_checkpoints.Unchecked = dataclasses.field(
        default_factory=foreign_checkpoints.Unchecked
    )
    half_saved: dict[str, step_folders.HalfSaved] = dataclasses.field(default_factory=dict)
    unsealed: list[str] = dataclasses.field(default_factory=list)  # folders of unfinished saves
    has_ours: bool = False  # whether there are any of Surefoot's or TensorFlow's
    is_complete: bool = True  # whether it got through all the folders


def examine(top: Store, progress: Progress) -> Examination:
    """Verifies all that are in `top`, and in each folder below it the newest that is whole."""
    found, survey = Examination(), foreign_checkpoints.Survey()
    passed_over = found.unchecked.folders.append
    walk = targets.folders(top, lambda path, _: passed_over(path), nearest_first=True)
    for number, (below, scan) in enumerate(walk):
        if number == MOST_FOLDERS:
            found.is_complete = False
            break
        found.has_ours |= bool(scan.entries)
        is_data = below and len(foreign.candidates(scan.listing)) > MOST_IN_A_FOLDER
        try:
            found.half_saved |= {each.path: each for each in step_folders.half_saved(scan.listing)}
            if _is_cut_off(scan):
                found.unsealed.append(scan.listing.store.locate())
            entries = [] if is_data else survey.others(scan)
        except SurefootError as error:
            found.errors.append(error)
        else:
            _examine_folder(scan, entries, found, progress, is_top=not below)
        files = survey.unclaimed(scan)
        if below:
            files += [file for entry in scan.entries for file in entry.sizes]
        elif scan.entries:
            files = [file for file in files if file != state.NAME]
        found.unchecked.add(scan, files)
    found.newest.sort(key=lambda newest: newest.time, reverse=True)
    return found


def _is_cut_off(scan: Scan) -> bool:
    """Whether a set was begun here. Too little of it may be there for its format to show."""
    folder = scan.listing.store
    is_begun = UNSEALED in scan.listing.entries and seals.unfinished_save(folder)
    return bool(is_begun) and not step_folders.has_live_writer(folder)


def _examine_folder(
    scan: Scan, entries: list[Entry], found: Examination, progress: Progress, *, is_top: bool
) -> None:
    errors = {entry: entry.error for entry in entries if entry.error}
    read: set[Entry] = set()

    def verify(entry: Entry) -> None:
        if entry not in read and entry not in errors:
            read.add(entry)
            try:
                progress.verify(entry)
            except SurefootError as error:
                errors[entry] = error

    for entry in entries if is_top else ():
        verify(entry)
    candidates = [] if scan.checkpoints else _candidates(scan, entries, is_top=is_top)
    here = scan.listing.store.locate()
    for entry in reversed(candidates):
        verify(entry)
        if entry not in errors and found.half_saved.keys().isdisjoint([here, entry.path]):
            found.newest.append(_described(entry))
            break
    else:
        is_series = any(e.has_step and e.path != here for e in candidates)
        found.hopeless += [here] * (is_series and here not in found.half_saved)
    found.checkpoints += len(entries)
    found.headers_only += len({*entries} - read - errors.keys())
    faults = (errors[entry] for entry in reversed(entries) if entry in errors)
    # One that is not found has been deleted meanwhile, by the run that is saving here.
    found.errors += [error for error in faults if not isinstance(error, NotFoundError)]


def _candidates(scan: Scan, entries: list[Entry], *, is_top: bool) -> list[Entry]:
    """Those that a run might go on from, oldest first. Numbered arrays are mostly data."""
    entries = [entry for entry in entries if not entry.prefix.lower().endswith(".npy")]
    by_time = sorted(entries, key=lambda entry: entry.modified)
    if not (steps := series(entries, scan.listing.store)):
        return [entry for entry in by_time if is_top or (entry.summary and entry.summary.resume)]
    # Many scripts keep a `last.pt` beside the numbered ones, and record only an epoch in it.
    later = [entry for entry in by_time if entry.modified >= steps[-1].modified]
    return steps + [e for e in later if not e.has_step and _LAST.search(e.prefix)]


def _described(entry: Entry) -> Newest:
    resume = entry.summary.resume.replace("{}", repr(entry.path)) if entry.summary else ""
    kind, step = foreign_checkpoints.kind_of(entry), foreign_checkpoints.step_of(entry)
    return Newest(
        entry.path,
        kind,
        step,
        entry.modified,
        entry.size,
        foreign_checkpoints.is_checksummed(entry),
        resume,
    )
