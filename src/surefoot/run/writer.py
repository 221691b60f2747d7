"""`Run`: the training loop's side of saving and resuming."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, TypeVar, cast

from surefoot import _exit, _threads
from surefoot._logging import log
from surefoot._numbers import whole_number
from surefoot._text import quoted, remedy
from surefoot.catalog import retention
from surefoot.catalog.retention import Keep
from surefoot.codec.manifest import Manifest
from surefoot.errors import SaveError
from surefoot.run.checkpoint import Checkpoint, plain_metrics
from surefoot.run.job import Job
from surefoot.run.mirror import open_saver
from surefoot.run.saver import OvertakenError
from surefoot.run.signals import StopSignals
from surefoot.state import Captured, Options, Rename, Snapshotter, capture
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
        max_failures: How many saves in a row may fail before the next one raises.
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
        max_failures: int = 3,
        distributed: bool | None = None,
        mirror: "PathArgument | None" = None,
    ) -> None:
        rule = retention.as_rule(keep)
        self._max_failures = whole_number("max_failures", max_failures, 1)
        self._background = background
        self._store, self._team, self._saver = open_saver(path, rule, distributed, mirror)
        self._stop_agreed = False
        self._keep = retention.to_json(rule)
        self._signals = StopSignals()
        self._snapshotter = Snapshotter()
        self._lock = threading.RLock()  # Reentrant, for a signal handler that saves.
        self._pid = os.getpid()
        self._last: Job | None = None
        self._saving = False
        self._failures = 0
        self._raised_at = 0  # the count of failures when `save` last raised for them
        self._refusal: BaseException | None = None  # why this worker last kept all from saving
        # While either of these keys is registered with `_exit`, the process exits non-zero.
        self._unfinished = object()  # A save is being written.
        self._unreported = object()  # The last save failed, and no call has raised that.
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
            return self._signals.received
        if not (self._closed or self._stop_agreed):
            self._stop_agreed = self._team.any("stop_requested", self._signals.received)
        return self._stop_agreed

    def _on_any_worker(self, question: str, answer: bool) -> bool:
        return self._team.any(question, answer) if self._team else answer

    def resume(
        self,
        state: State,
        checkpoint: "Checkpoint | PathArgument | None" = None,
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
            self._settle_last()
            found = self._saver.resume(state, checkpoint, Options(strict, rename))
            if found is None:
                return state, 0
            self._resumed, restored = found
            return cast(State, restored), self._resumed.step

    def save(
        self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None
    ) -> Future[Checkpoint]:
        """Saves `state`, first waiting for the save in flight.

        A save that fails is retried, then logged and set on the future, and training goes on.
        Raises at once for a value that cannot be saved, and `SaveError` after `max_failures`.
        """
        # A Keras variable, such as `optimizer.iterations`, is no index but converts to one.
        number = step if hasattr(step, "__index__") else getattr(step, "numpy", lambda: step)()
        step = whole_number("step", number, 0)
        about = Manifest("", step, time.time(), plain_metrics(metrics), (), self._keep)
        with self._lock:
            self._require_open()
            interrupting = self._saving
            try:
                self._saving = True
                return self._save(state, about, interrupting)
            finally:
                self._saving = interrupting

    def _save(self, state: Any, about: Manifest, interrupting: bool) -> Job:
        """`interrupting` is true in a signal handler that has interrupted another `save`."""
        before = self._last
        error = self._settle_last() or self._refusal
        interrupting = interrupting or bool(self._last and not self._last.done())
        if self._team and interrupting:
            raise SaveError(
                f"Cannot save to {quoted(self._store.locate())} in the middle of another save: "
                "workers must save in step.",
                path=self._store.locate(),
                remedy="Read stop_requested in the loop, rather than saving from a signal handler.",
            )
        if error and self._failures >= self._max_failures and self._failures > self._raised_at:
            self._raised_at = self._failures  # A caller who mends the cause may save again.
            _exit.settle(self._unreported)
            raise SaveError(
                f"The last {self._failures} saves failed. {getattr(error, 'reason', error)}",
                path=self._store.locate(),
                remedy=remedy(error, ""),
            ) from error
        # The interrupted save may be using the snapshot's buffer, so a handler takes no snapshot.
        background = self._background and not (interrupting or _exit.shutting_down())
        with self._turn():
            captured = self._team.capture(state) if self._team else capture(state)
            try:
                captured = self._snapshotter.take(captured) if background else captured
            except MemoryError:
                log.warning("There is no memory to copy step %d, so training waits.", about.step)
                background = False
        job: Job = Job(lambda: self._write(captured, about, job))
        try:
            if self._last is not before and self._last:
                return self._last  # A signal handler has saved since, and this must not come after.
            self._last = job
            _exit.owe(self._unfinished)
            if not (background and _threads.start(job.run, "save")):
                job.run()
        except BaseException:
            if not background and self._last is job:
                self._last = before  # The caller has the error, and may now change the live state.
            _exit.settle(self._unfinished)
            raise
        if job.done():  # A signal handler may have finished the job before it was owed.
            _exit.settle(self._unfinished)
        return job

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            with self._saver.turn():
                yield
        except Exception as error:
            if self._team:  # To the others this is a failed save, and all must count alike.
                self._failures += 1
                self._refusal = SaveError(str(error))
            raise

    def wait(self) -> None:
        """Finishes the pending save. Raises `SaveError` if the last save did not commit."""
        if error := self._settle_last():
            _exit.settle(self._unreported)
            raise error

    def close(self) -> None:
        """Like `wait`, then frees the snapshot's memory. Closing again does nothing."""
        with self._lock:
            if self._closed or os.getpid() != self._pid:
                return
            self._settle_last()
            self._closed = True
            try:
                self._settle_last()  # A signal handler may have saved just before that line.
                self._snapshotter.release()
                self._saver.close()  # This raises if the mirror is behind.
            except SaveError:
                self.wait()  # A save that reached neither place is the worse news.
                raise
            finally:
                raised_by_handler = self._signals.restore()
            self.wait()
            if raised_by_handler:
                raise raised_by_handler

    def __enter__(self) -> "Run":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A failed save has been logged, and must not hide the error that is ending the run.
        exits_cleanly = isinstance(error, SystemExit) and not error.code
        with contextlib.suppress(*([] if error is None or exits_cleanly else [SaveError])):
            self.close()
        if self._team and error is not None and not exits_cleanly and os.getpid() == self._pid:
            self._team.leave(error)

    def __repr__(self) -> str:
        return f"Run({self._store.locate()!r})"

    def _require_open(self) -> None:
        if self._closed or os.getpid() != self._pid:
            why = "is closed" if self._closed else "was opened by another process, before a fork"
            raise SaveError(
                f"Cannot save to {quoted(self._store.locate())}: this Run {why}.",
                path=self._store.locate(),
                remedy="Open a new one.",
            )

    def _settle_last(self) -> BaseException | None:
        """Waits for the last save, and returns its error."""
        job, error = None, None
        # A signal handler may begin another save during the wait.
        while self._last is not job and (job := self._last) and os.getpid() == self._pid:
            error = job.finish()
        return error

    def _write(self, captured: Captured, about: Manifest, job: Job) -> Checkpoint:
        try:
            checkpoint = self._saver.save(captured, about, lambda: self._last is not job)
        except OvertakenError:
            assert self._last is not None
            return self._last.result()
        except SaveError as error:
            self._failures += 1
            _exit.owe(self._unreported)
            log.error("%s", error)
            raise
        finally:
            _exit.settle(self._unfinished)
        self._failures = self._raised_at = 0
        _exit.settle(self._unreported)
        return checkpoint
