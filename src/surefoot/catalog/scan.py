"""`Catalog`: what is in a folder, and which of it is the newest that verifies."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from surefoot.catalog import leases, listing_stamps, names, order, other_libraries, sidecars
from surefoot.catalog.entries import Entry, Scan
from surefoot.codec.manifest import Manifest
from surefoot.errors import DamagedError, NotFoundError, PathError, SurefootError
from surefoot.formats import FORMATS, bundle, native, read_errors, tensorflow
from surefoot.formats.base import Listing, Reference
from surefoot.formats.bundle import PENDING
from surefoot.formats.tensorflow import state
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, retry, write_bytes

T = TypeVar("T")
E = TypeVar("E")

_RACES = 50  # A reader that loses this many races with pruning gives up.


class _OutdatedError(Exception):
    """A scan went out of date while it was being used."""


class Catalog:
    """A folder of checkpoints.

    A listing only ever shows that a file is there. Whatever is missing from it, or too short in it,
    is asked for by name before anything is concluded, and an error concludes nothing.
    """

    def __init__(self, store: Store, writer: str = "", earlier: Scan | None = None) -> None:
        """A Run gives its id as the `writer`, and the scan that it made when it opened."""
        self.store = store
        self._writer = writer
        self._manifests: dict[tuple[str, int], Manifest] = {}  # by prefix and size of the index
        self._reports = sidecars.Reports(store)
        self._failed: set[str] = set()
        self._others: other_libraries.Known = {}
        self.last_scan = earlier
        seen = [e.prefix for e in earlier.checkpoints if not e.pending] if earlier else []
        self._known = seen[-1] if seen else None  # the newest checkpoint that is known to have been

    def scan(self, *, indexes: bool = True, activity: bool = True) -> Scan:
        """Lists and classifies the folder. Raises `PathError` if it cannot be listed.

        Args:
            indexes: Read every index. Without this, an entry that has one stays unknown.
            activity: Read `.surefoot`, for writers, leases, reports and marks of damage.
        """
        listing = Listing(self.store)
        scan = Scan(listing, state.of(listing), [])
        self._look_up_newest(scan)
        formats = [format for format in FORMATS.values() if not format.is_foreign]
        references = [each for format in formats for each in format.discover(listing)]
        if activity:
            # This comes before any index is asked for, so that a writer that is found dead here
            # cannot commit after its save has been found unfinished.
            self._read_activity(scan)
        for reference in references:
            with contextlib.suppress(NotFoundError):  # It has been pruned since the listing.
                entry = self._entry(scan, reference)
                if indexes or (activity and entry.pending):
                    self._examine(scan, entry)
                scan.entries.append(entry)
        self._put_in_order(scan.entries)
        scan.lost = self._lost(scan)
        for entry in scan.entries:
            if entry.prefix == scan.lost:
                entry.condition = "damaged"
        scan.orphaned = set(self._orphaned(scan))
        present = {entry.prefix for entry in scan.checkpoints}
        self._manifests = {key: m for key, m in self._manifests.items() if key[0] in present}
        self.last_scan = scan
        return scan

    def others(self, scan: Scan) -> list[Entry]:
        """The checkpoints of libraries other than TensorFlow, with their headers read."""
        entries = other_libraries.examine_all(scan, self._others)
        for entry in entries:
            if scan.sidecars and scan.is_here(entry):
                entry.reports = self._reports.files(entry.prefix)
                recorded = entry.summary.metrics if entry.summary else {}
                entry.metrics = {**recorded, **self._reports.metrics(entry.prefix)}
        return entries

    def other_series(self, scan: Scan) -> list[Entry]:
        """The `others` that stand for the folder's checkpoints, if it has none of its own."""
        if scan.entries or scan.lost:
            return []
        other_libraries.require_known(entries := self.others(scan))
        return other_libraries.series(entries, self.store)

    def catch_up(self, folder: str = "", *, resuming: bool = False) -> None:
        """Waits for a listing that lags, before a decision that needs all that is there."""
        with read_errors.explained(self.store, folder):
            try:
                is_current = self.store.catch_up(folder)
                listing_stamps.require_current(self.store)
            except OSError as error:
                if retry.is_passing(error):
                    raise
                return  # It takes a write, and the folder is absent, full or read-only.
        if resuming:
            listing_stamps.leave(self.store)
        if not is_current:
            where = quoted(self.store.locate(folder))
            log.warning("New files do not appear in the listing of %s. Going by it anyway.", where)

    def entry(self, reference: Reference) -> Entry:
        """The entry of one checkpoint in this folder, with its index and its reports read."""
        if reference.format.is_foreign:
            return other_libraries.examine(reference)
        listing = Listing(self.store)
        scan = Scan(listing, state.of(listing), [])
        self._read_activity(scan)
        entry = self._entry(scan, reference._replace(store=self.store))
        self._examine(scan, entry)
        return entry

    def _put_in_order(self, entries: list[Entry]) -> None:
        """A save that has no index supersedes nothing, and stays where its name has put it."""
        places = [n for n, entry in enumerate(entries) if entry.name and entry.has_index]
        ordered = order.oldest_first([entries[place] for place in places], self._describe)
        for place, entry in zip(places, ordered):
            entries[place] = entry

    def _describe(self, entry: Entry) -> Manifest:
        key = entry.prefix, entry.sizes[entry.reference.index_file]
        about = self._manifests.get(key) or order.describe(entry)
        if not entry.pending:  # The rest of that index may be torn, which `_examine` must find.
            self._manifests[key] = about
        return about

    def _look_up_newest(self, scan: Scan) -> None:
        """Adds to the listing the commits that are known by name, which it may not show yet."""
        for prefix in (scan.state.latest, self._known):
            if prefix and native.parse(prefix):
                scan.listing.find(prefix + bundle.INDEX)

    def _read_activity(self, scan: Scan) -> None:
        scan.sidecars = sidecars.list_all(self.store)
        scan.leases = leases.among(self.store, scan.sidecars)
        for file in scan.sidecars:
            if file.startswith(names.WRITER) and file != names.WRITER + self._writer:
                scan.writers[file.removeprefix(names.WRITER)] = sidecars.is_alive(self.store, file)
        self._reports.refresh(scan.sidecars)

    @staticmethod
    def _orphaned(scan: Scan) -> Iterator[str]:
        known = {entry.prefix for entry in scan.entries}
        for file in scan.sidecars:
            subject = (names.parse_report(file) or [file.removeprefix(names.DAMAGED)])[0]
            is_unlisted = subject != file and subject not in known and native.parse(subject)
            if is_unlisted and not scan.listing.find(subject + bundle.INDEX):
                yield names.private(file)

    def _entry(self, scan: Scan, reference: Reference) -> Entry:
        prefix, is_here = reference.prefix, reference.store is self.store
        listing = scan.listing if is_here else Listing(reference.store)
        name = native.parse(prefix) if is_here else None
        if not listing.lists_file(reference.index_file):
            # A writer removes its mark only once the index is there, so that is asked for first.
            for file in [prefix + PENDING] * bool(name) + [reference.index_file]:
                listing.find(file)
        files = {f: listing.entries[f] for f in reference.files if listing.lists_file(f)}
        mark = listing.entries.get(prefix + PENDING) if name else None
        modified = max((info.modified for info in [*files.values(), mark] if info), default=0.0)
        about = Manifest("", reference.format.step_in(prefix), modified, {}, ())
        sizes = {file: info.size for file, info in files.items()}
        entry = Entry(reference, name, about, sizes, modified, pending=mark is not None)
        entry.failed_before = prefix in self._failed or names.DAMAGED + prefix in scan.sidecars
        entry.reports = self._reports.files(prefix) if scan.sidecars else []
        if not entry.has_index:
            entry.condition = "unfinished" if name else "damaged"
            entry.error = DamagedError("It has no index.", path=entry.path)
        return entry

    def _examine(self, scan: Scan, entry: Entry) -> None:
        """Reads the index, and compares the data files' sizes with it."""
        if not entry.has_index:
            return
        reference, key = entry.reference, (entry.prefix, entry.sizes[entry.reference.index_file])
        try:
            if not (about := self._manifests.get(key)):
                if entry.pending:
                    reference.open()  # A crash can tear the middle of an index and leave its end.
                about = reference.describe()
                if entry.name:  # Surefoot never rewrites an index.
                    self._manifests[key] = about
            entry.about, entry.metrics, entry.is_described = about, about.metrics, True
            if entry.reports:
                entry.metrics = about.metrics | self._reports.metrics(entry.prefix)
            if scan.is_here(entry):
                self._require_data(scan.listing, entry)
            entry.condition = "whole"
        except NotFoundError:
            raise
        except DamagedError as error:
            is_torn = not entry.is_described and self._may_be_unfinished(scan, entry)
            entry.condition, entry.error = "unfinished" if is_torn else "damaged", error
        except SurefootError as error:
            entry.error = error

    def _require_data(self, listing: Listing, entry: Entry) -> None:
        index = entry.reference.index_file
        for number, shard in enumerate(entry.about.shards):
            file = bundle.data_file(entry.prefix, number, len(entry.about.shards))
            if not (info := listing.find(file, shard.size)):
                with read_errors.explained(self.store, index):
                    self.store.stat(index)  # Pruning takes the index first, and that is no damage.
                raise read_errors.damage(self.store, file, "it is missing")
            if file not in entry.sizes:
                entry.sizes = {file: 0} | entry.sizes
                entry.reference = entry.reference._replace(files=tuple(entry.sizes))
            entry.sizes[file] = info.size
            if info.size < shard.size:
                raise read_errors.damage(self.store, file, "it is cut short")

    @staticmethod
    def _may_be_unfinished(scan: Scan, entry: Entry) -> bool:
        return entry.pending and not scan.state.names(entry.prefix)

    @staticmethod
    def _lost(scan: Scan) -> str | None:
        """The last commit, if the state file or the files that are left show that it is gone."""
        named, found = scan.state.latest, scan.checkpoints
        if named is not None and not any(scan.state.names(entry.prefix) for entry in found):
            newest = max((entry.name for entry in found if entry.name), default=None)
            name = native.parse(named)
            if name and (not newest or name > newest):
                return named
            references = [entry.reference for entry in scan.entries]
            if not newest and tensorflow.is_about(scan.listing, references):
                return named
        # Data that is not pending once had an index. Only a first save, with no state file after
        # it, may instead have lost its mark in a crash.
        orphans = [] if found else [e.name for e in scan.entries if e.name and not e.pending]
        is_proof = orphans and (orphans[-1].commit > 1 or scan.state != state.State())
        return orphans[-1].prefix if is_proof else None

    def newest(
        self, use: Callable[[Reference], T], *, resuming: bool = False
    ) -> tuple[Entry, T] | None:
        """Calls `use` on each checkpoint from the newest back, until it raises no `DamagedError`.

        Returns None only if nothing was ever committed. It warns of all that it falls back past.
        A writer that is `resuming` also marks the damage, and hears of unfinished saves, which to a
        reader are merely in progress.
        """
        scans: list[Scan] = []

        def search() -> tuple[Entry, T] | None:
            scans.append(scan := self.scan(indexes=False, activity=False))
            # The state file may name a save that was pruned a moment later, so ask twice.
            is_news = scan.lost and scan.lost not in [each.lost for each in scans[-2:-1]]
            if is_news or (len(scans) > 1 and not (scan.checkpoints or scan.lost)):
                raise _OutdatedError
            return self._newest_in(scan, use, resuming)

        return self._despite_races(search)

    def _despite_races(self, search: Callable[[], T]) -> T:
        try:
            return retry.again(search, when=_OutdatedError, pauses=(0,) * _RACES)
        except _OutdatedError:
            raise NotFoundError(
                f"The checkpoints in {quoted(self.store.locate())} vanish before they can be read.",
                path=self.store.locate(),
                remedy="Check that the folder is still mounted, or have its writer keep more.",
            ) from None

    def newest_or_other(self, use: Callable[[Reference], T]) -> tuple[Entry, T] | None:
        """`newest`, or in a folder of another library's checkpoints, the newest of those."""
        if (found := self.newest(use)) or not (scan := self.last_scan) or scan.entries:
            return found
        return self._despite_races(lambda: self._newest_other(use))

    def _newest_other(self, use: Callable[[Reference], T]) -> tuple[Entry, T] | None:
        def use_unless_broken(entry: Entry) -> T:
            if entry.error:
                raise entry.error
            try:
                return use(entry.reference)
            except (DamagedError, NotFoundError) as error:
                if entry not in self.others(self.scan(indexes=False, activity=False)):
                    raise _OutdatedError from error  # Its library has pruned or rewritten it.
                raise

        scan = self.scan(indexes=False, activity=False)
        if not (entries := self.others(scan)):
            return None
        other_libraries.require_known(entries)
        if not (series := other_libraries.series(entries, self.store)):
            raise other_libraries.none_has_a_step(entries, self.store)
        found, damaged = self.newest_among(series, use_unless_broken)
        if not found:
            if len(series) == 1:
                raise damaged[series[0]]
            raise self._none_usable(DamagedError, [*map(str, damaged.values())])
        # A damaged file may have held a higher step than its name tells.
        suspects = {e: e.error for e in entries if e.error and e.modified >= found[0].modified}
        for error in (suspects | damaged).values():
            _warn_of_fallback(str(error), found[0])
        return found

    def _none_usable(self, kind: type[SurefootError], reasons: list[str]) -> SurefootError:
        return kind(
            f"No checkpoint in {quoted(self.store.locate())} can be used, though something was "
            "saved there.",
            path=self.store.locate(),
            remedy="To start over, move its files away or use another folder.\n"
            + "\n".join(reasons[:10]),
        )

    @staticmethod
    def newest_among(
        entries: Sequence[E], use: Callable[[E], T]
    ) -> tuple[tuple[E, T] | None, dict[E, DamagedError]]:
        """The last of `entries` in which `use` finds no damage, and the damage in later ones."""
        damaged: dict[E, DamagedError] = {}
        for entry in reversed(entries):
            try:
                return (entry, use(entry)), damaged
            except DamagedError as error:
                damaged[entry] = error
        return None, damaged

    def _newest_in(
        self, scan: Scan, use: Callable[[Reference], T], resuming: bool
    ) -> tuple[Entry, T] | None:
        def use_unless_pruned(entry: Entry) -> T:
            try:
                if entry.error:  # Its place in the order is not known.
                    raise entry.error
                return use(entry.reference)
            except NotFoundError as error:
                # It may be a tensor that was not found, or the index may be a broken link.
                if entry.prefix in {
                    e.prefix for e in self.scan(indexes=False, activity=False).checkpoints
                }:
                    raise
                raise _OutdatedError from error

        scan.require_state()
        if self._known and not (scan.checkpoints or scan.lost):
            raise PathError(
                f"The checkpoints in {quoted(self.store.locate())} have vanished since this Run "
                "saw them.",
                path=self.store.locate(),
                remedy="Put them back, or open a new Run to start over.",
            )
        found, damaged = self.newest_among(scan.checkpoints, use_unless_pruned)
        reasons = self.pass_over(scan, damaged, found and found[0], resuming=resuming)
        if reasons and not found:
            is_empty = not (resuming or any(e.name or e.has_index for e in scan.entries))
            raise self._none_usable(NotFoundError if is_empty else DamagedError, reasons)
        return found

    def pass_over(
        self, scan: Scan, damaged: dict[Entry, DamagedError], used: Entry | None, *, resuming: bool
    ) -> list[str]:
        """Warns of what was not used, and returns the damage. `used` may be from a mirror."""
        reasons = {}
        if scan.lost:
            path = quoted(self.store.locate(scan.lost))
            reasons[scan.lost] = f"The last save was {path}, whose index is missing."
        level = logging.WARNING if resuming else logging.INFO
        for entry, error in damaged.items():
            if self._may_be_unfinished(scan, entry):
                log.log(level, "The save %s never finished.", quoted(entry.path))
            elif self._is_torn_first_save(scan):
                log.warning("The save %s never finished.", quoted(entry.path))
            else:
                reasons[entry.prefix] = str(error)
        for warning in _passed_over(scan, used):
            log.log(level, "%s", warning)
        for prefix, reason in reasons.items():
            if resuming:
                self.mark_damaged(prefix)
            if used:
                _warn_of_fallback(reason, used)
        return [*reasons.values()]

    @staticmethod
    def _is_torn_first_save(scan: Scan) -> bool:
        """Whether the only index is commit 1's, does not parse, and no state file was written."""
        if len(scan.checkpoints) != 1 or scan.state != state.State():
            return False
        [entry] = scan.checkpoints
        try:
            entry.reference.open()
        except DamagedError:
            return entry.name is not None and entry.name.commit == 1
        return False

    def remember(self, reference: Reference, about: Manifest, index_size: int) -> None:
        """Tells later scans of a commit, so that they need neither list nor read it to know it."""
        self._known = reference.prefix
        self._manifests[reference.prefix, index_size] = about

    def mark_damaged(self, prefix: str) -> None:
        """Keeps a checkpoint from being counted or deleted, by later processes too."""
        if native.parse(prefix) and prefix not in self._failed:
            with contextlib.suppress(OSError):
                write_bytes(self.store, names.private(names.DAMAGED + prefix), b"")
        self._failed.add(prefix)

    def mark_sound(self, prefix: str) -> None:
        """Takes a mark of damage back: someone has mended the checkpoint, or the fault passed."""
        self._failed.discard(prefix)
        self.store.delete(names.private(names.DAMAGED + prefix))


def _warn_of_fallback(reason: str, used: Entry) -> None:
    log.warning("%s Falling back to step %d, %s.", reason, used.about.step, quoted(used.path))


def _passed_over(scan: Scan, used: Entry | None) -> Iterator[str]:
    """Warnings about what looks later than the checkpoint that was used, and was never tried."""
    position = scan.entries.index(used) if used and not used.name else 0
    for entry in scan.entries[position:]:
        if used and used.name and entry.name and entry.name <= used.name:
            continue
        if entry.name and not entry.has_index and entry.prefix != scan.lost:
            where = quoted(entry.path)
            yield f"The save {where} has no index: it never finished, or the index was lost."
    for entry in scan.entries[:position]:
        if used and not used.name and entry.has_index and entry.about.step > used.about.step:
            judge = "the state file puts" if scan.state.latest else "the times of the files put"
            yield (
                f"{quoted(entry.prefix)} has a higher step, but {judge} {quoted(used.prefix)} "
                "later. Pass its path to use it instead."
            )
