"""A folder on a disk or a mount."""

from __future__ import annotations

import contextlib
import errno
import ntpath
import os
import posixpath
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from surefoot.runtime import threads, waits
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import handles, paths, privacy, progress, retry
from surefoot.storage.descriptors import UNSUPPORTED
from surefoot.storage.file_sink import LARGEST_CALL, FileSink
from surefoot.storage.guarded_calls import GuardedCalls, Observer
from surefoot.storage.mounts import Habits, MountGuard
from surefoot.storage.private_names import DELETED, leftover_name, staged_name
from surefoot.storage.protocol import FileInfo, Sink, read_bytes, write_bytes
from surefoot.storage.system import System

if sys.platform == "win32":
    from surefoot.storage.windows import WindowsSystem

    SYSTEM: System = WindowsSystem()
else:
    SYSTEM = System()

T = TypeVar("T")


_COPY_CHUNK = 4 << 20
# On Windows such a folder stays listed, and unreadable, for as long as an indexer has it open.
_DELETED_BY_TENSORFLOW = re.compile(r"_temp(_[0-9a-f]+)?$")


def cannot_rename(error: OSError) -> bool:
    """Whether the file system has no rename, or none between these two places."""
    return error.errno in (errno.EXDEV, *UNSUPPORTED)


class LocalStore(GuardedCalls):
    """See `Store` for the calls that every store has. The others are what only a disk can do.

    A store whose root is empty takes absolute paths for names. It serves files that other code
    has named, and checks each against all the mounts that it knows.
    """

    is_remote = False
    most_reads = 16  # at once, where each mostly waits

    def __reduce__(self) -> tuple[object, ...]:
        return LocalStore, (self._root, self._system)  # Another host has other mounts.

    @property
    def read_threads(self) -> int:
        return max(2, threads.cores())

    @property
    def habits(self) -> Habits:
        return self._guard.habits if isinstance(self._guard, MountGuard) else Habits()

    def _at(self, root: str) -> LocalStore:
        return LocalStore(root, self._system, self._guard, self._observer)

    def parent(self) -> tuple[LocalStore, str]:
        folder, name = self._flavour.split(self._root)
        return self._at(folder), name

    def child(self, name: str) -> LocalStore:
        return self._at(self.locate(name))

    def by_path(self) -> LocalStore:
        """The same storage, with absolute paths for names."""
        return self._at("")

    def find(self, name: str) -> FileInfo | None:
        """Like `stat`, but None if the name is absent."""
        return self._look(name, self._system.stat)

    def stat(self, name: str) -> FileInfo:
        if (entry := self.find(name)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.locate(name))
        return entry

    def is_folder(self, name: str) -> bool:
        return bool((entry := self.find(name)) and entry.is_folder)

    def is_link(self, name: str) -> bool:
        return bool(self._look(name, self._system.is_link))

    def is_real_folder(self, name: str) -> bool:
        return self.is_folder(name) and not self.is_link(name)

    def _listing(self, folder: str, call: Callable[[str], T]) -> T | None:
        def checked(path: str) -> T:
            listing = call(path)
            progress.proceed()  # A later save's files would look like garbage to abandoned work.
            self.require_mount(folder, writing=False)  # A bare mount point lists without an error.
            return listing

        return self._look(folder, checked)

    def names(self, folder: str = "") -> list[str]:
        """Like `list`, sorted, and without a `stat` for each name."""
        return sorted(self._listing(folder, self._system.names) or ())

    def catch_up(self, folder: str = "") -> bool:
        """Makes a file and waits until it is listed, by when every older file is listed too."""
        with self._marker(folder) as marker:
            # A collector that has deleted the file as litter has seen it listed.
            return any(
                marker in self.names(folder) or not self.find(self.join(folder, marker))
                for _ in retry.attempts(waits.LISTING_LAG)
            )

    def ask_server(self, name: str, aside: str) -> None:
        """Renames a file away and back, which no cache can answer, and which renews its size."""
        self.rename(name, aside)
        self.rename(aside, name)

    def all_names(self, folder: str = "") -> list[str]:
        """Like `names`, once the listing has caught up."""
        if not self.catch_up(folder):
            words = "New files do not appear in the folder's listing"
            raise OSError(errno.ETIMEDOUT, words, self.locate(folder))
        return self.names(folder)

    def now(self, folder: str = "") -> float:
        with self._marker(folder) as marker:
            return self.stat(self.join(folder, marker)).modified

    @contextlib.contextmanager
    def _marker(self, folder: str) -> Iterator[str]:
        """The name of an empty file that is in the folder for the length of the block."""

        def create() -> str:
            self.require_mount(folder)
            name = leftover_name()
            self._once(self.join(folder, name), lambda p: self._system.open_new(p, None)).close()
            return name

        marker = self.retrying(self.join(folder, leftover_name()), create)
        try:
            yield marker
        finally:
            self._delete_or_report(self.join(folder, marker))

    def walk(self, folder: str = "", *, complete: bool = False) -> Iterator[tuple[str, bool]]:
        """Each name below, and whether it is a folder, contents first. Links are not followed.

        With `complete` it goes by `all_names`, and so needs permission to write.
        """
        for name in self.all_names(folder) if complete else self.names(folder):
            inner = self.join(folder, name)
            try:
                is_folder = self.is_real_folder(inner)
                below = [*self.walk(inner, complete=complete)] if is_folder else []
            except (PermissionError, FileNotFoundError):
                if not _DELETED_BY_TENSORFLOW.search(name):
                    raise
                continue
            yield from ((f"{name}/{each}", kind) for each, kind in below)
            yield name, is_folder

    def list(self, folder: str = "") -> dict[str, FileInfo]:
        return self._listing(folder, self._system.scan) or {}

    def read(self, name: str, limit: int) -> bytes:
        return read_bytes(self, name, 0, min(self.stat(name).size, limit))

    def read_into(self, name: str, offset: int, buffer: bytearray | memoryview) -> int:
        def read(path: str) -> int:
            return self._read(path, offset, memoryview(buffer))

        try:
            return retry.briefly(lambda: self._once(name, read))
        except OSError as error:
            if retry.is_absent(error):
                raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None
            raise

    def read_along(self, name: str, offset: int, views: Callable[[], Iterable[memoryview]]) -> bool:
        """Fills each view in turn through one handle, before it asks for the next.

        The caller can thus use each while it is in the processor's cache. False if that did not
        work, for whatever reason: `read_into` retries, and says what is wrong.
        """

        def read(path: str) -> bool:
            with handles.borrowed(self._system, path) as file:
                file.seek(offset)
                for view in views():
                    progress.proceed()
                    if file.readinto(view) != len(view):
                        return False
            return True

        try:
            return self._once(name, read)
        except OSError:
            return False

    def _read(self, path: str, offset: int, view: memoryview) -> int:
        progress.proceed()
        with handles.borrowed(self._system, path) as file:
            with progress.transferring(len(view)):
                filled = self._system.read_uncached(file, offset, view)
            file.seek(offset + filled)
            while filled < len(view):
                progress.proceed()
                count = file.readinto(view[filled : filled + LARGEST_CALL])
                if not count:
                    break
                filled += count
        return filled

    @contextlib.contextmanager
    def create(self, name: str, size: int | None = None, *, flush: bool = True) -> Iterator[Sink]:
        folder, pid = self.folder_of(name), os.getpid()
        progress.proceed()
        self.require_mount(name)
        try:
            # A new name has no holder to wait for, and a failed try may have used the name up.
            file = self._once(name, lambda path: self._system.open_new(path, size))
        except FileNotFoundError:
            self._once(folder, lambda path: self._make_folders(folder, path))
            file = self._once(name, lambda path: self._system.open_new(path, size))
        try:
            sink = FileSink(file)
            try:
                yield sink
                sink.drain()
                progress.call(lambda: file.finish(flush), sink.size)
            finally:
                progress.call(file.close, sink.size)  # Some mounts upload only now.
            if flush:
                self._once(folder, self._system.flush_folder)
            self.require_mount(name)  # The mount may have dropped just before the file was opened.
        except BaseException:
            if os.getpid() == pid:  # A forked child unwinds this too, as it ends.
                with contextlib.suppress(OSError):
                    self.delete(name)
            raise

    def write(self, name: str, data: bytes, *, flush: bool) -> None:
        """Raises `FileExistsError` if the name is taken."""
        self.retrying(name, lambda: write_bytes(self, name, data, flush=flush))

    def copy(self, source: str, target: str) -> None:
        """The target must not exist, and is flushed."""
        buffer = memoryview(bytearray(_COPY_CHUNK))
        # One handle reads it all, so that a source that is replaced meanwhile gives no mix.
        file = retry.briefly(lambda: self._once(source, self._system.open_existing))
        with file, privacy.no_more_open_than(self, [source]), self.create(target) as sink:
            while count := file.readinto(buffer):
                sink.write(buffer[:count])

    def make_folders(self, folder: str) -> None:
        if not self.is_folder(folder):
            self._change(folder, lambda path: self._make_folders(folder, path))
            if not self.is_folder(folder):
                words = "A file is where a folder is needed"
                raise NotADirectoryError(errno.ENOTDIR, words, self.locate(folder))

    def _make_folders(self, name: str, path: str) -> None:
        above = self._flavour.dirname(path)
        with contextlib.suppress(FileExistsError):
            try:
                self.require_mount(name)
                self._system.make_folder(path)
            except FileNotFoundError:
                if above == path:
                    raise
                self._make_folders(name, above)
                self._system.make_folder(path)
        # Otherwise a power cut could take the new folder, with all that was flushed inside it.
        self._system.flush_folder(above)

    def flush(self, name: str) -> bool:
        """False if a holder forbids it: Windows flushes only through a handle that may write."""
        watched = progress.current.get() is not None

        def flush(path: str) -> OSError | None:
            try:
                with progress.transferring(self._system.stat(path).size if watched else 0):
                    self._system.flush_file(path)
            except OSError as error:
                if error.filename is not None:  # The file did not open.
                    raise
                return error  # The system drops what it failed to write, so a retry would pass.
            return None

        try:
            if failure := self.retrying(name, lambda: self._once(name, flush)):
                raise failure
        except OSError as error:
            if not retry.may_be_held(error):
                raise
            return False
        return True

    def flush_folder(self, folder: str) -> None:
        retry.briefly(lambda: self._once(folder, self._system.flush_folder))

    def rename(
        self, source: str, target: str, *, flush: bool = False, patient: bool = True
    ) -> None:
        """Replaces the target, or leaves both as they were. With `flush`, a power cut keeps it."""
        progress.proceed()
        old, new = self._native(source), self._native(target)
        # An observer hears which of the two is held, as far as that can be told.
        blamed = source if self._observer != Observer() and not self.find(target) else target
        self._change(blamed, lambda _: self._system.rename(old, new), patient=patient)
        if flush:
            self.flush_folder(self.folder_of(target))

    @contextlib.contextmanager
    def replace(self, name: str, size: int | None = None) -> Iterator[Sink]:
        folder, base = posixpath.split(name)
        staged = posixpath.join(folder, staged_name(base))
        with self.create(staged, size) as sink:
            yield sink
        try:
            if not (renamed := self._rename_if_possible(staged, name)):
                self.delete(name)
        except BaseException:
            with contextlib.suppress(OSError):
                self.delete(staged)
            raise
        if not renamed:
            try:
                self.copy(staged, name)
            except OSError as error:  # The old file is gone by now, so the new one must stay.
                kept = f"{cause(error)}; the new file is whole at {quoted(self.locate(staged))}"
                raise OSError(error.errno, kept) from error
            self.delete(staged)
        self.flush_folder(folder)

    def _rename_if_possible(self, source: str, target: str) -> bool:
        try:
            self.rename(source, target)
        except OSError as error:
            if not cannot_rename(error):
                raise
            return False
        return True

    def delete(
        self, name: str, *, flush: bool = False, patient: bool = True, trash: str | None = None
    ) -> None:
        """A file that is open may linger under another name, in the `trash` folder or beside it."""
        folder = self.folder_of(name)

        def by_way_of_another_name(path: str) -> None:
            """On Windows and SMB, a deleted file can stay listed, unreadable, while it is open."""
            if not self._system.is_link(path) and self._system.stat(path).is_folder:
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            aside = self.join(trash or folder, leftover_name())
            try:
                self._system.rename(path, self._native(aside))
            except OSError as error:
                if retry.is_passing(error):
                    raise
                self._system.remove(path)
            else:
                self._delete_or_report(aside)

        must_free = (flush or trash or self._system.windows) and not name.endswith(DELETED)
        with contextlib.suppress(FileNotFoundError):
            remove = by_way_of_another_name if must_free else self._system.remove
            self._change(name, remove, patient=patient)
        if flush:
            with contextlib.suppress(FileNotFoundError):
                self.flush_folder(folder)

    def delete_leftover(self, name: str) -> bool:
        """One try at a private file. True once it is gone."""
        try:
            self._once(name, self._system.remove)
        except OSError as error:
            return retry.is_absent(error)
        return True

    def _delete_or_report(self, leftover: str) -> None:
        if not self.delete_leftover(leftover):
            self._observer.leftover(self.locate(leftover))

    def remove_folder(self, name: str) -> None:
        self.require_mount(name)
        self._once(name, self._system.remove_folder)

    def remove_if_empty(self, folder: str) -> bool:
        """True once the folder is gone."""
        try:
            self.remove_folder(folder)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True

    def remove_scratch(self, folder: str) -> bool:
        """Removes what it can of a folder of our own, without waiting. True once it is gone."""
        observer = Observer(leftover=self._observer.leftover)
        quietly = LocalStore(self._root, self._system, self._guard, observer)
        with contextlib.suppress(OSError):
            trash = self.trash_folder(folder)
            for name, is_folder in [*self.walk(folder)]:
                if is_folder:
                    self.remove_if_empty(self.join(folder, name))
                else:
                    with contextlib.suppress(OSError):
                        quietly.delete(self.join(folder, name), patient=False, trash=trash)
        return self.remove_if_empty(folder)

    def trash_folder(self, folder: str) -> str | None:
        """The path where Windows may keep the names of open files, so that their folder can go."""
        if not self._system.windows:
            return None
        temporary, folder = os.environ.get("TEMP", ""), self.locate(folder)
        there, here = (ntpath.join(ntpath.normcase(path), "") for path in (temporary, folder))
        same_drive = ntpath.splitdrive(there)[0] == ntpath.splitdrive(here)[0]
        usable = same_drive and not there.startswith(here) and self.is_folder(temporary)
        return ntpath.normpath(temporary) if usable else self.folder_of(folder)

    def identity(self) -> str:
        return os.path.join(os.path.normcase(os.path.realpath(self._root)), "")

    def follow(self, path: str) -> tuple[LocalStore, str] | None:
        folder, name = os.path.split(os.path.join(self._root, path))
        if os.path.normcase(os.path.normpath(folder)) == os.path.normcase(self._root):
            return self, name
        if paths.url_scheme(path) or folder[:2] in ("//", "\\\\"):
            return None
        try:
            root = paths.resolve(folder, windows=self._system.windows, writing=False)
            (guard := MountGuard(self._system, root, writing=False)).require()
        except OSError:
            return None  # It is a path of another machine.
        return LocalStore(root, self._system, guard), name

    def allows(self, name: str) -> bool:
        """Windows would take a colon for a drive, or for a hidden stream."""
        parts = name.split("/") if self._system.windows else ()
        return not any("\\" in part or paths.windows_name_problem(part) for part in parts)

    def free_space(self) -> int | None:
        try:
            return progress.call(lambda: self._system.free_space(self._native("")))
        except OSError:
            return None

    def holders(self, name: str) -> tuple[str, ...]:
        try:
            return self._system.holders(self.locate(name))
        except OSError:
            return ()

    def holders_of(self, paths: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """Like `holders`, for many absolute paths at once."""
        try:
            return self._system.holders_of(paths)
        except OSError:
            return {}


def by_path() -> LocalStore:
    """A store for this host's files, with absolute paths for names."""
    return LocalStore("", SYSTEM)
