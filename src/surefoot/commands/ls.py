"""`ls`: what a folder holds, and why."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from surefoot.catalog import leases, mirror_record, retention
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.other_libraries import series
from surefoot.catalog.scan import Catalog
from surefoot.commands import aside, foreign_checkpoints, targets, unmerged_saves
from surefoot.commands.aside import Aside
from surefoot.formats.base import Reference
from surefoot.records.files import RecordFile
from surefoot.runtime import clock
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, find

MOST_FOLDERS = 200  # that are searched for what is aside, since each costs a listing


class Row(NamedTuple):
    name: str
    path: str
    step: int | None
    time: float
    bytes: int
    metrics: dict[str, float]
    history: str | None
    kept: list[str]
    problem: str | None
    format: str | None = None  # what wrote it, if that is another library
    mirrored: bool | None = None  # whether it has reached the mirror; None without a mirror


class Overview(NamedTuple):
    path: str
    checkpoints: list[Row]
    record_files: dict[str, int]  # sizes by name
    folders: list[str]
    notes: list[str]
    problems: list[str]
    others: list[Row]  # other libraries' that `surefoot.checkpoints` does not give
    mirror: str | None = None  # as the last run that had one recorded it
    aside: Sequence[Aside] = ()
    unknown: Sequence[str] = ()  # files that may hold weights, where it has no checkpoint


def list_path(path: str) -> Overview:
    target = targets.resolve(path)
    if isinstance(target, RecordFile):
        return Overview(target.store.locate(), [], {target.name: target.size}, [], [], [], [])
    if isinstance(target, Reference):
        catalog = Catalog(target.store)
        if target.format.is_foreign:
            rows = [_row(catalog.entry(target))]
        else:
            rows = [row for row in _rows(catalog.scan()) if row.name == target.prefix]
        found = Overview(target.store.locate(), rows, {}, [], [], _problems(rows), [])
        return found if target.format.is_foreign else _with_mirror(found, target.store)
    return _list_folder(target)


def _list_folder(store: Store) -> Overview:
    scan, (above, name) = Catalog(store).scan(), store.parent()
    rows, entries = _rows(scan), scan.listing.entries
    if name and not (entries or find(above, name)):
        raise targets.nothing_at(store, "folder or checkpoint")
    survey = foreign_checkpoints.Survey()
    foreign = survey.others(scan)
    # Telling a record file takes a read, which a run's thousand other files are not worth.
    rest = [] if rows else survey.unclaimed(scan)
    records = {file.name: file.size for file in targets.record_files(scan.listing, among=rest)}
    steps = {} if rows else {entry: _row(entry) for entry in series(foreign, store)}
    for latest in [entry for entry in steps if entry.is_sound][-1:]:
        steps[latest].kept.append("latest")
    rows += steps.values()
    strays = [_row(entry) for entry in foreign if entry not in steps]
    strays = [row._replace(name=".") if row.path == store.locate() else row for row in strays]
    folders = sorted(name for name in entries if entries[name].is_folder and name[0] != ".")
    waiting = [
        *unmerged_saves.temp_folders(scan),
        *(s.path for s in unmerged_saves.waiting_stages(store)),
    ]
    notes = [f"`surefoot repair` may recover the save in {quoted(place)}." for place in waiting]
    notes += map(str, filter(None, [targets.overlooked(scan)]))
    problems = _problems(rows + strays)
    problems += map(str, filter(None, [*scan.losses(), scan.state.outage]))
    searched = aside.search(scan.listing, MOST_FOLDERS)
    if not searched.is_complete:
        notes.append(f"Only the {MOST_FOLDERS} nearest folders were searched for what is aside.")
    found = Overview(store.locate(), rows, records, folders, notes, problems, strays)
    unknown = (
        []
        if rows
        else [f for f in rest if foreign_checkpoints.may_hold_weights(f) and f not in records]
    )
    found = found._replace(aside=searched.rows, unknown=unknown)
    return _with_mirror(found, store) if scan.sidecars else found


def _with_mirror(overview: Overview, store: Store) -> Overview:
    """It goes by the folder's own record, since the mirror may be slow or out of reach."""
    if not (found := mirror_record.read(store)):
        return overview
    there = set(found[1].prefixes)
    rows = [row._replace(mirrored=row.name in there) for row in overview.checkpoints]
    return overview._replace(checkpoints=rows, mirror=found[1].path)


def _problems(rows: list[Row]) -> list[str]:
    return [row.problem for row in rows if row.problem and "unfinished" not in row.kept]


def _rows(scan: Scan) -> list[Row]:
    entries = [e for e in scan.entries if e.has_index or e.condition == "unfinished"]
    kept = _reasons(scan, entries)
    return [_row(entry)._replace(kept=kept.get(entry, [])) for entry in entries]


def _row(entry: Entry) -> Row:
    return Row(
        entry.prefix,
        entry.path,
        foreign_checkpoints.step_of(entry),
        entry.about.time,
        entry.size,
        entry.metrics,
        entry.about.history or None,
        [] if entry.is_sound else [entry.trouble],
        _problem(entry),
        foreign_checkpoints.kind_of(entry),
    )


def _problem(entry: Entry) -> str | None:
    if entry.error or not entry.failed_before:
        return str(entry.error) if entry.error else None
    return (
        f"A run found {quoted(entry.path)} damaged, and resumed past it. `surefoot verify` says "
        "where; if you have restored it since, run `surefoot repair` on the folder."
    )


def _reasons(scan: Scan, entries: list[Entry]) -> dict[Entry, list[str]]:
    kept = {entry: [entry.trouble] for entry in entries if not entry.is_sound}
    for history in scan.histories().values():
        if history[-1].name and (rule := retention.from_json(history[-1].about.keep)):
            kept |= retention.reasons_to_keep(history, [rule])
        else:  # Nothing is pruned, but it is worth knowing which to go back to.
            kept |= {entry: ["before NaN"] for entry in retention.before_nan(history).values()}
    for entry in entries:
        if leases.cover(scan.leases, entry.name, clock.now()):
            kept.setdefault(entry, []).append("in use")
    for latest in [entry for entry in entries if entry.is_sound][-1:]:
        kept[latest] = ["latest", *(why for why in kept.get(latest, []) if why != "last")]
    return kept
