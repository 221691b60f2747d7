"""Leases: small files by which a reader asks the collector to spare what it is reading.

A lease's name says what it covers, so one listing tells the collector all that it needs. Renewing
writes a new name, which no holder of the old file and no limit on rewrites can hinder.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from surefoot.catalog import lease_board, names, sidecars
from surefoot.catalog.names import Claim
from surefoot.formats import native
from surefoot.formats.base import Reference
from surefoot.runtime import threads, waits
from surefoot.storage import FileInfo, Store, find, retry
from surefoot.storage.local import LocalStore

_RENEWALS_PER_LIFE = 4
_MOST_FILES = 8  # that a lease goes on trying to delete; any others expire


class Lease:
    """It is renewed until released. Without write access it does nothing, and `held` is false."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._claim: Claim | None = None
        self._files: list[str] = []
        self._renewer: threads.Task | None = None
        self._makes_folder = False
        self.held = False

    def cover(self, claim: Claim) -> None:
        """Replaces the claim. A checkpoint may have gone just before, so look again afterwards."""
        with self._lock:
            if not self._claim:
                with contextlib.suppress(OSError):
                    self._makes_folder = not (
                        self._store.is_remote or find(self._store, names.PRIVATE)
                    )
            if claim != self._claim or not self.held:
                self._claim = claim
                self._write(claim)
        if self.held and not self._renewer:
            self._renewer = threads.start(self._renew, "lease", daemon=True)

    def release(self) -> None:
        if os.getpid() == self._pid:  # A forked child ends without speaking for its parent.
            with self._lock:
                if self._files:
                    lease_board.post(self._store, None, self._files, lasting=False)
                self._claim, self.held = None, False
                self._delete(keep=0)
                if self._makes_folder:  # A reader leaves no trace.
                    with contextlib.suppress(OSError):
                        self._store.remove_folder(names.PRIVATE)
            self._released.set()

    def _renew(self) -> None:
        while not self._released.wait(waits.LEASE / _RENEWALS_PER_LIFE):
            with self._lock:
                if self._claim:
                    self._write(self._claim)
        # A file that a scanner had open would hold pruning up until it expired.
        for _ in retry.attempts(waits.LEASE, waits.LEASE_REMOVAL_POLLS):
            with self._lock:
                self._delete(keep=0)
                if not self._files:
                    return

    def _write(self, claim: Claim) -> None:
        file = names.lease_file(claim)
        try:
            sidecars.sign(self._store, file)
        except OSError:
            self.held = False
        else:
            self.held = True
            lease_board.post(self._store, file, self._files, lasting=claim.extent == "from")
            self._files.append(file)
            self._delete(keep=1)  # The old file goes only now, so that there is always a lease.

    def _delete(self, keep: int) -> None:
        for file in self._files[: len(self._files) - keep]:
            with contextlib.suppress(OSError):
                self._store.delete(names.private(file))
                self._files.remove(file)
        del self._files[:-_MOST_FILES]


@contextlib.contextmanager
def while_reading(reference: Reference) -> Iterator[None]:
    """Spares one of Surefoot's checkpoints. No Run deletes another library's."""
    lease = Lease(reference.store)
    try:
        if name := native.parse(reference.prefix):
            with contextlib.suppress(OSError):  # The read itself will say what is wrong.
                # Otherwise the lease would bring a deleted folder back.
                reference.store.stat(reference.index_file)
                lease.cover(Claim("at", name.commit))
        yield
    finally:
        lease.release()


class LeaseInfo(NamedTuple):
    """A lease, as the collector sees it."""

    claim: Claim
    renewed: float
    is_alive: bool | None

    def holds(self, now: float) -> bool:
        """`now` is by the storage's clock, which dated the lease."""
        return self.is_alive is not False and now - self.renewed <= waits.LEASE


def among(store: Store, files: Mapping[str, FileInfo]) -> dict[str, LeaseInfo]:
    """The leases in a listing of `.surefoot`, by file."""
    return {
        file: LeaseInfo(claim, entry.modified, sidecars.is_alive(store, file))
        for file, entry in files.items()
        if (claim := names.parse_lease(file))
    }


def current(store: Store) -> dict[str, LeaseInfo]:
    """The leases as they are now, whatever a mount has cached. Raises `OSError` if unknown."""
    if isinstance(store, LocalStore) and store.habits.lists_after_writing:
        with contextlib.suppress(OSError):  # A full disk is just when pruning is wanted.
            store.now(names.PRIVATE)
    found = among(store, sidecars.list_all(store))
    if isinstance(store, LocalStore) and store.habits.keeps_listings:
        for file, renewed in lease_board.posted(store).items():
            if claim := names.parse_lease(file):
                found.setdefault(file, LeaseInfo(claim, renewed, None))
    return found


def cover(leases: Mapping[str, LeaseInfo], name: native.Name | None, now: float) -> bool:
    return any(lease.holds(now) and lease.claim.covers(name) for lease in leases.values())
