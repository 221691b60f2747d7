"""A folder's checkpoints, described from their indexes alone."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator
from typing import TypeVar

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.codec import manifest, state_file
from surefoot.codec.wire import MalformedError
from surefoot.commands.progress import Progress
from surefoot.errors import DamagedError, NotFoundError, SurefootError
from surefoot.run import finding, leases, names, notes, reading, stock
from surefoot.run.checkpoint import Location
from surefoot.run.folder import Folder
from surefoot.run.reports import Reports
from surefoot.run.retention import Scored
from surefoot.run.survey import Survey
from surefoot.storage import Store, processes

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Item:
    location: Location
    files: dict[str, int]  # sizes by name, the index last
    about: manifest.Manifest
    problem: str | None = None  # what the index and the listing show to be wrong
    unfinished: bool = False  # The problem means only that its save has not finished.
    unreadable: bool = False  # The problem proves no damage: a permission, or a newer format.

    @property
    def condition(self) -> str:
        """A word for one that cannot be used."""
        return "unreadable" if self.unreadable else "unfinished" if self.unfinished else "damaged"

    @property
    def prefix(self) -> str:
        return self.location.prefix

    @property
    def path(self) -> str:
        return self.location.store.locate(self.prefix)

    @property
    def name(self) -> names.Name | None:
        """None for a checkpoint under a name of TensorFlow's, or of the user's."""
        return names.parse(self.prefix)

    @property
    def size(self) -> int:
        return sum(self.files.values())

    def verify(self, progress: Progress) -> None:
        progress.begin(self.prefix, self.size)
        with spared(self.location):
            self.location._replace(store=progress.watching(self.location.store)).reader().verify()

    def damage(self, progress: Progress) -> str | None:
        """Reads every byte. Unreadable is not damaged, and raises."""
        try:
            self.verify(progress)
        except DamagedError as error:
            return str(error)
        return None


class Inventory:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.survey = Survey(store, quiet=True)
        self.folder = self.survey.folder
        with reading.explained(store, names.PRIVATE):
            self.private = store.list(names.PRIVATE)
        self.reports = Reports(store).refresh(self.private)
        self.members = _members(self.folder)
        self.state: state_file.StateFile | None = None
        with contextlib.suppress(MalformedError, SurefootError):
            self.state = self.folder.read_state_file()

    @functools.cached_property
    def items(self) -> list[Item]:
        """Oldest first, in the order that `surefoot.load` goes by."""
        found = []
        for location, unfinished in self.survey.candidates:
            with contextlib.suppress(NotFoundError):
                found.append(self.describe(location, unfinished))
        return found

    @functools.cached_property
    def own_items(self) -> list[Item]:
        """Without one in another folder that the state file points to."""
        here = self.store.locate()
        return [item for item in self.items if item.location.store.locate() == here]

    @functools.cached_property
    def by_age(self) -> list[Item]:
        """Oldest first. Unlike a reader, it looks for saves that the state file never heard of."""
        items = {item.prefix: item for item in self.own_items}
        order = stock.in_order(self.folder, self.state)
        theirs = [items[location.prefix] for location in order if location.prefix in items]
        if self.state and theirs:
            since = max(self.folder.entries[state_file.NAME].modified, theirs[-1].about.time)
            named = state_file.base_name(self.state.latest)
            step, series = names.step_in(named), stock.series(named)
            theirs.sort(
                key=lambda item: (
                    item.about.time > since
                    and item.about.step > step
                    and stock.series(item.prefix) == series
                )
            )
        elsewhere = [item for item in self.items if item is not items.get(item.prefix)]
        return theirs + elsewhere + [item for item in items.values() if item.name]

    @functools.cached_property
    def without_index(self) -> list[Item]:
        """Surefoot's saves that no reader sees: under way, cut off, or partly deleted."""
        found = []
        for name, save in self.folder.saves.items():
            if save.index_size is None and name.prefix != self.survey.lost:
                files = [*save.data, *[name.prefix + names.PENDING] * save.pending]
                written = max(self.folder.entries[file].modified for file in files)
                about = manifest.Manifest("", name.step, written, {}, ())
                location, problem = Location(self.store, name.prefix), "It has no index."
                found.append(Item(location, save.data, about, problem, unfinished=True))
        return found

    def overlooked(self) -> str | None:
        """A warning, if the state file leads readers past a higher step of TensorFlow's."""
        sound = [item for item in self.own_items if not item.problem]
        if not (sound and self.state) or (taken := sound[-1]).name:
            return None
        alike = [item for item in sound if stock.series(item.prefix) == stock.series(taken.prefix)]
        if (highest := max(alike, key=lambda item: item.about.step)).about.step == taken.about.step:
            return None
        return (
            f"{quoted(highest.prefix)} has a higher step than {quoted(taken.prefix)}, which the "
            "state file makes the latest. To go on from the higher, move 'checkpoint' away and "
            "run `surefoot repair` on the folder."
        )

    def describe(self, location: Location, unfinished: bool = False) -> Item:
        if location.store is not self.store and location.store.locate() != self.store.locate():
            return Inventory(location.store).describe(location)
        prefix, index = location.prefix, location.first_file
        if location.is_v1:
            wanted = [*names.v1_files(prefix), f"{names.stem(prefix)}.meta"][::-1]
        else:
            wanted = sorted(self.members.get(prefix, ()), key=lambda f: (f == index, f))
        entries = self.folder.entries
        files = {file: entries[file].size for file in wanted if file in entries}
        written = entries[index].modified if index in entries else 0.0
        item = Item(location, files, manifest.Manifest("", names.step_in(prefix), written, {}, ()))
        try:
            item.about = reading.from_table(self.store, index, manifest.read) or item.about
        except NotFoundError:
            if not location.is_v1:
                raise
            item.problem = str(reading.damage(self.store, prefix, f"{quoted(index)} is missing"))
        except SurefootError as error:
            item.problem = str(error)
            item.unreadable = not isinstance(error, DamagedError)
            item.unfinished = unfinished and not item.unreadable
        for number, shard in enumerate(item.about.shards):
            file = names.data_file(prefix, number, len(item.about.shards))
            if files.get(file, -1) < shard.size:
                reason = "it is cut short" if file in files else "it is missing"
                item.problem = str(reading.damage(self.store, file, reason))
        return item

    def metrics(self, item: Item) -> dict[str, float]:
        return item.about.metrics | self.reports.metrics(names.stem(item.prefix))

    def is_noted_damaged(self, prefix: str) -> bool:
        return names.DAMAGED + prefix in self.private

    def histories(self) -> list[dict[names.Name, Item]]:
        """The sound checkpoints of each. TensorFlow's have one for each series of names."""
        found: dict[tuple[bool, str], dict[names.Name, Item]] = {}
        own = set(self.own_items)
        for position, item in enumerate(self.by_age):
            if item in own and not (item.problem or self.is_noted_damaged(item.prefix)):
                key = (
                    (True, item.about.history) if item.name else (False, stock.series(item.prefix))
                )
                name = item.name or names.Name(position, "", item.about.step)
                found.setdefault(key, {})[name] = item
        return list(found.values())

    def scored(self, history: dict[names.Name, Item]) -> list[Scored]:
        return [
            Scored(name, i.about.time, self.metrics(i), i.about.nan) for name, i in history.items()
        ]

    def writers(self) -> dict[str, bool | None]:
        """Whether each writer that left a note is alive; None where there is no telling."""
        found: dict[str, bool | None] = {}
        for file in self.private:
            if (writer := file.removeprefix(names.WRITER)) != file:
                with reading.explained(self.store, names.private(file)):
                    found[writer] = processes.is_alive(notes.read(self.store, file))
        return found

    def lost(self) -> list[str]:
        """Why each checkpoint that should be here, and has no index, cannot be used."""
        known = {names.stem(item.prefix) for item in self.items}
        orphans = [
            prefix
            for prefix, files in self.members.items()
            if not (names.parse(prefix) or prefix in known or prefix + names.INDEX in files)
            and any(names.split(file)[1].startswith(".data-") for file in files)
        ]
        remedies = dict.fromkeys(orphans, "delete its other files")
        if self.survey.lost is not None:
            remedies[self.survey.lost] = "run `surefoot repair` on the folder to use what is left"
        return [
            f"{quoted(self.store.locate(prefix))} was saved, but its index is missing. Restore "
            f"it from a copy, or {remedy}."
            for prefix, remedy in remedies.items()
        ]


def _members(folder: Folder) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for file, entry in folder.entries.items():
        prefix, suffix = names.split(file)
        if suffix not in ("", names.PENDING) and not entry.is_folder:
            found.setdefault(prefix, []).append(file)
    return found


def item_at(location: Location) -> Item:
    return Inventory(location.store).describe(location)


def use_item(path: str, use: Callable[[Item], T]) -> T:
    """Calls `use` on one checkpoint, or on a folder's newest for which it finds no damage."""
    used, result = finding.use_path(path, lambda checkpoint: use(item_at(checkpoint._location)))
    if not names.parse(used._location.prefix):
        folder = finding.resolve(path)
        if not isinstance(folder, Location) and (warning := Inventory(folder).overlooked()):
            log.warning("%s", warning)
    return result


def item_meant(path: str) -> Item:
    """One checkpoint, or a folder's newest whose index parses."""

    def parsed(item: Item) -> Item:
        item.location.reader()
        return item

    return use_item(path, parsed)


def nothing_at(store: Store, what: str = "checkpoint") -> NotFoundError:
    return NotFoundError(f"There is no {what} at {quoted(store.locate())}. Check the path.")


def spared(location: Location) -> contextlib.AbstractContextManager[None]:
    """`surefoot prune` may be deleting even where no Run is."""
    return leases.while_reading(location.store, location.prefix)


def spared_in_turn(store: Store, items: list[Item]) -> Generator[Item, None, None]:
    """Like `spared` for each of a folder's items, oldest first, and for all yet to come."""
    lease = leases.Lease(store)
    try:
        for item in items:
            lease.cover(names.Claim("from", item.name.commit if item.name else 0))
            yield item
    finally:
        lease.release()
