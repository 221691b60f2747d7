"""The private folders, on a local disk, for saves that could not reach their destination.

A destination is an absolute path or a URL. It is taken as text, since its storage may hang.

Each destination has a folder, and beside it a file that ends in `.destination` and holds its path.
The folder holds:

    run-ID/     one checkpoint of a Run, and `.surefoot/continues.PREFIX`, which lists by step and
                time the checkpoint that it continues (`base`) and the run's own `tries` since
    script-ID/  a sealed set that a script saved, and its note `.surefoot-rescued`, written last
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
import sys
from typing import NamedTuple

from surefoot.runtime.rescue_root import VARIABLE, root
from surefoot.runtime.wording import quoted
from surefoot.storage import local, patterns
from surefoot.storage.protocol import failure

_LABEL = ".destination"  # ends the name of the file, beside a folder, that says what it is for
_LONGEST_LABEL = 1 << 17


class Rescued(NamedTuple):
    destination: str
    folder: str


def make(destination: str) -> str:
    """Makes the destination's folder if need be, and returns it. Raises `OSError`."""
    folder, disk = _folder(destination), local.by_path()
    os.makedirs(root(), 0o700, exist_ok=True)
    if not _is_trusted(root()):
        words = f"{quoted(root())} is not a folder that only this user can write to"
        raise failure(errno.EACCES, words, f"Set {VARIABLE} to one that is.")
    os.makedirs(folder, 0o700, exist_ok=True)
    with disk.child(root()).replace(os.path.basename(folder) + _LABEL) as sink:
        sink.write(destination.encode("utf-8", "surrogatepass"))
    disk.flush_folder(os.path.dirname(root()))
    return folder


def find(destination: str) -> str | None:
    """The destination's folder, if it holds anything. Makes nothing, and never raises."""
    with contextlib.suppress(OSError):
        if _is_trusted(root()) and os.listdir(folder := _folder(destination)):
            return folder
    return None


def find_all() -> list[Rescued]:
    """Every folder of this user's that holds anything."""
    found, disk = [], local.by_path()
    with contextlib.suppress(OSError):
        for name in disk.names(root()) if _is_trusted(root()) else ():
            with contextlib.suppress(OSError, UnicodeError):
                if name.endswith(_LABEL):
                    label = disk.read(os.path.join(root(), name), _LONGEST_LABEL)
                    destination = label.decode("utf-8", "surrogatepass")
                    if folder := find(destination):
                        found.append(Rescued(destination, folder))
    return sorted(set(found))


def is_crowded(folder: str) -> bool:
    """Whether the saves in a destination's folder take more of its disk than they leave free."""
    store = local.by_path().child(folder)
    taken = sum(info.size for info in patterns.matching(store, ["**"]).values())
    return (free := store.free_space()) is not None and taken > free


def remove_if_empty(destination: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(_folder(destination))
        os.remove(_folder(destination) + _LABEL)


def _folder(destination: str) -> str:
    import hashlib  # It is slow to import, and every protected process imports this module.

    digest = hashlib.sha256(os.path.normcase(destination).encode("utf-8", "surrogatepass"))
    name = re.sub(r"[^A-Za-z0-9_-]", "_", os.path.basename(destination))[:40]
    return os.path.join(root(), f"{name}-{digest.hexdigest()[:16]}")


def _is_trusted(folder: str) -> bool:
    """Another user who made the folder first could read a state, or plant one to resume from."""
    status = os.stat(folder) if os.environ.get(VARIABLE) else os.lstat(folder)
    if sys.platform == "win32":
        return stat.S_ISDIR(status.st_mode)
    else:
        is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
        return stat.S_ISDIR(status.st_mode) and is_private
