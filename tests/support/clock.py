"""The only way in which a test changes Surefoot's time.

A test passes its `monkeypatch`, which undoes the change. A script leaves that out, and keeps the
change for its own process and its forks. The times of files and the timeouts of locks stay real.
"""

import threading
import time

from surefoot.runtime import clock, waits


def set_waits(patch=None, /, **seconds):
    """Gives other lengths to waits of the table, for what must go on in real time."""
    for name, value in seconds.items():
        getattr(waits, name)  # In a script, a misspelt name would otherwise change nothing.
        (patch.setattr if patch else setattr)(waits, name, value)


def length_of(name):
    return getattr(waits, name)


class Clock:
    """Takes the place of Surefoot's clock, and moves only by `advance` unless it is `running`.

    With `on_sleep`, the test's own thread calls that with the seconds instead of sleeping.
    """

    def __init__(self, patch=None, *, running=False, on_sleep=None):
        self.passed = 0.0  # by `advance`
        self._running, self._on_sleep = running, on_sleep
        self._thread = threading.current_thread()
        # Whole seconds keep sums exact, and rounding up keeps the clock from going back.
        self._time, self._monotonic = time.time() // 1 + 1, time.monotonic() // 1 + 1
        (patch.setattr if patch else setattr)(clock, "source", self)

    def advance(self, seconds):
        self.passed += seconds

    def time(self):
        return (time.time() if self._running else self._time) + self.passed

    def time_ns(self):
        return int(self.time() * 1e9)

    def monotonic(self):
        return (time.monotonic() if self._running else self._monotonic) + self.passed

    def sleep(self, seconds):
        if self._on_sleep and threading.current_thread() is self._thread:
            self._on_sleep(seconds)
        else:
            time.sleep(seconds)
