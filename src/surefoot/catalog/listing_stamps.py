"""Shows that a folder's listing is out of date, on a mount that nothing makes list it again.

A run on such a mount leaves a small file, its stamp, and every later commit takes that away. A
stamp that is listed, and that the server no longer has, proves the listing older than a commit.
"""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterable

from surefoot.catalog import names
from surefoot.storage import Store, write_bytes
from surefoot.storage.local import LocalStore
from surefoot.storage.protocol import failure


def are_needed(store: Store) -> bool:
    return isinstance(store, LocalStore) and store.habits.keeps_listings


def require_current(store: Store) -> None:
    """Raises a passing `OSError` if the listing is known to be out of date."""
    if isinstance(store, LocalStore) and store.habits.keeps_listings:
        for stamp in _among(store.names()):
            try:
                store.ask_server(stamp, aside := names.STAMP + names.new_id())
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EIO):
                    raise
                # A run on this host may just have renewed it. rclone lists a file that it failed
                # to rename under the new name.
                if {stamp, aside}.intersection(store.names()):
                    raise failure(
                        errno.ESTALE,
                        "Another host has saved there since this mount listed the folder",
                        "Wait for rclone's --dir-cache-time, send rclone SIGHUP, or mount again.",
                    ) from None


def leave(store: Store) -> None:
    """For a run that may end before its first save, and come back."""
    if are_needed(store):
        with contextlib.suppress(OSError):
            if not _among(store.list()):
                renew(store, ())


def renew(store: Store, listed: Iterable[str]) -> None:
    """For a commit, on any storage: the stamps in `listed` may be those of another host."""
    if are_needed(store):
        with contextlib.suppress(OSError):
            write_bytes(store, names.STAMP + names.new_id(), b"\n", flush=False)
    for stamp in _among(listed):
        with contextlib.suppress(OSError):
            store.delete(stamp)


def _among(files: Iterable[str]) -> list[str]:
    return [file for file in files if file.startswith(names.STAMP)]
