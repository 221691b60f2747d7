"""Keeps a copy from being more open than its source, from the moment that it is made."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
from collections.abc import Iterable, Iterator

from surefoot.storage import progress, retry
from surefoot.storage.protocol import Store

_OWNERS = 0o600

# What a new file is asked for with, before the umask takes its share.
mode = contextvars.ContextVar("mode", default=0o666)


@contextlib.contextmanager
def no_more_open_than(source: Store, names: Iterable[str]) -> Iterator[None]:
    """Files that a store makes within the block give others only what all of these files do."""
    allowed = mode.get()
    for name in () if source.is_remote or sys.platform == "win32" else names:
        path = source.locate(name)
        # Those who may not enter the file's folder have no access, whatever its own mode says.
        allowed &= _mode_of(path) & (_mode_of(os.path.dirname(path)) & 0o111) * 7
    token = mode.set(allowed | _OWNERS)
    try:
        yield
    finally:
        mode.reset(token)


def _mode_of(path: str) -> int:
    try:
        return retry.briefly(lambda: progress.call(lambda: os.stat(path))).st_mode
    except OSError:
        return _OWNERS  # Reading it will report the fault. Until then nothing is known.
