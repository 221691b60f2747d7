"""One step towards a mirror that is up to date: share reports, copy one checkpoint, prune."""

from __future__ import annotations

import contextlib
import math

from surefoot.catalog import leases, mirror_record, sidecars
from surefoot.catalog.copy import copy_reports
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.retention import Keep
from surefoot.catalog.scan import Catalog
from surefoot.errors import DamagedError, NotFoundError, PathError, SurefootError
from surefoot.run.mirror import backlog
from surefoot.run.mirror.backlog import Head
from surefoot.run.mirror.folder import MirrorFolder
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, find
from surefoot.storage.outages import is_outage


class Copying:
    def __init__(self, home: Store, mirror: MirrorFolder, writer: str, keep: Keep | None) -> None:
        self._home = Catalog(home, writer)  # The committer's own is busy on another thread.
        self._mirror = mirror
        self._writer, self._keep = writer, keep
        self._reported: dict[str, dict[str, float]] = {}  # by prefix
        self._record: mirror_record.Record | None = None
        self._has_just_copied_newest = self._has_warned_of_later = False

    def note_reports(self, scan: Scan | None) -> None:
        """Pruning takes a checkpoint's reports with it, perhaps before they have been copied.

        The mirror would then spare its own copy, for a score that never comes.
        """
        for entry in scan.checkpoints if scan else ():
            if entry.reports and entry.is_described:
                self._reported[entry.prefix] = entry.metrics

    def step(self, head: Head) -> bool:
        """Returns whether the mirror is now up to date. Raises if it cannot be brought there."""
        # If saves come faster than copies, always taking the newest would leave the best behind.
        lasting_first, self._has_just_copied_newest = self._has_just_copied_newest, False
        there = self._mirror.scan()
        here = self._scan_home(head, there)
        if here and self._share_reports(here, there):
            here, there = self._home.scan(), self._mirror.scan()
        lacking = backlog.plan(here, there, head, self._keep)
        if not lacking.newest:
            self._require_arrived(head, here, there)
        waiting = lacking.in_order(lasting_first=lasting_first)
        if waiting and not self._copy(waiting[0], there, head):
            return False
        if not lacking.newest and head.name.writer == self._writer:
            # An outage may have cut the last step off just after the copy.
            for entry in (e for e in there.checkpoints if e.name == head.name and e.is_sound):
                self._mirror.adopt(entry)
        self._mirror.tidy(there)
        self._warn_of_later(head, there)
        if here:
            self._write_record(here, there, waiting[:1])
        return len(waiting) <= 1

    def _scan_home(self, head: Head, there: Scan) -> Scan | None:
        """None if the folder is lost, and the mirror has stood in for it."""
        try:
            return self._home.scan()
        except PathError:
            if not any(entry.name == head.name for entry in there.checkpoints):
                raise
            return None

    def _share_reports(self, here: Scan, there: Scan) -> bool:
        """An evaluator may report in either place. Returns whether either learnt anything."""
        ours, changed = {entry.prefix: entry for entry in here.checkpoints}, False
        reported = self._reported.copy()
        for theirs in (entry for entry in there.checkpoints if entry.is_sound):
            if own := ours.get(theirs.prefix):
                changed |= copy_reports(own, there.listing.store, there.sidecars)
                with contextlib.suppress(OSError):  # The run's own disk may be full.
                    changed |= copy_reports(theirs, here.listing.store, here.sidecars)
            elif news := _differences(reported.get(theirs.prefix, {}), theirs.metrics):
                sidecars.report(theirs.reference, news)
                changed = True
        for prefix in reported.keys() - ours.keys():
            del self._reported[prefix]
        return changed

    def _require_arrived(self, head: Head, here: Scan | None, there: Scan) -> None:
        ours = here.checkpoints if here else []
        if any(e.name == head.name and e.is_sound for e in there.checkpoints) or any(
            e.name and e.name > head.name and e.name.writer == self._writer and e.is_sound
            for e in ours  # That save has pruned the head, and is about to take its place.
        ):
            return
        for entry in [*there.checkpoints, *ours]:
            if entry.name == head.name and entry.error:
                raise entry.error
        path = self._home.store.locate(head.name.prefix)
        raise SurefootError(
            f"{quoted(path)} was lost or damaged before it could be copied.",
            path=path,
            remedy="Check that disk, and save again.",
        )

    def _copy(self, entry: Entry, there: Scan, head: Head) -> bool:
        """False if the checkpoint turned out to be gone or damaged."""
        is_head = entry.name == head.name
        is_newest = is_head and (
            head.name.writer == self._writer or head.name.commit > there.highest_commit
        )
        try:
            with leases.while_reading(entry.reference):
                self._mirror.receive(entry, there, is_newest=is_newest)
        except (NotFoundError, DamagedError) as error:
            if not find(self._home.store, entry.reference.index_file):
                return False  # It was pruned just before the lease was taken.
            if not (error.path or "").startswith(entry.path) or is_outage(error):
                raise
            log.warning("%s It is not copied to %s.", error.reason, quoted(self._mirror.path))
            self._home.mark_damaged(entry.prefix)
            return False
        self._has_just_copied_newest = is_head
        return True

    def _warn_of_later(self, head: Head, there: Scan) -> None:
        sound = [entry for entry in there.checkpoints if entry.name and entry.is_sound]
        names = [entry.name for entry in sound]
        later = sound[names.index(head.name) + 1 :] if head.name in names else []
        later = [e for e in later if e.name and e.name.writer != self._writer]
        if later and head.name.writer == self._writer and not self._has_warned_of_later:
            self._has_warned_of_later = True
            log.warning(
                "The mirror holds step %d, %s, which this run did not go on from. It is what "
                "`resume` takes until this run has passed it.",
                later[-1].about.step,
                quoted(later[-1].path),
            )

    def _write_record(self, here: Scan, before: Scan, copied: list[Entry]) -> None:
        there = self._mirror.last_scan or before
        known = {e.prefix for e in [*before.checkpoints, *copied] if e.is_sound}
        if there is not before:  # Pruning has looked since.
            known &= {entry.prefix for entry in there.checkpoints}
        prefixes = [entry.prefix for entry in here.checkpoints if entry.prefix in known]
        record = mirror_record.Record(self._mirror.path, self._mirror.mount, prefixes)
        if record != self._record:
            with contextlib.suppress(OSError):
                mirror_record.write(self._home.store, record)
                self._record = record


def _differences(new: dict[str, float], old: dict[str, float]) -> dict[str, float]:
    return {
        name: value
        for name, value in new.items()
        if name not in old or not (value == old[name] or math.isnan(value))
    }
