"""The boundary to the operating system: the few calls that the local store is made of."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import re
import shutil
import stat
import sys
from collections.abc import Sequence
from typing import NamedTuple

from surefoot.runtime import clock
from surefoot.storage import descriptors, retry
from surefoot.storage.descriptors import UNSUPPORTED, NewFile, PlainFile, flush_and_close
from surefoot.storage.protocol import FileInfo

FSTAB = "/etc/fstab"
# Colab and macOS mount drives here without listing them in fstab.
USUAL_MOUNT_POINTS = re.compile(r"(/content/g?drive|/Volumes/[^/]+)(?=/|$)")
# Protection replaces some functions of `os` for the script. The store must see what is there.
_UNHOOKED = sys.modules[os.name]


class Mount(NamedTuple):
    point: str
    kind: str = ""  # of file system, where the system says
    source: str = ""


def _entry(status: os.stat_result) -> FileInfo:
    is_folder = stat.S_ISDIR(status.st_mode)
    return FileInfo(0 if is_folder else status.st_size, status.st_mtime, is_folder)


def _listed_entry(entry: os.DirEntry[str]) -> FileInfo | None:
    """None if the name has gone since it was listed. Raises if the storage failed to say."""
    try:
        return _entry(entry.stat())
    except OSError as error:
        if retry.is_passing(error):
            raise
        if retry.is_absent(error) and not entry.is_symlink():
            return None
    # A broken link or a forbidden file must show, and must not look old enough to delete.
    return FileInfo(0, clock.now())


def _mounts_above(table: str, path: str | None) -> list[Mount]:
    """The mounts in a file like fstab that `path` lies beneath, or all. The top one is last."""
    try:
        with open(table, "rb", buffering=0) as file:
            return _parse_mounts_above(file.read(), path)
    except (FileNotFoundError, PermissionError):
        return []


@functools.lru_cache(maxsize=64)
def _parse_mounts_above(table: bytes, path: str | None) -> list[Mount]:
    found = []
    for fields in map(bytes.split, table.splitlines()):
        if len(fields) >= 3 and not fields[0].startswith(b"#"):
            unescaped = re.sub(rb"\\([0-3][0-7]{2})", lambda m: bytes([int(m[1], 8)]), fields[1])
            point = os.path.normpath(os.fsdecode(unescaped))
            if path is None or os.path.join(path, "").startswith(os.path.join(point, "")):
                found.append(Mount(point, os.fsdecode(fields[2]), os.fsdecode(fields[0])))
    return sorted(found, key=lambda mount: len(mount.point))


class System:
    """Linux and macOS. Windows and the tests' simulated disk override what differs."""

    windows = False

    def open_existing(self, path: str) -> io.RawIOBase:
        return descriptors.ReadableFile(path)

    def read_uncached(self, file: io.RawIOBase, offset: int, view: memoryview) -> int:
        """Fills as much of the start of `view` as is better read past the cache, often nothing."""
        if sys.platform == "linux" and len(view) >= 1 << 20 and isinstance(file, io.FileIO):
            from surefoot.storage import direct

            return direct.read_uncached(file.fileno(), offset, view)
        return 0

    def open_new(self, path: str, size: int | None) -> NewFile:
        descriptor = descriptors.open_file(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        if sys.platform == "linux" and size is not None:
            from surefoot.storage import direct

            if size >= direct.WORTHWHILE_SIZE:
                return direct.DirectFile(descriptor, size)
        return PlainFile(descriptor)

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)

    def remove(self, path: str) -> None:
        os.remove(path)

    def make_folder(self, path: str) -> None:
        os.mkdir(path)

    def remove_folder(self, path: str) -> None:
        _UNHOOKED.rmdir(path)

    def flush_file(self, path: str) -> None:
        """For a file that other code wrote and closed."""
        flush_and_close(descriptors.open_file(path, os.O_RDONLY))

    def names(self, path: str) -> list[str]:
        with descriptors.no_fork():
            return list(_UNHOOKED.listdir(path))

    def is_link(self, path: str) -> bool:
        status = _UNHOOKED.lstat(path)
        is_junction = getattr(status, "st_reparse_tag", 0) == 0xA0000003
        return stat.S_ISLNK(status.st_mode) or is_junction

    def is_read_only(self, path: str) -> bool:
        if os.access(path, os.W_OK):
            return False
        with contextlib.suppress(PermissionError):
            os.stat(path)  # `access` also says no where the path is absent, or the storage fails.
        return not os.access(path, os.W_OK)

    def flush_folder(self, path: str) -> None:
        """Makes the names in a folder durable, where the file system has a way to."""
        try:
            flush_and_close(descriptors.open_file(path, os.O_RDONLY))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EBADF, *UNSUPPORTED):
                raise

    def scan(self, path: str) -> dict[str, FileInfo]:
        with descriptors.no_fork(), _UNHOOKED.scandir(path) as found:
            entries = list(found)
        return {each.name: entry for each in entries if (entry := _listed_entry(each))}

    def resolve(self, path: str) -> str:
        return os.path.realpath(path)

    def mounts(self) -> list[Mount]:
        """All that are mounted, where the system lists them."""
        return _mounts_above("/proc/self/mounts", None) if sys.platform == "linux" else []

    def mount_of(self, path: str) -> Mount:
        """The mount that a resolved path is on, or would be on if it were made."""
        if sys.platform == "linux":  # The kernel's list answers even while a mount does not.
            return [Mount("/"), *_mounts_above("/proc/self/mounts", path)][-1]
        else:
            while (above := os.path.dirname(path)) != path:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    if os.stat(path).st_dev != os.stat(above).st_dev:
                        break
                path = above
            return Mount(path)

    def unmounted(self, path: str, mount: Mount) -> str | None:
        """A known mount point between `mount` and `path`, where nothing is mounted."""
        if mount.kind == "autofs":
            return mount.point
        points = [each.point for each in _mounts_above(FSTAB, path)]
        # A container that was given all of /content or /Volumes has plain folders there.
        if (usual := USUAL_MOUNT_POINTS.match(path)) and os.path.dirname(usual[0]) != mount.point:
            points.append(usual[0])
        return next((point for point in points if len(point) > len(mount.point)), None)

    def stat(self, path: str) -> FileInfo:
        return _entry(_UNHOOKED.stat(path))

    def free_space(self, path: str) -> int | None:
        usage = shutil.disk_usage(path)
        return usage.free if usage.total else None  # Mounts of buckets often report all zeros.

    def holders(self, path: str) -> tuple[str, ...]:
        return self.holders_of([path]).get(path, ())

    def holders_of(self, paths: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """Those of `paths` that are open, and where, from one look through the processes."""
        import psutil

        wanted = {os.path.realpath(path): path for path in paths}
        found: dict[str, tuple[str, ...]] = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                for file in wanted.keys() & {file.path for file in process.open_files()}:
                    who = f"{process.name()} (pid {process.pid})"
                    found[wanted[file]] = (*found.get(wanted[file], ()), who)
        return found
