"""The local folder, with its record of what it last had in common with the mirror."""

from __future__ import annotations

import contextlib

from surefoot.codec.wire import MalformedError, NewerFormatError
from surefoot.protection import sets
from surefoot.protection.mirror import records
from surefoot.protection.mirror.records import BASE, Base
from surefoot.protection.mirror.trees import Tree
from surefoot.protection.stage import recovery
from surefoot.storage import FileInfo, local, locks


class Folder:
    def __init__(self, store: local.LocalStore) -> None:
        self.store = store
        self.base = Base.new()
        self.place: tuple[str, ...] = ()  # the mirror's path and mount point, if it is on a disk
        self.spared: set[str] = set()  # what was in the folder when it was deleted whole
        self._base_file: FileInfo | None = None
        self._tree: Tree | None = None

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Ranks that each ask for the mirror take turns, and find the others' copying done."""
        return locks.held(self.store.identity())

    def look(self, *, recover: bool = False) -> Tree:
        """With `recover`, it first ends the saves that a killed process left."""
        store, tree = self.store, Tree(self.store, self._tree)
        if recover and (tree.staging or tree.unsealed):
            for folder in tree.staging:
                recovery.recover(store.locate(folder), again=True)
            for folder in tree.unsealed:
                sets.recover(store.locate(folder))
            tree = Tree(store, tree)
        if (found := self._find_base()) and found != self._base_file:
            # Without a base, whatever differs counts as changed on both sides, which loses nothing.
            with contextlib.suppress(MalformedError, NewerFormatError, FileNotFoundError):
                self.base = records.decode_base(store.read(BASE, records.LARGEST))
        self._base_file, self._tree = found, tree
        return tree

    def _find_base(self) -> FileInfo | None:
        if not (found := self.store.find(BASE)) and self._base_file:
            self.spared |= self.base.files.keys()
        return found

    def remember(self, base: Base) -> None:
        """A script may insist on a folder that is absent or empty, so such a one stays so."""
        store, is_saved = self.store, base == self.base and self._base_file
        if not is_saved and (names := store.names()):
            self._find_base()
            for name in names:
                if local.is_leftover(name, of=BASE) and not name.endswith(local.DELETED):
                    store.delete_leftover(name)
            with store.replace(BASE) as sink:
                sink.write(records.encode(base._replace(place=self.place or base.place)))
            self._base_file = store.find(BASE)
        self.base = base
