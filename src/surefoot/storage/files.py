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
from surefoot.storage.mounts import KnownMounts
from surefoot.storage.protocol import Entry, Sink, read_bytes, write_bytes
from surefoot.storage.system import UNSUPPORTED, System

T = TypeVar("T")

LONGEST_LAG_SECONDS = 120.0  # NFS keeps a listing for up to a minute.

_CHUNK = 4 << 20
_MOUNTS = KnownMounts(local.SYSTEM)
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

    def store(self, folder: str, *, writing: bool = False) -> local.LocalStore:
        """Raises if the folder lies beneath a mount that is gone."""
        guard = _MOUNTS.guard(self._system, folder, writing=writing)
        return local.LocalStore(folder, self._system, guard)

    def _at(self, path: str, *, writing: bool = False) -> tuple[local.LocalStore, str]:
        return self.store(path, writing=writing).parent()

    def join(self, folder: str, name: str) -> str:
        return local.LocalStore(folder, self._system).locate(name)

    def parent(self, path: str) -> str:
        return str(self._flavour.dirname(path))

    def _once(self, call: Callable[[str], T], path: str) -> T:
        """Lets `FileNotFoundError` through only where it is the truth."""
        try:
            return call(self._native(path))
        except OSError as error:
            if retry.is_absent(error):
                self.store(path)
            elif isinstance(error, FileNotFoundError):
                raise OSError(errno.ENOTCONN, error.strerror, error.filename) from error
            raise

    def _look(self, call: Callable[[str], T], path: str) -> T | None:
        """None if there is no such path. Raises if there is no telling."""
        try:
            return self.outwait(path, lambda: self._once(call, path))
        except OSError as error:
            if not retry.is_absent(error):
                raise
            return None

    def stat(self, path: str) -> Entry | None:
        return self._look(self._system.stat, path)

    def answers(self, path: str) -> bool:
        """Whether the storage answers one call at once."""
        try:
            self._once(self._system.stat, path)
        except OSError as error:
            return not retry.is_passing(error)
        return True

    def is_folder(self, path: str) -> bool:
        return bool((entry := self.stat(path)) and entry.is_folder)

    def is_link(self, path: str) -> bool:
        return bool(self._look(self._system.is_link, path))

    def is_read_only(self, path: str) -> bool:
        try:
            return retry.briefly(lambda: self._once(self._system.is_read_only, path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def names(self, folder: str) -> list[str]:
        """A listing may lag, so only `stat` or `all_names` proves a name absent."""
        names = self._look(self._system.names, folder)
        self.store(folder)  # A bare mount point lists without an error.
        return sorted(names or ())

    @contextlib.contextmanager
    def _marker(self, folder: str) -> Iterator[str]:
        """A new, empty file for the length of the block."""

        def create() -> str:
            name = f".{os.urandom(4).hex()}.surefoot-old"  # Recovery sweeps such a name.
            self._system.open_new(self._native(self.join(folder, name)), None).close()
            return name

        self.store(folder, writing=True)
        name = retry.briefly(create)
        try:
            yield name
        finally:
            if not self.remove_leftover(self.join(folder, name)):
                self._on_leftover(self.join(folder, name))

    def all_names(self, folder: str) -> list[str]:
        """Makes a file and waits until it is listed, by when all that is older is listed too."""
        with self._marker(folder) as marker:
            for _ in retry.attempts(LONGEST_LAG_SECONDS):
                if marker in (names := self.names(folder)):
                    return [name for name in names if name != marker]
        raise OSError(errno.ETIMEDOUT, "New files do not appear in the folder's listing", folder)

    def now(self, folder: str) -> float:
        """The time by the storage's own clock."""
        with self._marker(folder) as marker:
            return entry.modified if (entry := self.stat(self.join(folder, marker))) else 0.0

    def walk(self, folder: str, *, complete: bool = False) -> Iterator[tuple[str, bool]]:
        """Each name below, and whether it is a folder, contents first. Links are not followed.

        With `complete` it goes by `all_names`, and so needs leave to write.
        """
        for name in self.all_names(folder) if complete else self.names(folder):
            path = self.join(folder, name)
            try:
                is_folder = self.is_folder(path) and not self.is_link(path)
                below = list(self.walk(path, complete=complete)) if is_folder else []
            except (PermissionError, FileNotFoundError):
                if not _DELETED_BY_TENSORFLOW.search(name):
                    raise
                continue
            yield from ((f"{name}/{each}", kind) for each, kind in below)
            yield name, is_folder

    def read(self, path: str, limit: int) -> bytes:
        store, name = self._at(path)
        return read_bytes(store, name, 0, min(store.stat(name).size, limit))

    def write(self, path: str, data: bytes, *, flush: bool) -> None:
        """Raises `FileExistsError` if the name is taken."""
        store, name = self._at(path, writing=True)
        self.outwait(path, lambda: write_bytes(store, name, data, flush=flush))

    def create(self, path: str) -> contextlib.AbstractContextManager[Sink]:
        store, name = self._at(path, writing=True)
        return store.create(name)

    def copy(self, source: str, target: str) -> None:
        """Flushed. The target must not exist."""
        buffer = memoryview(bytearray(_CHUNK))
        file = self.outwait(source, lambda: self._once(self._system.open_existing, source))
        with file, self.create(target) as sink:
            while count := file.readinto(buffer):
                sink.write(buffer[:count])

    def make_folders(self, folder: str) -> None:
        if self.is_folder(folder) or self.parent(folder) == folder:
            return
        self.make_folders(self.parent(folder))
        self.store(folder, writing=True)
        try:
            self.outwait(folder, lambda: self._system.make_folder(self._native(folder)))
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
            if self.is_held(error, path):
                self._on_held(path)
                if not patient:
                    raise
            elif not retry.is_passing(error):
                raise
        return retry.briefly(call)

    def rename(self, source: str, target: str, *, patient: bool = True) -> None:
        """Replaces the target, or leaves both as they were."""
        self.store(target, writing=True)
        self.outwait(
            target if self.stat(target) else source,
            lambda: self._once(lambda old: self._system.rename(old, self._native(target)), source),
            patient=patient,
        )

    def flush(self, path: str) -> bool:
        """False if a holder forbids it: Windows flushes only through a handle that may write."""

        def flush(native: str) -> OSError | None:
            try:
                self._system.flush_file(native)
            except OSError as error:
                if error.filename is not None:  # The file did not open.
                    raise
                return error  # The system drops what it failed to write, so a retry would pass.
            return None

        try:
            if failure := self.outwait(path, lambda: self._once(flush, path)):
                raise failure
        except OSError as error:
            if not retry.may_be_held(error):
                raise
            return False
        return True

    def flush_folder(self, folder: str) -> None:
        retry.briefly(lambda: self._once(self._system.flush_folder, folder))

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
            self._once(self._system.remove, path)

        with contextlib.suppress(FileNotFoundError):
            self.outwait(path, remove, patient=patient)

    def remove_leftover(self, path: str) -> bool:
        try:
            self._once(self._system.remove, path)
        except OSError as error:
            return retry.is_absent(error)
        return True

    def remove_folder(self, folder: str) -> bool:
        """Only if it is empty. True once it is gone."""
        try:
            self._once(self._system.remove_folder, folder)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True

    def remove_scratch(self, folder: str) -> bool:
        """Removes what it can of a folder of our own, without waiting. True once it is gone."""
        quietly = Files(self._system, on_leftover=self._on_leftover)
        with contextlib.suppress(OSError):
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
        return local.LocalStore(path, self._system).holders("")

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


def _status(path: str) -> os.stat_result | None:
    """None where a saver would find nothing, or be refused."""

    def look() -> os.stat_result | None:
        try:
            return os.stat(path)
        except OSError as error:
            if retry.is_absent(error) or retry.is_refusal(error):
                return None
            raise
        except ValueError:
            return None

    return retry.briefly(look)


def is_special(path: str) -> bool:
    """A device or a pipe, such as /dev/null, which must be written to and never replaced."""
    status = _status(path)
    return status is not None and not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode))


def is_placeholder(path: str) -> bool:
    """A file such as `NamedTemporaryFile` makes. Its handle would never see a replacement."""
    if not ((status := _status(path)) and stat.S_ISREG(status.st_mode)):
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
    if status := _status(source):
        with contextlib.suppress(OSError):  # Many mounts have no permissions.
            os.chmod(target, stat.S_IMODE(status.st_mode))


def alias(source: str, target: str) -> None:
    """Makes a file readable under a second name, as cheaply as the system allows."""
    for link in (os.symlink, os.link):
        with contextlib.suppress(OSError):
            link(source, target)
            if os.path.exists(target):
                return
    shutil.copyfile(source, target)
