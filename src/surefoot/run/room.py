"""Makes room on a full disk, and says how many checkpoints a disk can hold."""

from __future__ import annotations

import contextlib
import math

from surefoot.catalog import collect, names
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.retention import Keep
from surefoot.catalog.scan import Catalog
from surefoot.codec import manifest
from surefoot.codec.manifest import Manifest
from surefoot.codec.tensors import stored_bytes
from surefoot.errors import SurefootError
from surefoot.formats import native
from surefoot.runtime.logging import log
from surefoot.runtime.wording import byte_size, quoted
from surefoot.state import Captured

_UNLIMITED = 10  # A run that keeps everything is warned of a disk that holds fewer than these.
_ROUNDING = 4 * 4096  # Each of a commit's files takes a whole number of the disk's blocks.


def size_of(captured: Captured, about: Manifest) -> int:
    """About how many bytes a checkpoint of this state takes."""
    data = stored_bytes(captured.tensors)
    index = sum(2 * len(name) + 128 for name in captured.tensors)
    return data + index + sum(map(len, manifest.blocks(about, captured.tree).values()))


class Room:
    """The space that one writer has in its folder."""

    def __init__(self, catalog: Catalog, writer: str, keep: Keep | None) -> None:
        self._catalog = catalog
        self._store = catalog.store
        self._writer = writer
        self._keep = keep

    def make(
        self, name: native.Name, about: Manifest, size: int, *, resumed: str | None, shared: bool
    ) -> bool:
        """Deletes early what the commit of `name` would delete, if `size` bytes then fit.

        Returns whether anything was deleted. `resumed` is the prefix that the run goes on from.
        """
        with contextlib.suppress(OSError, SurefootError):  # The full disk is the error to report.
            scan = self._catalog.scan()
            own = scan.sidecars.get(names.WRITER + self._writer)
            by = collect.Collector(own.modified if own else -math.inf, self._writer, shared)
            by = by._replace(uploads_late=collect.uploads_late(self._store))
            reference = name.at(self._store)
            coming = Entry(reference, name, about, {reference.index_file: size}, by.now)
            coming.condition, coming.metrics = "whole", about.metrics
            free = self._store.free_space()
            # Storage that is full though it reports enough room has a quota that it does not show.
            lacking = size + _ROUNDING - (free if free and free < size + _ROUNDING else 0)
            removals = collect.plan_room(scan, self._keep, coming, by, lacking, {resumed})
            if any(each.kind == collect.CHECKPOINT for each in removals):
                history = _history(scan, about)
                found, damaged = Catalog.newest_among(history, _verify)
                if not found:
                    return False
                for entry in damaged:
                    entry.failed_before = True
                spared = {resumed, found[0].prefix}
                removals = collect.plan_room(scan, self._keep, coming, by, lacking, spared)
            with collect.announced(self._store, removals):
                return bool(collect.apply(self._store, removals, by.now).removed)
        return False

    def warn_if_short(self, about: Manifest, size: int) -> None:
        """For a run's first commit, which shows how large its checkpoints are."""
        free, keep = self._store.free_space(), self._keep
        wanted = _needed(keep) if keep else _UNLIMITED
        if free is None or free >= (wanted - 1) * size:
            return
        if (count := self._capacity(about, size, free)) < wanted:
            log.warning(
                "%s has room for %d checkpoint(s) of %s, so saving will fail once it is full. %s",
                quoted(self._store.locate()),
                count,
                byte_size(size),
                _advice(keep, count),
            )

    def remedy(self, about: Manifest, size: int) -> str:
        """What to do about a save of `size` bytes that did not fit."""
        free = self._store.free_space()
        amount = "an unknown amount" if free is None else byte_size(free)
        count = self._capacity(about, size, free if free and free < size else 0)
        return f"It needs {byte_size(size)}, and {amount} is free. {_advice(self._keep, count)}"

    def _capacity(self, about: Manifest, size: int, free: int) -> int:
        """How many checkpoints of this history the folder can hold."""
        with contextlib.suppress(OSError):
            free += sum(entry.size for entry in _history(self._catalog.scan(), about))
        return free // size


def _history(scan: Scan, about: Manifest) -> list[Entry]:
    return scan.histories().get((native.NATIVE.name, about.history), [])


def _verify(entry: Entry) -> None:
    entry.reference.open().verify()


def _needed(keep: Keep) -> int:
    """The newest checkpoint stays until the next is whole, so even `keep=1` takes two."""
    return max(keep.last, 2) + keep.best


def _advice(keep: Keep | None, count: int) -> str:
    if count < 2:
        return (
            "Free some space or quota. Even keep=1 needs room for two checkpoints, since the last "
            "stays until the next is whole."
        )
    if keep and _needed(keep) <= count and not (keep.every_steps or keep.every_seconds):
        return (
            "Free some space or quota. `surefoot prune --dry-run` says why each checkpoint stays."
        )
    fitting = str(count)
    if keep and keep.best and count > 2:
        best = min(keep.best, count - 2)
        last = min(keep.last, count - best)
        fitting = f"Keep(last={last}, best={best}, metric={keep.metric!r}, mode={keep.mode!r})"
    return f"Free some space or quota, or pass keep={fitting}, which would fit."
