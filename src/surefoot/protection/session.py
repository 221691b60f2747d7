"""All that this process remembers about what it protects."""

import atexit
import logging
import os
import sys
from collections.abc import Callable
from types import ModuleType

from surefoot.errors import DamagedError
from surefoot.protection.backlog import Backlog, Garbage
from surefoot.protection.report import Report
from surefoot.runtime import exit_status
from surefoot.storage import FileInfo, guarded_calls, local
from surefoot.storage.mounts import KnownMounts

Hook = Callable[[ModuleType], None]


class Session:
    def __init__(self) -> None:
        self.report = Report()
        self.backlog = Backlog(self.report, lambda path: self.disk.answers(path))
        self._mounts = KnownMounts(local.SYSTEM)

        # The hooks for each module's name, with what each protects.
        self.hooks: dict[str, list[tuple[str, Hook]]] = {}
        self.started_hooks: set[tuple[str, Hook]] = set()

        self.recovered_folders: set[str] = set()
        # Folders that are cheap to list again, with their time when they last had no stage.
        self.small_folders: dict[str, float | None] = {}
        # The checkpoints that the script has open for writing, once for each `open`.
        self.being_written: list[str] = []
        # Folders where TensorFlow cannot rename even its own new files.
        self.unrenamable_folders: set[str] = set()
        # For each checkpoint that was read, its files' sizes and times then, and its damage.
        self.verified: dict[str, tuple[object, DamagedError | None]] = {}

        # The sizes and times of the files of sets: as each was read, by its folder and its name,
        # and as each set was sealed. One that has changed since is read again.
        self.verified_files: dict[tuple[str, str], FileInfo] = {}
        self.sealed: dict[str, dict[str, FileInfo]] = {}

        # The folders that a trainer has been started on, and whether a search has begun its trials.
        self.trained_into: set[str] = set()
        self.is_searching = False

        self.is_preempted = False
        # Each checkpoint that the script has saved or loaded, the latest last, with what
        # tells whether its files have changed since. That is None where it could not be seen.
        self.seen: dict[str, dict[str, list[float]] | None] = {}
        # For each folder of checkpoints that are no lone files, its names at the latest of those.
        self.seen_beside: dict[str, list[str]] = {}
        # The folders of this process's rescued saves, by the path that each is meant for.
        self.rescued: dict[str, str] = {}

    @property
    def disk(self) -> local.LocalStore:
        """A store for absolute paths. Each is new, so each waits once for a holder that stays."""
        observer = guarded_calls.Observer(self._on_held, self._on_leftover)
        return local.LocalStore("", local.SYSTEM, self._mounts, observer)

    def _on_held(self, path: str) -> None:
        self.report.held(path)
        exit_status.at_child_exit(self.backlog.finish)

    def _on_leftover(self, path: str) -> None:
        self.backlog.add(Garbage(path, lambda: self.disk.delete_leftover(path)))

    def finish(self) -> None:
        """The process is ending."""
        self.backlog.finish()
        logging.shutdown()

    def after_fork(self) -> None:
        """The parent goes on with its own jobs, and reports what it averted."""
        self.report.forget()
        self.rescued = {}
        self.backlog = Backlog(self.report, lambda path: self.disk.answers(path))


session = Session()
atexit.unregister(logging.shutdown)  # `finish` calls it, once it has said its last words.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=session.after_fork)
