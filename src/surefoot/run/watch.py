"""`watch`: the evaluator's side of a run.

Of other libraries' checkpoints it takes those with a step. A file must also be named like a save:
with a word such as `step`, `epoch`, `last` or `ckpt`, or, unless it is `.npy` or `.npz`, with a
number at the end. A file with `pretrained` in its name is never taken.

A named watcher that finds only saves from before its place warns and starts over. Without write
access a watcher has no lease, and skips what was pruned, with a warning.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Generator
from typing import Any

from surefoot.catalog import lookup, names, other_libraries, sidecars
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.leases import Lease
from surefoot.catalog.names import Claim
from surefoot.catalog.scan import Catalog
from surefoot.errors import DamagedError, NotFoundError, PathError
from surefoot.formats import native, read_errors
from surefoot.formats.base import Reference
from surefoot.formats.bundle import INDEX
from surefoot.formats.tensorflow import TENSORFLOW
from surefoot.run.checkpoint import Checkpoint
from surefoot.runtime import waits
from surefoot.runtime.logging import log
from surefoot.runtime.wording import cause, natural, quoted
from surefoot.storage import Store, retry
from surefoot.storage.paths import PathArgument

_STEP_MARK = "/step-"  # No prefix starts with a slash.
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

    Raises:
        PathError: `path` is one checkpoint, or the folder is still unreadable at the timeout.

    Example:
        >>> with surefoot.Run("runs/a") as run:
        ...     _ = run.save(500, {"lr": 0.1})
        >>> for checkpoint in surefoot.watch("runs/a", timeout=0):
        ...     checkpoint.report({"accuracy": 0.9})
        >>> surefoot.checkpoints("runs/a")[0].metrics
        {'accuracy': 0.9}
    """
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None or at least 0, not {timeout!r}.")
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"name must be None or some text, not {name!r}.")
    store = lookup.resolve(path)
    if isinstance(store, Reference):
        reason = f"Cannot watch {quoted(path)}: it is one checkpoint."
        raise PathError(reason, path=store.path, remedy="Pass its folder.")
    watcher: Any = _Watcher(store, every, name).run(timeout)
    next(watcher)  # Protection begins with this call, not with the first turn of the loop.
    return watcher  # type: ignore[no-any-return]


def _commit_of(prefix: str | None) -> int:
    name = native.parse(prefix) if prefix else None
    return name.commit if name else 0


class _Watcher:
    def __init__(self, store: Store, every: bool, name: str | None) -> None:
        self._store = store
        self._catalog = Catalog(store)
        self._every = every
        self._slowness = _BUCKET_SLOWNESS if store.is_remote else 1
        self._cursor = _Cursor(store, name)
        self._lease = Lease(store)
        self._overtaken: dict[str, Lease] = {}  # for the saves that a later one has passed
        self._said: set[str] = set()
        self._may_have_missed = True  # Until a checkpoint has been yielded under a lease.

    def run(self, timeout: float | None) -> Generator[Checkpoint | None, None, None]:
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self._lease.release())
            stack.callback(self._cover_overtaken, ())
            if self._every:
                self._cover_what_is_to_come()
                self._cover_overtaken(self._cursor.owed)
                self._wait_for_pruning()
            yield None
            while checkpoint := self._wait_for_next(timeout):
                yield checkpoint
                self._cursor.advance(_mark(checkpoint._reference, checkpoint.step))

    def _cover_what_is_to_come(self) -> None:
        done = native.parse(self._cursor.prefix or "")
        self._lease.cover(Claim("from", done.commit, done.writer) if done else Claim("from", 1))
        self._may_have_missed |= not self._lease.held

    def _cover_overtaken(self, prefixes: Collection[str]) -> None:
        for prefix in prefixes:
            lease = self._overtaken.setdefault(prefix, Lease(self._store))
            lease.cover(Claim("at", _commit_of(prefix)))
        for prefix in self._overtaken.keys() - prefixes:
            self._overtaken.pop(prefix).release()

    def _note_overtaken(self, reached: str | None) -> None:
        """With two writers, a save can end after one with a higher number has been yielded."""
        if reached and (scan := self._catalog.last_scan):
            self._cursor.owed = {
                entry.prefix
                for entry in scan.entries
                if entry.name
                and (entry.pending or entry.has_index)
                and _position(entry.prefix) <= _position(reached)
                and self._cursor.awaits(entry.prefix)
                and (entry.prefix != reached or not self._cursor.is_before(reached))
            }
        self._cover_overtaken(self._cursor.owed)

    def _wait_for_pruning(self) -> None:
        """A writer that looked for leases just before ours was taken may still be deleting.

        Its save stays marked as pending until it is done, or for good if it was killed. Whoever
        prunes outside a save has a mark of its own.
        """
        first, pause = None, waits.WATCH_FIRST_PAUSE * self._slowness
        for _ in retry.attempts(waits.PRUNING * self._slowness, (pause, pause)):
            busy = {entry.prefix for entry in self._scan().checkpoints if entry.pending}
            with contextlib.suppress(PathError):  # A reader need not be able to list it.
                busy.update(
                    f for f in sidecars.list_all(self._store) if f.startswith(names.PRUNING)
                )
            if not (first := busy if first is None else first & busy):
                return

    def _wait_for_next(self, timeout: float | None) -> Checkpoint | None:
        first, longest = (
            waits.WATCH_FIRST_PAUSE * self._slowness,
            waits.WATCH_LONGEST_PAUSE * self._slowness,
        )
        failure = None
        for _ in retry.attempts(math.inf if timeout is None else timeout, (first, longest)):
            if failure:
                self._say(f"{failure} Still watching.")
            try:
                if checkpoint := self._next_in_order() if self._every else self._newest():
                    return checkpoint
                failure = None
            except PathError as error:
                failure = error
        if failure:
            raise failure  # Ending quietly would pass for "there are no more".
        return None

    def _scan(self) -> Scan:
        return self._catalog.scan(indexes=False, activity=False)

    def _unseen(self) -> list[Entry]:
        scan = self._scan()
        # A listing that overlaps a save and its pruning can miss the newest, so it is made twice.
        if self._was_cleared(scan) and self._was_cleared(scan := self._scan()):
            self._say(
                f"{quoted(self._store.locate())} has nothing as new as "
                f"{quoted(self._cursor.prefix)}, so it was cleared. Watching from its start."
            )
            self._cursor.start_over()
            if self._every:
                self._cover_what_is_to_come()
        if not scan.checkpoints:
            return self._unseen_others(scan)
        prefixes = [entry.prefix for entry in scan.by_age]
        if not self._every and self._cursor.prefix in prefixes:
            return scan.by_age[prefixes.index(self._cursor.prefix) + 1 :]
        is_due = self._cursor.awaits if self._every else self._cursor.is_before
        unseen = [entry for entry in scan.by_age if is_due(entry.prefix)]
        if not self._every:
            return unseen
        # A listing that lacks the newest may lack those before it too.
        unseen = [e for e in unseen if e.reference.index_file not in scan.listing.unlisted]
        return sorted(unseen, key=lambda entry: _position(entry.prefix))

    def _unseen_others(self, scan: Scan) -> list[Entry]:
        """One for each step, though `last.ckpt` may repeat it. An incomplete one may yet finish."""
        series = self._catalog.other_series(scan)
        series = [e for e in series if e.has_step and other_libraries.is_named_as_a_save(e)]
        unseen = [e for e in series if self._cursor.is_before(_mark(e.reference, e.about.step))]
        # A name that has no number in it is soon written over, so it is the second choice.
        unseen.sort(key=lambda e: (e.about.step, any(map(str.isdigit, e.prefix))))
        whole = {entry.about.step: entry for entry in unseen if entry.is_sound}
        for entry in unseen:
            if entry.error and self._every and entry.about.step < max(whole, default=0):
                self._say(f"{entry.error} Skipping it.")
        return list(whole.values())

    def _was_cleared(self, scan: Scan) -> bool:
        """The newest is never pruned. But `rm folder/*` leaves cursors, and numbers start again."""
        done = self._cursor.prefix or ""
        newest = max((entry.prefix for entry in scan.checkpoints), key=_position, default="")
        if not 0 < _commit_of(newest) <= _commit_of(done) or _position(newest) >= _position(done):
            return False
        return not (scan.state.error or scan.listing.find(done + INDEX))

    def _next_in_order(self) -> Checkpoint | None:
        self._cover_what_is_to_come()
        unseen = self._unseen()
        done = _commit_of(self._cursor.prefix)
        if unseen and _commit_of(unseen[0].prefix) > done + 1:
            unseen = self._unseen()  # A listing that overlapped two commits can miss the first.
        for entry in unseen:
            if checkpoint := self._open(entry):
                if self._may_have_missed and 0 < done < _commit_of(entry.prefix) - 1:
                    self._say(
                        f"Skipping to step {checkpoint.step} of {quoted(self._store.locate())}: "
                        "saves before it were pruned while no lease held them, or never finished."
                    )
                self._may_have_missed = not self._lease.held
                self._note_overtaken(max(entry.prefix, self._cursor.prefix or "", key=_position))
                return checkpoint
            if not entry.pending:
                self._cursor.pass_over(entry.prefix)
        self._note_overtaken(self._cursor.prefix)
        return None

    def _newest(self) -> Checkpoint | None:
        self._lease.release()
        self._lease = Lease(self._store)
        if not (unseen := self._unseen()):
            return None
        if is_ours := unseen[-1].name is not None:
            # Only a later commit can prune what is newest now, and that one will see the lease.
            self._lease.cover(Claim("from", min(_commit_of(entry.prefix) for entry in unseen)))
            unseen = self._unseen()
        for entry in reversed(unseen):
            if checkpoint := self._open(entry):
                if is_ours:
                    self._lease.cover(Claim("at", _commit_of(entry.prefix)))
                return checkpoint
        return None

    def _open(self, entry: Entry) -> Checkpoint | None:
        try:
            return Checkpoint(entry.reference)
        except NotFoundError:
            if self._every:
                self._say(f"Skipping {quoted(entry.prefix)}, which was pruned before its turn.")
        except DamagedError as error:
            if not entry.pending:
                self._say(f"{error} Skipping it.")
        return None

    def _say(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning("%s", warning)


def _mark(reference: Reference, step: int) -> str:
    """What a cursor holds: a prefix, or only a step where the name may be used again."""
    return f"{_STEP_MARK}{step}" if reference.format.is_foreign else reference.prefix


def _position(prefix: str) -> tuple[Any, ...]:
    """A place in the folder that outlasts the checkpoint, and that no later save reorders.

    Other libraries' go by step, and then Surefoot's by commit.
    """
    if prefix.startswith(_STEP_MARK):
        return (-1, natural(prefix))
    name = native.parse(prefix)
    return (1, *name) if name else (0, TENSORFLOW.step_in(prefix), natural(prefix))


class _Cursor:
    """The last checkpoint that a watcher finished with. With a name, it outlives the process."""

    def __init__(self, store: Store, watcher: str | None) -> None:
        self._store = store
        self._start = None if watcher is None else names.cursor_start(watcher)
        self._files: list[str] = []
        self._warned = False
        self.prefix: str | None = None
        self.owed: set[str] = (
            set()
        )  # saves before that one, which had not ended when it was yielded
        if self._start:
            with read_errors.explained(store, names.PRIVATE):
                self._files = [f for f in store.list(names.PRIVATE) if f.startswith(self._start)]
                stored = [sidecars.read(store, file) for file in self._files]
            self.prefix = max(
                (p for p in stored if isinstance(p, str)), key=_position, default=None
            )
            lists = [each for each in stored if isinstance(each, list)]
            self.owed = {
                p for each in lists for p in each if isinstance(p, str) and native.parse(p)
            }
        self._began = self.prefix
        self._done: set[str] = set()  # since then

    def start_over(self) -> None:
        self.prefix = self._began = None

    def awaits(self, prefix: str) -> bool:
        """Whether a watcher of every checkpoint has yet to yield that one."""
        if self.is_before(prefix) or prefix in self.owed:
            return True
        is_since = self._began is None or _position(self._began) < _position(prefix)
        return is_since and prefix not in self._done and bool(native.parse(prefix))

    def pass_over(self, prefix: str) -> None:
        self._done.add(prefix)
        self.owed.discard(prefix)

    def is_before(self, prefix: str) -> bool:
        return self.prefix is None or _position(self.prefix) < _position(prefix)

    def advance(self, prefix: str) -> None:
        if prefix not in self.owed or self.is_before(prefix):
            self.prefix = prefix
        self.pass_over(prefix)
        if not self._start:
            return
        values = [*[sorted(self.owed)] * bool(self.owed), self.prefix]
        files = {self._start + names.new_id(): value for value in values}
        try:
            for file, value in files.items():
                sidecars.write(self._store, file, value)
        except OSError as error:
            if not self._warned:
                log.warning(
                    "Could not store a watcher's place in %s: %s. After a restart it will see "
                    "some checkpoints again. Give it write access to the folder.",
                    quoted(self._store.locate()),
                    cause(error),
                )
            self._warned = True
            return
        # A crash here leaves several files, and the furthest wins.
        self._files = [*(old for old in self._files if not self._deleted(old)), *files]

    def _deleted(self, file: str) -> bool:
        with contextlib.suppress(OSError):
            self._store.delete(names.private(file))
            return True
        return False
