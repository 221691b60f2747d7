"""Turns a preemption signal into a flag that the training loop reads between steps.

An earlier Python handler is still called at once, but what it raises waits until `close` has
committed the save. A handler that was set from C is replaced, and not called.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from surefoot.runtime.logging import log
from surefoot.runtime.signals import preemptions
from surefoot.runtime.signals.loader_workers import sparing_loader_workers


class StopSignals:
    def __init__(self) -> None:
        self.received = False
        self.is_agreed = False  # whether the workers know that one of them has received one
        self.is_hurried = False  # whether Ctrl-C, or a signal that the script handles, is ending it
        # Whether a loop still reads the flag. If none does, a signal acts as it did before.
        self.is_heeded: Callable[[], bool] = lambda: True
        self._pid = os.getpid()
        self._active = False
        self._earlier: dict[int, Any] = {}
        self._warned = self._is_overhearing = False
        self._overhearing = contextlib.ExitStack()
        self._held_back: BaseException | None = None
        # A loop starts its loader's workers before it first reads the flag.
        self._sparing = contextlib.ExitStack()
        self._sparing.enter_context(sparing_loader_workers(is_listening=False))

    def is_ending(self) -> bool:
        """Whether the process has no time left to wait for its storage. Asked in an outage."""
        if not (self._earlier or self._is_overhearing) and _is_main():
            self._is_overhearing = True
            self._overhearing.enter_context(preemptions.overhearing(self._hurry))
        return self.received or self.is_agreed or self.is_hurried

    def _hurry(self) -> None:
        self.is_hurried = True

    def listen(self) -> None:
        if self._earlier:
            return
        if _is_main():
            self._active = True
            self._sparing.enter_context(sparing_loader_workers(has_heard=lambda: self.received))
            for number in preemptions.PREEMPTIONS:
                # None stands for a handler that was not set from Python, which cannot be called.
                self._earlier[number] = signal.getsignal(number) or signal.SIG_DFL
                signal.signal(number, self._handle)
        elif not self._warned:
            self._warned = True
            log.warning(
                "Only the main thread can listen for signals, so stop_requested stays False. "
                "Read it once from the main thread first."
            )

    def restore(self) -> BaseException | None:
        """Puts the earlier handlers back, and returns what one of them raised meanwhile."""
        self._active = False
        self._sparing.close()
        if _is_main():
            for number, earlier in self._earlier.items():
                if signal.getsignal(number) == self._handle:  # Else someone chains to this one.
                    signal.signal(number, earlier)
            self._overhearing.close()
        held_back, self._held_back = self._held_back, None
        return held_back

    def _handle(self, number: int, frame: FrameType | None) -> None:
        earlier = self._earlier[number]
        if self._active and os.getpid() == self._pid and self.is_heeded():
            self.received = True
            try:
                if callable(earlier):
                    earlier(number, frame)
            except BaseException as error:  # Often `sys.exit`, which would lose the step.
                self._held_back = error
        elif signal.getsignal(number) == self._handle:
            # A forked worker inherits this handler, and must still end when its pool says so.
            # The earlier one may be another Run's, which has to find itself in charge to do that.
            signal.signal(number, earlier)
            signal.raise_signal(number)
        elif callable(earlier):
            earlier(number, frame)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()
