"""The numbered sets in one folder, and which of those that their library discards may really go.

A set may go once another has outdone it: one that is whole, is at least as far on, and has inf or
NaN in no tensor where this one has none. Any other is set aside as `spared`, until that is so. That
keeps the last set before the weights diverged, and the furthest of an earlier run.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from surefoot.codec.seal import SEAL, UNSEALED
from surefoot.errors import SurefootError
from surefoot.protection import destinations, disposal, outage
from surefoot.protection.session import session
from surefoot.protection.sets import choose, edits
from surefoot.runtime.wording import quoted, some
from surefoot.storage import FileInfo, file_kinds, patterns

_GROWTH = 1.02  # A set holds a log of its run, so each is a little larger than the one before.

# For each set of the series that was last saved to, the sizes and times of its weights, and which
# of those tensors were finite then.
_finite: dict[str, tuple[dict[str, FileInfo], dict[str, bool]]] = {}


class Series:
    """The sets beside `saving`, as the leading rank of that save sees them. It fails no save.

    `position` says from a set's name how far on it is, and gives None for any other name. The
    library keeps `limit` sets, and among them those at the positions `best`. `outside` is as for
    `disposal.Shelf`, and `need` has the fields of `verify.Need`.
    """

    def __init__(
        self,
        saving: str,
        position: Callable[[str], int | None],
        *,
        limit: int | None = None,
        best: Sequence[int | None] = (),
        outside: bool = False,
        **need: Any,
    ) -> None:
        self._saving, self._position = destinations.absolute(saving), position
        self._parent, self._now = os.path.dirname(self._saving), self._at(self._saving)
        self._limit, self._best, self._need = limit, best, need
        self._shelf = disposal.Shelf(self._parent, outside=outside)

    def prepare(self) -> None:
        """Call it before the save. Several ranks cannot try again, so room is made beforehand."""
        with _housekeeping():
            if not (sets := self._in_place()):
                return
            size = max(map(_size, sets[-2:]))  # The last may be unfinished.
            if self._limit and (lacking := self._lacking(size)):
                self._free(size, lacking)
            if self._saving in sets and not self._lacking(size):
                self._spare_by_links()

    def make_room(self) -> bool:
        """For a save that found the disk full, as a quota does unforeseen. True if a set went."""
        with _housekeeping():
            # What this save had written is no gain, or it would try for ever.
            return self._prune([each for each in self._surplus() if each != self._saving][:1], 1)
        return False

    def spares(self, folder: str) -> bool:
        """Call it after the seal, for a set that the library prunes. If True, leave that alone."""
        with _housekeeping():
            folder = destinations.absolute(folder)
            return os.path.dirname(folder) == self._parent and self._spare(folder)
        return True  # The next save looks again.

    def tidy(self) -> None:
        """Call it after the pruning. It deletes the spared sets that have been outdone."""
        with _housekeeping():
            for folder in self._spared():
                if self._is_outdone(folder):
                    edits.prune(folder)
                    self._shelf.delete_if_empty()
                else:
                    self._announce(folder)
            for folder in _finite.keys() - {*self._all()}:
                del _finite[folder]

    def furthest(self) -> str | None:
        """The furthest set that is ahead of this save, whether in its place or spared."""
        with _housekeeping():
            for folder in reversed(self._all()):
                is_ahead = self._at(folder) > self._now
                if is_ahead and not choose.is_broken(folder, reading=False, **self._need):
                    return folder
        return None

    def is_spared(self, folder: str) -> bool:
        return os.path.dirname(folder) != self._parent

    def _at(self, folder: str) -> int:
        return self._position(os.path.basename(folder)) or 0

    def _among(self, paths: list[str]) -> list[str]:
        named = (path for path in paths if self._position(os.path.basename(path)) is not None)
        return sorted(filter(session.disk.is_real_folder, named), key=self._at)

    def _in_place(self) -> list[str]:
        names = session.disk.names(self._parent)
        return self._among([os.path.join(self._parent, name) for name in names])

    def _spared(self) -> list[str]:
        return self._among(self._shelf.sets())

    def _all(self) -> list[str]:
        return sorted([*self._spared(), *self._in_place()], key=self._rank)

    def _rank(self, folder: str) -> tuple[int, bool]:
        """Of two that are equally far on, the one in its place was saved later."""
        return self._at(folder), not self.is_spared(folder)

    def _others(self) -> list[str]:
        """Oldest first. What lies ahead of this save was there before the run began."""
        others = [each for each in self._in_place() if each != self._saving]
        return sorted(others, key=lambda each: self._at(each) < self._now)

    def _is_whole(self, folder: str) -> bool:
        return bool(choose.whole([folder], **self._need))

    def _is_outdone(self, folder: str) -> bool:
        """What lies ahead is another run's work, and so stands in for none of this run's."""
        own = self._at(folder)
        return any(
            not _spoilt(other, since=folder) and self._is_whole(other)
            for other in reversed(self._all())
            if self._rank(folder) < self._rank(other) and not own < self._now < self._at(other)
        )

    def _spare(self, folder: str) -> bool:
        if is_spared := self._must_spare(folder):
            self._shelf.put(folder)
        return is_spared

    def _spare_by_links(self) -> None:
        """The set that is about to be saved over keeps its place too, in case the save fails."""
        store = session.disk.child(self._saving)
        if not store.find(UNSEALED) and self._must_spare(self._saving):
            seal = [SEAL] if store.find(SEAL) else []
            self._shelf.put_links(self._saving, [*seal, *patterns.matching(store, ["**"])])

    def _must_spare(self, folder: str) -> bool:
        """If so, its name is free on the shelf."""
        if not session.disk.is_real_folder(folder) or self._is_outdone(folder):
            return False
        if choose.is_broken(folder, **self._need):
            return False
        name = os.path.basename(folder)
        if twin := next((each for each in self._spared() if os.path.basename(each) == name), None):
            if not (self._is_outdone(twin) or choose.is_broken(twin, **self._need)):
                return False  # It is as far on, and finite where this one is not.
            edits.prune(twin)
        return True

    def _announce(self, folder: str) -> None:
        if self._at(folder) > self._now:
            session.report.warn(
                f"The furthest checkpoint of an earlier run is set aside at {quoted(folder)}, "
                "until this run gets as far."
            )
        elif spoilt := _spoilt(self._saving, since=folder):
            session.report.warn(
                f"The weights have turned to inf or NaN, in {some(spoilt)}. The last checkpoint "
                f"before that is set aside at {quoted(folder)}, until a later one is finite."
            )

    def _lacking(self, size: int) -> int:
        free = session.disk.child(self._parent).free_space()
        return 0 if free is None else max(0, int(size * _GROWTH) - free)

    def _free(self, size: int, lacking: int) -> None:
        """Nothing goes for a save that would not fit even then."""
        surplus = self._surplus()
        if sum(map(_size, surplus)) >= lacking - size * (_GROWTH - 1):
            self._prune(surplus, lacking)
        elif self._spared():
            session.report.warn(
                f"The disk of {quoted(self._parent)} is nearly full, and {some(self._spared())} "
                "is not deleted to make room. `surefoot prune --aside` deletes what is set aside."
            )

    def _surplus(self) -> list[str]:
        """The saves that never finished, and then as many sets as this one would have pruned."""
        if not self._limit:
            return []
        begun = [each for each in self._in_place() if edits.is_abandoned(each)]
        whole = choose.whole(self._others(), **self._need)
        oldest = [each for each in whole[:-1] if self._at(each) not in self._best]
        count = max(0, len(whole) + 1 - self._limit)
        return [*begun, *itertools.islice(filter(self._is_outdone, oldest), count)]

    def _prune(self, folders: list[str], lacking: int) -> bool:
        """Prunes as few of them as free so many bytes."""
        for folder in folders:
            if lacking > 0:
                lacking -= _size(folder)
                edits.prune(folder)
                session.report.warn(
                    f"The disk of {quoted(self._parent)} is nearly full, so what a save would "
                    "prune there is deleted before that save."
                )
        return any(not session.disk.find(folder) for folder in folders)


@contextlib.contextmanager
def _housekeeping() -> Iterator[None]:
    with contextlib.suppress(OSError, SurefootError), outage.never_waiting():
        yield


def _size(folder: str) -> int:
    found = patterns.matching(session.disk.child(folder), ["**"]).values()
    return sum(info.size + -info.size % file_kinds.BLOCK for info in found)


def _spoilt(folder: str, *, since: str) -> list[str]:
    """The tensors that have turned to inf or NaN. A mask that always held some has not turned."""
    names = [name for name, is_finite in _finiteness(folder).items() if not is_finite]
    before = _finiteness(since) if names else {}
    return [name for name in names if before.get(name)]


def _finiteness(folder: str) -> dict[str, bool]:
    from surefoot.catalog import divergence
    from surefoot.formats import seals

    store = session.disk.child(folder)
    found = patterns.matching(store, ["**"])
    weights = {name: info for name, info in found.items() if seals.is_weights(name)}
    known = _finite.get(folder)
    if not known or known[0] != weights:
        known = _finite[folder] = weights, divergence.finiteness(store, weights)
    return known[1]
