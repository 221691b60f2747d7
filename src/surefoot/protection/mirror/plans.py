"""What to bring back, copy and drop, as pure functions of listings and records."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from surefoot.codec.seal import SEAL
from surefoot.protection.destinations import series
from surefoot.protection.hooks.open import SUFFIXES
from surefoot.protection.mirror.records import Base, Entry, Record, Version
from surefoot.storage import FileInfo

_LOG = re.compile(
    r"\.(log|csv|tsv|jsonl|out|err|wandb)$|tfevents"
    r"|(^|[^a-z])(logs?|stdout|stderr)([^a-z.][^.]*)?(\.txt)?$"
)
_BUNDLE = re.compile(r"(.+)\.(index|meta|data-[0-9]{5}-of-[0-9]{5})")
_NUMBER = re.compile(r"[0-9]+")
_TOGETHER_SECONDS = 10.0  # Files that were written so close in time may be parts of one save.
_BATCH_FILES = 200
_BATCH_BYTES = 64 << 20


class Kind(IntEnum):
    LOG = 0  # It only grows, so any beginning of it is of use.
    OTHER = 1
    CHECKPOINT = 2


def kind(name: str, unit: str) -> Kind:
    base = name.rpartition("/")[2].lower()
    if unit != name or is_seal(name) or base.endswith(SUFFIXES):
        return Kind.CHECKPOINT
    return Kind.LOG if _LOG.search(base) else Kind.OTHER


def is_seal(name: str) -> bool:
    return name.rpartition("/")[2] == SEAL


def unsealed_unit(name: str) -> str:
    """A file is its own unit, unless it is part of a TensorFlow checkpoint."""
    return f"{match[1]}.*" if (match := _BUNDLE.fullmatch(name)) else name


def in_order(names: Iterable[str]) -> list[str]:
    """A file that commits others comes after them, and a seal last."""
    return sorted(names, key=lambda name: (is_seal(name), name.endswith(".index"), name))


def grouped(names: Iterable[str], units: Mapping[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in in_order(names):
        groups.setdefault(units[name], []).append(name)
    return groups


def rebased(base: Base, record: Record, number: int) -> Base:
    """The base that holds for this record. None does for another mirror, or one that went back."""
    if base.mirror != record.mirror or base.number > number:
        return Base.new(record.mirror)
    there = record.versions()
    arrived = {name: sent for name, sent in base.sent.items() if there.get(name) == sent}
    modified = {name: moment for name, moment in base.modified.items() if name not in arrived}
    return base._replace(files=base.files | arrived, modified=modified, sent={})


class Start(NamedTuple):
    fetch: list[str]
    stale: list[str]  # unchanged here, and pruned by a run elsewhere
    rival_logs: list[str]  # changed on both sides, which stops nothing
    passed_over: dict[str, list[str]]  # the mirror's units that are not whole, with their files
    ours: list[str]  # If both sides have changed, this and `theirs` say in which files.
    theirs: list[str]


def start(
    here: Mapping[str, Version | None],
    units_here: Mapping[str, str],
    base: Mapping[str, Version],
    record: Record,
) -> Start:
    """`here` has each local file's version, or None if neither `base` nor `record` names it."""
    there, units = record.versions(), {name: entry.unit for name, entry in record.files.items()}
    broken = {units[name] for name in record.lost if here.get(name) != there[name]}
    passed_over = grouped((name for name in there if units[name] in broken), units)
    sound = [name for name in there if units[name] not in broken]

    theirs = {name for name in sound if there[name] not in (base.get(name), here.get(name))}
    ours = {n for n, v in here.items() if v is None or v not in (base.get(n), there.get(n))}
    logs = {name for name in ours & theirs if kind(name, units[name]) == Kind.LOG}
    ours_saved = {name for name in ours if kind(name, units_here[name]) == Kind.CHECKPOINT}
    theirs_saved = {name for name in theirs if kind(name, units[name]) == Kind.CHECKPOINT}
    rivals = (ours & theirs) - logs
    if ours_saved and theirs_saved:  # Two histories must not mix, whatever their files are called.
        return Start([], [], [], {}, sorted(ours_saved | rivals), sorted(theirs_saved | rivals))
    if rivals:
        return Start([], [], [], {}, sorted(rivals), sorted(rivals))

    replaced_here = {units_here[name] for name in ours}
    lacking = {name for name in sound if name not in here and units[name] not in replaced_here}
    # The mirror is behind, and has yet to drop what the script pruned here.
    ahead = set(map(series, ours_saved))
    lacking = {n for n in lacking if not (base.get(n) == there[n] and series(n) in ahead)}
    # What was pruned elsewhere may be the last good one, if what followed it is not whole.
    needed = set(map(series, broken))
    stale = [n for n in here.keys() - there.keys() - ours if series(units_here[n]) not in needed]
    return Start(in_order((theirs - logs) | lacking), in_order(stale), [*logs], passed_over, [], [])


def has_stand_in(unit: str, units_here: Iterable[str], record: Record) -> bool:
    """Whether the script has a checkpoint like this one to go on from."""
    broken = {record.files[name].unit for name in record.lost}
    whole = {entry.unit for entry in record.files.values()} - broken
    return series(unit) in map(series, {*units_here, *whole})


def changed(files: Mapping[str, FileInfo], base: Base) -> set[str]:
    """The local files that have not been seen to be the mirror's version."""
    return {
        name
        for name, info in files.items()
        if base.modified.get(name) != info.modified
        or name not in base.files
        or base.files[name].size != info.size
    }


def batches(
    names: Collection[str], files: Mapping[str, FileInfo], units: Mapping[str, str]
) -> list[list[str]]:
    """What arrives in the mirror as one: a set, or files saved together. The newest is first."""

    def written(group: list[str]) -> float:
        return max(files[name].modified for name in group)

    logs = sorted(name for name in names if kind(name, units[name]) == Kind.LOG)
    groups = grouped({*names} - {*logs}, units)
    result: list[list[str]] = []
    batch: list[str] = []
    last, size, seen = 0.0, 0, set[str]()
    for unit, group in sorted(groups.items(), key=lambda item: -written(item[1])):
        if is_seal(unit):
            result.append(group)
            continue
        is_earlier_save = series(unit) in seen and size > _BATCH_BYTES
        is_apart = last - written(group) > _TOGETHER_SECONDS
        if not batch or is_apart or is_earlier_save or len(batch) >= _BATCH_FILES:
            result.append(batch := [])
            size, seen = 0, set()
        batch += group
        last, size = written(group), size + sum(files[name].size for name in group)
        seen.add(series(unit))
    result.sort(key=lambda batch: all(kind(n, units[n]) != Kind.CHECKPOINT for n in batch))
    return result + [logs[n : n + _BATCH_FILES] for n in range(0, len(logs), _BATCH_FILES)]


def droppable(
    gone: Mapping[str, Entry],
    arrived: Mapping[str, Entry],
    overdue: Collection[str],
    loose: Callable[[str], bool],
) -> list[str]:
    """Those of the files that the script has deleted whose successors are among `arrived`.

    A successor is no older, and is named alike but for its numbers. For a file that is `overdue`,
    or has no number, any file of no lesser kind will do, if it is `loose`. Files of one step go
    together. A slow mirror's newest is gone too by the time it arrives, and succeeds the others.
    """
    by_series: dict[str, float] = {}
    by_kind = dict.fromkeys(Kind, float("-inf"))
    for name, entry in arrived.items():
        by_series[series(name)] = max(entry.modified, by_series.get(series(name), entry.modified))
        for each in Kind:
            if each <= kind(name, entry.unit):
                by_kind[each] = max(by_kind[each], entry.modified)

    newest_gone: dict[str, float] = {}
    for name, entry in gone.items():
        newest_gone[series(name)] = max(entry.modified, newest_gone.get(series(name), -math.inf))

    def is_succeeded(name: str, entry: Entry) -> bool:
        if newest_gone[series(name)] > entry.modified:
            return True
        is_loose = loose(name) and (name in overdue or not _NUMBER.search(name))
        any_later = is_loose and by_kind[kind(name, entry.unit)] >= entry.modified
        return any_later or by_series.get(series(name), float("-inf")) >= entry.modified

    def step(entry: Entry) -> object:
        return tuple(_NUMBER.findall(entry.unit)) or entry.unit

    waiting = {step(entry) for name, entry in gone.items() if not is_succeeded(name, entry)}
    return in_order(name for name, entry in gone.items() if step(entry) not in waiting)
