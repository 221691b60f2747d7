"""Hidden files that a script writes through a descriptor of its own, beside the file it named.

Unlike a stage, a draft costs no folder, so there can be one for each sample of a data set. Its name
says who made it and when, which is all that the next process needs to clear it away.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import shutil
import stat
import sys
import time
import zlib
from typing import NamedTuple

from surefoot.storage import files, local, processes
from surefoot.storage.staging import PRIVATE

if sys.platform == "win32":
    from surefoot.storage.windows import open_shared as open_shared
else:

    def open_shared(path: str, flags: int) -> int:
        return os.open(path, flags, 0o666)


_NAME = re.compile(r"\.([0-9a-f]{8})-([0-9]+)-([0-9]+)-[0-9]+\.surefoot-(.+)")
_SHARING_VIOLATIONS = (32, 33)
_numbers = itertools.count()


class Draft(NamedTuple):
    path: str
    host: str
    pid: int
    begun: int
    label: str

    def is_abandoned(self) -> bool:
        if self.host == _host():
            return not processes.was_running_at(self.pid, self.begun + 1, self.path)
        found = os.stat(self.path)  # An empty one may be waiting for a whole run's result.
        return bool(found.st_size) and time.time() > found.st_mtime + processes.ABANDONED_SECONDS


@functools.cache
def _host() -> str:
    return f"{zlib.crc32(processes.host().encode()):08x}"


def new_path(folder: str, label: str) -> str:
    name = f".{_host()}-{os.getpid()}-{int(time.time())}-{next(_numbers)}{PRIVATE}{label}"
    return os.path.join(folder, name)


def private_names(folder: str) -> list[str]:
    """One bare listing, as cheap as it can be: a data set may have a folder for each sample."""
    return [name for name in local.SYSTEM.names(folder) if PRIVATE in name]


def abandoned(folder: str, names: list[str]) -> list[Draft]:
    """The drafts among `names` whose writers are gone, oldest first."""
    found = []
    for match in filter(None, map(_NAME.fullmatch, names)):
        host, pid, begun, label = match.groups()
        draft = Draft(os.path.join(folder, match[0]), host, int(pid), int(begun), label)
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.lstat(draft.path).st_mode) and draft.is_abandoned():
                found.append(draft)
    return sorted(found, key=lambda draft: draft.begun)


def status(path: str) -> os.stat_result | None:
    """Of the name itself, even if it is a link. None if it is absent."""
    try:
        return os.lstat(path)
    except FileNotFoundError:
        return None


def create(path: str, flags: int = os.O_RDWR) -> int:
    return open_shared(path, flags | os.O_CREAT | os.O_EXCL)


def is_held(path: str) -> bool:
    """Whether a program on Windows keeps writers out. Raises any other refusal to write."""
    try:
        os.close(open_shared(path, os.O_WRONLY))
    except OSError as error:
        if getattr(error, "winerror", None) in _SHARING_VIOLATIONS:
            return True
        raise
    return False


def free_space(folder: str) -> float:
    with contextlib.suppress(OSError):
        if (free := local.SYSTEM.free_space(folder)) is not None:
            return free
    return float("inf")


def roomier_folder(folder: str, needed: float) -> str | None:
    """A folder on another disk, or failing that in memory, with more than `needed` bytes free."""
    others = [*files.other_disks(folder), *(["/dev/shm"] if sys.platform == "linux" else [])]
    return next((e for e in others if os.access(e, os.W_OK) and free_space(e) > needed), None)


def pour(source: str, descriptor: int, start: int = 0) -> None:
    """Writes a file, from `start` on, to where a descriptor stands."""
    with local.SYSTEM.open_existing(source) as file, open(descriptor, "wb", closefd=False) as sink:
        file.seek(start)
        shutil.copyfileobj(file, sink, 4 << 20)


def move_descriptor(descriptor: int, source: str, target: str, *, new: bool = False) -> None:
    """Copies `source` into `target`, and makes the descriptor go on there, at the same offset."""
    other = create(target) if new else open_shared(target, os.O_RDWR | os.O_CREAT)
    try:
        if new and sys.platform != "win32":  # Others may be able to look into that folder.
            os.fchmod(other, 0o600)
        os.ftruncate(other, 0)
        pour(source, other)
        os.lseek(other, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(other, descriptor, inheritable=False)
    finally:
        os.close(other)


def overwrite_from(descriptor: int, target: str) -> None:
    with (
        open(descriptor, "rb", closefd=False) as file,
        open(open_shared(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as sink,
    ):
        shutil.copyfileobj(file, sink, 4 << 20)


def append(source: str, start: int, descriptor: int) -> None:
    """Adds all of `source` from `start` on, or nothing."""
    end = os.lseek(descriptor, 0, os.SEEK_END)
    try:
        pour(source, descriptor, start)
    except OSError:
        os.ftruncate(descriptor, end)
        raise
