"""`watch`: the evaluator's side of a run."""

import contextlib
import itertools
import time
from collections.abc import Generator
from typing import Any

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.errors import DamagedError, NotFoundError, PathError
from surefoot.run import finding, names
from surefoot.run.checkpoint import Checkpoint, Location
from surefoot.run.cursors import Cursor, position
from surefoot.run.leases import Lease
from surefoot.run.names import Claim
from surefoot.run.survey import Candidate, Survey
from surefoot.storage import Store, is_bucket
from surefoot.storage.paths import PathArgument

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_PRUNING_SECONDS = 2.0
_BUCKET_SLOWNESS = 10  # Every look at a bucket is charged for, and its writer prunes more slowly.


def watch(
    path: PathArgument,
    *,
    every: bool = False,
    name: str | None = None,
    timeout: float | None = None,
) -> Generator[Checkpoint, None, None]:
    """Yields a folder's checkpoints as they appear, each spared until the next is asked for.

    Args:
        path: A run's folder, which need not exist yet.
        every: Yield each checkpoint in order, and spare all that are still to come. Otherwise
            yield the newest each time.
        name: Stores the watcher's place under this name, to go on from there after a restart. A
            checkpoint counts as done once the next is asked for.
        timeout: End after this many seconds with nothing new. None never ends.
    """
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None or at least 0, not {timeout!r}.")
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"name must be None or some text, not {name!r}.")
    store = finding.resolve(path)
    if isinstance(store, Location):
        raise PathError(f"Cannot watch {quoted(path)}: it is one checkpoint. Pass its folder.")
    watcher: Any = _Watcher(store, every, name).run(timeout)
    next(watcher)  # Protection begins with this call, not with the first turn of the loop.
    return watcher  # type: ignore[no-any-return]


def _commit_of(prefix: str | None) -> int:
    name = names.parse(prefix) if prefix else None
    return name.commit if name else 0


class _Watcher:
    def __init__(self, store: Store, every: bool, name: str | None) -> None:
        self._store = store
        self._every = every
        self._slowness = _BUCKET_SLOWNESS if is_bucket(store) else 1
        self._cursor = Cursor(store, name)
        self._lease = Lease(store)
        self._said: set[str] = set()
        self._may_have_missed = True  # Until a checkpoint has been yielded under a lease.

    def run(self, timeout: float | None) -> Generator[Checkpoint | None, None, None]:
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self._lease.release())
            if self._every:
                self._cover_what_is_to_come()
                self._outwait_pruning()
            yield None
            while checkpoint := self._wait_for_next(timeout):
                yield checkpoint
                self._cursor.advance(checkpoint._location.prefix)

    def _cover_what_is_to_come(self) -> None:
        done = names.parse(self._cursor.prefix or "")
        self._lease.cover(Claim("from", done.commit, done.writer) if done else Claim("from", 1))
        self._may_have_missed |= not self._lease.held

    def _outwait_pruning(self) -> None:
        """A writer that looked for leases just before ours was taken may still be deleting.

        Its save stays marked as pending until it is done, or for good if it was killed.
        """
        deadline, first = time.monotonic() + _PRUNING_SECONDS * self._slowness, None
        while time.monotonic() < deadline:
            saves = Survey(self._store, quiet=True).folder.saves.values()
            busy = {s.name for s in saves if s.pending and s.index_size is not None}
            if not (first := busy if first is None else first & busy):
                return
            time.sleep(_FIRST_PAUSE * self._slowness)

    def _wait_for_next(self, timeout: float | None) -> Checkpoint | None:
        start = time.monotonic()
        for polls in itertools.count():
            try:
                if checkpoint := self._next_in_order() if self._every else self._newest():
                    return checkpoint
            except PathError as error:
                if timeout is not None and time.monotonic() - start >= timeout:
                    raise  # Ending quietly would pass for "there are no more".
                self._say(f"{error} Still watching.")
            pause = min(_FIRST_PAUSE * (polls + 1), _LONGEST_PAUSE) * self._slowness
            if timeout is not None:
                if (left := start + timeout - time.monotonic()) <= 0:
                    break
                pause = min(pause, left)
            time.sleep(pause)
        return None

    def _unseen(self) -> list[tuple[Location, bool]]:
        candidates = Survey(self._store, quiet=True).candidates
        # Twice, since a listing that overlaps a save and its pruning can miss the newest.
        if self._has_outrun(candidates):
            candidates = Survey(self._store, quiet=True).candidates
            if self._has_outrun(candidates):
                self._say(
                    f"{quoted(self._store.locate())} has nothing as new as "
                    f"{quoted(self._cursor.prefix)}, so it was cleared. Watching from its start."
                )
                self._cursor.prefix = None
                if self._every:
                    self._cover_what_is_to_come()
        unseen = [each for each in candidates if self._cursor.is_before(each.location.prefix)]
        return sorted(unseen, key=lambda each: position(each[0].prefix))

    def _has_outrun(self, candidates: list[Candidate]) -> bool:
        """The newest is never pruned. But `rm folder/*` leaves cursors, and numbers start again."""
        done = _commit_of(self._cursor.prefix)
        newest = max((each.location.prefix for each in candidates), key=position, default=None)
        if newest == self._cursor.prefix or not 0 < _commit_of(newest) <= done:
            return False
        return not self._cursor.is_before(newest or "")

    def _next_in_order(self) -> Checkpoint | None:
        self._cover_what_is_to_come()
        unseen = self._unseen()
        done = _commit_of(self._cursor.prefix)
        if unseen and _commit_of(unseen[0][0].prefix) > done + 1:
            unseen = self._unseen()  # A listing that overlapped two commits can miss the first.
        for location, unfinished in unseen:
            if checkpoint := self._open(location, unfinished):
                if self._may_have_missed and 0 < done < _commit_of(location.prefix) - 1:
                    self._say(
                        f"Skipping to step {checkpoint.step} of {quoted(self._store.locate())}: "
                        "saves before it were pruned while no lease held them, or never finished."
                    )
                self._may_have_missed = not self._lease.held
                return checkpoint
        return None

    def _newest(self) -> Checkpoint | None:
        self._lease.release()
        self._lease = Lease(self._store)
        if not (unseen := self._unseen()):
            return None
        if commit := _commit_of(unseen[-1][0].prefix):
            # Only a later commit can prune what is newest now, and that one will see the lease.
            self._lease.cover(Claim("from", _commit_of(unseen[0][0].prefix)))
            unseen = self._unseen()
        for location, unfinished in reversed(unseen):
            if checkpoint := self._open(location, unfinished):
                if commit:
                    self._lease.cover(Claim("at", _commit_of(location.prefix)))
                return checkpoint
        return None

    def _open(self, location: Location, unfinished: bool) -> Checkpoint | None:
        try:
            return location.open()
        except NotFoundError:
            if self._every:
                self._say(f"Skipping {quoted(location.prefix)}, which was pruned before its turn.")
        except DamagedError as error:
            if not unfinished:
                self._say(f"{error} Skipping it.")
        return None

    def _say(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning("%s", warning)
