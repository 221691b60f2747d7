"""`Run`: the training loop's side of saving and resuming."""

from __future__ import annotations

import contextlib
import functools
import numbers
import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, TypeVar, cast

from surefoot.catalog import retention
from surefoot.catalog.retention import Keep
from surefoot.codec.manifest import Manifest
from surefoot.errors import SaveError
from surefoot.run import rescue
from surefoot.run.checkpoint import Checkpoint, plain_metrics
from surefoot.run.mirror import open_committer
from surefoot.run.queue import SaveQueue, Timings
from surefoot.runtime import clock, distributed_engines, waits
from surefoot.runtime.arguments import whole_number
from surefoot.runtime.signals.stop_flag import StopSignals
from surefoot.runtime.wording import quoted
from surefoot.state import Options, Rename, note_resume, one_target, stops
from surefoot.storage import open_store, outages
from surefoot.storage.paths import PathArgument

State = TypeVar("State")


class Run:
    """Saves and resumes a training run in one folder.

    Opening checks the destination, raises `PathError` if saving would fail, and never waits for
    another process, except for its fellow workers if `distributed`.

    Args:
        path: The folder. It is made if need be.
        keep: How many of this history's newest steps to keep, a `Keep`, or None for all.
        background: Whether `save` returns once the state is copied, rather than committed.
        max_failures: How many saves in a row may fail before the next one raises, or None
            for any number. `wait` and `close` still raise.
        patience: For how many seconds storage may be unreachable or silent before a save fails,
            or opening or `resume` raises. Training goes on meanwhile, if `background`.
        distributed: Where there are several workers, True to save from all together, each
            making the same calls in the same order, or False to save from this process alone.
        mirror: A second folder or bucket, filled in the background. `resume` takes the newest
            checkpoint that verifies in either place, and `close` waits for the mirror.

    Example:
        >>> for attempt in ("first", "second"):
        ...     with surefoot.Run("runs/a", keep=3) as run:
        ...         state, done = run.resume({"lr": 0.1})
        ...         print(attempt, "starts after step", done)
        ...         _ = run.save(done + 500, state)
        first starts after step 0
        second starts after step 500
    """

    def __init__(
        self,
        path: PathArgument,
        *,
        keep: int | Keep | None = 5,
        background: bool = True,
        max_failures: int | None = 3,
        patience: float = waits.PATIENCE,
        distributed: bool | None = None,
        mirror: PathArgument | None = None,
    ) -> None:
        rule = retention.as_rule(keep)
        if max_failures is not None:
            max_failures = whole_number("max_failures", max_failures, 1)
        self._patience = outages.check_patience(patience)
        self._signals = StopSignals()
        with self._waiter(str(path)).watching():
            if not (distributed and distributed_engines.find()):
                distributed_engines.choose(
                    path, distributed
                )  # Its refusal comes before any change.
                store = outages.wait_out(lambda: open_store(path, writing=True))
                rescue.take_back(store, mirror)
            opened = open_committer(
                path, rule, distributed, mirror, self._patience, self._signals.is_ending
            )
        self._store, self._team, self._committer = opened
        if self._team:
            self._team.waiter = self._waiter(self._store.locate())
        self._saves = SaveQueue(
            opened,
            background=background,
            max_failures=max_failures,
            patience=self._patience,
            is_preempted=self._signals.is_ending,
        )
        self._keep = retention.to_json(rule)
        self._lock = threading.RLock()  # Reentrant, for a signal handler that saves.
        self._pid = os.getpid()
        self._saving = False
        self._saved_at = clock.monotonic()
        self._closed = False
        self._resumed: Checkpoint | None = None

    @property
    def resumed(self) -> Checkpoint | None:
        """The checkpoint that `resume` used."""
        return self._resumed

    @property
    def stop_requested(self) -> bool:
        """True after SIGTERM, SIGUSR1 or Ctrl-Break: save, then leave the loop.

        Reading it first installs the handlers, so that those signals no longer end the process.
        Earlier handlers are still called, and are put back by `close`. If `distributed`, every
        worker must read it at the same points, and all get True once any has had a signal.
        """
        if not self._closed:
            self._signals.listen()
        if self._team is None:
            return stops.note(self._signals.received)
        if not (self._closed or self._signals.is_agreed):
            self._signals.is_agreed = any(self._team.ask("stop_requested", self._signals.received))
        return stops.note(self._signals.is_agreed)

    @property
    def timings(self) -> Timings | None:
        """Of the last save that committed: seconds `paused`, seconds `writing`, and `bytes`."""
        return self._saves.timings

    def due(self, seconds: float) -> bool:
        """Whether `seconds` have passed since the last `save`, or `stop_requested` is true.

        Before the first save it counts from `resume`, or from opening. Like `stop_requested`, it
        keeps signals from ending the process, and gives the same answer on every worker.

        Example:
            >>> with surefoot.Run("runs/a") as run:
            ...     for step in range(1, 101):
            ...         if run.due(600) or step == 100:
            ...             _ = run.save(step, {"lr": 0.1})
            ...             if run.stop_requested:
            ...                 break
            >>> surefoot.checkpoints("runs/a")[-1].step
            100
        """
        if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
            raise TypeError(f"due takes a number of seconds, not {seconds!r}.")
        if not float(seconds) >= 0:
            raise ValueError(f"due takes 0 or more seconds, not {seconds!r}.")
        if self._closed or not self._team:
            return self.stop_requested or clock.monotonic() - self._saved_at >= seconds
        self._signals.listen()
        # Each worker has a clock of its own, and all must save the same step.
        is_late = bool(clock.monotonic() - self._saved_at >= seconds)
        answers = self._team.ask("due()", [self._signals.received, is_late])
        self._signals.is_agreed |= any(received for received, _ in answers)
        return self._signals.is_agreed or any(late for _, late in answers)

    def resume(
        self,
        state: State,
        checkpoint: Checkpoint | PathArgument | None = None,
        *,
        strict: bool = True,
        rename: Rename | None = None,
    ) -> tuple[State, int]:
        """Restores the newest checkpoint that verifies, or the one given, to continue its history.

        Returns the state and its step: 0, with the state untouched, if nothing was ever saved.
        Raises `DamagedError` if something was and none verifies, and `PathError` if the storage
        could not tell. `strict` and `rename` are those of `surefoot.load`.
        """
        with self._lock:
            if os.getpid() == self._pid:
                self._saves.settle()
            options = Options(strict, rename)
            resume = functools.partial(self._committer.resume, state, checkpoint, options)
            with self._waiter(self._store.locate()).watching(), one_target():
                # Workers cannot each begin again at will, so they wait at each of their reads.
                found = resume() if self._team else outages.wait_out(resume)
            note_resume(state)
            self._saved_at = clock.monotonic()
            if found is None:
                return state, 0
            self._resumed, restored = found
            if (
                checkpoint is None
                or self._resumed._reference.store.locate() == self._store.locate()
            ):
                self._saves.rescuer.note_resume(self._resumed)
            return cast(State, restored), self._resumed.step

    def save(
        self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None
    ) -> Future[Checkpoint]:
        """Saves `state`, first waiting for the save in flight, unless that is held up by an outage.

        A save that fails is retried, then logged and set on the future, and training goes on.
        Raises at once for a value that cannot be saved, and `SaveError` after `max_failures`.
        """
        # A Keras variable, such as `optimizer.iterations`, is no index but converts to one.
        number = step if hasattr(step, "__index__") else getattr(step, "numpy", lambda: step)()
        step = whole_number("step", number, 0)
        about = Manifest("", step, clock.now(), plain_metrics(metrics), (), self._keep)
        with self._lock:
            self._require_open()
            interrupting = self._saving
            try:
                self._saving = True
                future = self._saves.add(state, about, interrupting)
                self._saved_at = clock.monotonic()
                return future
            finally:
                self._saving = interrupting

    def wait(self) -> None:
        """Finishes the pending save. Raises `SaveError` if the last save did not commit."""
        if os.getpid() == self._pid:
            self._saves.wait()

    def close(self) -> None:
        """Like `wait`, then frees the snapshot's memory. Closing again does nothing."""
        with self._lock:
            if self._closed or os.getpid() != self._pid:
                return
            try:
                self._saves.settle()
            except KeyboardInterrupt:
                self._signals.is_hurried = True  # The save is rescued as the process ends.
                raise
            self._closed = True
            try:
                self._saves.settle()  # A signal handler may have saved just before that line.
                self._saves.release()
                with outages.Waiter(self._store.locate(), 0).watching():
                    self._committer.close()  # This raises if the mirror is behind.
            except SaveError:
                self.wait()  # A save that reached neither place is the worse news.
                raise
            finally:
                raised_by_handler = self._signals.restore()
            self.wait()
            if raised_by_handler:
                raise raised_by_handler

    def __enter__(self) -> Run:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._signals.is_hurried = True
        # A failed save has been logged, and must not hide the error that is ending the run.
        exits_cleanly = isinstance(error, SystemExit) and not error.code
        with contextlib.suppress(*([] if error is None or exits_cleanly else [SaveError])):
            self.close()
        if self._team and error is not None and not exits_cleanly and os.getpid() == self._pid:
            self._team.leave(error)

    def __repr__(self) -> str:
        return f"Run({self._store.locate()!r})"

    def _waiter(self, where: str) -> outages.Waiter:
        return outages.Waiter(where, self._patience, self._signals.is_ending)

    def _require_open(self) -> None:
        if self._closed or os.getpid() != self._pid:
            why = "is closed" if self._closed else "was opened by another process, before a fork"
            raise SaveError(
                f"Cannot save to {quoted(self._store.locate())}: this Run {why}.",
                path=self._store.locate(),
                remedy="Open a new one.",
            )
