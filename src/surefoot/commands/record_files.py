"""Describes a record file, and saves what is good in a damaged one."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from surefoot.catalog import copy
from surefoot.catalog.scan import Catalog
from surefoot.codec import example, framing
from surefoot.codec.wire import MalformedError
from surefoot.commands import targets
from surefoot.commands.progress import Progress
from surefoot.errors import PathError
from surefoot.formats import read_errors
from surefoot.formats.base import Reference
from surefoot.records import scanner
from surefoot.records.files import RecordFile
from surefoot.records.scanner import Gap, Stretch
from surefoot.records.writer import RecordWriter
from surefoot.runtime.wording import counted, quoted
from surefoot.storage import open_store, privacy, read_bytes

SAMPLE = 1000  # records whose features are summed up
MAX_GAPS = 100  # that are described; the rest are counted
_LARGEST_RECORD = 2 << 30  # Protobuf's own limit. A reader may have been told to allow that much.


class Feature(NamedTuple):
    type: str
    fewest: int  # values in one record, or steps for a feature list
    most: int
    records: int


class Records(NamedTuple):
    path: str
    bytes: int
    compression: str | None
    records: int
    sampled: int  # the records that `features` is about
    features: dict[str, Feature]
    first: list[Any]  # features by name, or bytes where a record is no Example
    problems: list[str]


class Tally:
    """Gives a file's good records, and keeps count of them and of the damage."""

    def __init__(self, file: RecordFile, progress: Progress) -> None:
        self._file = dataclasses.replace(file, store=progress.watching(file.store))
        self.records = self.gaps = 0
        self._described: list[str] = []
        progress.begin(file.name, file.size)

    def __iter__(self) -> Iterator[list[bytes]]:
        for found in scanner.scan(self._file, _LARGEST_RECORD):
            if isinstance(found, Stretch):
                self.records += len(found.records)
                yield found.records
            else:
                self._note(found)

    def _note(self, gap: Gap) -> None:
        self.gaps += 1
        if self.gaps <= MAX_GAPS:
            self._described.append(f"{gap}.")

    def finish(self) -> Tally:
        for _ in self:
            pass
        return self

    @property
    def problems(self) -> list[str]:
        more = self.gaps - len(self._described)
        return self._described + [f"And in {counted(more, 'more place')}."] * bool(more)


def file_meant(path: str) -> RecordFile | None:
    """The record file at a path, or the only one in a folder that has no checkpoint."""
    target = targets.resolve(path)
    if isinstance(target, (RecordFile, Reference)):
        return target if isinstance(target, RecordFile) else None
    scan = (catalog := Catalog(target)).scan(indexes=False, activity=False)
    files = [] if scan.checkpoints or scan.lost else list(targets.record_files(scan.listing))
    if files and catalog.other_series(scan):
        return None  # The records are a run's logs.
    if len(files) > 1:
        raise PathError(
            f"{quoted(target.locate())} holds {len(files):,} record files.",
            path=target.locate(),
            remedy=f"Name one, such as {quoted(files[0].name)}, or check them all with "
            "`surefoot verify`.",
        )
    return files[0] if files else None


def show_records(file: RecordFile, progress: Progress, first: int) -> Records:
    tally, shown, sampled = Tally(file, progress), list[Any](), 0
    features: dict[str, Feature] = {}
    for records in tally:
        for record in records[: max(0, max(SAMPLE, first) - sampled)]:
            sampled += 1
            decoded = _decode(record)
            for name, value in decoded.items():
                features[name] = _merged(features.get(name), value)
            if len(shown) < first:
                shown.append({name: _plain(v) for name, v in sorted(decoded.items())} or record)
    compression, summary = _compression_of(file), dict(sorted(features.items()))
    return Records(
        file.path, file.size, compression, tally.records, sampled, summary, shown, tally.problems
    )


def _compression_of(file: RecordFile) -> str | None:
    with read_errors.explained(file.store, file.name):
        return framing.compression_of(read_bytes(file.store, file.name, 0, framing.HEADER))


def _decode(record: bytes) -> dict[str, example.Value]:
    """Nothing in a file says what its records are, and other messages may parse as Examples."""
    with contextlib.suppress(MalformedError):
        decoded = example.decode(record)
        if all(name and name.isprintable() for name in decoded) and any(
            value is not None and len(value) for value in decoded.values()
        ):
            return decoded
    return {}


def _type(value: example.Value) -> str:
    if isinstance(value, list):
        return f"list of {next((_type(step) for step in value if step is not None), 'none')}"
    return "none" if value is None else "bytes" if value.dtype == object else value.dtype.name


def _merged(seen: Feature | None, value: example.Value) -> Feature:
    kind, size = _type(value), 0 if value is None else len(value)
    if seen is None:
        return Feature(kind, size, size, 1)
    kinds = {kind, *seen.type.split(" or ")}
    kind = " or ".join(sorted(kinds - {"none", "list of none"} or kinds))
    return Feature(kind, min(size, seen.fewest), max(size, seen.most), seen.records + 1)


def _plain(value: example.Value) -> Any:
    if isinstance(value, list):
        return [_plain(step) for step in value]
    return [] if value is None else value.tolist()


def salvage(file: RecordFile, output: str | None, progress: Progress) -> list[str]:
    """Says what it did. The damaged file stays as it is."""
    if not (found := Tally(file, progress).finish()).gaps:
        return []
    # Not beside the original, where a pattern or a folder's reader would take both.
    output = output or file.store.locate(f"repaired/{file.name}")
    store, name = open_store(output, writing=True).parent()
    copy.require_absent(store, name, "Move it away, or name another with --output.")
    with (
        privacy.no_more_open_than(file.store, [file.name]),
        RecordWriter(output, compression=_compression_of(file)) as writer,
    ):
        for records in (copied := Tally(file, progress)):
            for record in records:
                writer.write(record)
    return [
        *found.problems,
        f"Copied {counted(copied.records, 'good record')} to {quoted(store.locate(name))}. "
        "The damaged file is as it was.",
    ]
