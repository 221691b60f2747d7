"""Keeps what is aside or unfinished out of a script's listings, its `rmdir` and its renames.

Every protected process loads this module, so it imports nothing that Python has not.
"""

from __future__ import annotations

import _thread
import errno
import os

from surefoot.protection.import_hook import Replacement

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Folders of the script's that hold only the beginning of a save: real paths, by their last part.
unfinished: dict[str, set[str]] = {}

# Each is told of a folder that the script is about to list.
watchers: list[Callable[[Any], None]] = []

_SEAL, _UNSEALED, _JOURNAL = ".surefoot-seal", ".surefoot-unsealed", ".surefoot-ready"

_this_thread = _thread._local()


class Unfiltered:
    """Within this block, the thread's listings show everything."""

    def __enter__(self) -> None:
        self._before = getattr(_this_thread, "sees_all", False)
        _this_thread.sees_all = True

    def __exit__(self, *_: object) -> None:
        _this_thread.sees_all = self._before


def _is_hidden(folder: Any, name: Any) -> bool:
    """A seal shows, so that a copy of its folder can still be checked."""
    text = name if type(name) is str else os.fsdecode(name)
    if text[0] == ".":
        is_ours = ".surefoot-" in text and text != _SEAL
    elif is_ours := text in unfinished and not isinstance(folder, int):
        path = os.path.join(os.fsdecode(folder or "."), text)
        is_ours = os.path.realpath(path) in unfinished[text] and _is_still_unfinished(path)
    return is_ours and not getattr(_this_thread, "sees_all", False)


def _is_still_unfinished(folder: str) -> bool:
    """Another rank, or the job that this one watches, may have finished a save there since."""
    try:
        return os.path.lexists(os.path.join(folder, _UNSEALED)) or not os.listdir(folder)
    except OSError:
        return False


def _has_finished_a_save(folder: Any, name: Any) -> bool:
    """A kill between a committed save's renames would make its folder look empty to the script."""
    if isinstance(folder, int) or getattr(_this_thread, "sees_all", False):
        return False
    path = os.fsdecode(folder or ".")
    if not os.access(os.path.join(path, os.fsdecode(name), _JOURNAL), os.F_OK):
        return False
    try:
        from surefoot.protection import destinations
        from surefoot.protection.stage import recovery

        recovery.recover(destinations.absolute(path), again=True)
    except (OSError, ImportError):  # The load that follows reports a fault of the storage.
        return False
    return True


def _announce(folder: Any) -> None:
    for watcher in watchers:
        watcher(folder)


class _ListDir(Replacement):
    def __call__(self, path: Any = None) -> list[Any]:
        _announce(path)
        names = self.__wrapped__(path)
        if not (hidden := {name for name in names if _is_hidden(path, name)}):
            return list(names)
        if any(_has_finished_a_save(path, name) for name in hidden):
            names = self.__wrapped__(path)
        return [name for name in names if not _is_hidden(path, name)]


class _ScanDir(Replacement):
    def __call__(self, path: Any = None) -> _Entries:
        _announce(path)
        return _Entries(path, self.__wrapped__)


class _Entries:
    def __init__(self, folder: Any, scan: Callable[[Any], Any]) -> None:
        self._folder, self._scan, self._entries = folder, scan, scan(folder)
        self._met: set[Any] = set()

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        for entry in self._entries:
            if entry.name in self._met:
                continue
            self._met.add(entry.name)
            if not _is_hidden(self._folder, entry.name):
                return entry
            if _has_finished_a_save(self._folder, entry.name):
                self._entries.close()
                self._entries = self._scan(self._folder)
                return next(self)
        raise StopIteration

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()


class _RemoveDir(Replacement):
    def __call__(self, path: Any, *, dir_fd: int | None = None) -> None:
        try:
            self.__wrapped__(path, dir_fd=dir_fd)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or dir_fd is not None or not _empty(path):
                raise
            self.__wrapped__(path)


class _Rename(Replacement):
    def __call__(self, src: Any, dst: Any, **folders: Any) -> None:
        is_by_name = folders.get("dst_dir_fd") is None
        try:
            self.__wrapped__(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY or not is_by_name or _is_ours(src) or not _empty(dst):
                raise
            self.__wrapped__(src, dst, **folders)
        if is_by_name and not (_is_ours(src) or _is_ours(dst)):
            leave_seal(os.fsdecode(dst))


def _is_ours(path: Any) -> bool:
    return ".surefoot-" in os.fsdecode(path)


def leave_seal(path: str) -> None:
    """The script puts another file under this name, which a seal must then not call damage."""
    folder = os.path.dirname(path)
    places = os.path.join(folder, _SEAL), os.path.join(folder, os.pardir, _SEAL)
    if any(os.access(place, os.F_OK) for place in places):  # cheaper than the store
        try:
            from surefoot.protection import destinations, sets
        except ImportError:  # Nothing can be imported once Python is finalizing.
            return
        sets.release(destinations.absolute(path))


def _empty(path: Any) -> bool:
    """Empties a folder that looks empty to the script. False if it is not, or must not be."""
    try:
        if {*map(os.fsdecode, os.listdir(path))} - {_SEAL}:  # `glob` does not show a seal.
            return False
        from surefoot.protection import disposal

        return disposal.delete_hidden(os.path.abspath(os.fsdecode(path)))
    except (OSError, ImportError):  # Nothing can be imported once Python is finalizing.
        return False


def install() -> None:
    kinds = {"listdir": _ListDir, "scandir": _ScanDir, "rmdir": _RemoveDir}
    for name, kind in {**kinds, "rename": _Rename, "replace": _Rename}.items():
        setattr(os, name, kind(getattr(os, name), "os"))
