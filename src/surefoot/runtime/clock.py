"""The one clock, which tests replace. How long each wait lasts is in `waits`.

This is the host's clock. A file's time is compared with `Store.now`, the storage's own, which may
be hours apart. Nothing here takes a lock, so a signal handler or a forked child may call it.
"""

import time
from typing import Protocol


class Source(Protocol):
    def time(self) -> float: ...
    def time_ns(self) -> int: ...
    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


source: Source = time


def now() -> float:
    """Unix seconds, for a time that is stored or shown."""
    return source.time()


def now_ns() -> int:
    return source.time_ns()


def monotonic() -> float:
    """Seconds that never go back, for a deadline within this process."""
    return source.monotonic()


def sleep(seconds: float) -> None:
    source.sleep(seconds)


# The rest is about what the machine itself does, so it is real whatever the source.


def real_monotonic() -> float:
    """For a lock's timeout, which the system counts, and for comparing with `thread_seconds`."""
    return time.monotonic()


def stopwatch() -> float:
    """The finest seconds there are, for measuring how long work took."""
    return time.perf_counter()


def process_seconds() -> float:
    """For how long this process has run on a core."""
    return time.process_time()


def thread_seconds() -> float:
    """For how long this thread has run on a core."""
    # Python 3.9 on macOS may have no such clock. A thread then counts as always busy.
    return getattr(time, "thread_time", time.monotonic)()
