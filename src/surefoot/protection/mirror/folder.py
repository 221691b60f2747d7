"""The local folder, with its record of what it last had in common with the mirror."""

from __future__ import annotations

import contextlib

from surefoot.codec.wire import MalformedError, NewerFormatError
from surefoot.protection import disposal
from surefoot.protection.mirror import records
from surefoot.protection.mirror.records import BASE, Base
from surefoot.protection.mirror.trees import Tree
from surefoot.protection.stage import recovery
from surefoot.storage import local, locks, pinned_files, private_names, retry


class Folder:
    def __init__(self, store: local.LocalStore) -> None:
        self.store = store
        self.base = Base("", 0, {}, {}, {})
        self.place: tuple[str, ...] = ()  # the mirror's path and mount point, if it is on a disk
        # What vanished with the record, or between runs. The mirror deletes none of it.
        self.spared: set[str] = set()
        self._base_file: pinned_files.Stamp | None = None

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Ranks that each ask for the mirror take turns, and find the others' copying done."""
        return locks.held(self.store.identity())

    def look(self, *, recover: bool = False) -> Tree:
        """With `recover`, it first finishes the saves that a killed process had committed."""
        store, tree = self.store, Tree(self.store)
        places = (name.rpartition("/") for name in tree.open_saves if recover)
        if staged := {folder for folder, _, base in places if private_names.STAGE.fullmatch(base)}:
            for folder in staged:
                recovery.recover(store.locate(folder), again=True)
            tree = Tree(store)
        if (found := self._find_base()) and found != self._base_file:
            # Without a base, whatever differs counts as changed on both sides, which loses nothing.
            with contextlib.suppress(MalformedError, NewerFormatError, FileNotFoundError):
                self.base = records.decode_base(store.read(BASE, records.LARGEST))
        self._base_file = found
        return tree

    def changed(self, tree: Tree) -> set[str]:
        """The files that have not been seen to be the mirror's version."""
        return {name for name, found in tree.files.items() if self.base.stamps.get(name) != found}

    def _find_base(self) -> pinned_files.Stamp | None:
        if not (found := pinned_files.stamp(self.store, BASE)) and self._base_file:
            self.spared |= self.base.files.keys()
        return found

    def remember(self, base: Base) -> None:
        """A script may insist on a folder that is absent or empty, so such a one stays so."""
        store, base = self.store, base._replace(place=self.place or base.place)
        if not (base == self.base and self._base_file) and (names := store.names()):
            self._find_base()
            for name in names:
                if private_names.is_leftover(name, of=BASE) and not name.endswith(
                    private_names.DELETED
                ):
                    disposal.delete_own(store.locate(name))
            try:
                with store.replace(BASE) as sink:
                    sink.write(records.encode(base))
            except OSError as error:
                if not retry.is_full(error):  # A full disk needs its mirror all the more.
                    raise
            self._base_file = pinned_files.stamp(store, BASE)
        self.base = base
