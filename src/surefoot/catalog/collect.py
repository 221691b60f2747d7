"""The collector. `plan` decides what may be deleted, from a scan alone, and `apply` deletes it.

Only this module deletes checkpoints and garbage for a Run or a command. A process removes its own
sidecars itself, and protection its own stages. An entry whose condition is unknown is neither
counted nor deleted.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from surefoot.catalog import leases, names, retention
from surefoot.catalog.entries import Entry, History, Scan
from surefoot.catalog.retention import Keep
from surefoot.errors import PathError
from surefoot.formats import native
from surefoot.formats.base import Listing, Reference
from surefoot.formats.bundle import PENDING
from surefoot.formats.tensorflow import TENSORFLOW, state
from surefoot.runtime import waits
from surefoot.storage import Store, local, private_names, write_bytes
from surefoot.storage.explanations import explain

CHECKPOINT, UNFINISHED, LEFTOVER = "checkpoint", "unfinished save", "leftover"


_TENSORFLOW_LEFTOVER = re.compile(r"checkpoint\.tmp[0-9a-f]{32}|.+\.tempstate\d+")


class Removal(NamedTuple):
    name: str
    kind: str
    bytes: int
    files: list[str]  # in the order of deletion


class Plan(NamedTuple):
    removals: list[Removal]
    kept: dict[Entry, list[str]]  # why each checkpoint of a history with a rule stays


class Collector(NamedTuple):
    """Who is collecting, and what for."""

    now: float  # by the storage's clock
    writer: str | None = None  # a Run's id, if a Run is collecting between its saves
    only_own: bool = False  # That Run has seen another one saving to the folder.
    committed: str | None = None  # the prefix of its last save, the only one it knows to be good
    tensorflow: bool = False  # What TensorFlow's savers left behind may go too.
    uploads_late: bool = False  # The newest checkpoints may not have reached the server yet.
    at_opening: Collection[str] = ()  # the prefixes that were there when that Run opened


def uploads_late(store: Store) -> bool:
    return isinstance(store, local.LocalStore) and store.habits.acknowledges_early


def plan(scan: Scan, rules: Mapping[History, Sequence[Keep]], by: Collector) -> Plan:
    """What may go: checkpoints that none of their history's `rules` keeps, and garbage.

    A collector that has not just committed a checkpoint must verify all that the plan keeps.
    """
    removals, kept = [], {}
    for history, entries in scan.histories().items() if rules else ():
        if by.committed:
            prefixes = [entry.prefix for entry in entries]
            entries = (
                entries[: prefixes.index(by.committed) + 1] if by.committed in prefixes else []
            )
        if not (entries and history in rules):
            continue
        reasons = retention.reasons_to_keep(entries, rules[history])
        later = scan.checkpoints[scan.checkpoints.index(entries[-1]) :]
        if not by.committed and any(entry.condition == "unknown" for entry in later):
            # That one may be this history's newest, which decides what is ahead.
            reasons = {entry: ["a later one is unreadable"] for entry in entries}
        for entry in _uploaded(entries, by):
            reasons.setdefault(entry, ["until later ones are uploaded"])
        for entry in entries:
            why = reasons.get(entry, []) + ["in use"] * leases.cover(
                scan.leases, entry.name, by.now
            )
            if why or scan.state.names(entry.prefix):
                kept[entry] = why or ["named by the state file"]
            elif _may_touch(entry, by):
                files = [*reversed(entry.sizes), *[entry.prefix + PENDING] * entry.pending]
                files += map(names.private, entry.reports)
                removals.append(Removal(entry.prefix, CHECKPOINT, entry.size, files))
    removals += _unfinished_saves(scan, by, {by.committed, *(each.name for each in removals)})
    return Plan([*removals, *_leftovers(scan, by)], kept)


def _uploaded(entries: Sequence[Entry], by: Collector) -> Sequence[Entry]:
    """The newest that the server should have by now, and the next, which is to take its place."""
    if not by.uploads_late:
        return ()
    arrived = [
        position
        for position, entry in enumerate(entries)
        if entry.prefix in by.at_opening or by.now - entry.modified >= waits.MOUNT_UPLOAD
    ]
    return entries[arrived[-1] : arrived[-1] + 2] if arrived else entries[:1]


def plan_room(
    scan: Scan,
    rule: Keep | None,
    coming: Entry,
    by: Collector,
    lacking: int,
    spared: Collection[str | None],
) -> list[Removal]:
    """What may go before a commit that lacks so many bytes.

    That is all the garbage, and as few as will do of the checkpoints that the commit of `coming`
    would prune. No checkpoint goes if that would not be enough. The save may yet fail, so the
    newest and the best so far stay too.
    """
    removals = plan(scan, {}, by).removals
    lacking -= sum(each.bytes for each in removals)
    history = native.NATIVE.name, coming.about.history
    if lacking <= 0 or not rule or not (entries := scan.histories().get(history)):
        return removals
    least = Keep(best=min(rule.best, 1), metric=rule.metric, mode=rule.mode)
    spared = {*spared, *(entry.prefix for entry in retention.reasons_to_keep(entries, [least]))}
    afterwards = dataclasses.replace(scan, entries=[*scan.entries, coming])
    early = []
    last_resort = {entry.prefix for entry in _uploaded(entries, by)}
    by = by._replace(committed=coming.prefix, uploads_late=False)
    prunable = plan(afterwards, {history: [rule]}, by).removals
    for each in sorted(prunable, key=lambda each: each.name in last_resort):
        if each.kind == CHECKPOINT and each.name not in spared and lacking > 0:
            early.append(each)
            lacking -= each.bytes
    return removals + early if lacking <= 0 else removals


def removal(reference: Reference, size: int = 0) -> Removal:
    """The index goes first, since without its data it would be a damaged checkpoint."""
    mark = [reference.prefix + PENDING] * bool(native.parse(reference.prefix))
    return Removal(reference.prefix, UNFINISHED, size, [*reversed(reference.files), *mark])


def leftover(file: str, size: int = 0) -> Removal:
    return Removal(file, LEFTOVER, size, [file])


def _may_touch(entry: Entry, by: Collector) -> bool:
    return not by.only_own or (entry.name is not None and entry.name.writer == by.writer)


def _is_old(modified: float, by: Collector) -> bool:
    return by.now - modified > waits.ABANDONED


def _unfinished_saves(
    scan: Scan, by: Collector, settled: Collection[str | None]
) -> Iterator[Removal]:
    """Saves that nobody will finish, and the marks that stayed beside those that did finish."""
    newest = max((e.name for e in scan.checkpoints if e.name and not e.error), default=None)
    for entry in scan.entries:
        if not (entry.name and _may_touch(entry, by)) or entry.prefix in settled:
            continue
        is_alive = scan.writers.get(entry.name.writer)
        if not entry.pending:
            # Data without an index is left from pruning only if a later commit exists.
            # Otherwise it may be a lost checkpoint, so it stays.
            is_over = newest is not None and entry.name < newest
        elif entry.name.writer == by.writer:
            is_over = True
        else:
            is_over = is_alive is False or (is_alive is None and _is_old(entry.modified, by))
        if is_over and entry.condition == "unfinished":
            if not (entry.failed_before or scan.state.names(entry.prefix)):
                unfinished = removal(entry.reference, entry.size)
                unfinished.files.extend(map(names.private, entry.reports))
                yield unfinished
        elif is_over and entry.pending and entry.condition == "whole":
            yield leftover(entry.prefix + PENDING)


def _leftovers(scan: Scan, by: Collector) -> Iterator[Removal]:
    for file, lease in scan.leases.items():
        if by.writer and not lease.holds(by.now):
            yield leftover(names.private(file))
    if by.only_own:
        return
    files = {file: scan.listing.entries[file] for file in scan.other_files}
    files |= {names.private(file): info for file, info in scan.sidecars.items()}
    is_alone = all(alive is False for alive in scan.writers.values())
    # A saver of TensorFlow's that has since committed is done with what it wrote before.
    committed = [
        e.about.time for e in scan.checkpoints if e.reference.format is TENSORFLOW and not e.error
    ]
    for file, info in files.items():
        if is_temporary(file.rpartition("/")[2]):
            is_garbage = is_alone or _is_old(info.modified, by)
        elif by.tensorflow and _TENSORFLOW_LEFTOVER.fullmatch(file):
            is_garbage = info.modified < max(committed, default=0)
        else:
            is_garbage = file in scan.orphaned
        if is_garbage:
            yield leftover(file, info.size)
    # The writers' files go last, since they are the proof that the other leftovers' writer is dead.
    for writer, alive in scan.writers.items():
        info = scan.sidecars[names.WRITER + writer]
        if alive is False or (alive is None and _is_old(info.modified, by)):
            yield leftover(names.private(names.WRITER + writer), info.size)


def is_temporary(file: str) -> bool:
    """Whether it is a probe, or a file that was on its way in or out when its process ended."""
    return file.startswith(names.PROBE) or private_names.is_leftover(file, of=state.NAME)


def interrupted_copies(listing: Listing, targets: Collection[str]) -> list[Removal]:
    """What a killed attempt to write any of `targets` left, which may be large."""
    staged = (file for file in listing.files if file.endswith(private_names.STAGED))
    return [
        leftover(f)
        for f in staged
        if any(private_names.is_leftover(f, of=name) for name in targets)
    ]


def spent_messages(found: Mapping[str, names.Message], turn: int, by: Collector) -> list[Removal]:
    """Every worker took part in the commit of `turn`, so none needs a message from before it."""
    return [
        leftover(names.private(file))
        for file, message in found.items()
        if (message.turn < turn if message.writer == by.writer else not by.only_own)
    ]


@contextlib.contextmanager
def announced(store: Store, removals: Iterable[Removal]) -> Iterator[None]:
    """For deleting outside a save, whose pending mark would tell a starting watcher to wait."""
    with contextlib.ExitStack() as stack:
        if any(each.kind == CHECKPOINT for each in removals):
            mark = names.private(names.PRUNING + names.new_id())
            with contextlib.suppress(OSError):
                write_bytes(store, mark, b"", flush=False)
                stack.callback(_withdraw, store, mark)
        yield


def _withdraw(store: Store, mark: str) -> None:
    apply(store, [leftover(mark)])
    with contextlib.suppress(OSError):  # It goes only if the mark was all that it held.
        store.remove_folder(names.PRIVATE)


class Outcome(NamedTuple):
    removed: list[Removal]
    leased: list[Removal]  # checkpoints that a reader has asked for since the plan was made
    errors: list[PathError]


def apply(store: Store, removals: Iterable[Removal], now: float = -math.inf) -> Outcome:
    """Deletes each removal's files in order, and stops short at one that will not go.

    `now` is the storage's time, without which no lease counts as expired.
    """
    outcome = Outcome([], [], [])
    for each in removals:
        file = each.files[0]
        if outcome.errors and file.startswith(names.private(names.WRITER)):
            continue  # The proof of a writer's death is needed until all its garbage has gone.
        try:
            # One listing can miss a lease that is being renewed, or has just been taken.
            name = native.parse(each.name)
            if each.kind == CHECKPOINT and leases.cover(leases.current(store), name, now):
                outcome.leased.append(each)
                continue
            for file in each.files:
                # An index must be gone for good before its data goes.
                store.delete(file, flush=each.kind != LEFTOVER and file == each.files[0])
            outcome.removed.append(each)
        except OSError as error:
            advice = "Close what holds it or check its permissions, then prune again."
            outcome.errors.append(explain(PathError, "Cannot delete", store, file, error, advice))
    return outcome
