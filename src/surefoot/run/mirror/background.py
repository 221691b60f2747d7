"""The thread that keeps the mirror up to date, and the ways of waiting for it."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator

from surefoot.errors import SaveError, SurefootError
from surefoot.run.mirror.backlog import Head
from surefoot.run.mirror.catch_up import Copying
from surefoot.run.mirror.folder import MirrorFolder
from surefoot.runtime import exit_status, threads, waits
from surefoot.runtime.logging import log
from surefoot.runtime.wording import cause, quoted, remedy
from surefoot.storage import progress, retry
from surefoot.storage.outages import Waiter


class Background:
    """A thread runs only while there is something to copy.

    The interpreter waits for that thread as it exits, so a script that never calls `close` still
    gets its last copy. The thread then gives up on a mirror that is out, and only the waiter's
    daemon threads ever touch the storage.
    """

    def __init__(
        self, mirror: MirrorFolder, copying: Copying, is_preempted: Callable[[], bool]
    ) -> None:
        self._mirror, self._copying = mirror, copying
        self._waiter = Waiter(
            mirror.path, math.inf, lambda: is_preempted() or exit_status.is_ending()
        )
        self._running = threading.Lock()
        self._turn = threading.Lock()
        self._head: Head | None = None
        # Each request is a new object, so that the thread can tell whether it has seen the last.
        self._asked = self._answered = object()
        self._error: SaveError | None = None

    def follow(self, head: Head) -> None:
        """Has the mirror brought up to `head`, without waiting for it."""
        exit_status.owe(self)
        self._head, self._asked = head, object()
        # Nothing waits for a thread that an `atexit` function starts.
        is_late = (
            exit_status.shutting_down() and threading.current_thread() is threading.main_thread()
        )
        if is_late or not threads.start(self._drain, "mirror"):
            self._drain()

    def finish(self, patience: float) -> None:
        """Waits until the mirror is up to date. Raises `SaveError` if it stays behind."""
        if not self._head:
            return
        self._waiter.patience = patience
        self.follow(self._head)  # Metrics may have been reported since the last save.
        for _ in retry.attempts():
            if self._answered is self._asked:
                break
        exit_status.settle(self)
        if self._error:
            raise self._error
        with contextlib.suppress(OSError):
            Waiter(self._mirror.path, 0).run(self._mirror.withdraw)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the copy under way, and begins no other. Raises if that one is in an outage.

        The mirror's collector would take another thread's half-written files for garbage.
        """
        while not self._turn.acquire(timeout=waits.WAKE):
            if trouble := self._waiter.trouble:
                raise trouble
            progress.proceed()
        try:
            yield
        finally:
            self._turn.release()

    def _drain(self) -> None:
        while self._answered is not self._asked and self._running.acquire(blocking=False):
            try:
                self._catch_up()
            finally:
                self._running.release()

    def _catch_up(self) -> None:
        asked = self._asked
        exit_status.owe(self)

        def step() -> bool:
            nonlocal asked
            with self._turn:
                asked = self._asked  # After an outage, only the latest request matters.
                assert self._head
                return self._copying.step(self._head)

        try:
            while not self._waiter.run(step):
                pass
        except Exception as error:
            if self._waiter.patience < math.inf or exit_status.is_ending():
                asked = self._asked  # The patience is spent, for later requests too.
            self._give_up(error)
        else:
            if self._error:
                log.warning("The mirror %s is up to date again.", quoted(self._mirror.path))
            self._error = None
            exit_status.settle(self)
        self._answered = asked

    def _give_up(self, error: Exception) -> None:
        assert self._head
        path, is_news = self._mirror.path, not self._error
        why = error.reason if isinstance(error, SurefootError) else f"{cause(error)}."
        advice = "Check its permissions and its disk or connection."
        if retry.is_full(error):
            advice = "Free some of its space or quota, or keep fewer checkpoints."
        self._error = SaveError(
            f"The mirror {quoted(path)} is behind step {self._head.name.step}: {why}",
            path=path,
            remedy=f"{remedy(error, '') or advice} What it lacks is copied after the next save, "
            "or the next resume on this machine.",
        )
        self._error.__cause__ = error
        if is_news or exit_status.is_ending():
            log.error("%s", self._error)
