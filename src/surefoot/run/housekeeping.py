"""The state file and the collecting that go with a commit. None of it can fail a save."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator

from surefoot.catalog import collect, lease_board, listing_stamps, names, retention, sidecars
from surefoot.catalog.commit import Saved
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.retention import Keep
from surefoot.catalog.scan import Catalog
from surefoot.errors import PathError, SurefootError
from surefoot.formats import native
from surefoot.formats.bundle import PENDING
from surefoot.formats.tensorflow import state
from surefoot.runtime.logging import log
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import find
from surefoot.storage.explanations import explain

_CHECKPOINTS_PER_SKIP = 10


class Housekeeper:
    def __init__(self, catalog: Catalog, scan: Scan, writer: str, keep: Keep | None) -> None:
        self._catalog = catalog
        self._store = catalog.store
        self._writer = writer
        self._keep = keep
        self._pid = os.getpid()
        self._inherited = scan.highest_commit  # Later commits by others show a second writer.
        self._at_opening = {entry.prefix for entry in (catalog.last_scan or scan).checkpoints}
        self._last: Saved | None = None
        self._named: str | None = None  # the prefix that this writer last put in the state file
        self._warned: set[str] = set()  # of each trouble that lasts, once
        self._troubles: set[str] = set()
        self._skips_left = 0
        self.is_shared = False  # whether a second writer has been seen

    def inherit(self, scan: Scan) -> None:
        """Treats the commits now in the folder as an earlier run's, and not a second writer's.

        A job's predecessor may save once more as it stops.
        """
        self._inherited = scan.highest_commit

    def begin(self) -> None:
        """Frees the room that killed writers left, lest a full disk keep every save from ending."""
        with contextlib.suppress(OSError):
            sidecars.sign(self._store, names.WRITER + self._writer)
        lease_board.put_up(self._store)
        with self._best_effort("look through", ""):
            self._collect(None)

    def withdraw(self) -> None:
        if os.getpid() == self._pid:  # A forked child ends without speaking for its parent.
            with contextlib.suppress(OSError):
                self._store.delete(names.private(names.WRITER + self._writer))

    def may_skip_scans(self) -> bool:
        """Whether the next save need not list the folder, which takes longer as the folder grows.

        That holds for a while if nothing is pruned, nothing has failed and nobody else has saved.
        """
        self._skips_left -= 1
        is_quiet = self._skips_left >= 0 and not (self._troubles or self.is_shared)
        return is_quiet and state.read(self._store).latest == self._named

    def after_commit(self, saved: Saved, before: state.State | None) -> None:
        """`before` is what the state file was when the save began; None if it skipped its scan."""
        self._last, self._troubles = saved, set()
        self._update_state_file(saved, before or state.State())
        if before:
            with self._best_effort("look through", ""):
                self._collect(saved)
        # The mark goes last, since to a watcher that is starting it means that pruning is going on.
        self._apply([collect.leftover(saved.reference.prefix + PENDING)], saved.time)
        self._warned &= self._troubles

    def close(self) -> None:
        """Collects once more, since holders and readers may have left and no later save will."""
        if last := self._last:
            with self._best_effort("look through", ""):
                if find(self._store, last.reference.index_file):  # It may have been deleted.
                    self.after_commit(last, state.read(self._store))

    def _update_state_file(self, saved: Saved, before: state.State) -> None:
        if self._named == saved.reference.prefix or before.foreign:
            return  # What is foreign is the user's own, and `check` has warned of it.
        with self._best_effort("update the state file", state.NAME):
            if before.error and not self._named:
                raise before.error
            state.write(self._store, [saved.reference.prefix])
            self._named = saved.reference.prefix

    def _collect(self, saved: Saved | None) -> None:
        scan = self._catalog.scan(indexes=bool(saved and self._keep))
        self._notice_other_writers(scan)
        if saved:
            listing_stamps.renew(self._store, scan.listing.entries)
        is_idle = self._keep is None and self._named and not listing_stamps.are_needed(self._store)
        self._skips_left = len(scan.entries) // _CHECKPOINTS_PER_SKIP if is_idle else 0
        now = saved.time if saved else -math.inf
        by = collect.Collector(now, self._writer, self.is_shared, saved and saved.reference.prefix)
        by = by._replace(
            uploads_late=collect.uploads_late(self._store), at_opening=self._at_opening
        )
        history = (native.NATIVE.name, saved.about.history if saved else "")
        rules = {history: [self._keep]} if saved and self._keep else {}
        if rules:
            self._warn_about(scan, scan.histories().get(history, []))
        removals = collect.plan(scan, rules, by).removals
        is_saving = any(e.pending and e.prefix == by.committed for e in scan.entries)
        with collect.announced(self._store, () if is_saving else removals):
            self._apply(removals, now)

    def _apply(self, removals: list[collect.Removal], now: float) -> None:
        for error in collect.apply(self._store, removals, now).errors:
            self._warn_of_failure("delete", error.reason)

    def _notice_other_writers(self, scan: Scan) -> None:
        """A writer shows itself by a file that names its process, or from any host by saving."""
        alive = [writer for writer, is_alive in scan.writers.items() if is_alive]
        saving = [e.name.writer for e in scan.entries if e.name and e.name.commit > self._inherited]
        if not self.is_shared and (others := {*alive, *saving} - {self._writer}):
            self.is_shared = True
            log.warning(
                "Another Run (%s) is saving to %s. From now on this one deletes only its own "
                "checkpoints. Close the other, or give each a folder of its own.",
                quoted(min(others)),
                quoted(self._store.locate()),
            )

    def _warn_about(self, scan: Scan, history: list[Entry]) -> None:
        for entry in scan.checkpoints:
            is_news = entry.name and not (entry.is_described or entry.failed_before)
            if is_news and entry.condition == "damaged":
                self._warn(entry.prefix, f"{entry.error} It is left alone.")
        unscored = {each.about.step for each in retention.waiting(history, self._keep or Keep())}
        if self._keep and len(unscored) > retention.MAX_WAITING:
            self._warn(
                "score",
                f"Over {retention.MAX_WAITING} checkpoints in {quoted(self._store.locate())} have "
                f"no metric {quoted(self._keep.metric)}, so the oldest are no longer spared for "
                "it. Check its spelling, and that its evaluator keeps up.",
            )

    @contextlib.contextmanager
    def _best_effort(self, what: str, file: str) -> Iterator[None]:
        try:
            yield
        except SurefootError as error:
            self._warn_of_failure(what, error.reason)
        except OSError as error:
            reason = explain(PathError, f"Could not {what}", self._store, file, error, "").reason
            self._warn_of_failure(what, reason)
        except Exception as error:
            log.warning("Could not %s the folder: %s.", what, cause(error), exc_info=True)

    def _warn_of_failure(self, what: str, reason: str) -> None:
        self._warn(
            what,
            f"{reason} No checkpoint is harmed, and it will be tried again after the next save.",
        )

    def _warn(self, trouble: str, message: str) -> None:
        self._troubles.add(trouble)
        if trouble not in self._warned:
            self._warned.add(trouble)
            log.warning("%s", message)
