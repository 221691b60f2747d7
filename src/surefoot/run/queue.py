"""The saves of one `Run` that are on their way: their order, outages, failures and rescue."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from surefoot.codec.manifest import Manifest
from surefoot.codec.tensors import stored_bytes
from surefoot.errors import SaveError
from surefoot.run.checkpoint import Checkpoint
from surefoot.run.committer import OvertakenError
from surefoot.run.job import Job
from surefoot.run.mirror.factory import Opened
from surefoot.run.rescue import Rescuer
from surefoot.runtime import clock, exit_status, garbage, threads
from surefoot.runtime.logging import log
from surefoot.runtime.wording import cause, quoted, remedy
from surefoot.state import Captured, Snapshotter, capture
from surefoot.storage import outages
from surefoot.storage.progress import AbandonedError


class Timings(NamedTuple):
    """What one save cost."""

    paused: float  # seconds inside `save`
    writing: float  # seconds from the start of the writing to the end of the housekeeping
    bytes: int


class SaveQueue:
    """One save is written at a time. During an outage one more may wait, which is the newest."""

    def __init__(
        self,
        opened: Opened,
        *,
        background: bool,
        max_failures: int | None,
        patience: float,
        is_preempted: Callable[[], bool],
    ) -> None:
        store, self._team, self._committer = opened
        self._path = store.locate()
        self._background, self._max_failures = background, max_failures
        self._is_preempted = is_preempted
        self._waiter = outages.Waiter(self._path, patience, is_preempted)
        self._snapshotter = Snapshotter()
        self.rescuer = Rescuer(self._path)
        self._last: Job | None = None
        self._unfinished: list[Job] = []
        self._committed: Job | None = None
        self._awaited: Job | None = None  # the last that a caller has waited for in an outage
        self._omitted: set[str] = set()
        self._failures = 0
        self._remedy = ""  # for the last failure
        self._raised_at = 0  # the count of failures when `save` last raised for them
        self._refusal: BaseException | None = None  # why this worker last kept all from saving
        # The process exits non-zero while this key, or a job's, is owed to `exit_status`.
        self._unreported = object()  # The last save failed, and no call has raised that.

    @property
    def timings(self) -> Timings | None:
        job = self._committed
        return Timings(job.paused, job.writing, job.bytes) if job else None

    def add(self, state: Any, about: Manifest, interrupting: bool) -> Future[Checkpoint]:
        """`interrupting` is true in a signal handler that has interrupted another `save`."""
        began, before = clock.stopwatch(), self._last
        # Workers cannot skip a save without agreeing on it, so they wait even during an outage.
        self.settle(lambda: not self._team and self._waiter.trouble is not None)
        interrupting = interrupting or any(job.is_interrupted() for job in self._unfinished)
        if self._team and interrupting:
            raise SaveError(
                f"Cannot save to {quoted(self._path)} in the middle of another save: "
                "workers must save in step.",
                path=self._path,
                remedy="Read stop_requested in the loop, rather than saving from a signal handler.",
            )
        self._raise_if_too_many_failed(state, about)
        # The interrupted save may be using the snapshot's buffer, so a handler takes no snapshot.
        background = self._background and not (interrupting or exit_status.shutting_down())
        earlier = [job for job in self._unfinished if not job.done()]
        with self._turn(), garbage.paused():
            captured = self._team.capture(state) if self._team else capture(state)
            self._warn_of_omissions(captured)
            try:
                if background and earlier:
                    self._snapshotter.release()  # Its buffer stays with the save that has it.
                captured = self._snapshotter.take(captured) if background else captured
            except MemoryError:
                log.warning("There is no memory to copy step %d, so training waits.", about.step)
                background = False
        job = Job(about.step, functools.partial(self._write, captured, about), earlier)
        try:
            if self._last is not before and self._last:
                return self._last  # A signal handler has saved since, and this must not come after.
            self._last, self._unfinished = job, [*earlier, job]
            exit_status.owe(job.key)
            for each in earlier:
                each.give_way(self._replaced(each))
            if not (background and threads.start(job.run_in_turn, "save")):
                job.run_in_turn()
        except BaseException:
            if not background and self._last is job:
                # The caller has the error, and may now change the live state.
                self._last, self._unfinished = before, earlier
            exit_status.settle(job.key)
            raise
        if job.done():  # A signal handler may have finished the job before it was owed.
            exit_status.settle(job.key)
        job.paused = clock.stopwatch() - began
        return job

    def settle(self, enough: Callable[[], bool] = lambda: False) -> BaseException | None:
        """Waits for the last save, or until it has waited `enough`, and returns its error."""
        job, error = None, None

        def is_enough() -> bool:
            if self._waiter.trouble and not enough():
                self._awaited = job
                self._is_preempted()  # Asked on this thread, it begins to listen.
            return enough()

        # A signal handler may begin another save during the wait.
        while self._last is not job and (job := self._last):
            error = job.finish(is_enough)
        return error

    def wait(self) -> None:
        if error := self.settle():
            exit_status.settle(self._unreported)
            raise error

    def release(self) -> None:
        self._snapshotter.release()

    def _warn_of_omissions(self, captured: Captured) -> None:
        for what in captured.omissions:
            if (kind := what.partition(", at ")[0]) not in self._omitted:
                self._omitted.add(kind)
                log.warning("Checkpoints in %s leave out %s.", quoted(self._path), what)

    def _raise_if_too_many_failed(self, state: Any, about: Manifest) -> None:
        def are_too_many() -> bool:
            most = self._max_failures
            return most is not None and self._failures >= max(most, self._raised_at + 1)

        if not are_too_many():
            return
        patience = self._waiter.patience
        try:
            self._waiter.patience = 0  # A snapshot that is still waiting gets one last try.
            error = self.settle() or self._refusal
        finally:
            self._waiter.patience = patience
        if error and are_too_many():
            self._raised_at = self._failures  # A caller who mends the cause may save again.
            exit_status.settle(self._unreported)
            failure = SaveError(
                f"The last {self._failures} saves failed. {getattr(error, 'reason', error)}",
                path=self._path,
                remedy=self._remedy,
            )
            if getattr(error, "rescued", None):
                with contextlib.suppress(Exception):  # The last failed save is still there.
                    self.rescuer.rescue(capture(state), about)
                failure = self.rescuer.telling(failure)
            raise failure from error

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        try:
            with self._committer.turn():
                yield
        except Exception as error:
            if self._team:  # To the others this is a failed save, and all must count alike.
                self._failures += 1
                self._refusal = SaveError(str(error))
            raise

    def _write(self, captured: Captured, about: Manifest, job: Job) -> Checkpoint:
        began = clock.stopwatch()
        try:
            self.rescuer.note_try(about)
            checkpoint = self._commit(captured, about, job)
        except (OvertakenError, AbandonedError, outages.SupersededError):
            if job.is_overtaken and self._last and self._last is not job:
                return self._last.result()
        except OSError as error:
            failure = self._failure(error, captured, about, job)
            self._failures += 1
            exit_status.owe(self._unreported)
            log.error("%s", failure)
            raise failure from failure.__cause__
        else:
            job.writing, job.bytes = clock.stopwatch() - began, self._size(captured, checkpoint)
            self._failures = self._raised_at = 0
            self._committed = job
            exit_status.settle(self._unreported)
            self.rescuer.note_commit(checkpoint)
            return checkpoint
        finally:
            exit_status.settle(job.key)
        del captured  # The error's traceback would keep the snapshot for as long as the future.
        raise self._replaced(job)

    def _commit(self, captured: Captured, about: Manifest, job: Job) -> Checkpoint:
        def is_superseded() -> bool:
            return self._last is not job

        is_awaited = not threads.in_task()

        def save() -> Checkpoint:
            # A job that waits may have been told to stop, and be killed before its patience ends.
            if self._waiter.trouble and (is_awaited or self._awaited is job) and not self._team:
                self.rescuer.rescue(captured, about)
            return self._committer.save(
                captured, about, lambda: job.is_overtaken and is_superseded()
            )

        if exit_status.shutting_down() and threading.current_thread() is threading.main_thread():
            # Nothing would wait for the threads that a save from an `atexit` function leads to.
            with self._waiter.watching():
                return self._waiter.run(save, abandonable=False, exclusive=True)
        try:
            return self._waiter.run(save, exclusive=True, is_superseded=is_superseded)
        except BaseException as error:
            if self._team and not isinstance(error, SaveError):
                self._team.withdraw(error)  # The thread that was abandoned can no longer say so.
            raise

    def _failure(self, error: OSError, captured: Captured, about: Manifest, job: Job) -> SaveError:
        """Rescues the state at once, since the process may never call again."""
        if isinstance(error, SaveError):
            failure = error
        else:
            failure = SaveError(
                f"Could not save step {about.step} to {quoted(self._path)}: {cause(error)}.",
                path=self._path,
                remedy=f"{remedy(error, '')} Earlier checkpoints are untouched.",
            )
            failure.__cause__ = error
        # A worker has only its own share, and a preempted process has time only for the newest.
        is_worthwhile = not self._team and (self._last is job or not self._is_preempted())
        self._remedy = failure.remedy
        if is_worthwhile and isinstance(failure.__cause__, OSError):
            self.rescuer.rescue(captured, about)
        return self.rescuer.telling(failure)

    def _replaced(self, job: Job) -> SaveError:
        return SaveError(
            f"Step {job.step} was not saved to {quoted(self._path)}: a later save replaced it "
            "while the storage was out.",
            path=self._path,
        )

    def _size(self, captured: Captured, checkpoint: Checkpoint) -> int:
        if self._team:
            return stored_bytes(captured.tensors)
        return sum(shard.size for shard in checkpoint._about.shards)
