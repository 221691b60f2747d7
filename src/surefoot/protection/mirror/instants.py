"""Chooses an instant between saves, and pins the local folder as it was then.

The wait is a guess, and decides only which instant is copied. That the files are those of one
instant is proved by two looks that agree, one before they are pinned and one after.
"""

from __future__ import annotations

import posixpath
from collections.abc import Callable

from surefoot.protection.mirror import trees
from surefoot.protection.mirror.folder import Folder
from surefoot.protection.mirror.trees import Kind, Tree
from surefoot.runtime import clock, waits
from surefoot.storage import pinned_files
from surefoot.storage.pinned_files import ChangedError, Pins

_TRIES = 8  # A file that changes during each of so many looks in a row is no part of a save.


class Instants:
    def __init__(self, folder: Folder, owner: int) -> None:
        """`owner` is the process whose end is waited for. What it has open by then is final."""
        self._folder, self._owner = folder, owner
        self.tree = self._earlier = folder.look()
        # What is open before the script has started is no save of its own.
        self._files = self._open_files()
        self.inherited = {*self._files}
        self._opened = dict.fromkeys([*self.tree.open_saves, *self._files], -waits.MIRROR_INSTANT)
        self._waiting_since: float | None = None
        self.changed: set[str] = set()
        self.streams: set[str] = set()  # files that stay open, and so are copied as logs are
        self.is_overdue = False
        self.volatile: set[str] = set()  # files that were written into while they were pinned

    def _open_files(self, *, is_last: bool = False) -> dict[str, bool]:
        return pinned_files.being_written(self._folder.store, but_by=self._owner if is_last else 0)

    def is_log(self, name: str) -> bool:
        return name in self.streams or trees.kind(name) == Kind.LOG

    @property
    def is_waiting(self) -> bool:
        return self._waiting_since is not None

    def look(self, *, is_last: bool) -> bool:
        """Whether this is an instant to copy more than the logs."""
        self._earlier, self.tree = self.tree, self._folder.look(recover=is_last)
        self.changed, now = self._folder.changed(self.tree), clock.monotonic()
        files = self._files = self._open_files(is_last=is_last) if self.changed else self._files
        self._opened = {n: self._opened.get(n, now) for n in (*self.tree.open_saves, *files)}
        recent = {
            name for name, since in self._opened.items() if now < since + waits.MIRROR_INSTANT
        }
        self.streams = {n for n, appends in files.items() if appends or n not in recent}
        saved = {name for name in self.changed if not self.is_log(name)}
        since = self._waiting_since = (self._waiting_since or now) if saved else None
        self.is_overdue = is_last or bool(since and now >= since + waits.MIRROR_INSTANT)
        if self.is_overdue:
            self.streams = {*files}
            return True
        is_open = any(name in saved or name not in files for name in recent)
        is_moving = any(map(trees.may_be_checkpoint, self._moved(self._earlier, self.tree)))
        return bool(saved) and not (is_open or is_moving or self._is_half_replaced())

    def _is_half_replaced(self) -> bool:
        """Whether some of a folder's checkpoint files are new versions, and others are not yet."""
        found: dict[tuple[str, Kind], set[bool]] = {}
        for name, version in self._folder.base.files.items():
            is_file = name in self.tree.files and not (version.link or name in self.streams)
            if is_file and trees.may_be_checkpoint(name):
                group = posixpath.dirname(name), trees.kind(name)
                found.setdefault(group, set()).add(name in self.changed)
        return any(len(each) > 1 for each in found.values())

    def _moved(self, before: Tree, after: Tree) -> set[str]:
        names = {name for name, _ in before.files.items() ^ after.files.items()}
        return {name for name in names if not self.is_log(name)}

    def pin(self, wanted: Callable[[Tree], set[str]], *, is_whole: bool, is_last: bool) -> Pins:
        """Pins those files of `tree`, which may move on. Logs alone need no instant."""
        restless: set[str] = set()
        for tries in range(1, _TRIES + 1):
            pins = Pins(self._folder.store, gives_way=not is_last)
            try:
                for name in wanted(before := self.tree):
                    if not before.files[name].link:
                        pins.add(name, copy=name in self.volatile)
                if not is_whole:
                    return pins
                after = self._folder.look()
            except BaseException:
                pins.close()
                raise
            # A file that has been added since takes nothing away from the first look.
            moved = {
                name
                for name in self._moved(before, after)
                if name in before.files or (trees.may_be_checkpoint(name) and not self.is_overdue)
            }
            restless = moved if tries == 1 else restless & moved
            if not moved or (tries > _TRIES // 2 and moved <= restless):
                self._waiting_since = None
                return pins
            pins.close()
            if not self.is_overdue and any(map(trees.may_be_checkpoint, moved)):
                break
            self.tree = after
        raise ChangedError
