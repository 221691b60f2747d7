"""Hidden files that a script writes through a descriptor of its own, beside the file it named.

Unlike a stage, a draft costs no folder, so there can be one for each sample of a data set. Its name
says who made it, and for which file:

    .HOST-PID-sSTARTED-NUMBER-NAME.surefoot-draft
    .HOST-PID-sSTARTED-NUMBER-NAME.surefoot-lines-OFFSET.txt

The first release wrote the time of day in place of `sSTARTED`, and had no NAME in a draft's name.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import re
import shutil
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from surefoot.storage import file_kinds, local, processes
from surefoot.storage.private_names import PRIVATE
from surefoot.storage.system import _UNHOOKED as UNHOOKED

if sys.platform == "win32":
    from surefoot.storage.windows import open_shared as open_shared
else:

    def open_shared(path: str, flags: int) -> int:
        return os.open(path, flags, 0o666)


_NAME = re.compile(
    r"\.(?P<host>[0-9a-f]{8})-(?P<pid>[0-9]{1,10})-(?:s(?P<started>[0-9]{1,18})|[0-9]+)-[0-9]+"
    r"(?:-(?P<name>.+))?\.surefoot-"
    r"(?:draft(?P<kept>\.kept)?|lines-(?P<offset>[0-9]{1,18})(?:-(?P<log>.+))?\.txt)",
    re.DOTALL,
)
_LONGEST_NAME = 180  # in bytes, of the 255 that most file systems allow
_SHARING_VIOLATIONS = (32, 33)
_numbers = itertools.count()


class Draft(NamedTuple):
    path: str
    target: str | None  # the path that it was for, if its name says
    writer: Any  # for `processes.is_alive`
    offset: int | None  # for the copy of a held log, where the new lines begin
    is_kept: bool  # The first release has told the user where this one is.

    def is_writer_alive(self) -> bool | None:
        return processes.is_alive(self.writer)


@functools.cache
def _host() -> str:
    return f"{zlib.crc32(processes.host().encode()):08x}"


@functools.cache
def _writer(pid: int) -> str:
    return f"{_host()}-{pid}-s{round(processes.identity()['started'] or 0)}"


def new_path(target: str, *, folder: str | None = None, offset: int | None = None) -> str:
    """Beside `target`, or in `folder`. With `offset` it is for the copy of a held log."""
    beside, name = os.path.split(target)
    kind = "draft" if offset is None else f"lines-{offset}.txt"
    # A name that does not fit is left out, since a part of it may be another file's.
    named = f"-{name}" if offset is not None or len(os.fsencode(name)) <= _LONGEST_NAME else ""
    hidden = f".{_writer(os.getpid())}-{next(_numbers)}{named}{PRIVATE}{kind}"
    return os.path.join(folder or beside, hidden)


def among(folder: str, names: Iterable[str]) -> list[Draft]:
    """The drafts among a folder's names, each writer's in the order in which it made them."""
    found = []
    for name in sorted((each for each in names if PRIVATE in each), key=lambda n: (len(n), n)):
        if not (match := _NAME.fullmatch(name)):
            continue
        writer = None
        if match["host"] == _host():
            started = int(match["started"] or 0) or None
            writer = {**processes.with_id(int(match["pid"])), "started": started}
        # A folder may come from anywhere, and a name in it must not lead outside.
        target = match["name"] or match["log"] or ""
        is_usable = target.strip(". ") and not os.path.splitdrive(target)[0]
        path, offset = os.path.join(folder, name), match["offset"]
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISREG(UNHOOKED.lstat(path).st_mode):
                meant = os.path.join(folder, target) if is_usable else None
                start = int(offset) if offset else None
                found.append(Draft(path, meant, writer, start, bool(match["kept"])))
    return found


def status(path: str) -> os.stat_result | None:
    """Of the name itself, even if it is a link. None if it is absent."""
    try:
        found: os.stat_result = UNHOOKED.lstat(path)
    except FileNotFoundError:
        return None
    return found


def reading(path: str) -> IO[bytes]:
    return io.BufferedReader(local.SYSTEM.open_existing(path))


@contextlib.contextmanager
def reading_back(descriptor: int) -> Iterator[IO[bytes]]:
    """Reads through a writer's own descriptor, since a mount may make a second one wait."""
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    try:
        with io.BufferedReader(io.FileIO(descriptor, closefd=False)) as file:
            yield file
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)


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
    others = [*file_kinds.other_disks(folder), *(["/dev/shm"] if sys.platform == "linux" else [])]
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


def append(source: str, start: int, descriptor: int) -> None:
    """Adds all of `source` from `start` on, or nothing."""
    end = os.lseek(descriptor, 0, os.SEEK_END)
    try:
        pour(source, descriptor, start)
    except OSError:
        os.ftruncate(descriptor, end)
        raise
