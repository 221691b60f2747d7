"""Leases: small files by which a reader asks pruning to spare what it is reading.

A lease's name says what it covers, so one listing tells the writer all that it needs. Renewing
writes a new name, which no holder of the old file and no limit on rewrites can hinder.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping

from surefoot.run import names, notes
from surefoot.run.names import Claim, Name
from surefoot.storage import Entry, Store, find, processes

LIFE_SECONDS = 60.0
_RENEWALS_PER_LIFE = 4
_RETRY_SECONDS = 0.5
_MOST_RETRIED = 8


class Lease:
    """Renewed until it is released. Without write access it does nothing, and `held` is false."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._claim: Claim | None = None
        self._files: list[str] = []
        self._renewer: threading.Thread | None = None
        self._makes_folder = False
        self.held = False

    def cover(self, claim: Claim) -> None:
        """Replaces the claim. A checkpoint may have gone just before, so look again afterwards."""
        with self._lock:
            if not self._claim:
                with contextlib.suppress(OSError):
                    self._makes_folder = not find(self._store, names.PRIVATE)
            if claim != self._claim or not self.held:
                self._claim = claim
                self._write(claim)
        if self.held and not self._renewer:
            self._renewer = threading.Thread(target=self._renew, name="surefoot-lease", daemon=True)
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                self._renewer.start()

    def release(self) -> None:
        if os.getpid() == self._pid:  # A forked child ends without speaking for its parent.
            with self._lock:
                self._claim, self.held = None, False
                self._delete(keep=0)
                if self._makes_folder:  # A reader leaves no trace.
                    with contextlib.suppress(OSError):
                        self._store.remove_folder(names.PRIVATE)
            self._released.set()

    def _renew(self) -> None:
        while not self._released.wait(LIFE_SECONDS / _RENEWALS_PER_LIFE):
            with self._lock:
                if self._claim:
                    self._write(self._claim)
        # A file that a scanner had open would hold pruning up until it expired.
        deadline = time.monotonic() + LIFE_SECONDS
        while self._files and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
            with self._lock:
                self._delete(keep=0)

    def _write(self, claim: Claim) -> None:
        file = names.lease_file(claim)
        try:
            notes.write(self._store, file, processes.identity(), flush=False)
        except OSError:
            self.held = False
        else:
            self.held = True
            self._files.append(file)
            self._delete(keep=1)  # Only now, so that there is no moment without a lease.

    def _delete(self, keep: int) -> None:
        for file in self._files[: len(self._files) - keep]:
            with contextlib.suppress(OSError):
                self._store.delete(names.private(file))
                self._files.remove(file)
        del self._files[:-_MOST_RETRIED]  # The rest expire.


@contextlib.contextmanager
def while_reading(store: Store, prefix: str) -> Iterator[None]:
    lease = Lease(store)
    try:
        if name := names.parse(prefix):  # Nothing else is ever pruned.
            with contextlib.suppress(OSError):  # The read itself will say what is wrong.
                store.stat(prefix + names.INDEX)  # Lest the lease bring a deleted folder back.
                lease.cover(Claim("at", name.commit))
        yield
    finally:
        lease.release()


def live(store: Store, private: Mapping[str, Entry], now: float) -> dict[str, Claim]:
    """The leases in a listing of `.surefoot` that still hold, by file.

    `now` is a new file's time, so that only the storage's clock matters, and no host's.
    """
    found = {}
    for file, entry in private.items():
        if (claim := names.parse_lease(file)) and now - entry.modified <= LIFE_SECONDS:
            with contextlib.suppress(OSError):
                if processes.is_alive(notes.read(store, file)) is False:
                    continue
            found[file] = claim
    return found


def covered(name: Name, claims: Mapping[str, Claim]) -> bool:
    return any(
        name[:2] > (commit, writer) and (extent == "from" or name.commit == commit)
        for extent, commit, writer in claims.values()
    )
