"""Waits out storage that is disconnected, swapped for a bare mount point, or silent."""

from __future__ import annotations

import contextlib
import contextvars
import errno
import math
import numbers
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from surefoot.runtime import clock, exit_status, threads, waits
from surefoot.runtime.logging import log
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import local, mounts, paths, progress, retry
from surefoot.storage.protocol import failure

T = TypeVar("T")

_REMOTE = re.compile(r"fuse(?!ctl)|nfs|cifs|smb|lustre|gpfs|beegfs|ceph|9p|virtiofs|afs|weka|panfs")
_MOST_STEPS = 1000  # along a path, whose links may form a circle


def check_patience(value: object) -> float:
    """Returns the seconds, which may be 0 or infinite."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"patience must be a number of seconds, not {value!r}.")
    if not float(value) >= 0:
        raise ValueError(f"patience must be 0 or more seconds, not {value!r}.")
    return float(value)


def is_outage(error: BaseException | None) -> bool:
    """Whether the error, or one that it was raised from, says that storage failed to answer.

    A full disk, a refusal, a folder deleted from healthy storage, and a mount that this process
    has never seen mounted are no outages.
    """
    errors = [each for each in chain(error) if isinstance(each, OSError)]
    is_unmounted = any(isinstance(each, mounts.NeverMountedError) for each in errors)
    return any(map(retry.is_passing, errors)) and not is_unmounted


def was_waited_for(error: BaseException, patience: float) -> bool:
    """Whether a waiter has given up on it already, with no less patience than that."""
    return any(getattr(each, "_waited", -1) >= patience for each in chain(error))


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and each that it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__


def may_hang(path: str) -> bool:
    """Whether the path leads to a network or FUSE mount. Asks nothing of that mount."""
    if sys.platform != "linux":
        is_own_drive = sys.platform == "win32" and path[:2].upper() == os.getenv("SYSTEMDRIVE")
        return not (is_own_drive or paths.url_scheme(path))
    with contextlib.suppress(OSError, ValueError):
        remote = {mount.point for mount in local.SYSTEM.mounts() if _REMOTE.match(mount.kind)}
        parts, here = os.path.abspath(os.path.expanduser(path)).split("/"), "/"
        for _ in range(_MOST_STEPS if remote else 0):
            if here in remote or not parts:
                return here in remote
            here = os.path.normpath(os.path.join(here, parts.pop(0)))
            if here not in remote and os.path.islink(here):
                parts[:0] = os.path.join(os.path.dirname(here), os.readlink(here)).split("/")
                here = "/"
    return False


class SupersededError(Exception):
    """Later work has taken the place of this, and its `run` goes on with the same outage."""


class Waiter:
    """Carries one piece of work at a time through outages of the storage at `where`.

    Other threads may read `trouble`, and change `patience`, while `run` is under way.
    """

    def __init__(
        self, where: str, patience: float, is_preempted: Callable[[], bool] = lambda: False
    ) -> None:
        self.patience = patience
        self.trouble: BaseException | None = None  # the latest error of the outage under way
        self._where = where
        self._is_preempted = is_preempted
        self._since = self._warned_at = 0.0
        self._is_silent = False  # whether the outage has shown itself only as a hang
        self._latest: _Attempt[Any] | None = None  # of those that are exclusive

    def fresh(self) -> Waiter:
        """One with the same settings, for other work at the same time."""
        return Waiter(self._where, self.patience, self._is_preempted)

    def run(
        self,
        work: Callable[[], T],
        *,
        abandonable: bool = True,
        exclusive: bool = False,
        is_superseded: Callable[[], bool] = lambda: False,
    ) -> T:
        """Calls `work` again after each error that is an outage, until the patience is spent.

        Then it raises the last such error, or `TimeoutError` for work that hangs. Any other error
        is raised at once. Work that is `abandonable` runs on a daemon thread, and hangs if it
        goes for long without `progress.note`. It is never begun again while it hangs, and once it
        is abandoned, the stores let it delete but neither list, read nor write.

        Work that is `exclusive` first ends any such work that a signal or Ctrl-C has left running.
        """
        pause, goes_on = waits.OUTAGE_FIRST_PAUSE, False
        try:
            while True:
                attempt = _Attempt(work)
                if exclusive:
                    self._take_over(attempt)
                self._finish(attempt, abandonable)
                if attempt.error is None:
                    self._recover()
                    return attempt.result
                if not is_outage(attempt.error) or was_waited_for(attempt.error, self.patience):
                    raise attempt.error
                self._endure(attempt.error)
                self._is_silent = False
                _forget_frames(attempt.error)
                until = clock.monotonic() + pause
                while not (goes_on := is_superseded()) and clock.monotonic() < until:
                    if self._seconds_left() <= 0:
                        break
                    progress.proceed()  # To a waiter further out, this is no hang.
                    clock.sleep(waits.WAKE)
                if goes_on:
                    raise SupersededError
                pause = min(2 * pause, waits.OUTAGE_LONGEST_PAUSE)
        finally:
            if not goes_on:
                self.trouble = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For work that must stay on its thread, as loading into a model or a collective must.

        In the block, `wait_out` retries as this waiter does. Each call to a mount that may hang is
        made on a thread that can be abandoned. Once one has been, the others fail at once.
        """
        hangs: list[BaseException] = []

        def relay(call: Callable[[], T]) -> T:
            if hangs:
                raise hangs[0]
            waiter, attempt = self.fresh(), _Attempt(call)
            try:
                waiter._finish(attempt, abandonable=True)
            except TimeoutError as hang:
                hangs.append(hang)
                raise
            waiter._recover()
            if attempt.error:
                raise attempt.error
            return attempt.result

        outer = _watcher.get(), progress.relay.get()
        try:
            _watcher.set(self)
            progress.relay.set(relay if may_hang(self._where) else outer[1])
            yield
        finally:
            _watcher.set(outer[0])
            progress.relay.set(outer[1])

    def _take_over(self, attempt: _Attempt[T]) -> None:
        while (latest := self._latest) and latest.abandon() and not latest.has_hung:
            self._watch(latest)
        self._latest = attempt

    def _finish(self, attempt: _Attempt[T], abandonable: bool) -> None:
        try:
            if not (abandonable and threads.start(attempt.run_watched, "storage", daemon=True)):
                attempt.run()
            self._watch(attempt)
        except BaseException:
            if attempt.abandon() and not attempt.has_hung:
                attempt.ended.wait(waits.CLEAN_UP)
            raise

    def _watch(self, attempt: _Attempt[Any]) -> None:
        calls, silent, then = 0, 0.0, clock.monotonic()
        while not attempt.ended.wait(waits.WAKE):
            progress.proceed()  # To a waiter further out, this is no hang.
            # Time for which the whole process stood still, as under Ctrl-Z, is not held against it.
            silent += min(clock.monotonic() - then, waits.STANDSTILL)
            then = clock.monotonic()
            if calls != attempt.progress.calls:
                calls, silent, attempt.has_hung = attempt.progress.calls, 0.0, False
                if self._is_silent:
                    self._recover()
            elif silent >= waits.SILENCE + attempt.progress.allowance:
                attempt.has_hung, self._is_silent = True, self._is_silent or self.trouble is None
                words = f"The storage has not answered for {silent:.0f} s"
                hang = failure(errno.ETIMEDOUT, words, "Check the disk or connection.")
                self._endure(hang, waits.SILENCE)

    def _seconds_left(self) -> float:
        patience = min(self.patience, waits.EXITING if exit_status.is_ending() else math.inf)
        patience = min(patience, waits.PREEMPTED if self._is_preempted() else math.inf)
        return self._since + patience - clock.monotonic()

    def _endure(self, error: BaseException, age: float = 0.0) -> None:
        """Raises the error if the patience is spent. `age` is how long it took to notice."""
        now = clock.monotonic()
        if self.trouble is None:
            self._since, self._warned_at = now - age, -math.inf
        if (left := self._seconds_left()) <= 0:
            error._waited = self.patience  # type: ignore[attr-defined]
            raise error
        self.trouble = error
        if now - self._warned_at >= waits.REMINDER:
            is_first, self._warned_at = self._warned_at == -math.inf, now
            log.warning(
                "%s %s: %s. Waiting for it%s.",
                quoted(self._where),
                "is unreachable" if is_first else f"is still out after {now - self._since:.0f} s",
                cause(retry.origin(error) if isinstance(error, OSError) else error).rstrip("."),
                f", for up to {math.ceil(left)} s more" if left < math.inf else "",
            )

    def _recover(self) -> None:
        if self.trouble is not None:
            self.trouble = None
            seconds = clock.monotonic() - self._since
            log.warning("%s is back after %.0f s.", quoted(self._where), seconds)


_watcher: contextvars.ContextVar[Waiter | None] = contextvars.ContextVar("watcher", default=None)


def wait_out(work: Callable[[], T]) -> T:
    """Calls `work` on this thread: through outages inside `Waiter.watching`, and else once."""
    waiter = _watcher.get()
    return waiter.fresh().run(work, abandonable=False) if waiter else work()


def _forget_frames(error: BaseException) -> None:
    """The variables in a traceback may hold a whole snapshot."""
    for each in chain(error):
        each.__traceback__ = each.__context__ = None


class _Attempt(Generic[T]):
    result: T

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = [work]
        self._context = contextvars.copy_context()
        self._has_thread = False
        self.progress = progress.Progress()
        self.error: BaseException | None = None
        self.ended = threads.Latch()
        self.has_hung = False

    def abandon(self) -> bool:
        """Returns whether its thread is still running. One that has not begun does nothing."""
        self.progress.is_abandoned = True
        return self._has_thread and not self.ended.is_set

    def run(self) -> None:
        try:
            if self._has_thread:
                progress.proceed()
            self.result = self._work.pop()()
        except BaseException as error:
            self.error = error
        self.ended.set()

    def run_watched(self) -> None:
        self._has_thread = True
        self._context.run(progress.current.set, self.progress)
        self._context.run(progress.relay.set, None)
        self._context.run(_watcher.set, None)
        self._context.run(self.run)
