"""Replaces a set of files as one, so that a crash at any step leaves the old set or the new.

A stage is a hidden folder beside the files that it will replace. Besides the new files it holds:

    .surefoot-claim-N   who is working on it; the highest number counts
    .surefoot-ready     the journal: the set is whole and flushed, and anyone may finish the job
    .surefoot-copying   a target may be our own half-made copy
    .surefoot-done      stands for deleting the journal, when that is held
    .surefoot-old-*     the files that were moved aside
"""

import contextlib
import errno
import itertools
import json
import os
import re
import time
from collections.abc import Callable

from surefoot.storage import processes
from surefoot.storage.files import Files, cannot_rename

PRIVATE = ".surefoot-"
NAME = re.compile(r"\.surefoot-[0-9a-f]{8}")
GRACE_SECONDS = 3.0  # that a process of another host may stand still on what it has claimed
ABANDONED_SECONDS = 3600.0  # after which an unsealed stage of another host may be discarded

_CLAIM, _READY, _COPYING, _DONE = (PRIVATE + n for n in ("claim-", "ready", "copying", "done"))
_MAX_JOURNAL = 16 << 20
# Readers open these first. They leave first and arrive last, so that no mixed set ever loads.
_ENTRANCES = (".index", ".json", "saved_model.pbtxt", "saved_model.pb")


class HeldError(Exception):
    """Another process has `path` open. The old set is in place, and the new one in its stage."""

    def __init__(self, path: str) -> None:
        self.path = path


class JournalError(Exception):
    """Why a set that was sealed cannot be published. It may be the only copy, and must stay."""


def _arrival(name: str) -> tuple[int, str]:
    return max((n for n, end in enumerate(_ENTRANCES, 1) if name.endswith(end)), default=0), name


class Stage:
    def __init__(self, files: Files, folder: str, name: str) -> None:
        self._files = files
        self.folder = folder
        self.path = files.join(folder, name)
        self.subject = ""  # what the saver was asked to write, relative to `folder`
        self.sizes: dict[str, int] = {}  # of the new files, in order of arrival
        self.sealed_at = 0.0
        self.supersedes = False  # whether an earlier stage was given up for this one
        self._newest_replaced = 0.0
        self._claim = -1
        self._blocker: str | None = None
        self._unflushed: list[str] = []
        self._made: list[str] = []  # private files, which a listing may not show yet

    @classmethod
    def begin(
        cls,
        files: Files,
        folder: str,
        subject: str,
        discard: "Callable[[Stage], object] | None" = None,
    ) -> "Stage":
        stage = cls(files, folder, PRIVATE + os.urandom(4).hex())
        stage.subject = subject
        try:
            files.make_folders(stage.path)
            stage._write_claim(0)
        except OSError:
            (discard or cls.discard)(stage)
            raise
        return stage

    def staged(self, name: str) -> str:
        return self._files.join(self.path, name)

    def target(self, name: str) -> str:
        return self._files.join(self.folder, name)

    def _has(self, name: str) -> bool:
        """Never a guess: what passes for absent from a stage is discarded with it."""
        return self._files.stat(self.staged(name)) is not None

    def written(self) -> list[str]:
        walk = self._files.walk(self.path, complete=True)
        return [name for name, is_folder in walk if not (is_folder or is_private(name))]

    def flush(self, *, lone_file: bool = False) -> None:
        """Call once the saver has closed its files. `lone_file` says it wrote only the subject."""
        files = self._files
        found = {self.subject: False} if lone_file else dict(files.walk(self.path, complete=True))
        for name in sorted((name for name in found if not is_private(name)), key=_arrival):
            if found[name]:
                files.make_folders(self.target(name))  # An export has empty ones too.
            elif self._has(name):
                if not files.flush(self.staged(name)):
                    self._unflushed.append(name)
                self.sizes[name] = self._size(name)
        if not self._has(f"{_CLAIM}{self._claim}"):  # `discard` removes the claims first.
            raise OSError(errno.ESTALE, "Another process removed the unfinished save", self.path)

    def _size(self, name: str) -> int:
        if not (entry := self._files.stat(self.staged(name))):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.staged(name))
        return entry.size

    def replace_at_once(self, *, patient: bool) -> bool:
        """A lone file needs no journal, if a rename can put it in place."""
        if len(self.sizes) != 1 or self._unflushed:
            return False
        [name] = self.sizes
        try:
            self._files.rename(self.staged(name), self.target(name), patient=patient)
        except OSError as error:
            if self._files.is_held(error, self.target(name)) or cannot_rename(error):
                return False
            raise
        self._files.flush_folder(self._files.parent(self.target(name)))
        return True

    def seal(self) -> None:
        """From here on the new set survives a crash."""
        files = self._files
        for folder in {files.parent(self.staged(name)) for name in self.sizes}:
            files.flush_folder(folder)
        old = filter(None, (files.stat(self.target(name)) for name in self.sizes))
        self._newest_replaced = max((entry.modified for entry in old), default=0.0)
        self.sealed_at = time.time()
        journal = [1, self.subject, self.sizes, self.sealed_at, self._newest_replaced]
        files.write(self.staged(_READY), json.dumps(journal).encode(), flush=True)

    def publish(self, *, patient: bool, keep: bool = False) -> None:
        """Moves every old file aside and then every new one in. Safe to repeat after a crash.

        Replacing one by one would be simpler, but a holder of the second file would leave a mix.
        With `keep`, the staged files are copied, and stay readable where they are.
        """
        files = self._files
        waiting = [name for name in self.sizes if self._has(name)]
        self._move_aside(waiting, patient)
        for name in waiting:
            files.make_folders(files.parent(self.target(name)))
            self._place(self.staged(name), self.target(name), copy=keep)
            if name in self._unflushed:
                files.flush(self.target(name))
        for folder in {files.parent(self.target(name)) for name in self.sizes}:
            files.flush_folder(folder)
        self.unseal()

    def _move_aside(self, names: list[str], patient: bool) -> None:
        files, moved = self._files, []
        # The file that was held last time goes first, so that a vain attempt disturbs nothing.
        leaving = names[::-1]
        leaving.sort(key=lambda name: name != self._blocker)
        for name in leaving:
            target, aside = self.target(name), self.staged(f"{PRIVATE}old-{os.urandom(4).hex()}")
            if files.is_folder(target):
                error: OSError = IsADirectoryError(errno.EISDIR, "A folder has that name", target)
            else:
                try:
                    files.rename(target, aside, patient=patient)
                    moved.append((aside, target))
                    self._made.append(aside)
                    continue
                except FileNotFoundError:
                    continue
                except OSError as caught:
                    error = caught
            if cannot_rename(error):
                self._note_copying()
                files.remove(target)
                continue
            for source, home in reversed(moved):
                self._place(source, home, copy=False)
            if files.is_held(error, target):
                self._blocker = name
                raise HeldError(target) from error
            raise error

    def _place(self, source: str, target: str, *, copy: bool) -> None:
        if not copy:
            try:
                return self._files.rename(source, target)
            except OSError as error:
                if not (self._files.is_held(error, source) or cannot_rename(error)):
                    raise
        self._note_copying()
        self._files.copy(source, target)

    def _note_copying(self) -> None:
        with contextlib.suppress(FileExistsError):
            self._files.write(self.staged(_COPYING), b"", flush=True)

    def unseal(self) -> None:
        """Makes sure that nobody publishes this set later, over a newer one."""
        if not self.is_sealed():
            return
        try:
            self._files.remove(self.staged(_READY), patient=False)
            self._files.flush_folder(self.path)
        except OSError:
            self._files.write(self.staged(_DONE), b"", flush=True)

    def discard(self) -> bool:
        """True once nothing is left. Holders can delay that."""
        files = self._files
        with contextlib.suppress(OSError):
            self.unseal()
        try:
            files.remove(self.staged(_READY), patient=False)
            claims = (f"{_CLAIM}{number}" for number in range(self._last_claim() + 1))
            for path in [*map(self.staged, claims), *self._made]:
                files.remove_leftover(path)
        except OSError:
            return False
        return files.remove_scratch(self.path)

    def is_sealed(self) -> bool:
        return self._has(_READY) and not self._has(_DONE)

    def read_journal(self) -> bool:
        """False if there is none that is whole: then no old file was touched either."""
        if not self.is_sealed():
            return False
        try:
            journal = json.loads(self._files.read(self.staged(_READY), _MAX_JOURNAL))
        except FileNotFoundError:
            return False
        except (ValueError, RecursionError):
            if self.replaces_files(complete=True):
                raise JournalError("its journal is damaged") from None
            return False
        try:
            version, subject, sizes, sealed_at, newest = journal
            self.sizes = {str(name): int(size) for name, size in sizes.items()}
            self.subject, self.sealed_at = str(subject), float(sealed_at)
            self._newest_replaced = float(newest)
        except (ValueError, TypeError, AttributeError, OverflowError):
            version = None
        if version != 1 or not self.sizes:
            raise JournalError("its journal is damaged, or from a later release of Surefoot")
        # A folder may come from anywhere, and its journal must not reach outside it.
        if not all(map(self._is_inside, self.sizes)):
            raise JournalError("it would write outside the folder, or through a link")
        return True

    def _is_inside(self, name: str) -> bool:
        parts = name.split("/")
        above = ["/".join(parts[:count]) for count in range(1, len(parts))]
        return (
            {"", ".", ".."}.isdisjoint(parts)
            and not re.search(r"\\|^.:", name)
            and not any(self._files.is_link(self.target(folder)) for folder in above)
        )

    def is_whole(self) -> bool:
        found = {
            name: self._files.stat(self.staged(name)) or self._files.stat(self.target(name))
            for name in self.sizes
        }
        return all(entry and entry.size == self.sizes[name] for name, entry in found.items())

    def is_overtaken(self) -> bool:
        """Whether something else has since written the names that this set is waiting for."""
        journal = self._files.stat(self.staged(_READY))
        if journal is None or self._has(_COPYING):
            return False
        since = max(journal.modified, self._newest_replaced)
        targets = (self._files.stat(self.target(name)) for name in self.sizes)
        return any(entry and entry.modified > since for entry in targets)

    def is_half_published(self) -> bool:
        return not all(self._files.stat(self.target(name)) for name in self.sizes)

    def replaces_files(self, *, complete: bool = False) -> bool:
        """Whether publishing has begun to take old files away. Only `complete` proves a no."""
        if self._has(_COPYING) or any(map(self._files.stat, self._made)):
            return True
        names = (self._files.all_names if complete else self._files.names)(self.path)
        return any(name.startswith(f"{PRIVATE}old-") for name in names)

    def _last_claim(self) -> int:
        """Claims are numbered without gaps, so no listing is needed."""
        return next(n for n in itertools.count() if not self._has(f"{_CLAIM}{n}")) - 1

    def _write_claim(self, number: int) -> None:
        identity = json.dumps(processes.identity()).encode()
        self._files.write(self.staged(f"{_CLAIM}{number}"), identity, flush=False)
        self._claim = number

    def _is_alive(self, claim: int) -> bool | None:
        try:
            return processes.is_alive(
                json.loads(self._files.read(self.staged(f"{_CLAIM}{claim}"), 4096))
            )
        except (FileNotFoundError, PermissionError, ValueError, RecursionError):
            return None

    def is_abandoned(self) -> bool:
        """Whether the stage is unsealed, and its writer is dead, done with it, or long silent."""
        alive = self._is_alive(self._last_claim())
        if alive is None:
            alive = not (self._has(_DONE) or self.replaces_files() or self._is_stale())
        # The writer may have sealed it since the caller looked.
        return not alive and not self.read_journal()

    def _is_stale(self) -> bool:
        files = self._files
        paths = [self.staged(name) for name, _ in files.walk(self.path)] or [self.path]
        changed = max((entry.modified for entry in map(files.stat, paths) if entry), default=0.0)
        # The storage's clock set those times, and may be hours behind this host's.
        deadline = changed + ABANDONED_SECONDS
        return time.time() > deadline and files.now(self.folder) > deadline

    def _progress(self) -> object:
        """Changes while anyone is publishing."""
        targets = [self._files.stat(self.target(name)) for name in self.sizes]
        return targets, self._files.names(self.path)

    def claim(self) -> bool:
        """Takes over a sealed stage, unless a live process has it. Of many, one succeeds."""
        last = self._last_claim()
        if last == self._claim >= 0:
            return True
        alive, deadline = self._is_alive(last), time.monotonic() + GRACE_SECONDS
        seen = self._progress()
        while alive is None and time.monotonic() < deadline and self.is_sealed():
            time.sleep(0.05)
            alive, before, seen = self._is_alive(last), seen, self._progress()
            if seen != before and self.replaces_files():
                deadline = time.monotonic() + GRACE_SECONDS
        if alive or not self.is_sealed():
            return False
        try:
            self._write_claim(last + 1)
        except FileExistsError:
            return False
        return True


def is_private(name: str) -> bool:
    return any(part.startswith(".") and PRIVATE in part for part in name.split("/"))
