"""What a path that a script names really is, beyond a file or a folder, and how to mimic it."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import stat
import sys
import tempfile

from surefoot.storage import retry

BLOCK = 4096  # Most disks give out room in blocks of this size.
_CHUNK = 4 << 20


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


def size_of(path: str) -> int:
    """Zero for anything but a file."""
    status = _status(path)
    return status.st_size if status and stat.S_ISREG(status.st_mode) else 0


def copy_permissions(source: str, target: str) -> bool:
    """Copies a file's owner, group, mode and extended attributes, which on Linux hold its ACL.

    False if the system does not let the target have that owner and group.
    """
    old = _status(source)
    new = _status(target) if old and stat.S_ISREG(old.st_mode) else None
    if not (old and new and stat.S_ISREG(new.st_mode)):
        return True
    if sys.platform != "win32" and (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(target, old.st_uid, old.st_gid)
        except OSError:
            return False
    with contextlib.suppress(OSError):  # Many mounts have no permissions.
        shutil.copystat(source, target)
    with contextlib.suppress(OSError):  # `copystat` copies the times too.
        retry.briefly(lambda: os.utime(target, ns=(new.st_atime_ns, new.st_mtime_ns)))
    return True


def other_disks(folder: str) -> list[str]:
    """A folder of the user's on each other disk. Home is first, since it outlasts a restart."""
    while not (here := _status(folder)) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    found: dict[int, str] = {}
    for each in (os.path.expanduser("~"), tempfile.gettempdir(), "/var/tmp"):
        with contextlib.suppress(OSError):
            device = os.stat(each).st_dev
            if here and device != here.st_dev and os.access(each, os.W_OK):
                found.setdefault(device, os.path.abspath(each))
    return list(found.values())


def make_private_folder(path: str) -> None:
    os.mkdir(path, 0o700)


def empty(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.truncate(path, 0)


def release_space(path: str) -> None:
    """Deleting a file frees no room while it is open, and a failed saver may leave it so."""
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
            os.truncate(path, 0)


def overwrite(source: str, target: str) -> None:
    """Writes into the target itself, so that it keeps its name and its owner throughout."""
    # `shutil.copyfile` may be hooked, and would stage the copy again.
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)
    with io.FileIO(source) as new, open(os.open(target, flags, 0o666), "wb") as old:
        shutil.copyfileobj(new, old, _CHUNK)


def is_start_of(part: str, whole: str) -> bool:
    with io.BufferedReader(io.FileIO(part)) as one, io.BufferedReader(io.FileIO(whole)) as other:
        chunks = iter(lambda: one.read(_CHUNK), b"")
        return all(chunk == other.read(len(chunk)) for chunk in chunks)


def alias(source: str, target: str) -> None:
    """Makes a file readable under a second name, as cheaply as the system allows."""
    for link in (os.symlink, os.link):
        with contextlib.suppress(OSError):
            link(source, target)
            if os.path.exists(target):
                return
    shutil.copyfile(source, target)


def hard_link(source: str, target: str) -> bool:
    """False where the file system has no links."""
    try:
        os.link(source, target)
    except OSError:
        return False
    return True
