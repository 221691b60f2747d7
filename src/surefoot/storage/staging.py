"""Replaces a set of files as one, so that a crash at any step leaves the old set or the new.

A stage is a hidden folder beside the files that it will replace. Besides the new files it holds:

    .surefoot-claim-N   who is working on it; the highest number counts
    .surefoot-ready     the journal: the set is whole and flushed, and anyone may finish the job
    .surefoot-copying   a target may be our own half-made copy
    .surefoot-done      stands for deleting the journal, when that is held
    .surefoot-old-*     the files that were moved aside
    .surefoot-overwrite the old files are written into. If the new ones are on another disk, it
                        holds the path of their folder, which has the same name as the stage

The journal is the JSON list `[2, subject, {name: size}, time sealed, newest time among the files
replaced, {replaced name: [size, time]}]`. Version 1 lacks the last item. A stage stays if its
journal has another version, or names a path outside the folder.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

from surefoot.runtime import clock, waits
from surefoot.storage import file_kinds, processes, retry
from surefoot.storage.local import LocalStore, cannot_rename
from surefoot.storage.private_names import PRIVATE, SEAL, STAGE, is_private

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")

_CLAIM, _READY, _COPYING, _DONE = (PRIVATE + n for n in ("claim-", "ready", "copying", "done"))
_OVERWRITE = PRIVATE + "overwrite"
_MAX_JOURNAL = 16 << 20
# Readers open these first. They leave first and arrive last, so that no mixed set ever loads.
_COMMIT_FILES = (".index", ".json", *reversed(SAVED_MODEL_FILES), SEAL)


class HeldError(Exception):
    """Another process has `path` open. The old set is in place, and the new one in its stage."""

    def __init__(self, path: str) -> None:
        self.path = path


class JournalError(Exception):
    """Why a set that was sealed cannot be published. It may be the only copy, and must stay."""


def _arrival(name: str) -> tuple[int, str]:
    return max((n for n, end in enumerate(_COMMIT_FILES, 1) if name.endswith(end)), default=0), name


class Stage:
    def __init__(self, store: LocalStore, name: str = "") -> None:
        """The stage of that name in the store's folder, or without a name, one yet to `begin`."""
        self._disk = store.by_path()
        self.folder = store.locate()
        self.path = store.locate(name or PRIVATE + os.urandom(4).hex())
        self.files = self.path  # the folder of the new files, which may be on another disk
        self.overwrites = False
        self.subject = ""  # what the saver was asked to write, relative to `folder`
        self.sizes: dict[str, int] = {}  # of the new files, in order of arrival
        self.sealed_at = 0.0
        self.supersedes = False  # whether an earlier stage was given up for this one
        self._newest_replaced = 0.0
        self._replaced: dict[str, Any] = {}  # the size and time of each old file, when sealed
        self._is_new_folder = False
        self._claim = -1
        self._blocker: str | None = None
        self._unflushed: list[str] = []
        self._made: list[str] = []  # private files, which a listing may not show yet

    def begin(self, subject: str, elsewhere: str | None = None) -> None:
        """With `elsewhere`, the new files go beneath that folder, and only the journal here."""
        self.subject = subject
        self._disk.make_folders(self.path)
        self._write_claim(0)
        if elsewhere:
            self.files = os.path.join(elsewhere, os.path.basename(self.path))
            self.choose_overwriting()
            file_kinds.make_private_folder(self.files)
            self._disk.flush_folder(elsewhere)

    @property
    def is_elsewhere(self) -> bool:
        return self.files != self.path

    def choose_overwriting(self) -> None:
        """Publishing will write into the old files, which takes no room and keeps their owner."""
        where = os.fsencode(self.files) if self.is_elsewhere else b""
        self._disk.write(self.staged(_OVERWRITE), where, flush=True)
        self.overwrites = True

    def _read_overwriting(self) -> None:
        if self._claim == 0 or not self._has(_OVERWRITE):  # The stage's first writer knows.
            return
        self.overwrites = True
        where = os.fsdecode(self._disk.read(self.staged(_OVERWRITE), 4096))
        # A folder may come from anywhere, and must not have other files copied or deleted.
        if os.path.basename(where) == os.path.basename(self.path) and not self._disk.is_link(where):
            self.files = where

    def staged(self, name: str) -> str:
        is_own = name.startswith(PRIVATE) and name != SEAL
        return self._disk.join(self.path if is_own else self.files, name)

    def target(self, name: str) -> str:
        return self._disk.join(self.folder, name)

    def _has(self, name: str) -> bool:
        """Never a guess: what passes for absent from a stage is discarded with it."""
        return self._disk.find(self.staged(name)) is not None

    def written(self) -> list[str]:
        walk = self._disk.walk(self.files, complete=True)
        return [name for name, is_folder in walk if not (is_folder or is_private(name))]

    def flush(self, *, lone_file: bool = False) -> None:
        """Call once the saver has closed its files. `lone_file` says it wrote only the subject."""
        disk = self._disk
        found = {self.subject: False} if lone_file else dict(disk.walk(self.files, complete=True))
        self._is_new_folder = f"{self.subject}/{SEAL}" in found
        names = (name for name in found if not is_private(name.removesuffix(SEAL)))
        for name in sorted(names, key=_arrival):
            if found[name] and self._is_new_folder:
                disk.flush_folder(self.staged(name))
            elif found[name]:
                disk.make_folders(self.target(name))  # An export has empty ones too.
            elif self._has(name):
                if not disk.flush(self.staged(name)):
                    self._unflushed.append(name)
                self.sizes[name] = disk.stat(self.staged(name)).size
        if not self._has(f"{_CLAIM}{self._claim}"):  # `discard` removes the claims first.
            raise OSError(errno.ESTALE, "Another process removed the unfinished save", self.path)

    def fits(self) -> bool:
        """Whether the flushed files have room once the old ones are gone, as far as is known."""
        free = self._disk.child(self.folder).free_space()
        growth = sum(
            size - file_kinds.size_of(self.target(name)) for name, size in self.sizes.items()
        )
        return (
            free is None or growth <= 0 or growth + file_kinds.BLOCK * (len(self.sizes) + 1) <= free
        )

    def replace_at_once(self, *, patient: bool) -> bool:
        """A lone file or a new folder needs no journal, if a rename can put it in place."""
        if (len(self.sizes) != 1 and not self._is_new_folder) or self._unflushed or self.overwrites:
            return False
        [name] = [self.subject] if self._is_new_folder else self.sizes
        if self._is_new_folder and self._disk.find(self.target(name)):
            return False
        try:
            self._disk.rename(self.staged(name), self.target(name), flush=True, patient=patient)
        except OSError as error:
            is_taken = error.errno in (errno.ENOTEMPTY, errno.EEXIST)  # by another rank's save
            if is_taken or self._disk.is_held(error, self.target(name)) or cannot_rename(error):
                return False
            raise
        return True

    def seal(self) -> None:
        """From here on the new set survives a crash."""
        disk = self._disk
        for folder in {disk.folder_of(self.staged(name)) for name in self.sizes}:
            disk.flush_folder(folder)
        self._is_new_folder = False  # The journal lists files, so they go one by one.
        old = {name: entry for name in self.sizes if (entry := disk.find(self.target(name)))}
        self._replaced = {name: [entry.size, entry.modified] for name, entry in old.items()}
        self._newest_replaced = max((entry.modified for entry in old.values()), default=0.0)
        self.sealed_at = clock.now()
        times = [self.sealed_at, self._newest_replaced]
        journal = [2, self.subject, self.sizes, *times, self._replaced]
        disk.write(self.staged(_READY), json.dumps(journal).encode(), flush=True)

    def publish(self, *, patient: bool, keep: bool = False) -> None:
        """Moves every old file aside and then every new one in. Safe to repeat after a crash.

        Replacing one by one would be simpler, but a holder of the second file would leave a mix.
        With `keep`, the staged files are copied, and stay readable where they are.
        """
        disk = self._disk
        waiting = [name for name in self.sizes if self._has(name)]
        # A script that found no file after a crash would start over, so a lone one keeps its name.
        if waiting and not keep and self.replace_at_once(patient=False):
            return self.unseal()
        if self.overwrites:
            self._empty_targets(waiting)
        else:
            self._move_aside(waiting, patient)
        for name in waiting:
            disk.make_folders(disk.folder_of(self.target(name)))
            if self.overwrites:
                file_kinds.overwrite(self.staged(name), self.target(name))
            else:
                self._place(self.staged(name), self.target(name), copy=keep)
            if name in self._unflushed or self.overwrites:
                disk.flush(self.target(name))
        for folder in {disk.folder_of(self.target(name)) for name in self.sizes}:
            disk.flush_folder(folder)
        self.unseal()

    def _empty_targets(self, names: list[str]) -> None:
        """The names stay. A script that found no file after a crash would start from scratch."""
        disk, targets = self._disk, [self.target(name) for name in reversed(names)]
        for target in targets:
            disk.require_mount(target)
            if disk.is_folder(target):
                raise IsADirectoryError(errno.EISDIR, "A folder has that name", target)
            if disk.find(target) and not disk.flush(target):
                raise HeldError(target)
        self._note_copying()
        for target in targets:
            file_kinds.empty(target)

    def _move_aside(self, names: list[str], patient: bool) -> None:
        disk, moved = self._disk, []
        # The file that was held last time goes first, so that a vain attempt disturbs nothing.
        leaving = names[::-1]
        leaving.sort(key=lambda name: name != self._blocker)
        for name in leaving:
            target, aside = self.target(name), self.staged(f"{PRIVATE}old-{os.urandom(4).hex()}")
            if not self._has(name):
                continue  # Another host has finished the job, while this process was suspended.
            if disk.is_folder(target):
                error: OSError = IsADirectoryError(errno.EISDIR, "A folder has that name", target)
            else:
                try:
                    disk.rename(target, aside, patient=patient)
                    moved.append((aside, target))
                    self._made.append(aside)
                    continue
                except FileNotFoundError:
                    continue
                except OSError as caught:
                    error = caught
            if cannot_rename(error):
                self._note_copying()
                disk.delete(target)
                continue
            for source, home in reversed(moved):
                self._place(source, home, copy=False)
            if disk.is_held(error, target):
                self._blocker = name
                raise HeldError(target) from error
            raise error

    def _place(self, source: str, target: str, *, copy: bool) -> None:
        if not copy:
            try:
                return self._disk.rename(source, target)
            except OSError as error:
                if not (self._disk.is_held(error, source) or cannot_rename(error)):
                    raise
        self._note_copying()
        self._disk.copy(source, target)

    def _note_copying(self) -> None:
        with contextlib.suppress(FileExistsError):
            self._disk.write(self.staged(_COPYING), b"", flush=True)

    def unseal(self) -> None:
        """Makes sure that nobody publishes this set later, over a newer one."""
        if not self.is_sealed():
            return
        try:
            self._disk.delete(self.staged(_READY), patient=False)
            self._disk.flush_folder(self.path)
        except OSError:
            self._disk.write(self.staged(_DONE), b"", flush=True)

    def release_space(self) -> None:
        with contextlib.suppress(OSError):
            for name, _ in self._disk.walk(self.files):
                if not is_private(name):
                    file_kinds.release_space(self.staged(name))

    def discard(self) -> bool:
        """True once nothing is left. Holders can delay that."""
        disk = self._disk
        with contextlib.suppress(OSError):
            self.unseal()
        try:
            disk.delete(self.staged(_READY), patient=False)
            self._read_overwriting()
            if self.is_elsewhere and not disk.remove_scratch(self.files):
                return False
            claims = (f"{_CLAIM}{number}" for number in range(self._last_claim() + 1))
            for path in [*map(self.staged, claims), *self._made]:
                disk.delete_leftover(path)
        except OSError:
            return False
        return disk.remove_scratch(self.path)

    def is_sealed(self) -> bool:
        return self._has(_READY) and not self._has(_DONE)

    def read_journal(self) -> bool:
        """False if there is none that is whole: then no old file was touched either."""
        if self._disk.is_link(self.path) or not self.is_sealed():
            return False
        try:
            journal = json.loads(self._disk.read(self.staged(_READY), _MAX_JOURNAL))
        except FileNotFoundError:
            return False
        except (ValueError, RecursionError):
            if self.replaces_files(complete=True):
                raise JournalError("its journal is damaged") from None
            return False
        try:
            version, subject, sizes, sealed_at, newest, *rest = journal
            self._replaced = dict(*rest)
            self.sizes = {str(name): int(size) for name, size in sizes.items()}
            self.subject, self.sealed_at = str(subject), float(sealed_at)
            self._newest_replaced = float(newest)
        except (ValueError, TypeError, AttributeError, OverflowError):
            version = None
        if version not in (1, 2) or not self.sizes:
            raise JournalError("its journal is damaged, or from a later release of Surefoot")
        # A folder may come from anywhere, and its journal must not reach outside it.
        if not all(map(self._is_inside, self.sizes)):
            raise JournalError("it would write outside the folder, or through a link")
        self._read_overwriting()
        return True

    def _is_inside(self, name: str) -> bool:
        parts = name.split("/")
        above = ["/".join(parts[:count]) for count in range(1, len(parts))]
        return (
            {"", ".", ".."}.isdisjoint(parts)
            and self._disk.allows(name)
            and not any(self._disk.is_link(self.target(folder)) for folder in above)
        )

    def is_whole(self) -> bool:
        moved = self.staged if self.overwrites else self.target
        found = {
            name: self._disk.find(self.staged(name)) or self._disk.find(moved(name))
            for name in self.sizes
        }
        return all(entry and entry.size == self.sizes[name] for name, entry in found.items())

    def is_overtaken(self) -> bool:
        """Whether something else has since written the names that this set is waiting for."""
        journal = self._disk.find(self.staged(_READY))
        is_copying = self._has(_COPYING)
        if journal is None or (is_copying and not self.overwrites):
            return False
        since = max(journal.modified, self._newest_replaced)
        targets = {name: self._disk.find(self.target(name)) for name in self.sizes}
        newer = (name for name, entry in targets.items() if entry and entry.modified > since)
        return any(not (is_copying and self._is_own_copy(name)) for name in newer)

    def strangers(self) -> list[str]:
        """The names whose files publishing would replace, and that the save never saw."""
        is_copying = self._has(_COPYING)
        return [
            name
            for name in self.sizes
            if self._has(name)
            and (entry := self._disk.find(self.target(name)))
            and not entry.is_folder
            and [entry.size, entry.modified] != self._replaced.get(name)
            and not (is_copying and self._is_own_copy(name))
        ]

    def _is_own_copy(self, name: str) -> bool:
        return self._has(name) and file_kinds.is_start_of(self.target(name), self.staged(name))

    def is_half_published(self) -> bool:
        return not all(self._disk.find(self.target(name)) for name in self.sizes)

    def replaces_files(self, *, complete: bool = False) -> bool:
        """Whether publishing has begun to take old files away. Only `complete` proves a no."""
        if self._has(_COPYING) or any(map(self._disk.find, self._made)):
            return True
        names = (self._disk.all_names if complete else self._disk.names)(self.path)
        return any(name.startswith(f"{PRIVATE}old-") for name in names)

    def _last_claim(self) -> int:
        """Claims are numbered without gaps, so no listing is needed."""
        return next(n for n in itertools.count() if not self._has(f"{_CLAIM}{n}")) - 1

    def _write_claim(self, number: int) -> None:
        identity = json.dumps(processes.identity()).encode()
        self._disk.write(self.staged(f"{_CLAIM}{number}"), identity, flush=False)
        self._claim = number

    def _is_alive(self, claim: int) -> bool | None:
        try:
            return processes.is_alive(
                json.loads(self._disk.read(self.staged(f"{_CLAIM}{claim}"), 4096))
            )
        except (FileNotFoundError, PermissionError, ValueError, RecursionError):
            return None

    def is_writer_alive(self) -> bool | None:
        return self._is_alive(self._last_claim())

    def is_abandoned(self) -> bool:
        """Whether the stage is unsealed, and its writer is dead, done with it, or long silent."""
        if self._disk.is_link(self.path):
            return False
        alive = self.is_writer_alive()
        if alive is None:
            alive = not (self._has(_DONE) or self.replaces_files() or self._is_stale())
        # The writer may have sealed it since the caller looked.
        return not alive and not self.read_journal()

    def _is_stale(self) -> bool:
        disk = self._disk
        paths = [self.staged(name) for name, _ in disk.walk(self.path)] or [self.path]
        changed = max((entry.modified for entry in map(disk.find, paths) if entry), default=0.0)
        # The storage's clock set those times, and may be hours behind this host's.
        deadline = changed + waits.ABANDONED
        return clock.now() > deadline and disk.now(self.folder) > deadline

    def _progress(self) -> object:
        """Changes while anyone is publishing."""
        targets = [self._disk.find(self.target(name)) for name in self.sizes]
        return targets, self._disk.names(self.path)

    def _has_lapsed(self, claim: int) -> bool | None:
        """Whether the claim's process is dead or stands still. None if it is seen publishing."""
        seen = self._progress()
        for _ in retry.attempts(waits.CLAIM, waits.CLAIM_POLLS):
            if (alive := self._is_alive(claim)) is not None or not self.is_sealed():
                return alive is False
            if self._progress() != seen and self.replaces_files():
                return None
        return True

    def claim(self) -> bool:
        """Takes over a sealed stage, unless a live process has it. Of many, one succeeds."""
        last = self._last_claim()
        if last == self._claim >= 0:
            return True
        looks = (self._has_lapsed(last) for _ in retry.attempts(polls=waits.CLAIM_POLLS))
        if not next(lapsed for lapsed in looks if lapsed is not None) or not self.is_sealed():
            return False
        try:
            self._write_claim(last + 1)
        except FileExistsError:
            return False
        return True


def sealed_stages(
    store: LocalStore,
    on_error: Callable[[Stage, Exception], None],
    names: Iterable[str] | None = None,
) -> list[Stage]:
    """The whole saves that wait in a folder, oldest first. `names` spares a listing.

    `on_error` gets each stage whose journal raises `JournalError` or `OSError`.
    """
    sealed = []
    for name in filter(STAGE.fullmatch, store.names() if names is None else names):
        stage = Stage(store, name)
        try:
            if stage.read_journal():
                sealed.append(stage)
        except (JournalError, OSError) as error:
            on_error(stage, error)
    return sorted(sealed, key=lambda stage: stage.sealed_at)


def outranked(sealed: list[Stage]) -> list[Stage]:
    """Those of `sealed_stages` that a later, whole one replaces. They must never be published."""
    newest = {stage.subject: n for n, stage in enumerate(sealed) if stage.is_whole()}
    return [stage for n, stage in enumerate(sealed) if n < newest.get(stage.subject, n)]


def finish(
    stage: Stage,
    *,
    patient: bool = True,
    keep: bool = False,
    before_publishing: Callable[[], None] = lambda: None,
) -> Literal["published", "claimed", "outdated"]:
    """Publishes a sealed stage, unless a live process has claimed it or it may be out of date.

    The caller discards a published stage, and leaves the others. Raises `HeldError`.
    """
    if not stage.claim():
        return "claimed"
    if stage.is_overtaken() or not stage.is_whole():
        return "outdated"
    before_publishing()
    stage.publish(patient=patient, keep=keep)
    return "published"
