"""The signals by which a scheduler says that it is about to kill the job."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

PREEMPTIONS = [getattr(signal, n) for n in ("SIGTERM", "SIGUSR1", "SIGBREAK") if hasattr(signal, n)]


@contextlib.contextmanager
def overhearing(note: Callable[[], None]) -> Iterator[None]:
    """Calls `note` before the script's own handler of a preemption. Any other ends the process."""
    earlier: dict[int, Any] = {}

    def handle(number: int, frame: object) -> None:
        note()
        earlier[number](number, frame)

    if threading.current_thread() is threading.main_thread():
        for number in PREEMPTIONS:
            if callable(handler := signal.getsignal(number)):
                earlier[number] = handler
                signal.signal(number, handle)
    try:
        yield
    finally:
        for each, handler in earlier.items():
            if signal.getsignal(each) is handle:
                signal.signal(each, handler)


def die_of(number: int) -> int:
    """Ends by that signal. A container's first process cannot, and gets a shell's code for it."""
    with contextlib.suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    return 128 + number
