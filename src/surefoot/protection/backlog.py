"""Work that a holder or an outage has put off. It is retried in the background, and at exit."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import Protocol

from surefoot.protection.report import Report
from surefoot.runtime import exit_status, waits
from surefoot.storage import retry


class Job(Protocol):
    path: str

    def attempt(self, *, last: bool) -> bool:
        """True once there is nothing more to do."""

    def give_up(self) -> None:
        """The process is ending with the job undone."""


class Garbage:
    """A private file or a stage that could not be removed at once."""

    def __init__(self, path: str, remove: Callable[[], bool], pinned_as: str | None = None) -> None:
        self.path, self._remove = path, remove
        # The script may still read a pinned stage in place of this path, so it stays until exit.
        self.pinned_as = pinned_as

    def attempt(self, *, last: bool) -> bool:
        return (last or not self.pinned_as) and self._remove()

    def give_up(self) -> None:
        """A later process sweeps it."""


class Backlog:
    def __init__(self, report: Report, answers: Callable[[str], bool]) -> None:
        self.jobs: list[Job] = []
        # The lock is held while names change, so that the script and the retries never cross.
        self.lock = threading.RLock()
        self._report, self._answers = report, answers
        self._has_thread = False

    def add(self, job: Job) -> None:
        with self.lock:
            self.jobs.append(job)
            exit_status.at_child_exit(self.finish)
            if not self._has_thread:
                thread = threading.Thread(target=self._work, name="surefoot-retry", daemon=True)
                with contextlib.suppress(RuntimeError):  # No thread can start during shutdown.
                    thread.start()
                    self._has_thread = True

    def drop(self, job: Job) -> None:
        with contextlib.suppress(ValueError):
            self.jobs.remove(job)

    def retry(self, *, last: bool = False) -> None:
        with self.lock:
            for _ in range(3):  # One job's end may free another, or leave a stage to remove.
                before = list(self.jobs)
                for job in before:
                    with contextlib.suppress(OSError):
                        # Each job would otherwise wait out an outage, and the script with it.
                        if job in self.jobs and self._answers(job.path) and job.attempt(last=last):
                            self.drop(job)
                if self.jobs == before:
                    return

    def _work(self) -> None:
        rounds = retry.attempts(polls=waits.BACKLOG_POLLS)
        for _ in itertools.islice(rounds, 1, None):  # The script has just made the first try.
            with self.lock:
                self.retry()
                if not self.jobs:
                    self._has_thread = False
                    return

    def finish(self) -> None:
        with self.lock:
            for _ in retry.attempts(waits.CALL, waits.BACKLOG_EXIT_POLLS):
                self.retry(last=True)
                if not self.jobs:
                    break
            self._report.summarize()
            while self.jobs:
                with contextlib.suppress(OSError):
                    self.jobs.pop(0).give_up()
