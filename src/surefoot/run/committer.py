"""Carries one writer's saves through: names, retries, the commit and the housekeeping."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from surefoot.catalog import commit, divergence, lookup, names, order
from surefoot.catalog.entries import Scan
from surefoot.catalog.retention import Keep
from surefoot.catalog.scan import Catalog
from surefoot.codec.manifest import Manifest
from surefoot.errors import PathError, SaveError
from surefoot.formats import native
from surefoot.formats.base import Reference
from surefoot.formats.native import Name
from surefoot.run import room
from surefoot.run.checkpoint import Checkpoint, restore
from surefoot.run.housekeeping import Housekeeper
from surefoot.runtime.logging import log
from surefoot.runtime.wording import cause, quoted, remedy, some
from surefoot.state import Captured, Options
from surefoot.state.workers import ALONE
from surefoot.storage import outages, progress, retry
from surefoot.storage.paths import PathArgument

Resumed = tuple[Checkpoint, Any]


class OvertakenError(Exception):
    """A signal handler made a later save in the middle of this one, which must now not commit."""


class HopelessError(Exception):
    """Why a save failed, where trying again at once would not help."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


class Committer:
    """It is not for two threads at once; `Run` has one save in flight."""

    _workers = 1

    def __init__(self, scan: Scan, keep: Keep | None, writer: str | None = None) -> None:
        self._store = scan.listing.store
        self._writer = writer or names.new_id()
        self._catalog = Catalog(self._store, self._writer, scan)
        self._history: str | None = None
        self._commit = scan.highest_commit
        self._seen = order.Seen()
        self._seen.add(scan.checkpoints)
        self._committed: Name | None = None
        self._previous: Checkpoint | None = None  # the one last saved or resumed from
        self._masks: set[str] | None = None  # None until the first save since resuming
        self._digest: int | None = None  # of the tensors last saved
        self._has_begun = self._has_saved = self._is_stale = False
        self.housekeeper = Housekeeper(self._catalog, scan, self._writer, keep)
        self._room = room.Room(self._catalog, self._writer, keep)
        # A notebook drops its Run unclosed, and the next must not take it for a second writer.
        self._withdraw = weakref.finalize(self, _withdraw, self.housekeeper, self._store.locate())

    def resume(
        self, state: Any, given: Checkpoint | PathArgument | None, options: Options
    ) -> Resumed | None:
        return self._resume(given, lambda reference: restore(reference, state, options, ALONE))

    def turn(self) -> AbstractContextManager[None]:
        """Lets the other workers know if this one fails before its save begins."""
        return contextlib.nullcontext()

    def _resume(
        self, given: Checkpoint | PathArgument | None, use: Callable[[Reference], Any]
    ) -> Resumed | None:
        def open_and_use(reference: Reference) -> Resumed:
            return Checkpoint(reference), use(reference)

        if given is None:
            self._catalog.catch_up(resuming=True)
            newest = self._catalog.newest(open_and_use, resuming=True)
            found, scan = newest and newest[1], self._catalog.last_scan or self._scan()
            self._commit = max(self._commit, scan.highest_commit)
            self.housekeeper.inherit(scan)
            if not found:
                self._warn_of_others(scan)
        elif isinstance(given, Checkpoint):
            scan, found = self._scan(), (given, use(given._reference))
        else:
            scan, found = self._scan(), lookup.use_path(given, open_and_use)
        self._seen.add(scan.checkpoints)
        if found:
            self._continue_from(found[0], scan)
        return found

    def _warn_of_others(self, scan: Scan) -> None:
        """Whoever has just moved over from another library may expect its files to be taken."""
        with contextlib.suppress(PathError):
            entries = [e for e in self._catalog.others(scan) if not e.prefix.endswith(".npy")]
            if entries:
                whole = [entry for entry in entries if entry.is_sound] or entries
                log.warning(
                    "Starting from step 0, though %s holds %s, which Surefoot did not save. To go "
                    "on from there, call run.resume(state, %r).",
                    quoted(self._store.locate()),
                    some([entry.prefix for entry in reversed(entries)]),
                    whole[-1].path,
                )

    def _scan(self, *, indexes: bool = False) -> Scan:
        scan = self._catalog.scan(indexes=indexes, activity=indexes)
        self._commit = max(self._commit, scan.highest_commit)
        return scan

    def _continue_from(self, checkpoint: Checkpoint, scan: Scan) -> None:
        """A checkpoint from elsewhere starts a history: many runs may start from that one."""
        reference, self._previous = checkpoint._reference, checkpoint
        self._masks = None
        if reference.store.locate() == self._store.locate():
            with contextlib.suppress(OSError):
                self._catalog.mark_sound(reference.prefix)
        entry = next((e for e in scan.entries if e.prefix == reference.prefix), None)
        if entry and entry.name:
            self._history = checkpoint._about.history or None
            self._seen.add_known(entry.name, checkpoint._about)
        elif entry and scan.is_here(entry) and not scan.highest_commit:
            self._history = self._history or _new_history()  # It is one of TensorFlow's.
        has_later = any(e.name and e.about.step > checkpoint.step for e in scan.checkpoints)
        if (entry or reference.format.is_foreign) and (has_later or checkpoint._about.nan):
            # The state is loaded, and advice cannot undo that.
            with contextlib.suppress(PathError):
                self._advise(checkpoint, self._scan(indexes=True))

    def _advise(self, resumed: Checkpoint, scan: Scan) -> None:
        """Names the checkpoints in the folder that the user may rather go on from."""
        sound = [entry for entry in scan.checkpoints if entry.name and entry.is_sound]
        furthest = max(reversed(sound), key=lambda entry: entry.about.step, default=None)
        if furthest and furthest.about.step > resumed.step:
            log.warning(
                "Resuming from step %d, though step %d is there too. To go on from that one "
                "instead, call run.resume(state, %r).",
                resumed.step,
                furthest.about.step,
                furthest.path,
            )
        if diverged := divergence.of(scan, resumed._reference.prefix):
            log.warning("%s %s", diverged.reason, diverged.remedy)

    def save(
        self, captured: Captured, about: Manifest, overtaken: Callable[[], bool]
    ) -> Checkpoint:
        """Raises `SaveError` once the retries are spent."""
        try:
            return retry.again(lambda: self._attempt(captured, about, overtaken))
        except Exception as error:
            if overtaken():
                raise OvertakenError from error
            raise self._failure(captured, about, error) from error

    def close(self) -> None:
        self.housekeeper.close()
        self._withdraw()

    def _attempt(
        self, captured: Captured, about: Manifest, overtaken: Callable[[], bool]
    ) -> Checkpoint:
        try:
            return self._commit_once(captured, about, overtaken)
        except OSError as error:
            if not (retry.is_full(error) and self._make_room(captured, about)):
                raise
        return self._commit_once(captured, about, overtaken)

    def _make_room(self, captured: Captured, about: Manifest) -> bool:
        return self._room.make(
            Name(self._commit + 1, self._writer, about.step),
            about._replace(history=self._history or ""),
            self._size(captured, about),
            resumed=self._previous._reference.prefix if self._previous else None,
            shared=self.housekeeper.is_shared,
        )

    def _size(self, captured: Captured, about: Manifest) -> int:
        size = room.size_of(captured, about)
        if self._workers > 1 and self._previous:  # One worker sees only its own shards.
            size = max(size, sum(shard.size for shard in self._previous._about.shards))
        return size

    def _commit_once(
        self, captured: Captured, about: Manifest, overtaken: Callable[[], bool]
    ) -> Checkpoint:
        last_try_committed = self._committed and self._committed.commit == self._commit
        scan = None if last_try_committed and self.housekeeper.may_skip_scans() else self._scan()
        if scan:
            self._warn_before_saving(scan)
        if not self._has_begun:
            self._has_begun = True
            self.housekeeper.begin()
        # Every try takes a new name, since the last one's files may be held, or may yet appear.
        self._commit += 1
        name = Name(self._commit, self._writer, about.step)
        if overtaken():  # A save that begins after this line gets a higher number.
            raise OvertakenError
        about, target = self._with_lineage(about), name.at(self._store, self._files(captured))
        saved = commit.save(
            self._catalog,
            target,
            about,
            lambda: self._without_masks(self._write(name, target, captured, about)),
            self._workers,
        )
        progress.proceed()  # A thread that wakes from a hang leaves the rest to later saves.
        self._acknowledge(name)
        if not overtaken():
            self.housekeeper.after_commit(saved, scan.state if scan else None)
        self._warn_after_saving(saved)
        self._previous = Checkpoint(target, saved.about)
        return self._previous

    def _with_lineage(self, about: Manifest) -> Manifest:
        self._history = self._history or _new_history()
        return about._replace(history=self._history, supersedes=self._seen.superseded())

    def _files(self, captured: Captured) -> int:
        is_alone = captured.share is None and self._workers == 1
        return native.file_count(self._store, captured.tensors) if is_alone else self._workers

    def _write(
        self, name: Name, target: Reference, captured: Captured, about: Manifest
    ) -> commit.Written:
        return commit.write_alone(target, captured.tensors, captured.tree)

    def _without_masks(self, written: commit.Written) -> commit.Written:
        """Leaves unrecorded what already held inf or NaN, unrecorded, in the one resumed from.

        Earlier releases did not look for inf, so their masks would seem to have just diverged.
        """
        if self._masks is None and (previous := self._previous):
            new = set(written.nan).difference(previous._about.nan)
            self._masks = divergence.not_finite_in(previous._reference, new) if new else None
        self._masks = (self._masks or set()).intersection(written.nan)
        return written._replace(nan=set(written.nan) - self._masks)

    def _acknowledge(self, name: Name) -> None:
        self._committed = name

    def _warn_before_saving(self, scan: Scan) -> None:
        if self._committed and self._committed.commit > scan.highest_commit:
            self._committed = None
            log.warning(
                "The last checkpoint has vanished from %s. Saving goes on there; check that the "
                "folder was not moved, and that its disk is still mounted.",
                quoted(self._store.locate()),
            )
        earlier = sum(not entry.pending and scan.is_here(entry) for entry in scan.checkpoints)
        if earlier and self._history is None:
            log.warning(
                "%s already holds %d checkpoint(s), and this run did not resume from them. It "
                "starts a new history, and leaves those alone. To continue them, call "
                "run.resume(state) before saving.",
                quoted(self._store.locate()),
                earlier,
            )

    def _warn_after_saving(self, saved: commit.Saved) -> None:
        previous, step = self._previous, saved.about.step
        digest = saved.digest
        is_same = digest is not None and digest == self._digest
        if previous and (new := sorted(set(saved.about.nan).difference(previous._about.nan))):
            diverged = divergence.Divergence(step, new, previous.step, previous.path)
            log.warning("%s %s", diverged.reason, diverged.remedy)
        elif previous and is_same and previous.step != step and not self._is_stale:
            self._is_stale = True
            log.warning(
                "Steps %d and %d in %s have identical tensors, so the state is probably stale. "
                "Pass the live objects, or build the state again for each save.",
                previous.step,
                step,
                quoted(self._store.locate()),
            )
        if not self._has_saved:
            self._has_saved = True
            self._room.warn_if_short(saved.about, 1 + sum(each.size for each in saved.about.shards))
        self._is_stale &= is_same
        self._digest = digest

    def _failure(self, captured: Captured, about: Manifest, error: Exception) -> SaveError:
        advice = remedy(error, "Check the folder's permissions and its disk or connection.")
        if retry.is_full(error):
            about = about._replace(history=self._history or "")
            advice = self._room.remedy(about, self._size(captured, about))
        elif not isinstance(error, (OSError, HopelessError)):
            advice = "The state could not be read; leave it unchanged until `save` returns."
        path = self._store.locate()
        why = error.reason.removesuffix(".") if isinstance(error, PathError) else cause(error)
        return SaveError(
            f"Could not save step {about.step} to {quoted(path)}: {why}.",
            path=path,
            remedy=f"{advice} Earlier checkpoints are untouched.",
        )


def _withdraw(housekeeper: Housekeeper, where: str) -> None:
    """This may run as the interpreter exits, which a hang must not hold up."""
    with contextlib.nullcontext() if progress.relay.get() else outages.Waiter(where, 0).watching():
        housekeeper.withdraw()


def _new_history() -> str:
    return names.new_id() + names.new_id()
