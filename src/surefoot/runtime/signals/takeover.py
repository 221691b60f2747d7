"""Takes over some signals for a block. A second SIGTERM ends the process, even in native code."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from surefoot.runtime import clock, waits

_releases: list[Callable[[], None]] = []


@contextlib.contextmanager
def handling(
    earlier: dict[Any, Any], handle: Callable[[int, Any], None], has_heard: Callable[[], object]
) -> Iterator[None]:
    """Puts `handle` in place of the `earlier` handlers, which are given by signal."""
    # Python runs a handler only between bytecodes, but writes to this pipe even in native code.
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    earlier_pipe = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)

    def release() -> None:
        _releases.remove(release)
        for number, handler in earlier.items():
            if signal.getsignal(number) == handle:
                signal.signal(number, handler)
        if (current := signal.set_wakeup_fd(earlier_pipe)) != writing:
            signal.set_wakeup_fd(current)
        os.close(writing)

    def watch() -> None:
        with open(reading, "rb", buffering=0) as pipe:
            while number := pipe.read(1):
                if earlier_pipe != -1:  # An event loop is waiting to hear of it too.
                    with contextlib.suppress(OSError):
                        os.write(earlier_pipe, number)
                is_ours = has_heard() or signal.getsignal(signal.SIGTERM) == handle
                if number[0] == signal.SIGTERM and signal.SIGTERM in earlier and is_ours:
                    clock.sleep(waits.NOTICE_ECHO)
                    # `signal.signal` is for the main thread, which may be stuck in a collective.
                    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)

    _releases.append(release)
    threading.Thread(target=watch, name="surefoot-notice", daemon=True).start()
    for number in earlier:
        signal.signal(number, handle)
    try:
        yield
    finally:
        if release in _releases:
            release()


def _release_in_child() -> None:
    """A forked child must still end when its pool says so."""
    while _releases:
        _releases[-1]()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_release_in_child)
