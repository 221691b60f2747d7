"""Counts the bytes that long work reads, without the readers knowing."""

from __future__ import annotations

from typing import Any, cast

from surefoot.catalog import leases
from surefoot.catalog.entries import Entry
from surefoot.formats.base import Reader
from surefoot.storage import Store


class Progress:
    """It shows nothing. The command line's subclass draws a bar."""

    def begin(self, what: str, size: int) -> None:
        """Starts a new piece of work, which will read about `size` bytes."""

    def advance(self, count: int) -> None:
        """May be called from any thread."""

    def clear(self) -> None:
        """Makes way for other output, until the next `begin`."""

    def watching(self, store: Store) -> Store:
        return cast(Store, _Watched(store, self))

    def open(self, entry: Entry) -> Reader:
        return entry.reference._replace(store=self.watching(entry.reference.store)).open()

    def verify(self, entry: Entry) -> None:
        self.begin(entry.prefix, entry.size)
        with leases.while_reading(entry.reference):
            self.open(entry).verify()


class _Watched:
    def __init__(self, store: Store, progress: Progress) -> None:
        self._store = store
        self._progress = progress

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def read_into(self, name: str, offset: int, buffer: bytearray | memoryview) -> int:
        count = self._store.read_into(name, offset, buffer)
        self._progress.advance(count)
        return count
