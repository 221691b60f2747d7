"""`verify`: every checksum under a path."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from surefoot._text import counted, quoted
from surefoot.commands import walking
from surefoot.commands.inventory import Item, item_at, nothing_at
from surefoot.commands.progress import Progress
from surefoot.commands.record_files import Tally
from surefoot.errors import DamagedError, NotFoundError, SurefootError
from surefoot.records.counts import counts_in, lost_shards
from surefoot.records.files import RecordFile, search
from surefoot.run import names
from surefoot.run.checkpoint import Location
from surefoot.storage import Store, open_store


class Verdict(NamedTuple):
    path: str
    kind: str  # checkpoint, records or path
    status: str  # ok, damaged, unreadable, missing, unknown, or unfinished, which is no fault
    details: list[str]

    @property
    def is_fault(self) -> bool:
        return self.status not in ("ok", "unfinished")


def verify(paths: Iterable[str], progress: Progress) -> Iterator[Verdict]:
    """Each thing once: a shell's `run/*` names a checkpoint by every one of its files."""
    seen = set()
    for thing in (thing for path in paths for thing in _things_matching(path)):
        if thing.path not in seen:
            seen.add(thing.path)
            if isinstance(thing, Item):
                yield from _checkpoint(thing, progress)
            else:
                yield _records(thing, progress) if isinstance(thing, RecordFile) else thing


def _things_matching(path: str) -> Iterator[Item | RecordFile | Verdict]:
    """No shell expands a pattern for a bucket, and Windows' expand none at all."""
    paths = [path]
    lost: dict[str, str] = {}
    if "*" in path:
        with contextlib.suppress(SurefootError):
            files, lost, _ = search(path)
            paths = [file.path for file in files]
    for each in paths:
        yield from _things(each)
    yield from (Verdict(each, "records", "missing", [text]) for each, text in lost.items())


def _things(path: str) -> Iterator[Item | RecordFile | Verdict]:
    try:
        target = walking.resolve(path)
        if isinstance(target, (Location, RecordFile)):
            yield item_at(target) if isinstance(target, Location) else target
            return
        whole = open_store(path)  # For a SavedModel, `target` is only its variables.
        thing = None
        for thing in _things_below(whole if whole.list() else target):
            yield thing
        if thing is None:
            raise nothing_at(target, "checkpoint or record file")
    except SurefootError as error:
        verdict = _failure(path, "path", error)
        is_foreign = verdict.status == "damaged" and not names.split(path)[1]
        yield verdict._replace(status="unknown") if is_foreign else verdict


def _things_below(store: Store) -> Iterator[Item | RecordFile | Verdict]:
    failures: list[tuple[str, SurefootError]] = []
    for inventory in walking.folders(store, lambda *failure: failures.append(failure)):
        yield from inventory.own_items + inventory.without_index
        if lost := inventory.lost():
            yield Verdict(inventory.store.locate(), "path", "damaged", lost)
        yield from walking.record_files(inventory.folder)
        entries = inventory.folder.entries
        for name, text in lost_shards(inventory.store, entries, counts_in(entries)).items():
            yield Verdict(inventory.store.locate(name), "records", "missing", [text])
    for path, error in failures:
        yield _failure(path, "path", error)


def _checkpoint(item: Item, progress: Progress) -> Iterator[Verdict]:
    if item.unfinished:
        details = [f"The save {quoted(item.prefix)} is under way, or was cut off."]
        yield Verdict(item.path, "checkpoint", "unfinished", details)
        return
    try:
        item.verify(progress)
    except NotFoundError:
        return  # It was pruned meanwhile.
    except SurefootError as error:
        yield _failure(item.path, "checkpoint", error)
    else:
        yield Verdict(item.path, "checkpoint", "ok", [])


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
    return Verdict(path, kind, status, [str(error)])
