"""One save on its way, which a signal or Ctrl-C may interrupt at any line."""

import concurrent.futures
import threading
from collections.abc import Callable
from concurrent.futures import Future

from surefoot.errors import SaveError
from surefoot.run.checkpoint import Checkpoint


class Job:
    """Done by the first thread to call `run`, so once, even if its start was cut short."""

    def __init__(self, work: Callable[[], Checkpoint]) -> None:
        self.future: Future[Checkpoint] = Future()
        self.future.set_running_or_notify_cancel()
        self._work = [work]
        self._runner: threading.Thread | None = None

    def run(self) -> None:
        me = threading.current_thread()
        try:
            work = self._work.pop()  # Also lets go of the state once it is written.
        except IndexError:
            return
        try:
            self._runner = me
            self.future.set_result(work())
        except BaseException as error:
            if not self.future.done():
                self.future.set_exception(error)
            if not isinstance(error, SaveError):
                raise

    def finish(self) -> BaseException | None:
        """Waits for the end, and returns the error."""
        self.run()
        while not self.future.done():
            if self._runner is threading.current_thread():
                return None  # A signal handler has interrupted this very job, and cannot wait.
            # In short waits: on Windows, Ctrl-C cannot end a long one.
            concurrent.futures.wait([self.future], timeout=0.2)
        return self.future.exception()
