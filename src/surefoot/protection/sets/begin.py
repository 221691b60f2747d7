"""Begins and ends a save that its library writes in place, on every rank."""

from __future__ import annotations

import collections
import contextlib
import fnmatch
import glob
import os
import posixpath
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from surefoot.codec.seal import PREVIOUS, SealedFile
from surefoot.protection import destinations, failures, outage
from surefoot.protection.session import session
from surefoot.protection.sets.ranks import ALONE, Workers
from surefoot.protection.stage import recovery, transaction
from surefoot.storage import patterns, retry

if TYPE_CHECKING:
    from surefoot.protection.sets.seal import Save

EVERYTHING = ("**",)


class OpenSet:
    """A set that is being written. Any thread may end it, and ending it again does nothing."""

    def __init__(
        self, path: str, saver: str | None, files: Sequence[str], workers: Workers
    ) -> None:
        self.path, self.files = path, files
        self.own: list[str] = []  # patterns of the files that this rank writes
        self.written: set[str] = set()  # the files that it has been seen to write
        self._saver, self._workers = saver, workers
        self._folder = session.disk.child(path)
        self._save: Save | None = None

    def _begin(self, needs: Sequence[str]) -> None:
        workers, own_id = self._workers, os.urandom(8).hex()
        first, *others = workers.leaders(lambda: own_id) or [""]
        # Leaders may turn out to share a disk, so one goes first, and the others look for its mark.
        workers.leaders(lambda: self._take(first, needs) if own_id == first else None)
        if others:
            workers.leaders(lambda: self._take(first, needs) if own_id != first else None)
        # A host that had a file in its cache could not make it anew once another host had moved it.
        with failures.as_save_error(self.path):
            workers.each(lambda: self._move_own_files(f"{PREVIOUS}-{first}"))
            workers.each(lambda: self._save.move_earlier() if self._save else None)

    def _take(self, save_id: str, needs: Sequence[str]) -> None:
        from surefoot.formats import seals
        from surefoot.protection.sets import seal

        with failures.as_save_error(self.path):
            if self._folder.find(""):
                recovery.recover_around(self.path, again=True, saving=True)
            marker = seals.read_unsealed(self._folder)
            if marker and marker.save == save_id:
                return
            if marker and seal.has_live_writer(marker):
                return seal.contest(self._folder)
            self._save = seal.Save(self._folder, self.files, needs, save_id)

    def _move_own_files(self, previous: str) -> None:
        from surefoot.protection.sets import seal

        if not self._save and self.own and self._folder.find(previous):
            seal.move_earlier(self._folder, previous, self._own_files())

    def _own_files(self) -> list[str]:
        names = set(self.written)
        for pattern in self.own:
            folder, base = posixpath.split(pattern)
            found = self._folder.names(folder) if glob.has_magic(base) else [base]
            names.update(posixpath.join(folder, name) for name in fnmatch.filter(found, base))
        return sorted(names)

    def seal(self) -> None:
        """Returns once the set is durable. Raises `SaveError`, and then the earlier set stands."""
        if self not in _open:
            return
        try:
            claims = self._workers.each(self._flush_own_files)
            self._workers.each(lambda: self._seal(claims))
        except BaseException:
            self.abandon()
            raise
        _open.remove(self)
        if self._saver:
            session.report.saved(self._saver)

    def _flush_own_files(self) -> dict[str, SealedFile]:
        """A rank may be on another host than its leader, whose flush would not reach its cache."""
        from surefoot.protection.sets import seal

        with failures.as_save_error(self.path):
            outage.wait_for(self.path)  # A flush that has failed cannot be tried again.
            return seal.flush_and_checksum(self._folder, self._own_files())

    def _seal(self, claims: list[dict[str, SealedFile]]) -> None:
        if not self._save:
            return
        versions = collections.defaultdict(set)
        for name, sealed in (each for claim in claims for each in claim.items()):
            versions[name].add(sealed)
        with failures.as_save_error(self.path):
            # Ranks that wrote one file may have read it too early, so then the leader reads it.
            self._save.seal({name: each.pop() for name, each in versions.items() if len(each) == 1})
        note_sealed(self.path)

    def abandon(self, *, is_full: bool = False, all_have_stopped: bool = False) -> None:
        """For a save that has failed. It waits for no other rank, and raises nothing."""
        if self in _open:
            _open.remove(self)
            # While other ranks may be writing, it is for the next save to go back.
            if self._save and (all_have_stopped or self._workers is ALONE):
                self._save.abandon(self.written if is_full else ())


_open: list[OpenSet] = []
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_open.clear)


@contextlib.contextmanager
def writing(
    folder: Any,
    saver: str | None,
    *,
    files: Sequence[str] = EVERYTHING,
    own: Sequence[str] = (),
    needs: Sequence[str] = (),
    workers: Workers = ALONE,
) -> Iterator[OpenSet]:
    """Seals what the block writes. If the block raises, the earlier set stands.

    `saver` is the name that the save is counted under. `files` has patterns for all that the call
    may write, such as `*.distcp` or `unet/**`, and `own` for what this rank is known to. A save
    with no seal counts only if it has the files in `needs`, the first of which the leader writes.
    Within a set that is already open this does nothing, and the outer one seals the files.
    """
    path = real_path(folder)
    opened = OpenSet(path or "", saver, files, workers)
    if path is None or is_file(path) or is_covered(path, own):
        yield opened
        return
    opened.own += own
    _open.append(opened)
    earlier = sys.exc_info()[1]
    try:
        opened._begin(needs)
        yield opened
    except BaseException as error:
        refused = None
        try:
            # It is judged first, since going back makes room on a disk that was full.
            refused = failures.storage_failure(path, error, earlier)
        finally:
            opened.abandon(is_full=retry.is_full(refused or error))
        if refused:
            raise refused from error
        raise
    opened.seal()


def is_covered(folder: str, own: Sequence[str] = ()) -> bool:
    """Whether an outer save protects this folder. That hears which files are this rank's `own`."""
    for outer in list(_open):
        name = _name_in(outer, os.path.join(folder, ""))
        if name is not None and patterns.below(outer.files, name.rstrip("/")):
            outer.own += [name + pattern for pattern in own]
            return True
    return transaction.is_staged(folder)


def is_inside(path: Any) -> bool:
    """Whether an open set will flush and seal this file, which the caller is about to write."""
    for opened in list(_open) if _open and (whole := real_path(path)) else ():
        name = _name_in(opened, whole or "")
        if name and patterns.matches(opened.files, name):
            opened.written.add(name)
            return True
    return False


def open_at(folder: Any) -> OpenSet | None:
    """The set that this process is writing to that very folder."""
    return next((each for each in list(_open) if each.path == real_path(folder)), None)


def note_sealed(path: str) -> None:
    session.sealed.pop(path, None)  # They are in the order of their saves.
    with contextlib.suppress(OSError):
        session.sealed[path] = patterns.matching(session.disk.child(path), EVERYTHING)


def real_path(path: Any) -> str | None:
    text = destinations.local_text(path)
    return text and os.path.realpath(text)


def is_file(path: str) -> bool:
    """The library has its own words for that mistake."""
    with failures.as_save_error(path):
        outage.wait_for(path)
        return bool((info := session.disk.find(path)) and not info.is_folder)


def _name_in(opened: OpenSet, path: str) -> str | None:
    start = os.path.join(opened.path, "")
    return path[len(start) :].replace(os.sep, "/") if path.startswith(start) else None
