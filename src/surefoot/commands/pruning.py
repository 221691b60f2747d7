"""`prune`: first a plan, which can be shown, and then the deleting."""

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from surefoot._text import cause, quoted, remedy
from surefoot.codec import state_file
from surefoot.commands.inventory import Inventory, Item, nothing_at
from surefoot.commands.progress import Progress
from surefoot.errors import DamagedError, PathError, SurefootError
from surefoot.run import commit, finding, housekeeping, leases, names, reading, retention
from surefoot.run.bundle_reader import BundleReader
from surefoot.run.checkpoint import Location
from surefoot.run.folder import Save
from surefoot.run.names import Name
from surefoot.run.retention import Keep
from surefoot.storage import Store, write_bytes

_FOREIGN = Name(0, "0", 0)  # Leases know every checkpoint of another writer as commit 0.
_TENSORFLOW_LITTER = re.compile(r"checkpoint\.tmp[0-9a-f]{32}|.+\.tempstate\d+")


class Removal(NamedTuple):
    name: str
    kind: str  # checkpoint, unfinished save or leftover
    bytes: int
    files: list[str]


@dataclasses.dataclass
class Plan:
    store: Store
    changes: Mapping[str, Any]
    tensorflow: bool
    removals: list[Removal] = dataclasses.field(default_factory=list)
    kept: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # the reasons, by prefix
    notes: list[str] = dataclasses.field(default_factory=list)
    verified: set[tuple[str, float]] = dataclasses.field(default_factory=set)  # prefixes and times


def plan(path: str, changes: Mapping[str, Any], progress: Progress, *, tensorflow: bool) -> Plan:
    """`changes` are arguments of `Keep`, which override the rule of each history."""
    store = finding.resolve(path)
    if isinstance(store, Location):
        raise PathError(f"{quoted(path)} is one checkpoint. Pass the folder that it is in.")
    return _filled(Plan(store, changes, tensorflow), progress)


def _filled(result: Plan, progress: Progress) -> Plan:
    store, tensorflow = result.store, result.tensorflow
    if not (inventory := Inventory(store)).folder.entries:
        raise nothing_at(store)
    _require_metric(inventory, result.changes.get("metric"))
    claims = leases.live(store, inventory.private, time.time())
    named = _named(inventory)
    for history in inventory.histories():
        is_ours = history[max(history)].name is not None
        if not (is_ours or tensorflow):
            result.kept |= {item.prefix: ["TensorFlow's"] for item in history.values()}
            result.notes.append("TensorFlow's own checkpoints are pruned only with --tensorflow.")
            continue
        kept = _kept(inventory, history, progress, result)
        for name, item in history.items():
            why = kept.get(name, []) + ["in use"] * leases.covered(item.name or _FOREIGN, claims)
            if why or names.stem(item.prefix) in named:
                result.kept[item.prefix] = why or ["named by the state file"]
            else:
                reports = inventory.reports.files.get(names.stem(item.prefix), ())
                files = [*reversed(item.files), *map(names.private, reports)]
                result.removals.append(Removal(item.prefix, "checkpoint", item.size, files))
    result.removals += leftovers(inventory, tensorflow=tensorflow)
    going = {removal.name for removal in result.removals}
    for item in inventory.own_items:
        if item.prefix not in going:
            result.kept.setdefault(item.prefix, [item.condition])
    result.notes = list(dict.fromkeys(result.notes))
    return result


def _require_metric(inventory: Inventory, metric: str | None) -> None:
    known = sorted({name for item in inventory.own_items for name in inventory.metrics(item)})
    if metric is not None and metric not in known:
        raise SurefootError(
            f"No checkpoint in {quoted(inventory.store.locate())} has the metric {quoted(metric)}, "
            f"so nothing was pruned. It has {', '.join(map(quoted, known)) or 'no metrics'}."
        )


def _named(inventory: Inventory) -> set[str]:
    latest = [inventory.state.latest] if inventory.state else []
    return {names.stem(state_file.base_name(path)) for path in latest}


def _kept(
    inventory: Inventory, history: dict[Name, Item], progress: Progress, result: Plan
) -> dict[Name, list[str]]:
    """Nothing goes on the strength of a checkpoint that has not been verified."""
    newest, changes = history[max(history)], result.changes
    stored = retention.from_json(newest.about.keep)
    if not (stored or changes):
        result.notes.append("A run that had no retention rule is pruned only if you give one.")
        return {name: ["no rule"] for name in history}
    rule = dataclasses.replace(stored or Keep(), **changes)
    scored = inventory.scored(history)
    metrics = sorted({metric for each in scored for metric in each.metrics})
    if "metric" in changes and rule.metric not in metrics:
        result.notes.append(f"A run that has no metric {quoted(rule.metric)} is not pruned.")
        return {name: ["no score"] for name in history}
    damaged: dict[Name, list[str]] = {}
    while True:
        sound = [each for each in scored if each.name not in damaged]
        kept = retention.reasons_to_keep(sound, rule, ahead=bool(newest.name))
        if stored and stored.best:  # Whatever is asked now, the run's own best stays.
            own = Keep(best=1, metric=stored.metric, mode=stored.mode)
            kept = retention.reasons_to_keep(sound, own) | kept
        if sound and not newest.name:  # The state file may have missed it, and times get lost.
            highest = max(sound, key=lambda each: (each.name.step, each.name))
            kept.setdefault(highest.name, ["highest step"])
        stamps = {name: (history[name].prefix, history[name].about.time) for name in sorted(kept)}
        unverified = [name for name in stamps if stamps[name] not in result.verified]
        if len(kept) == len(sound) or not unverified:
            break
        for name in unverified:
            try:
                history[name].verify(progress)
                result.verified.add(stamps[name])
            except DamagedError as error:
                damaged[name] = ["damaged"]
                result.notes.append(str(error))
    if metrics and not rule.best and len(kept) < len(sound):
        result.notes.append("No rule says which is the best. To keep it, pass --best.")
    return kept | damaged


def leftovers(inventory: Inventory, *, tensorflow: bool) -> list[Removal]:
    """What nobody will finish or read. Nothing is judged by its age alone."""
    writers, entries = inventory.writers(), inventory.folder.entries
    found = []
    for save in _abandoned(inventory, writers):
        prefix = save.name.prefix
        files = [prefix + names.INDEX, *save.data, prefix + names.PENDING]
        found.append(Removal(prefix, "unfinished save", sum(save.data.values()), files))
    litter = {}
    if all(alive is False for alive in writers.values()):
        litter = {f: entries[f].size for f in inventory.folder.others if housekeeping.is_litter(f)}
    if tensorflow:  # A saver that has since committed is done with what it wrote before.
        sound = [i.about.time for i in inventory.own_items if not (i.name or i.problem)]
        for file in filter(_TENSORFLOW_LITTER.fullmatch, inventory.folder.others):
            if entries[file].modified < max(sound, default=0):
                litter[file] = entries[file].size
    for writer, alive in writers.items():
        if alive is False:  # Last, since it is the proof that the rest may go.
            note = names.WRITER + writer
            litter[names.private(note)] = inventory.private[note].size
    return found + [Removal(file, "leftover", size, [file]) for file, size in litter.items()]


def _abandoned(inventory: Inventory, writers: Mapping[str, bool | None]) -> Iterator[Save]:
    commits = [item.name for item in inventory.own_items if item.name and not item.problem]
    for name, save in inventory.folder.saves.items():
        if name.prefix in _named(inventory) or inventory.is_noted_damaged(name.prefix):
            continue
        alive = writers.get(name.writer, False)
        overtaken = name < max(commits, default=name) and alive is False
        proved_dead = save.pending and writers.get(name.writer) is False
        if (overtaken or proved_dead) and _is_unfinished(inventory.store, save):
            yield save


def _is_unfinished(store: Store, save: Save) -> bool:
    if save.index_size is not None and save.pending:
        try:
            BundleReader(store, save.name.prefix)
        except SurefootError as error:
            return isinstance(error, DamagedError)
    return save.index_size is None


def carry_out(planned: Plan, progress: Progress) -> tuple[list[Removal], list[str]]:
    """Returns what went, and why the rest did not.

    Only what a new plan agrees to goes: while the question waited for its answer, a reader may have
    come, a score been reported, or a name been saved again.
    """
    store, removed, problems = planned.store, [], []
    fresh = Plan(store, planned.changes, planned.tensorflow, verified=planned.verified)
    agreed = {removal.name: removal for removal in _filled(fresh, progress).removals}
    planned.kept |= {r.name: fresh.kept[r.name] for r in planned.removals if r.name in fresh.kept}
    now = _now(store)
    for removal in (agreed[each.name] for each in planned.removals if each.name in agreed):
        name, file = names.parse(removal.name), removal.files[0]
        try:
            if (name or removal.kind == "checkpoint") and leases.covered(
                name or _FOREIGN, leases.live(store, store.list(names.PRIVATE), now)
            ):
                planned.kept[removal.name] = ["in use"]
                continue
            if name:
                data = [file for file in removal.files if ".data-" in file]
                commit.remove(store, removal.name, data)
            for file in removal.files:  # TensorFlow's index too goes first, and for good.
                store.delete(file, flush=not name and file == removal.files[0])
            removed.append(removal)
        except OSError as error:
            problems.append(
                f"Cannot delete {quoted(store.locate(file))}: {cause(error)}"
                f"{reading.held_by(store, file, error)}. "
                + remedy(error, "Close what holds it or check its permissions, then prune again.")
            )
    return removed, problems


def _now(store: Store) -> float:
    """By the storage's clock, which is the one that dates the leases."""
    probe = names.PROBE + os.urandom(8).hex()
    try:
        write_bytes(store, probe, b"", flush=False)
        return store.stat(probe).modified
    except OSError:
        return time.time()  # A full disk is just when pruning is wanted.
    finally:
        with contextlib.suppress(OSError):
            store.delete(probe)
