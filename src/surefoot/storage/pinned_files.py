"""Reads files as they were at one moment, while other code may replace or delete them.

A pin is an open descriptor, or else a copy in a temporary file. Neither has a name, so the script
cannot trip over one, its files keep their count of links, and a kill leaves nothing behind.
"""

from __future__ import annotations

import contextlib
import io
import os
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from surefoot.runtime import threads, waits
from surefoot.storage import local, paths, progress, retry
from surefoot.storage.protocol import Store, find

_CHUNK = 1 << 20
_SMALL = 16 << 10  # A file of this size is copied, which costs less than a descriptor.


class ChangedError(Exception):
    """The file is gone, has been written into or has been let go, so the copy must begin again."""


class Stamp(NamedTuple):
    """A file whose stamp differs has changed. A stamp says nothing of which file is the newer."""

    size: int
    modified: float
    inode: int = 0
    mode: int = stat.S_IFREG
    link: str = ""  # where a symbolic link leads

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def permissions(self) -> int | None:
        return self.mode & 0o777 if self.inode and sys.platform != "win32" else None


def native(store: Store, name: str) -> str:
    return paths.extended(store.locate(name)) if os.name == "nt" else store.locate(name)


def stamp(store: Store, name: str, *, follow: bool = False) -> Stamp | None:
    """Of the name itself, unless `follow`. None if it is absent."""
    if store.is_remote:
        return (info := find(store, name)) and Stamp(info.size, info.modified)
    progress.proceed()
    try:
        found = os.stat(path := native(store, name), follow_symlinks=follow)
        link = os.readlink(path) if stat.S_ISLNK(found.st_mode) else ""
    except OSError as error:
        if not retry.is_absent(error):
            raise
        find(store, name)  # It raises if the storage itself is gone.
        return None
    return Stamp(found.st_size, found.st_mtime, found.st_ino, found.st_mode, link)


def stamps(store: Store, folder: str) -> dict[str, Stamp]:
    """Of what is directly in a folder."""
    if isinstance(store, local.LocalStore):
        found = {base: stamp(store, store.join(folder, base)) for base in store.names(folder)}
        return {base: each for base, each in found.items() if each}
    return {
        base: Stamp(info.size, info.modified, 0, stat.S_IFDIR if info.is_folder else stat.S_IFREG)
        for base, info in store.list(folder).items()
    }


class Pins(contextlib.ExitStack):
    """Leaving the block lets all go. So does a disk that needs the room which they take."""

    def __init__(self, store: Store, *, gives_way: bool) -> None:
        super().__init__()
        self._store = store
        self._lock = threading.Lock()
        self._spool = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._places: dict[str, tuple[Any, int, int]] = {}  # a file, an offset and a size
        self._opened: dict[Any, tuple[int, float]] = {}
        # On Windows an open file cannot be replaced, so each is copied.
        self._spare = 0 if sys.platform == "win32" else os.sysconf("SC_OPEN_MAX") // 2
        self.refused: set[str] = set()  # the files that may not be read
        self.gave_way = False
        ended = threads.Latch()
        self.callback(ended.set)
        if gives_way:  # The caller's thread may hang on the mirror.
            threads.start(lambda: self._watch_room(ended), "pins", daemon=True)

    def add(self, name: str, *, copy: bool = False) -> None:
        """With `copy`, the pin keeps its contents even if the file is written into."""
        try:
            file: Any = local.SYSTEM.open_existing(native(self._store, name))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return  # The caller's next look shows that it has changed.
        except PermissionError:
            return self.refused.add(name)
        with self._lock, contextlib.ExitStack() as closing:
            status = os.fstat(closing.enter_context(file).fileno())
            if self.gave_way:
                raise ChangedError
            if status.st_size > _SMALL and not copy and len(self._opened) < self._spare:
                self.push(closing.pop_all())
                self._opened[file] = status.st_size, status.st_mtime
                self._places[name] = file, 0, status.st_size
                return
            start, left = self._spool.seek(0, io.SEEK_END), status.st_size
            while chunk := file.read(min(left, _CHUNK)):
                progress.proceed()
                left -= self._spool.write(chunk)
            self._places[name] = self._spool, start, status.st_size - left

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def chunks(self, name: str, most: int = sys.maxsize) -> Iterator[bytes]:
        """As many bytes as the file had when it was pinned."""
        file, offset, size = self._places[name]
        end = offset + min(size, most)
        while offset < end:
            progress.proceed()
            with self._lock:
                if file.closed:
                    raise ChangedError
                file.seek(offset)
                chunk = file.read(min(end - offset, _CHUNK))
            if not chunk:
                raise ChangedError
            offset += len(chunk)
            yield chunk

    def was_written_into(self, name: str) -> bool:
        file = self._places[name][0]
        with self._lock:
            if file.closed or file is self._spool:
                return False
            status = os.fstat(file.fileno())
        return self._opened[file] != (status.st_size, status.st_mtime)

    def _watch_room(self, ended: threads.Latch) -> None:
        """Lets go once the disk has no room for a save like this, and would get a tenth back."""
        while not ended.wait(waits.MIRROR_ROOM_POLL):
            free = self._store.free_space()
            with self._lock, contextlib.suppress(OSError, ValueError):
                needed = sum(size for _, _, size in self._places.values())
                if free is None or free >= needed:
                    continue
                disk = os.stat(native(self._store, "")).st_dev
                spool, *others = (os.fstat(file.fileno()) for file in (self._spool, *self._opened))
                held = [spool, *(each for each in others if not each.st_nlink)]
                if 10 * sum(each.st_size for each in held if each.st_dev == disk) > needed:
                    self.gave_way = True
                    for file in (self._spool, *self._opened):
                        file.close()


def being_written(store: Store, *, but_by: int = 0) -> dict[str, bool]:
    """The files that a process has open for writing, and whether to append. Only Linux tells."""
    found: dict[str, bool] = {}
    if sys.platform == "linux":
        import psutil

        root = store.identity()
        for pid in set(psutil.pids()) - {but_by}:
            # `psutil.open_files` would `stat` every file, and so hang on any mount that hangs.
            with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
                for link in links:
                    with contextlib.suppress(OSError, IndexError):
                        if (path := os.readlink(link)).startswith(root):
                            with io.FileIO(f"/proc/{pid}/fdinfo/{link.name}") as info:
                                flags = int(info.read().split()[3], 8)
                            if flags & (os.O_WRONLY | os.O_RDWR):
                                found[path[len(root) :]] = bool(flags & os.O_APPEND)
    return found


def dress(store: Store, name: str, permissions: int | None, modified: float | None = None) -> None:
    """Gives a copy its original's mode and time, where the storage keeps such things."""
    if not store.is_remote:
        with contextlib.suppress(OSError, OverflowError, ValueError):
            if modified is not None:  # Some libraries take the last written for the latest.
                os.utime(native(store, name), (modified, modified))
        with contextlib.suppress(OSError):
            if permissions is not None:
                os.chmod(native(store, name), permissions)


def make_link(store: Store, name: str, target: str) -> None:
    os.symlink(target.replace("/", os.sep), native(store, name))
