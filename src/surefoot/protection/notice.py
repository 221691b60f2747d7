"""Holds back a scheduler's signal until the step under way is saved, and then ends as it would."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

from surefoot import protection
from surefoot.protection import launcher
from surefoot.protection.session import session
from surefoot.run.loader_workers import sparing_loader_workers
from surefoot.runtime import clock, waits


class Notice:
    def __init__(self, device: Any, pass_on: Callable[[int], object]) -> None:
        self.number = 0  # the signal that this process has had, or has heard of from another rank
        self.is_passed_on = False  # whether a library's own exception is ending the script
        self._device, self._pass_on = device, pass_on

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
            os._exit(launcher.die_of(self.number))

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
        with _handling(taken, notice), sparing_loader_workers(has_heard=lambda: notice.number):
            yield notice
    except BaseException:
        if notice.number and not notice.is_passed_on:
            traceback.print_exc()
        raise
    finally:
        if notice.number and not notice.is_passed_on:
            notice.end(together=False)


_releases: list[Callable[[], None]] = []


@contextlib.contextmanager
def _handling(earlier: dict[Any, Any], notice: Notice) -> Iterator[None]:
    # Python runs a handler only between bytecodes, but writes to this pipe even in native code.
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    earlier_pipe = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)

    def release() -> None:
        _releases.remove(release)
        for number, handler in earlier.items():
            if signal.getsignal(number) == notice._handle:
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
                is_ours = notice.number or signal.getsignal(signal.SIGTERM) == notice._handle
                if number[0] == signal.SIGTERM and signal.SIGTERM in earlier and is_ours:
                    clock.sleep(waits.NOTICE_ECHO)
                    # `signal.signal` is for the main thread, which may be stuck in a collective.
                    ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)

    _releases.append(release)
    threading.Thread(target=watch, name="surefoot-notice", daemon=True).start()
    for number in earlier:
        signal.signal(number, notice._handle)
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
