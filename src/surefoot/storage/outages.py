"""Waits out storage that is disconnected, swapped for a bare mount point, or silent."""

import contextvars
import errno
import math
import numbers
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from surefoot import _threads
from surefoot._logging import log
from surefoot._text import cause, quoted
from surefoot.storage import progress, retry
from surefoot.storage.protocol import failure

T = TypeVar("T")

PATIENCE = 600  # seconds, by default
SILENT_SECONDS = 10.0  # A shorter silence is never taken for a hang, whatever the patience.
REMINDER_SECONDS = 60.0
PREEMPTED_SECONDS = 2.0  # the patience that is left to a process that is about to be killed
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_POLL_SECONDS = 0.05


def check_patience(value: object) -> float:
    """Returns the seconds, which may be 0 or infinite."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"patience must be a number of seconds, not {value!r}.")
    if not float(value) >= 0:
        raise ValueError(f"patience must be 0 or more seconds, not {value!r}.")
    return float(value)


def is_outage(error: BaseException | None) -> bool:
    """Whether the error, or one that it was raised from, says that storage failed to answer.

    A full disk, a refusal, and a folder deleted from healthy storage are no outages.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, OSError) and retry.is_passing(error):
            return True
        seen.add(id(error))
        error = error.__cause__
    return False


class Waiter:
    """Carries one piece of work at a time through outages of the storage at `where`.

    Other threads may read `trouble`, and change `patience`, while `run` is under way.
    """

    def __init__(
        self, where: str, patience: float, is_preempted: Callable[[], bool] = lambda: False
    ) -> None:
        self.patience = patience
        self.trouble: BaseException | None = None  # the latest error of the outage under way
        self._where = quoted(where)
        self._is_preempted = is_preempted
        self._since = self._warned_at = 0.0

    def run(self, work: Callable[[], T], *, abandonable: bool = True) -> T:
        """Calls `work` again after each error that is an outage, until the patience is spent.

        Then it raises the last such error, or `TimeoutError` for work that hangs. Any other error
        is raised at once. Work that is `abandonable` runs on a daemon thread, and hangs if it
        goes for long without `progress.note`. It is never begun again while it hangs, and once it
        is abandoned, the stores let it delete but neither read nor write.
        """
        self.trouble, pause = None, _FIRST_PAUSE
        try:
            while True:
                attempt = _Attempt(work)
                try:
                    self._finish(attempt, abandonable)
                finally:
                    attempt.progress.is_abandoned = not attempt.ended.is_set
                if attempt.error is None:
                    self._recover()
                    return attempt.result
                if not is_outage(attempt.error):
                    raise attempt.error
                self._endure(attempt.error)
                until = time.monotonic() + pause
                while time.monotonic() < until and self._seconds_left() > 0:
                    time.sleep(_POLL_SECONDS)
                pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            self.trouble = None

    def _finish(self, attempt: "_Attempt[T]", abandonable: bool) -> None:
        if not (abandonable and _threads.start(attempt.run_watched, "storage", daemon=True)):
            attempt.run()
        has_failed, calls, silent, then = self.trouble is not None, 0, 0.0, time.monotonic()
        while not attempt.ended.wait(_POLL_SECONDS):
            # Time for which the whole process stood still, as under Ctrl-Z, is not held against it.
            silent, then = silent + min(time.monotonic() - then, 1.0), time.monotonic()
            if calls != attempt.progress.calls:
                calls, silent = attempt.progress.calls, 0.0
                if not has_failed:
                    self._recover()
            elif silent >= SILENT_SECONDS + attempt.progress.allowance:
                words = f"The storage has not answered for {silent:.0f} s"
                hang = failure(errno.ETIMEDOUT, words, "Check the disk or connection.")
                self._endure(hang, SILENT_SECONDS)

    def _seconds_left(self) -> float:
        patience = min(self.patience, PREEMPTED_SECONDS if self._is_preempted() else math.inf)
        return self._since + patience - time.monotonic()

    def _endure(self, error: BaseException, age: float = 0.0) -> None:
        """Raises the error if the patience is spent. `age` is how long it took to notice."""
        now = time.monotonic()
        if self.trouble is None:
            self._since, self._warned_at = now - age, -math.inf
        if (left := self._seconds_left()) <= 0:
            raise error
        self.trouble = error
        if now - self._warned_at >= REMINDER_SECONDS:
            is_first, self._warned_at = self._warned_at == -math.inf, now
            log.warning(
                "%s %s: %s. Waiting for it%s.",
                self._where,
                "is unreachable" if is_first else f"is still out after {now - self._since:.0f} s",
                cause(retry.origin(error) if isinstance(error, OSError) else error).rstrip("."),
                f", for up to {math.ceil(left)} s more" if left < math.inf else "",
            )

    def _recover(self) -> None:
        if self.trouble is not None:
            self.trouble = None
            log.warning("%s is back after %.0f s.", self._where, time.monotonic() - self._since)


class _Attempt(Generic[T]):
    result: T

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._context = contextvars.copy_context()
        self.progress = progress.Progress()
        self.error: BaseException | None = None
        self.ended = _threads.Latch()

    def run(self) -> None:
        try:
            self.result = self._work()
        except BaseException as error:
            self.error = error
        self.ended.set()

    def run_watched(self) -> None:
        self._context.run(progress.current.set, self.progress)
        self._context.run(self.run)
