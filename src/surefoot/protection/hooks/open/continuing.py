"""Lets a script carry on with a file that was cut short, as a download does after a network error.

The script takes its bytes to be in the file, so what it appends would follow the wrong ones. They
are kept by a descriptor, with no name, until the script has seen what the path really holds.
"""

import contextlib
import os
import sys

from surefoot.protection import destinations
from surefoot.storage import drafts

_REMEMBERED = 32

# For each path, a descriptor of what was written, and a stamp of what stood there instead.
beginnings: dict[str, tuple[int, object]] = {}


def _stamp(path: str) -> object:
    found = drafts.status(path)
    return found and (found.st_ino, found.st_size, found.st_mtime_ns)


def remember(path: str, draft: str, size: int) -> None:
    # Windows keeps the name of a deleted file that is open, and a full disk needs the room.
    if sys.platform != "win32" and drafts.free_space(os.path.dirname(draft)) > size:
        for oldest in list(beginnings)[: 1 - _REMEMBERED]:
            forget(oldest)
        with contextlib.suppress(OSError):
            stamp = _stamp(path)
            beginnings[path] = drafts.open_shared(draft, os.O_RDONLY), stamp


def forget(name: str) -> None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        os.close(beginnings.pop(destinations.absolute(name))[0])


def before_opening(name: str, mode: str) -> None:
    if "a" not in mode and not ("r" in mode and "+" in mode):
        return forget(name)
    if found := beginnings.pop(path := destinations.absolute(name), None):
        descriptor, stamp = found
        try:
            if _stamp(path) == stamp:
                drafts.overwrite_from(descriptor, path)
        finally:
            os.close(descriptor)
