"""Moving, copying and removing files that other code named, by their absolute paths."""

import contextlib
import errno
import ntpath
import os
import posixpath
import re
import shutil
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from surefoot.storage import local, paths, retry
from surefoot.storage.protocol import Entry, Sink, read_bytes, write_bytes
from surefoot.storage.system import UNSUPPORTED, System

T = TypeVar("T")

_CHUNK = 4 << 20
# On Windows such a folder stays listed, and unreadable, for as long as an indexer has it open.
_DELETED_BY_TENSORFLOW = re.compile(r"_temp(_[0-9a-f]+)?$")


class Files:
    """`on_held` hears of each file that another process stands in the way of, and `on_leftover`
    of each that `remove` could only rename.
    """

    def __init__(
        self,
        system: System,
        on_held: Callable[[str], None] = lambda path: None,
        on_leftover: Callable[[str], None] = lambda path: None,
    ) -> None:
        self._on_leftover = on_leftover
        self._system = system
        self._on_held = on_held
        self._flavour = ntpath if system.windows else posixpath

    def _native(self, path: str) -> str:
        return paths.extended(path) if self._system.windows else path

    def _at(self, path: str) -> tuple[local.LocalStore, str]:
        return local.LocalStore(path, self._system).parent()

    def join(self, folder: str, name: str) -> str:
        return local.LocalStore(folder, self._system).locate(name)

    def parent(self, path: str) -> str:
        return str(self._flavour.dirname(path))

    def _look(self, call: Callable[[str], T], path: str, sure: bool) -> T | None:
        """None if there is no such path, and unless `sure`, also if there is no telling."""
        try:
            return retry.briefly(lambda: call(self._native(path)), retry.PATIENCE_SECONDS * sure)
        except OSError as error:
            if sure and not retry.is_absent(error):
                raise
            return None

    def stat(self, path: str, *, sure: bool = False) -> Entry | None:
        return self._look(self._system.stat, path, sure)

    def is_folder(self, path: str, *, sure: bool = False) -> bool:
        return bool((entry := self.stat(path, sure=sure)) and entry.is_folder)

    def is_link(self, path: str) -> bool:
        try:
            return self._system.is_link(self._native(path))
        except OSError:
            return False

    def is_read_only(self, path: str) -> bool:
        return self._system.is_read_only(self._native(path))

    def names(self, folder: str, *, sure: bool = False) -> list[str]:
        return sorted(self._look(self._system.names, folder, sure) or ())

    def walk(self, folder: str, *, sure: bool = False) -> Iterator[tuple[str, bool]]:
        """Each name below, and whether it is a folder, contents first. Links are not followed."""
        for name in self.names(folder, sure=sure):
            path = self.join(folder, name)
            insist = sure and not _DELETED_BY_TENSORFLOW.search(name)
            is_folder = self.is_folder(path, sure=insist) and not self.is_link(path)
            if is_folder:
                for below, kind in self.walk(path, sure=insist):
                    yield f"{name}/{below}", kind
            yield name, is_folder

    def read(self, path: str, limit: int) -> bytes:
        store, name = self._at(path)
        return read_bytes(store, name, 0, min(store.stat(name).size, limit))

    def write(self, path: str, data: bytes, *, flush: bool) -> None:
        """Raises `FileExistsError` if the name is taken."""
        write_bytes(*self._at(path), data, flush=flush)

    def create(self, path: str) -> contextlib.AbstractContextManager[Sink]:
        store, name = self._at(path)
        return store.create(name)

    def copy(self, source: str, target: str) -> None:
        """Flushed. The target must not exist."""
        buffer = memoryview(bytearray(_CHUNK))
        file = self.outwait(source, lambda: self._system.open_existing(self._native(source)))
        with file, self.create(target) as sink:
            while count := file.readinto(buffer):
                sink.write(buffer[:count])

    def make_folders(self, folder: str) -> None:
        if self.is_folder(folder) or self.parent(folder) == folder:
            return
        self.make_folders(self.parent(folder))
        try:
            self._system.make_folder(self._native(folder))
        except FileExistsError:
            if not self.is_folder(folder):
                raise NotADirectoryError(
                    errno.ENOTDIR, "A file is where a folder is needed", folder
                ) from None
        self.flush_folder(self.parent(folder))

    def is_held(self, error: OSError, path: str) -> bool:
        """Whether to blame another process. Windows has one error for that and for permissions."""
        return (
            retry.may_be_held(error)
            and not self.is_read_only(self.parent(path))
            and not (self._system.windows and self.is_read_only(path))
        )

    def outwait(self, path: str, call: Callable[[], T], *, patient: bool = True) -> T:
        try:
            return call()
        except OSError as error:
            if not self.is_held(error, path):
                raise
            self._on_held(path)
            if not patient:
                raise
        return retry.briefly(call, retry.PATIENCE_SECONDS)

    def rename(self, source: str, target: str, *, patient: bool = True) -> None:
        """Replaces the target, or leaves both as they were."""
        self.outwait(
            target if self.stat(target) else source,
            lambda: self._system.rename(self._native(source), self._native(target)),
            patient=patient,
        )

    def flush(self, path: str) -> bool:
        """False if a holder forbids it: Windows flushes only through a handle that may write."""
        try:
            self.outwait(path, lambda: self._system.flush_file(self._native(path)))
        except OSError as error:
            if not retry.may_be_held(error):
                raise
            return False
        return True

    def flush_folder(self, folder: str) -> None:
        self._system.flush_folder(self._native(folder))

    def remove(self, path: str, *, patient: bool = True, via: str | None = None) -> None:
        """Frees the name at once. A file that is open lingers in `via`, or else beside it."""
        native = self._native(path)

        def remove() -> None:
            if self._system.windows or via:
                if self._system.windows and self.is_read_only(path):
                    raise PermissionError(errno.EACCES, "The file is read-only", path)
                name = f".{os.urandom(4).hex()}.surefoot-old"
                aside = self.join(via or self.parent(path), name)
                with contextlib.suppress(OSError):
                    self._system.rename(native, self._native(aside))
                    if not self.remove_leftover(aside):
                        self._on_leftover(aside)
                    return
            self._system.remove(native)

        with contextlib.suppress(FileNotFoundError):
            self.outwait(path, remove, patient=patient)

    def remove_leftover(self, path: str) -> bool:
        try:
            self._system.remove(self._native(path))
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True

    def remove_folder(self, folder: str) -> bool:
        """Only if it is empty. True once it is gone."""
        with contextlib.suppress(OSError):
            self._system.remove_folder(self._native(folder))
        return self.stat(folder) is None

    def remove_scratch(self, folder: str) -> bool:
        """Removes what it can of a folder of our own, without waiting. True once it is gone."""
        quietly = Files(self._system, on_leftover=self._on_leftover)
        via = self.way_out(folder)
        for name, is_folder in list(self.walk(folder)):
            if is_folder:
                self.remove_folder(self.join(folder, name))
            else:
                with contextlib.suppress(OSError):
                    quietly.remove(self.join(folder, name), patient=False, via=via)
        return self.remove_folder(folder)

    def way_out(self, folder: str) -> str | None:
        """Where Windows may keep the names of open files, so that their folder can go."""
        if not self._system.windows:
            return None
        temporary = os.environ.get("TEMP", "")
        there, here = (ntpath.join(ntpath.normcase(path), "") for path in (temporary, folder))
        same_drive = ntpath.splitdrive(there)[0] == ntpath.splitdrive(here)[0]
        usable = same_drive and not there.startswith(here) and self.is_folder(temporary)
        return ntpath.normpath(temporary) if usable else self.parent(folder)

    def holders(self, path: str) -> tuple[str, ...]:
        store, name = self._at(path)
        return store.holders(name)

    def holders_of(self, paths: Sequence[str]) -> dict[str, tuple[str, ...]]:
        try:
            return self._system.holders_of(paths)
        except OSError:
            return {}

    def free_space(self, folder: str) -> int | None:
        return local.LocalStore(folder, self._system).free_space()


def cannot_rename(error: OSError) -> bool:
    """Whether the file system has no rename, or none between these two places."""
    return error.errno in (errno.EXDEV, *UNSUPPORTED)


def is_special(path: str) -> bool:
    """A device or a pipe, such as /dev/null, which must be written to and never replaced."""
    try:
        mode = os.stat(path).st_mode
    except (OSError, ValueError):
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def is_placeholder(path: str) -> bool:
    """A file such as `NamedTemporaryFile` makes. Its handle would never see a replacement."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    if not stat.S_ISREG(status.st_mode):
        return False
    if sys.platform == "win32":  # Handles are hard to list there, but such a file starts empty.
        return status.st_size == 0
    else:
        import fcntl

        for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
            with contextlib.suppress(OSError):
                writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR)
                if writes and os.path.samestat(status, os.fstat(descriptor)):
                    return True
        return False


def copy_permissions(source: str, target: str) -> None:
    with contextlib.suppress(OSError):
        shutil.copymode(source, target)


def alias(source: str, target: str) -> None:
    """Makes a file readable under a second name, as cheaply as the system allows."""
    for link in (os.symlink, os.link):
        with contextlib.suppress(OSError):
            link(source, target)
            if os.path.exists(target):
                return
    shutil.copyfile(source, target)
