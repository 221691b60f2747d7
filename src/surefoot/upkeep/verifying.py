"""`verify`: every checksum under a path."""

from collections.abc import Iterator
from typing import NamedTuple

from surefoot._text import counted, quoted
from surefoot.errors import DamagedError, NotFoundError, SurefootError
from surefoot.records.files import RecordFile
from surefoot.run.checkpoint import Location
from surefoot.storage import Store, open_store
from surefoot.upkeep import walking
from surefoot.upkeep.inventory import Item, item_at, nothing_at
from surefoot.upkeep.progress import Progress
from surefoot.upkeep.record_files import Tally


class Verdict(NamedTuple):
    path: str
    kind: str  # checkpoint, records or path
    status: str  # ok, damaged, unreadable, missing, or unfinished, which is no fault
    details: list[str]

    @property
    def is_fault(self) -> bool:
        return self.status not in ("ok", "unfinished")


def verify_path(path: str, progress: Progress) -> Iterator[Verdict]:
    try:
        target = walking.resolve(path)
        if isinstance(target, Location):
            yield from _checkpoint(item_at(target), progress)
        elif isinstance(target, RecordFile):
            yield _records(target, progress)
        else:
            whole = open_store(path)  # For a SavedModel, `target` is only its variables.
            verdict = None
            for verdict in _folders(whole if whole.list() else target, progress):
                yield verdict
            if verdict is None:
                raise nothing_at(target, "checkpoint or record file")
    except SurefootError as error:
        yield _failure(path, "path", error)


def _folders(store: Store, progress: Progress) -> Iterator[Verdict]:
    failures: list[tuple[str, SurefootError]] = []
    for inventory in walking.folders(store, lambda *failure: failures.append(failure)):
        for item in inventory.own_items:
            yield from _checkpoint(item, progress)
        if lost := inventory.lost():
            yield Verdict(inventory.store.locate(), "path", "damaged", lost)
        for file in walking.record_files(inventory.folder):
            yield _records(file, progress)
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
