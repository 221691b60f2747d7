"""`ls`: what a folder holds, and why."""

import time
from typing import NamedTuple

from surefoot._text import quoted
from surefoot.commands import stranded, walking
from surefoot.commands.inventory import Inventory, Item, nothing_at
from surefoot.records.files import RecordFile
from surefoot.run import leases, retention
from surefoot.run.checkpoint import Location
from surefoot.storage import Store


class Row(NamedTuple):
    name: str
    path: str
    step: int
    time: float
    bytes: int
    metrics: dict[str, float]
    history: str | None
    kept: list[str]
    problem: str | None


class Listing(NamedTuple):
    path: str
    checkpoints: list[Row]
    record_files: dict[str, int]  # sizes by name
    folders: list[str]
    notes: list[str]
    problems: list[str]


def list_path(path: str) -> Listing:
    target = walking.resolve(path)
    if isinstance(target, RecordFile):
        return Listing(target.store.locate(), [], {target.name: target.size}, [], [], [])
    if isinstance(target, Location):
        inventory = Inventory(target.store)
        rows = [row for row in _rows(inventory) if row.name == target.prefix]
        return Listing(target.store.locate(), rows, {}, [], [], _problems(rows))
    return _list_folder(target)


def _list_folder(store: Store) -> Listing:
    inventory = Inventory(store)
    if not inventory.folder.entries and not _exists(store):
        raise nothing_at(store, "folder or checkpoint")
    rows, entries = _rows(inventory), inventory.folder.entries
    # Telling a record file takes a read, which a run's thousand other files are not worth.
    records = {} if rows else {f.name: f.size for f in walking.record_files(inventory.folder)}
    folders = sorted(name for name in entries if entries[name].is_folder and name[0] != ".")
    waiting = [*stranded.temp_folders(inventory), *(s.path for s in stranded.waiting_stages(store))]
    notes = [f"`surefoot repair` may recover the save in {quoted(place)}." for place in waiting]
    notes += filter(None, [inventory.overlooked()])
    problems = _problems(rows) + inventory.lost()
    return Listing(store.locate(), rows, records, folders, notes, problems)


def _problems(rows: list[Row]) -> list[str]:
    return [row.problem for row in rows if row.problem and "unfinished" not in row.kept]


def _exists(store: Store) -> bool:
    above, name = store.parent()
    try:
        return not name or above.stat(name).is_folder
    except FileNotFoundError:
        return False


def _rows(inventory: Inventory) -> list[Row]:
    theirs = [item for item in inventory.items if not item.name]
    ours = [item for item in inventory.items if item.name] + inventory.without_index
    items = theirs + sorted(ours, key=lambda item: item.name or ())
    kept = _reasons(inventory, items)
    return [
        Row(
            item.prefix,
            item.path,
            item.about.step,
            item.about.time,
            item.size,
            inventory.metrics(item),
            item.about.history or None,
            kept.get(item, []),
            item.problem or _noted_damage(inventory, item),
        )
        for item in items
    ]


def _noted_damage(inventory: Inventory, item: Item) -> str | None:
    if not inventory.is_noted_damaged(item.prefix):
        return None
    return (
        f"A run found {quoted(item.path)} damaged, and resumed past it. `surefoot verify` says "
        "where; if you have restored it since, run `surefoot repair` on the folder."
    )


def _reasons(inventory: Inventory, items: list[Item]) -> dict[Item, list[str]]:
    kept: dict[Item, list[str]] = {}
    for history in inventory.histories():
        newest = history[max(history)]
        if rule := retention.from_json(newest.about.keep) if newest.name else None:
            for name, why in retention.reasons_to_keep(inventory.scored(history), rule).items():
                kept[history[name]] = why
    claims = leases.live(inventory.store, inventory.private, time.time())
    latest = None
    for item in items:
        if item.problem or inventory.is_noted_damaged(item.prefix):
            kept[item] = [item.condition]
        else:
            latest = item
        if item.name and leases.covered(item.name, claims):
            kept.setdefault(item, []).append("in use")
    if latest:
        kept[latest] = ["latest", *(why for why in kept.get(latest, []) if why != "last")]
    return kept
