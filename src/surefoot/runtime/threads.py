"""Threads that are safe to start and wait for under signals, and while the interpreter shuts down.

Python runs a signal handler on the main thread, between any two lines. `Thread.start`,
`Thread.join` and `Event` take locks in Python code, so a handler can run while one is held, and
Ctrl-C can leave one held for good. The calling thread therefore uses none of them here.
"""

from __future__ import annotations

import _thread
import contextlib
import contextvars
import functools
import io
import math
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from surefoot.runtime import clock, waits

T = TypeVar("T")

_MOST_CORES = 16  # More threads would only wait for the GIL.
_this_thread = threading.local()


class Latch:
    """An `Event` that is set once, and that no interruption of a waiter can leave locked."""

    def __init__(self) -> None:
        self.is_set = False
        self._wake = threading.Lock()
        self._wake.acquire()

    def set(self) -> None:
        self.is_set = True
        with contextlib.suppress(RuntimeError):
            self._wake.release()

    def wait(self, timeout: float | None = None) -> bool:
        deadline = math.inf if timeout is None else clock.real_monotonic() + timeout
        while not self.is_set and (left := deadline - clock.real_monotonic()) > 0:
            if self._wake.acquire(timeout=min(left, waits.WAKE)):
                self.set()  # This wakes the next waiter.
        return self.is_set


class Task:
    """Work on a thread of its own. `start` makes one."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = [work]  # Whoever pops it first decides: the thread runs it, `cancel` drops it.
        self._begun, self._ended = Latch(), Latch()

    def join(self, timeout: float | None = None) -> None:
        self._ended.wait(timeout)

    def _cancel(self) -> bool:
        try:
            self._work.pop()
        except IndexError:
            return False
        return True

    def _launch(self, thread: threading.Thread) -> None:
        try:
            thread.start()
        except RuntimeError:
            self._begun.set()

    def _run(self) -> None:
        try:
            work = self._work.pop()
        except IndexError:
            return
        _this_thread.is_task = True
        self._begun.set()
        try:
            work()
        finally:
            del work
            self._ended.set()


def start(work: Callable[[], object], name: str, daemon: bool = False) -> Task | None:
    """Runs `work` on a new thread. Returns None, and never runs it, if no thread is to be had."""
    task = Task(work)
    thread = threading.Thread(target=task._run, name=f"surefoot-{name}", daemon=daemon)
    try:
        # A bare thread starts in one step, and no signal handler ever runs on it.
        _thread.start_new_thread(task._launch, (thread,))
    except RuntimeError:
        return None
    # No thread can begin while a handler has interrupted the script's own `Thread.start`.
    task._begun.wait(waits.THREAD_START)
    return None if task._cancel() else task


def start_helper(work: Callable[[], object], name: str) -> Task | None:
    """Like `start`, for a share of the caller's own work, whose progress it counts towards.

    The thread is a daemon, so that one that hangs or is never joined lets the process end.
    """
    return start(functools.partial(contextvars.copy_context().run, work), name, daemon=True)


def in_task() -> bool:
    """Whether `start` made the calling thread."""
    return hasattr(_this_thread, "is_task")


def cores() -> int:
    """How many threads to compute on: this worker's share of the cores that it may use."""
    from surefoot.runtime import resources

    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    share = min(usable, resources.core_quota()) / resources.workers_on_host()
    return max(1, min(round(share), _MOST_CORES))


def for_each(
    work: Callable[[T], object], items: Iterable[T], threads: int = 2, most: int = 0
) -> None:
    """Calls `work` on every item, from the calling thread and up to `threads - 1` more.

    If the work mostly waits, as for distant storage, threads are added until they keep half as
    many cores busy, or there are `most`.

    The first error stops the handing out of items, and is raised once every thread has ended.
    Ctrl-C may end that wait, and leave each of the other threads to finish one item.
    """
    pool = _Pool(work, list(items)[::-1], threads, most)
    try:
        for _ in range(min(threads, len(pool.waiting)) - 1):
            pool.add_helper()
        pool.drain()
    finally:
        pool.waiting.clear()
    for helper in filter(None, pool.helpers):  # One that adds another lists it before it ends.
        helper.join()
    if pool.errors:
        raise pool.errors[0]


class _Pool:
    def __init__(
        self, work: Callable[[Any], object], items: list[Any], cores: int, most: int
    ) -> None:
        self._work, self.waiting, self._cores = work, items, cores
        self._tickets = list(range(cores, most if len(items) > cores else 0))  # for added threads
        self.errors: list[BaseException] = []
        self.helpers: list[Task | None] = []

    def add_helper(self) -> None:
        self.helpers.append(start_helper(self.drain, "worker"))

    def drain(self) -> None:
        try:
            began, used = clock.real_monotonic(), _busy_seconds() if self._tickets else 0.0
            while not self.errors and (item := _pop(self.waiting)):
                self._work(item[0])
                spent = clock.real_monotonic() - began
                if self._tickets and self.waiting and spent > waits.THREAD_SAMPLE:
                    busy = (_busy_seconds() - used) / spent
                    while (len(self.helpers) + 2) * busy < self._cores / 2 and _pop(self._tickets):
                        self.add_helper()
        except BaseException as error:
            self.errors.append(error)


def _busy_seconds() -> float:
    """For how long this thread has run or waited for a core. More threads would not help that."""
    running = clock.thread_seconds()
    try:
        with io.FileIO("/proc/thread-self/schedstat") as file:
            return running + int(file.read(100).split()[1]) / 1e9
    except (OSError, ValueError, IndexError):
        return running


def _pop(items: list[T]) -> list[T]:
    """The last item, or none. Another thread may take it between a look and a `pop`."""
    try:
        return [items.pop()]
    except IndexError:
        return []
