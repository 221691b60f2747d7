"""What protection has set aside: the list that `ls` and `doctor` give, and `prune --aside`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from typing import NamedTuple

from surefoot.catalog import lookup, step_folders
from surefoot.catalog.collect import Removal
from surefoot.catalog.scan import Catalog
from surefoot.codec.seal import UNSEALED
from surefoot.commands import drafts
from surefoot.commands.progress import Progress
from surefoot.commands.targets import nothing_at
from surefoot.errors import PathError, SaveError, SurefootError
from surefoot.formats import read_errors
from surefoot.formats.base import Listing, Reference
from surefoot.protection.disposal import ASIDE, EARLIER, clearing
from surefoot.protection.disposal.clearing import Item
from surefoot.runtime.wording import quoted
from surefoot.storage import find, open_store
from surefoot.storage.explanations import explain

DRAFT = "draft"  # what a killed script had written through `open`
_DRAFTS = (
    "A draft may hold records that `surefoot repair` would give a name. One from another host may "
    "still be open there."
)


class Aside(NamedTuple):
    path: str
    kind: str  # earlier, unfinished, spared, kept or draft
    bytes: int
    original: str  # the path that it was moved from


@dataclasses.dataclass
class Search:
    items: dict[str, Item] = dataclasses.field(default_factory=dict)  # by path below the top
    errors: list[SurefootError] = dataclasses.field(default_factory=list)
    is_complete: bool = True  # whether it got through all the folders

    @property
    def rows(self) -> list[Aside]:
        return [Aside(i.path, i.kind, i.size, i.folder.locate(i.name)) for i in self.items.values()]


def search(top: Listing, most: int | None = None) -> Search:
    """Looks in the `most` nearest folders. It enters no link, and no hidden folder."""
    found, folders = Search(), [""]
    for number, below in enumerate(folders):  # The list grows as it is read.
        if number == most:
            found.is_complete = False
            break
        try:
            listing = Listing(top.store.child(below)) if below else top
            with read_errors.explained(listing.store, ""):
                folders += (f"{below}/{name}".lstrip("/") for name in _real_folders(listing))
                for item in clearing.items_in(listing.store) if ASIDE in listing.entries else ():
                    found.items[f"{below}/{item.place}".lstrip("/")] = item
                for item in _drafts(listing):
                    found.items[f"{below}/{item.place}".lstrip("/")] = item
        except SurefootError as error:
            found.errors.append(error)
    return found


def _drafts(listing: Listing) -> Iterator[Item]:
    for draft in drafts.left_in(listing.store, list(listing.entries)):
        place = os.path.basename(draft.path)
        name = os.path.basename(draft.target or place)
        yield Item(listing.store, name, DRAFT, place, {place: listing.entries[place]})


def _real_folders(listing: Listing) -> Iterator[str]:
    for name, info in sorted(listing.entries.items()):
        if info.is_folder and name[0] != "." and not listing.store.is_link(name):
            yield name


class Clearing:
    """`prune --aside`. Like `Pruning`, it plans when it is made."""

    def __init__(self, path: str, progress: Progress) -> None:
        self._store = open_store(path)
        self.path = self._store.locate()
        if ASIDE in self.path.replace("\\", "/").split("/"):
            reason = f"{quoted(path)} is itself aside."
            remedy = f"Pass the folder that holds {quoted(ASIDE)}."
            raise PathError(reason, path=self.path, remedy=remedy)
        if not (top := Listing(self._store)).entries:
            with read_errors.explained(self._store, ""):
                if self._store.is_remote or not (own := find(self._store, "")) or not own.is_folder:
                    raise nothing_at(self._store, "folder")
        found = search(top)
        self.kept: dict[str, list[str]] = {}
        self.notes = dict.fromkeys(f"Not searched: {error.reason}" for error in found.errors)
        self.removals: list[Removal] = []
        self._items, self._warned = found.items, set[str]()
        for name, item in found.items.items():
            if _is_in_use(item):
                self.kept[name] = ["a save is under way"]
                continue
            start = name.removesuffix(item.place)
            files = [start + file for file, info in item.contents.items() if not info.is_folder]
            self.removals.append(Removal(name, item.kind, item.size, files))
            if item.kind == DRAFT:
                self.notes[_DRAFTS] = None
            if _lacks_successor(item, progress):
                self._warned.add(name)
                self.notes[_warning(item)] = None

    def carry_out(self, progress: Progress) -> tuple[list[Removal], list[str]]:
        """Returns what went, and why the rest did not. Only what is still as it was shown goes."""
        removed, problems = [], []
        now = search(Listing(self._store))
        for removal in self.removals:
            name, item = removal.name, now.items.get(removal.name)
            if not item or item.contents != self._items[name].contents:
                self.kept[name] = ["it has changed"]
            elif _is_in_use(item):
                self.kept[name] = ["a save is under way"]
            elif name not in self._warned and _lacks_successor(item, progress):
                self.kept[name] = ["it no longer has a whole successor"]
            else:
                try:
                    clearing.clear(item)
                    removed.append(removal)
                except OSError as error:
                    advice = "Close what holds it, or check its permissions."
                    said = explain(
                        SaveError, "Cannot delete", item.folder, item.place, error, advice
                    )
                    problems.append(str(said))
        return removed, problems + list(map(str, now.errors))


def _is_in_use(item: Item) -> bool:
    """A save that fails puts the earlier version back."""
    places = item.folder, item.folder.child(item.name)
    return item.kind == EARLIER and any(map(step_folders.has_live_writer, places))


def _lacks_successor(item: Item, progress: Progress) -> bool:
    """Only a checkpoint that verifies counts: whatever has the name was not saved cleanly."""
    if item.kind != EARLIER:
        return False
    folder, successor = item.folder, item.folder.child(item.name)
    try:
        if folder.is_link(item.name) or find(folder, UNSEALED):
            return True
        if isinstance(found := lookup.resolve(successor.locate()), Reference):
            entries = [Catalog(found.store).entry(found)]
        else:
            scan = (catalog := Catalog(found)).scan()
            entries = [e for e in catalog.others(scan) if e.path == successor.locate()]
        for entry in entries:
            progress.verify(entry)
        return not entries
    except (SurefootError, OSError):
        return True


def _warning(item: Item) -> str:
    return (
        f"{quoted(item.path)} may be the only whole version of "
        f"{quoted(item.folder.locate(item.name))}: nothing under that name verifies. To keep it, "
        "move it out first."
    )
