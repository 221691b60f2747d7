"""Knows the storage that a path was opened on.

A mount that drops leaves its mount point behind as an empty, writable folder. No call fails there,
so only the system's list of mounts shows that saves would go to the wrong disk.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable
from typing import NamedTuple

from surefoot.runtime.wording import quoted
from surefoot.storage import progress
from surefoot.storage.protocol import failure
from surefoot.storage.system import Mount, System


class Habits(NamedTuple):
    """What a kind of mount is known to do with its default options."""

    lists_after_writing: bool = False  # It caches a folder's listing until a file is made there.
    keeps_listings: bool = False  # It caches them for minutes, whatever is done in the folder.
    acknowledges_early: bool = (
        False  # It may upload after a flush has returned, yet delete at once.
    )


_HABITS = {
    "fuse.sshfs": Habits(lists_after_writing=True),
    "fuse.rclone": Habits(keeps_listings=True, acknowledges_early=True),
    "fuse.drive": Habits(acknowledges_early=True),  # Colab's
    "fuse.google-drive-ocamlfuse": Habits(acknowledges_early=True),
}


class NeverMountedError(OSError):
    """Somebody has forgotten to mount it, which no waiting would mend."""

    remedy = "Mount it first, or choose a folder outside it."


class MountGuard:
    """Remembers the mount that a path is on when it is first asked."""

    def __init__(
        self, system: System, path: str, *, writing: bool = True, mount: Mount | None = None
    ) -> None:
        self._system = system
        self._given = path
        self._writing = writing
        self._path = ""  # with its links resolved, which is done once
        self._mount = mount

    @property
    def habits(self) -> Habits:
        return _HABITS.get(self._mount.kind if self._mount else "", Habits())

    def require(self) -> bool:
        """Raises a passing `OSError` unless the path is still on its storage, remounted or not.

        Returns whether it was on it all along, as far as can be told.
        """
        self._path = self._path or progress.call(lambda: self._system.resolve(self._given))
        if self._mount and self._system.mount_of(self._path) == self._mount:
            return True
        return progress.call(self._look_again)

    def _look_again(self) -> bool:
        exists = self._answers(self._system.stat)  # This also wakes an automounter.
        now = self._system.mount_of(self._path)
        if self._mount is None:
            # What was saved to a bare mount point by mistake can still be read from it.
            if (point := self._system.unmounted(self._path, now)) and (self._writing or not exists):
                words = f"{quoted(point)} is a mount point, and nothing is mounted there"
                raise NeverMountedError(errno.ENOTCONN, words)
        elif not self._may_replace(self._mount, now):
            raise failure(
                errno.ENOTCONN,
                f"The storage that was mounted at {quoted(self._mount.point)} is no longer there",
                "Mount it again.",
            )
        self._mount = now
        return False

    def _may_replace(self, old: Mount, new: Mount) -> bool:
        if new.point == old.point:
            # A disk that is plugged in again may get another device name, but it has the files.
            return new == old or self._answers(self._system.names)
        # A reader may be waiting for a folder that comes with a new mount.
        return len(new.point) > len(old.point) and not self._writing

    def _answers(self, look: Callable[[str], object]) -> bool:
        with contextlib.suppress(OSError):
            return bool(look(self._path))
        return False


class KnownMounts:
    """The mounts that a process began with or has used, for paths that nobody opens in advance."""

    def __init__(self, system: System) -> None:
        self._by_point = {mount.point: mount for mount in system.mounts()}

    def require(self, system: System, path: str, *, writing: bool) -> None:
        """Raises as `MountGuard.require` does, if the path lies beneath a mount that is gone."""
        path = above = progress.call(lambda: system.resolve(path))
        now = system.mount_of(path)
        while len(above) >= len(now.point) and above != os.path.dirname(above):
            if (known := self._by_point.get(above, now)) != now:
                MountGuard(system, above, mount=known).require()
            above = os.path.dirname(above)
        MountGuard(system, path, writing=writing).require()
        now = system.mount_of(path)  # That look may have woken an automounter.
        self._by_point[now.point] = now
