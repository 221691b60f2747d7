"""`verify`: every checksum under a path."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from surefoot.catalog.entries import Entry
from surefoot.catalog.scan import Catalog
from surefoot.codec.wire import UnknownFormatError
from surefoot.commands import foreign_checkpoints, targets
from surefoot.commands.foreign_checkpoints import Unchecked
from surefoot.commands.progress import Progress
from surefoot.commands.record_files import Tally
from surefoot.errors import DamagedError, NotFoundError, SurefootError
from surefoot.formats.base import Reference
from surefoot.formats.tensorflow import state
from surefoot.records.counts import counts_in, lost_shards
from surefoot.records.files import RecordFile, search
from surefoot.runtime.wording import counted, quoted
from surefoot.storage import Store, open_store


class Verdict(NamedTuple):
    path: str
    kind: str  # checkpoint, records or path
    status: str  # ok, damaged, unreadable, missing, unknown, or unfinished, which is no fault
    details: list[str]
    format: str | None = None  # what wrote it, if that is another library
    checksummed: bool = True  # False where `ok` means only that it is complete

    @property
    def is_fault(self) -> bool:
        return self.status not in ("ok", "unfinished")


def verify(paths: Iterable[str], progress: Progress, unchecked: Unchecked) -> Iterator[Verdict]:
    """Each thing once: a shell's `run/*` names a checkpoint by every one of its files."""
    seen = set()
    for thing in (
        thing for path in dict.fromkeys(paths) for thing in _things_matching(path, unchecked)
    ):
        if thing.path not in seen:
            seen.add(thing.path)
            if isinstance(thing, Entry):
                yield from checkpoint(thing, progress)
            else:
                yield _records(thing, progress) if isinstance(thing, RecordFile) else thing


def _things_matching(path: str, unchecked: Unchecked) -> Iterator[Entry | RecordFile | Verdict]:
    """No shell expands a pattern for a bucket, and Windows' expand none at all."""
    paths = [path]
    lost: dict[str, str] = {}
    if "*" in path:
        try:
            files, lost, faults = search(path)
            lost |= {path: " ".join(faults)} if faults else {}
            paths = [file.path for file in files]
        except NotFoundError:
            pass  # The path is tried as it stands.
        except SurefootError as error:
            yield _failure(path, "path", error)
            return
    for each in paths:
        yield from _things(each, unchecked)
    yield from (Verdict(each, "records", "missing", [text]) for each, text in lost.items())


def _things(path: str, unchecked: Unchecked) -> Iterator[Entry | RecordFile | Verdict]:
    try:
        target = targets.resolve(path)
        if isinstance(target, (Reference, RecordFile)):
            yield Catalog(target.store).entry(target) if isinstance(target, Reference) else target
            return
        whole = open_store(path)  # For a SavedModel, `target` is only its variables.
        thing = None
        for thing in _things_below(whole if whole.list() else target, unchecked):
            yield thing
        if thing is None:
            raise targets.nothing_at(target, "checkpoint or record file")
    except SurefootError as error:
        yield _failure(path, "path", error)


def _things_below(store: Store, unchecked: Unchecked) -> Iterator[Entry | RecordFile | Verdict]:
    failures: list[tuple[str, SurefootError]] = []
    survey = foreign_checkpoints.Survey()
    for _, scan in targets.folders(store, lambda *failure: failures.append(failure)):
        here, names = scan.listing.store, scan.listing.entries
        yield from filter(scan.is_here, scan.checkpoints)
        yield from (e for e in scan.entries if e.condition == "unfinished" and not e.has_index)
        if errors := scan.losses():
            yield Verdict(here.locate(), "path", "damaged", list(map(str, errors)))
        if outage := scan.state.outage:
            failures.append((outage.path or here.locate(), outage))
        try:
            yield from survey.others(scan)
        except SurefootError as error:
            failures.append((here.locate(), error))
        rest = survey.unclaimed(scan)
        yield from (records := list(targets.record_files(scan.listing, among=rest)))
        read = {file.name for file in records} | ({state.NAME} if scan.entries else set())
        unchecked.add(scan, (file for file in rest if not (file in read or counts_in([file]))))
        for name, text in lost_shards(here, names, counts_in(names)).items():
            yield Verdict(here.locate(name), "records", "missing", [text])
    for path, failure in failures:
        yield _failure(path, "path", failure)


def checkpoint(entry: Entry, progress: Progress) -> Iterator[Verdict]:
    if entry.condition == "unfinished":
        details = [f"The save {quoted(entry.prefix)} is under way, or was cut off."]
        yield Verdict(entry.path, "checkpoint", "unfinished", details)
        return
    try:
        if entry.error and entry.reference.format.is_foreign:
            raise entry.error
        progress.verify(entry)
        verdict = Verdict(entry.path, "checkpoint", "ok", [])
    except NotFoundError:
        return  # It was pruned meanwhile.
    except SurefootError as error:
        verdict = _failure(entry.path, "checkpoint", error)
    yield verdict._replace(
        format=foreign_checkpoints.kind_of(entry),
        checksummed=foreign_checkpoints.is_checksummed(entry),
    )


def _records(file: RecordFile, progress: Progress) -> Verdict:
    try:
        tally = Tally(file, progress).finish()
    except SurefootError as error:
        return _failure(file.path, "records", error)
    if not tally.gaps:
        return Verdict(file.path, "records", "ok", [])
    remedy = f"`surefoot repair` copies out the {counted(tally.records, 'good record')}."
    return Verdict(file.path, "records", "damaged", [*tally.problems, remedy])


def _failure(path: str, kind: str, error: SurefootError) -> Verdict:
    status = "missing" if isinstance(error, NotFoundError) else "unreadable"
    status = "damaged" if isinstance(error, DamagedError) else status
    status = "unknown" if isinstance(error, UnknownFormatError) else status
    return Verdict(path, kind, status, [str(error)])
