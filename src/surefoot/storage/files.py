"""What a path that a script names really is, beyond a file or a folder, and how to mimic it."""

import contextlib
import os
import shutil
import stat
import sys

from surefoot.storage import retry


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


def hard_link(source: str, target: str) -> bool:
    """False where the file system has no links."""
    try:
        os.link(source, target)
    except OSError:
        return False
    return True


def set_modified(path: str, moment: float | None = None) -> None:
    """Without a `moment`, the storage's own clock gives the time."""
    with contextlib.suppress(OSError):  # Many mounts keep their own times.
        os.utime(path, None if moment is None else (moment, moment))
