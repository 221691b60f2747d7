"""Windows: handles that never stand in another program's way, and the names of those that do."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import os
import sys
from collections.abc import Sequence
from ctypes import wintypes

from surefoot.storage import paths, retry
from surefoot.storage.descriptors import NewFile, PlainFile, flush_and_close
from surefoot.storage.protocol import failure
from surefoot.storage.system import Mount, System

assert sys.platform == "win32"

import msvcrt  # noqa: E402

_GENERIC_READ, _GENERIC_WRITE = 0x80000000, 0x40000000
_SHARE_READ_WRITE_DELETE = 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_ATTRIBUTE_NORMAL = 0x80
_ANY_FOLDER = 0x02000000  # FILE_FLAG_BACKUP_SEMANTICS
_ERROR_MORE_DATA = 234

# Not _winapi.CreateFile, which takes only the ANSI code page in older Pythons.
_create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
_create_file.restype = wintypes.HANDLE
_create_file.argtypes = (
    wintypes.LPCWSTR,
    wintypes.DWORD,
    wintypes.DWORD,
    wintypes.LPVOID,
    wintypes.DWORD,
    wintypes.DWORD,
    wintypes.HANDLE,
)


def _open(
    path: str, access: int, disposition: int, flags: int, kind: int = _ATTRIBUTE_NORMAL
) -> int:
    handle = _create_file(path, access, _SHARE_READ_WRITE_DELETE, None, disposition, kind, None)
    if handle == wintypes.HANDLE(-1).value:
        code = ctypes.get_last_error()
        raise OSError(0, ctypes.FormatError(code).rstrip(". "), path, code)
    return msvcrt.open_osfhandle(handle, flags | os.O_BINARY | os.O_NOINHERIT)


def open_shared(path: str, flags: int) -> int:
    """Like `os.open` without truncation, but the file can be renamed while it is open."""
    reads = 0 if flags & os.O_WRONLY else _GENERIC_READ
    writes = _GENERIC_WRITE if flags & (os.O_WRONLY | os.O_RDWR) else 0
    creation = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS
    disposition = creation if flags & os.O_CREAT else _OPEN_EXISTING
    return _open(paths.extended(path), reads | writes, disposition, flags & os.O_APPEND)


class _ProcessInfo(ctypes.Structure):
    """The Restart Manager's RM_PROCESS_INFO."""

    _fields_ = (
        ("pid", wintypes.DWORD),
        ("started", wintypes.FILETIME),
        ("name", wintypes.WCHAR * 256),
        ("service", wintypes.WCHAR * 64),
        ("kind", ctypes.c_int),
        ("status", wintypes.ULONG),
        ("terminal_session", wintypes.DWORD),
        ("restartable", wintypes.BOOL),
    )


class WindowsSystem(System):
    windows = True

    def open_existing(self, path: str) -> io.RawIOBase:
        return io.FileIO(_open(path, _GENERIC_READ, _OPEN_EXISTING, os.O_RDONLY), "r")

    def open_new(self, path: str, size: int | None) -> NewFile:
        return PlainFile(_open(path, _GENERIC_WRITE, _CREATE_NEW, os.O_WRONLY))

    def flush_file(self, path: str) -> None:
        flush_and_close(_open(path, _GENERIC_WRITE, _OPEN_EXISTING, os.O_WRONLY))

    def flush_folder(self, path: str) -> None:
        """Not every file system allows it. NTFS needs it least: it journals names in order."""
        with contextlib.suppress(OSError):
            flush_and_close(_open(path, _GENERIC_WRITE, _OPEN_EXISTING, os.O_WRONLY, _ANY_FOLDER))

    def resolve(self, path: str) -> str:
        return path  # Windows cannot resolve every path that it can use.

    def mount_of(self, path: str) -> Mount:
        """A drive that is lost leaves no folder behind, but its files all read as not found."""
        root = os.path.splitdrive(path)[0] + "\\"
        try:
            os.stat(root)
        except OSError as error:
            # Access to a share is often given only below its root.
            if retry.is_absent(error) or retry.is_passing(error):
                remedy = "Check that the drive or share exists, and connect it."
                raise failure(errno.ENOTCONN, f"{root} cannot be reached", remedy) from error
        return Mount(root)

    def unmounted(self, path: str, mount: Mount) -> str | None:
        return None

    def holders(self, path: str) -> tuple[str, ...]:
        return self._holders_of_any([path])

    def holders_of(self, paths: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """The Restart Manager names who holds any of some files, but not which.

        psutil is no fallback here: it queries every handle of every process, which can hang.
        """
        if not (holders := self._holders_of_any(paths) if paths else ()):
            return {}
        if not (half := len(paths) // 2):
            return {paths[0]: holders}
        return self.holders_of(paths[:half]) | self.holders_of(paths[half:])

    def _holders_of_any(self, paths: Sequence[str]) -> tuple[str, ...]:
        manager = ctypes.WinDLL("rstrtmgr")
        session = wintypes.DWORD()
        if manager.RmStartSession(ctypes.byref(session), 0, ctypes.create_unicode_buffer(33)):
            return ()
        try:
            files = (wintypes.LPCWSTR * len(paths))(*paths)
            if manager.RmRegisterResources(session, len(paths), files, 0, None, 0, None):
                return ()
            needed, reasons = wintypes.UINT(), wintypes.DWORD()
            for _ in range(3):  # More processes may open the file between two calls.
                count = wintypes.UINT(needed.value + 8)
                found = (_ProcessInfo * count.value)()
                code = manager.RmGetList(
                    session, ctypes.byref(needed), ctypes.byref(count), found, ctypes.byref(reasons)
                )
                if code != _ERROR_MORE_DATA:
                    break
            listed = () if code else found[: count.value]
            return tuple(f"{each.name} (pid {each.pid})" for each in listed if each.pid)
        finally:
            manager.RmEndSession(session)
