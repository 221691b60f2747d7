"""Holds back a scheduler's signal until the step under way is saved, and then ends as it would."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

from surefoot import protection
from surefoot.protection.session import session
from surefoot.runtime.signals import preemptions, takeover
from surefoot.runtime.signals.loader_workers import sparing_loader_workers


class Notice:
    def __init__(self, device: Any, pass_on: Callable[[int], object]) -> None:
        self.number = 0  # the signal that this process has had, or has heard of from another rank
        self.is_passed_on = False  # whether a library's own exception is ending the script
        self._device, self._pass_on = device, pass_on

    def has_heard(self) -> bool:
        """Whether this process knows of a signal, without asking the other ranks."""
        return bool(self.number)

    def is_given(self) -> bool:
        """Whether any rank has had a signal. Every rank must ask at the same point."""
        if self._device is None:
            return bool(self.number)
        torch = sys.modules["torch"]
        heard = torch.tensor([self.number], device=self._device)
        torch.distributed.all_reduce(heard, op=torch.distributed.ReduceOp.MAX)
        if number := int(heard.item()):
            self.number, session.is_preempted = number, True
        return bool(number)

    def announce(self, step: int, where: str) -> None:
        name = signal.Signals(self.number).name
        session.report.warn(f"{name} has come. Step {step:,} is saved in {where}.")

    def end(self, *, together: bool = True) -> NoReturn:
        """A launcher kills the other ranks once one has ended, so they wait for each other."""
        try:
            protection.finish()
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            if together:
                self.is_given()
        finally:
            os._exit(preemptions.die_of(self.number))

    def _handle(self, number: int, _: object) -> None:
        self.number, session.is_preempted = self.number or number, True
        self._pass_on(number)


@contextlib.contextmanager
def listening(
    device: Any = None,
    *,
    replacing: Collection[int] = (),
    pass_on: Callable[[int], object] = lambda number: None,
) -> Iterator[Notice]:
    """Takes the signals that nobody handles, and those in `replacing`.

    The ranks agree on `device`, which is None for a process that trains alone. A signal is never
    swallowed: if one has come when the block ends, then so does the process.
    """
    notice = Notice(device, pass_on)
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield notice
        return
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    taken = {n: h for n, h in handlers.items() if h == signal.SIG_DFL or n in replacing}
    try:
        with (
            takeover.handling(taken, notice._handle, notice.has_heard),
            sparing_loader_workers(has_heard=notice.has_heard),
        ):
            yield notice
    except BaseException:
        if notice.number and not notice.is_passed_on:
            traceback.print_exc()
        raise
    finally:
        if notice.number and not notice.is_passed_on:
            notice.end(together=False)
