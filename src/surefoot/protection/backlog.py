"""Work that a holder has put off. It is tried again in the background, and last at exit."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Protocol

from surefoot.protection import report
from surefoot.storage import local
from surefoot.storage.files import Files
from surefoot.storage.retry import PATIENCE_SECONDS

RETRY_SECONDS = 0.5


class Job(Protocol):
    path: str

    def attempt(self, *, last: bool) -> bool:
        """True once there is nothing more to do."""

    def give_up(self) -> None:
        """The process is ending with the job undone."""


jobs: list[Job] = []
_lock = threading.RLock()
_retrying = False
_finalized_pid = 0


def _on_held(path: str) -> None:
    report.held(path)
    _finish_in_child()


class _Leftover:
    def __init__(self, path: str) -> None:
        self.path = path

    def attempt(self, *, last: bool) -> bool:
        return files().remove_leftover(self.path)

    def give_up(self) -> None:
        """A later process sweeps it."""


def files() -> Files:
    return Files(local.SYSTEM, _on_held, lambda path: add(_Leftover(path)))


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """Held while names change, so that the script and the retries never cross."""
    with _lock:
        yield


def add(job: Job) -> None:
    global _retrying
    with _lock:
        jobs.append(job)
        _finish_in_child()
        if not _retrying:
            with contextlib.suppress(RuntimeError):  # No thread can start during shutdown.
                threading.Thread(target=_keep_retrying, name="surefoot-retry", daemon=True).start()
                _retrying = True


def drop(job: Job) -> None:
    with contextlib.suppress(ValueError):
        jobs.remove(job)


def retry(*, last: bool = False) -> None:
    with _lock:
        for _ in range(3):  # One job's end may free another, or leave a stage to remove.
            before = list(jobs)
            for job in before:
                with contextlib.suppress(OSError):
                    # Each job would otherwise wait out an outage, and the script with it.
                    if job in jobs and files().answers(job.path) and job.attempt(last=last):
                        drop(job)
            if jobs == before:
                return


def _keep_retrying() -> None:
    global _retrying
    while True:
        time.sleep(RETRY_SECONDS)
        with _lock:
            retry()
            if not jobs:
                _retrying = False
                return


@atexit.register
def finish() -> None:
    with _lock:
        deadline = time.monotonic() + PATIENCE_SECONDS
        retry(last=True)
        while jobs and time.monotonic() < deadline:
            time.sleep(0.1)
            retry(last=True)
        report.summarize()
        while jobs:
            with contextlib.suppress(OSError):
                jobs.pop(0).give_up()


def _finish_in_child() -> None:
    """A forked child of `multiprocessing` never runs `atexit`."""
    global _finalized_pid
    multiprocessing = sys.modules.get("multiprocessing")
    if _finalized_pid != os.getpid() and multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        _finalized_pid = os.getpid()
        Finalize(None, finish, exitpriority=-999)  # just before `_exit` sets the status


def _forget_the_parents() -> None:
    global _lock, _retrying
    _lock, _retrying = threading.RLock(), False
    jobs.clear()
    report.forget()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_the_parents)
