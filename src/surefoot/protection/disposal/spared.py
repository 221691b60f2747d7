"""Where one folder's sets lie while they are spared. `sets.series` says which, and how long."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable

from surefoot.protection.disposal.aside import ASIDE, SPARED, move
from surefoot.protection.disposal.own import delete_own
from surefoot.protection.session import session
from surefoot.storage import file_kinds


class Shelf:
    def __init__(self, folder: str, *, outside: bool = False) -> None:
        """With `outside`, it is in the folder above, for a library that allows no other name."""
        top, *below = os.path.split(folder) if outside else [folder]
        way = [ASIDE, SPARED, *below]
        self._way = [os.path.join(top, *way[:count]) for count in range(len(way), 0, -1)]
        self._path = self._way[0]

    def sets(self) -> list[str]:
        names = [] if self._leads_out() else session.disk.names(self._path)
        return [os.path.join(self._path, name) for name in names]

    def put(self, folder: str) -> None:
        place = self._free_place(folder)
        session.disk.make_folders(self._path)
        move(folder, place)
        session.disk.flush_folder(self._path)

    def put_links(self, folder: str, names: Iterable[str]) -> None:
        """These files of a set also stay where they are. Without hard links, nothing is put."""
        place = self._free_place(folder)
        for name in names:
            session.disk.make_folders(os.path.dirname(link := os.path.join(place, name)))
            if not file_kinds.hard_link(os.path.join(folder, name), link):
                delete_own(place)
                return self.delete_if_empty()
        for folder in (place, self._path):  # The files' other names are about to go.
            session.disk.flush_folder(folder)

    def delete_if_empty(self) -> None:
        for folder in self._way:
            session.disk.remove_if_empty(folder)

    def _leads_out(self) -> bool:
        """A folder may come from anywhere, and a link in it must not lead a deletion outside."""
        return any(map(session.disk.is_link, reversed(self._way)))

    def _free_place(self, folder: str) -> str:
        """What is there stays, since the leader of another node may have spared this very set."""
        place = os.path.join(self._path, os.path.basename(folder))
        if self._leads_out() or session.disk.find(place):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), place)
        return place
