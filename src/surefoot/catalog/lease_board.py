"""Repeats the leases in one file of fixed name, for a collector whose listing is cached.

Such a collector sees no new name for minutes, but it can read afresh a file that it knows. The
file exists only once somebody has used the folder through such a mount. Of two readers that write
it at once, one is left out until its next renewal.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from surefoot.catalog import names, sidecars
from surefoot.runtime import clock
from surefoot.storage import Store, find
from surefoot.storage.local import LocalStore
from surefoot.storage.private_names import leftover_name

_PATH = names.private(names.BOARD)
_SIZE = 8192  # bytes that count. A cached size cuts the file short, but never below this.
_MOST_LEASES = 64


def post(store: Store, new: str | None, old: Collection[str], *, lasting: bool) -> None:
    """Puts one lease in the place of others. Only a `lasting` reader makes the file."""
    if not isinstance(store, LocalStore):
        return
    with contextlib.suppress(OSError):
        # Where listings are cached, the collector's file may be there unseen.
        if find(store, _PATH) or (lasting and store.habits.keeps_listings):
            posted = {}
            with contextlib.suppress(OSError):  # A mount may fail at a file that has shrunk.
                posted = {file: when for file, when in _read(store).items() if file not in old}
            if new:
                posted[new] = store.stat(names.private(new)).modified
            _write(store, posted)


def put_up(store: Store) -> None:
    """Asks readers to post their leases, if this mount needs that."""
    if isinstance(store, LocalStore) and store.habits.keeps_listings:
        with contextlib.suppress(OSError):
            if not find(store, _PATH):
                _write(store, {})


def posted(store: LocalStore) -> dict[str, float]:
    """When each lease was written, by the storage's clock. Raises `OSError` if unreadable."""
    if not find(store, _PATH):
        put_up(store)
        return {}
    store.ask_server(_PATH, names.private(leftover_name()))
    return _read(store)


def _read(store: Store) -> dict[str, float]:
    value = sidecars.read(store, names.BOARD, _SIZE)
    items = value.items() if isinstance(value, dict) else ()
    return {f: t for f, t in items if names.parse_lease(f) and isinstance(t, float)}


def _write(store: Store, posted: dict[str, float]) -> None:
    latest = sorted(posted.items(), key=lambda item: item[1])[-_MOST_LEASES:]
    # A cache of contents may tell a changed file only by its size, so that grows with the time.
    data = sidecars.encode(dict(latest), _SIZE) + bytes(int(clock.now() * 10) % 32768)
    with store.replace(_PATH, len(data)) as sink:
        sink.write(data)
