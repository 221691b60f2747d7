"""One save on its way, which a signal handler or Ctrl-C may interrupt at any line."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from surefoot.errors import SaveError
from surefoot.run.checkpoint import Checkpoint
from surefoot.runtime import exit_status, waits
from surefoot.runtime.threads import Latch


class Job(Future[Checkpoint]):
    """The future that `Run.save` returns. The first thread to claim it does the work.

    A plain `Future` takes a lock to answer any question. A thread that was interrupted while it
    held that lock would keep the saving thread from ever reporting, so a job answers without it.
    """

    def __init__(
        self, step: int, work: Callable[[Job], Checkpoint], earlier: Iterable[Job]
    ) -> None:
        """It begins once the `earlier` jobs have ended, except one that it has interrupted."""
        super().__init__()
        self.set_running_or_notify_cancel()
        self.step = step
        self.key = object()  # for `exit_status`
        self.is_overtaken = False  # whether a signal handler has saved without waiting for it
        self.paused = self.writing = 0.0
        self.bytes = 0
        self._work: Callable[[Job], Checkpoint] | None = work
        self._ahead = [job for job in earlier if not job.is_interrupted()]
        self._claim: dict[str, tuple[int, object]] = {}  # `setdefault` claims the job in one step.
        self._outcome: Checkpoint | BaseException | None = None
        self._announced = Latch()
        self.add_done_callback(_announce)

    def run_in_turn(self) -> None:
        while (ahead := self._next_ahead()) and not self.done():
            ahead.finish(self.done)
        self._run()

    def is_interrupted(self) -> bool:
        """Whether the caller is a signal handler that has interrupted this very job."""
        return not self.done() and self._claim.get("runner", (0,))[0] == threading.get_ident()

    def give_way(self, error: SaveError) -> None:
        """Makes way for a later save. Unless the job has begun, it fails with `error`."""
        claim = 0, object()
        if self.is_interrupted():
            self.is_overtaken = True
        elif self._claim.setdefault("runner", claim) is claim:
            self._outcome, self._work, self._ahead = error, None, []
            exit_status.settle(self.key)
            self.set_exception(error)

    def _next_ahead(self) -> Job | None:
        return next((job for job in self._ahead if not job.done()), None)

    def _run(self) -> None:
        claim = threading.get_ident(), object()
        try:
            if self._claim.setdefault("runner", claim) is claim and self._work:
                self._ahead = []
                self._outcome = checkpoint = self._work(self)
                self._work = None  # This lets go of the state.
                self.set_result(checkpoint)
        except BaseException as error:
            if self._claim.get("runner") is claim and self._outcome is None:
                self._outcome, self._work = error, None
                self.set_exception(error)
            if not isinstance(error, SaveError):
                raise

    def finish(self, enough: Callable[[], bool]) -> BaseException | None:
        """Waits for the end, or until it has waited `enough`, and returns the error.

        Returns at once in a signal handler that has interrupted this very job.
        """
        while not (self.done() or self.is_interrupted() or enough()):
            if any(job.is_interrupted() for job in self._ahead):
                break
            if not (self._announced.wait(waits.WAKE) or self._next_ahead()):
                self._run()  # An interruption may have kept the job's thread from starting.
        return self._outcome if isinstance(self._outcome, BaseException) else None

    def done(self) -> bool:
        return self._outcome is not None

    def running(self) -> bool:
        return self._outcome is None

    def cancel(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        outcome = self._wait(timeout)
        return outcome if isinstance(outcome, BaseException) else None

    def result(self, timeout: float | None = None) -> Checkpoint:
        outcome = self._wait(timeout)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _wait(self, timeout: float | None) -> Checkpoint | BaseException:
        while self._outcome is None and timeout is None:
            self._announced.wait(waits.WAKE)
        if self._outcome is None:
            self._announced.wait(timeout)
        if self._outcome is None:
            raise concurrent.futures.TimeoutError
        return self._outcome


def _announce(job: Future[Checkpoint]) -> None:
    assert isinstance(job, Job)
    job._announced.set()
