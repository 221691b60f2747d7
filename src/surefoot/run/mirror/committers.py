"""Committers that keep a mirror beside the run's own folder."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from surefoot.catalog import order
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.retention import Keep
from surefoot.catalog.scan import Catalog
from surefoot.codec.manifest import Manifest
from surefoot.errors import NotFoundError, PathError, SurefootError
from surefoot.formats import native
from surefoot.formats.base import Reference
from surefoot.run.checkpoint import Checkpoint
from surefoot.run.committer import Committer, OvertakenError, Resumed
from surefoot.run.mirror.background import Background
from surefoot.run.mirror.backlog import Head
from surefoot.run.mirror.catch_up import Copying
from surefoot.run.mirror.folder import MirrorFolder
from surefoot.run.workers.leader import Leader
from surefoot.runtime.logging import log
from surefoot.runtime.wording import cause, quoted, remedy
from surefoot.state import Captured
from surefoot.storage.outages import Waiter, is_outage
from surefoot.storage.paths import PathArgument

T = TypeVar("T")


class MirroredCommitter(Committer):
    def open_mirror(
        self,
        path: PathArgument,
        keep: Keep | None,
        patience: float,
        is_preempted: Callable[[], bool],
    ) -> None:
        """Raises `PathError` if copying would fail, unless the mirror is only out of reach."""
        assert self._catalog.last_scan
        self._mirror = mirror = MirrorFolder(path, self._catalog.last_scan, self._writer, keep)
        self._copying = Copying(self._store, mirror, self._writer, keep)
        self._background = Background(mirror, self._copying, is_preempted)
        self._mirror_patience = patience
        self._mirror_waiter = Waiter(mirror.path, patience, is_preempted)
        self._is_standing_in = False
        try:
            for warning in Waiter(mirror.path, 0).run(mirror.check):
                log.warning("%s", warning)
        except OSError as error:
            if not is_outage(error):
                raise
            log.warning("%s Opening without it, for now.", self._unreachable(error))
        if mirror.last_scan:
            self._seen.add(mirror.last_scan.checkpoints, self._describe_there)

    def _describe_there(self, entry: Entry) -> Manifest:
        """A mirror that hangs must not hold up a save."""
        return Waiter(self._mirror.path, 0).run(functools.partial(order.describe, entry))

    def _resume(
        self, given: Checkpoint | PathArgument | None, use: Callable[[Reference], Any]
    ) -> Resumed | None:
        found = self._resume_newest(use) if given is None else super()._resume(given, use)
        if found and self._history == found[0]._about.history:
            self._follow(found[0])  # The last run may have ended before its last copy.
        return found

    def _resume_newest(self, use: Callable[[Reference], Any]) -> Resumed | None:
        def look() -> Scan:
            with self._background.paused():
                self._mirror.catalog.catch_up(resuming=True)
                return self._mirror.scan(thorough=False)

        def use_there(reference: Reference) -> Resumed:
            def read() -> Resumed:
                return Checkpoint(reference), use(reference)

            return self._from_mirror(read, abandonable=False)

        def describe(entry: Entry) -> Manifest:
            read = functools.partial(order.describe, entry)
            return read() if here.is_here(entry) else self._from_mirror(read)

        def use_either(entry: Entry) -> Resumed:
            if entry.error:  # Its place in the order is not known.
                raise entry.error
            if here.is_here(entry):
                return Checkpoint(entry.reference), use(entry.reference)
            return use_there(entry.reference)

        there = self._from_mirror(look)
        self._catalog.catch_up(resuming=True)
        here = self._scan()
        self._mirror.inherit(here, there)
        # Of two with one name, the run's own folder's is tried first, as the faster to read.
        both = [entry for entry in [*there.checkpoints, *here.checkpoints] if entry.name]
        self._seen.add(there.checkpoints, self._describe_there)
        self._seen.add(here.checkpoints)
        newest, damaged = Catalog.newest_among(order.oldest_first(both, describe), use_either)
        if not newest:
            # Each place knows whether that means damage, a torn first save, or nothing saved.
            if found := super()._resume(None, use):
                return found
            if not (newest := self._mirror.catalog.newest(use_there, resuming=True)):
                return None
        else:
            for catalog, scan in (self._catalog, here), (self._mirror.catalog, there):
                errors = {e: error for e, error in damaged.items() if scan.is_here(e)}
                catalog.pass_over(scan, errors, newest[0], resuming=True)
        if not here.is_here(newest[0]):
            with contextlib.suppress(OSError):
                self._mirror.catalog.mark_sound(newest[0].prefix)
        self.housekeeper.inherit(here)
        self._continue_from(newest[1][0], here)
        return newest[1]

    def _continue_from(self, checkpoint: Checkpoint, scan: Scan) -> None:
        prefix, there = checkpoint._reference.prefix, self._mirror.last_scan
        if there and not any(entry.prefix == prefix for entry in scan.entries):
            scan = there if any(entry.prefix == prefix for entry in there.entries) else scan
        super()._continue_from(checkpoint, scan)

    def _from_mirror(self, work: Callable[[], T], *, abandonable: bool = True) -> T:
        try:
            return self._mirror_waiter.run(work, abandonable=abandonable)
        except NotFoundError:
            raise
        except OSError as error:
            advice = remedy(error, "") or "Check its disk or connection."
            ours = [entry for entry in self._scan().checkpoints if not entry.pending]
            if ours:
                advice += (
                    f" To go on from step {ours[-1].about.step} instead, call "
                    f"run.resume(state, {ours[-1].path!r}), or run without the mirror."
                )
            else:
                advice += f" {quoted(self._store.locate())} has no checkpoint to go on from."
            # The cause is left off, or whoever waits for the run's own folder would wait again.
            raise PathError(
                f"{self._unreachable(error)} It may hold later work, so nothing was resumed.",
                path=self._mirror.path,
                remedy=advice,
            ) from None

    def _unreachable(self, error: BaseException) -> str:
        while isinstance(error, SurefootError) and error.__cause__:
            error = error.__cause__
        why = error.reason if isinstance(error, SurefootError) else cause(error)
        return f"Cannot reach the mirror {quoted(self._mirror.path)}: {why.rstrip('.')}."

    def save(self, *args: Any, **kwargs: Any) -> Checkpoint:
        checkpoint = super().save(*args, **kwargs)
        self._copying.note_reports(self._catalog.last_scan)
        self._follow(self._previous or checkpoint)  # A signal handler may have saved since.
        return checkpoint

    def _follow(self, checkpoint: Checkpoint) -> None:
        if name := native.parse(checkpoint._reference.prefix):
            self._background.follow(Head(name, checkpoint._about.history))

    def _attempt(
        self, captured: Captured, about: Manifest, overtaken: Callable[[], bool]
    ) -> Checkpoint:
        self._commit = max(self._commit, self._mirror.highest_commit)
        self._warn_of_earlier_history()
        try:
            checkpoint = super()._attempt(captured, about, overtaken)
        except OSError as error:
            if self._workers > 1:  # They need the folder to talk to one another.
                raise
            return self._stand_in(captured, about, overtaken, error)
        self._is_standing_in = False
        return checkpoint

    def _warn_of_earlier_history(self) -> None:
        there = self._mirror.last_scan
        if self._history is None and there and there.checkpoints:
            log.warning(
                "The mirror %s already holds %d checkpoint(s), and this run did not resume from "
                "them. It starts a new history, and leaves those alone.",
                quoted(self._mirror.path),
                len(there.checkpoints),
            )

    def _stand_in(
        self, captured: Captured, about: Manifest, overtaken: Callable[[], bool], fault: OSError
    ) -> Checkpoint:
        """Saves straight to the mirror, since the run's own folder has failed with `fault`."""
        why = fault.reason if isinstance(fault, SurefootError) else f"{cause(fault)}."
        try:
            with self._background.paused():
                there = self._mirror.scan(thorough=False)
                self._commit = max(self._commit, there.highest_commit) + 1
                name = native.Name(self._commit, self._writer, about.step)
                if overtaken():
                    raise OvertakenError
                about = self._with_lineage(about)
                saved = self._mirror.save(name, captured, about, self._size(captured, about))
        except OSError as error:
            both = f"{why} The mirror {quoted(self._mirror.path)} failed too: {cause(error)}"
            # If either is an outage, the save is worth waiting for.
            raise OSError(fault.errno, both) from (fault if is_outage(fault) else error)
        if not self._is_standing_in:
            log.warning(
                "Could not save step %d to %s: %s Saves go straight to the mirror %s until that "
                "is mended.",
                about.step,
                quoted(self._store.locate()),
                why,
                quoted(self._mirror.path),
            )
        self._is_standing_in = True
        self._warn_after_saving(saved)
        self._previous = Checkpoint(saved.reference, saved.about)
        return self._previous

    def close(self) -> None:
        """Raises `SaveError` if the mirror is behind."""
        try:
            self._background.finish(self._mirror_patience)
        finally:
            super().close()  # This prunes what the last copy held on to.


class MirroredLeader(MirroredCommitter, Leader):
    """Worker 0 copies every worker's files, since they are all in one folder."""
