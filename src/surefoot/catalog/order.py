"""Which of Surefoot's checkpoints is the newest: the highest step that nothing supersedes.

A checkpoint supersedes its own writer's earlier saves, those that its writer could see when it
opened or resumed, and all that those supersede. Its manifest records that as a version vector. A
writer numbers its commits above all that it has seen, so only a higher name supersedes a lower.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from surefoot.catalog.entries import Entry
from surefoot.codec.manifest import Manifest, Superseded
from surefoot.errors import SurefootError
from surefoot.formats.native import Name

MOST_WRITERS = 100  # in a manifest. Those before them are summed up in one commit number.


def describe(entry: Entry) -> Manifest:
    """Reads the index, unless the scan has tried that already."""
    if entry.is_described:
        return entry.about
    if entry.error:
        raise entry.error
    return entry.reference.describe()


def oldest_first(
    entries: Iterable[Entry], read: Callable[[Entry], Manifest] = describe
) -> list[Entry]:
    """Orders checkpoints, which may be from several places. Other libraries' stay in front.

    No index is read while steps rise with names, and otherwise one for each writer. A checkpoint
    whose index is needed and cannot be read gets that `error`, and counts as later than those that
    were in doubt, so that nobody passes it over in silence.
    """
    entries = list(entries)
    named = sorted((entry for entry in entries if entry.name), key=_name)
    saves: dict[str, list[Entry]] = {}  # by writer
    for entry in named:
        saves.setdefault(_name(entry).writer, []).append(entry)
    steps = [_name(entry).step for entry in named]
    if len(saves) > 1 and steps != sorted(steps):
        ranking, named = _Ranking(read), []
        while lasts := [own[-1] for own in saves.values() if own]:
            named.append(saves[_name(ranking.newest(lasts)).writer].pop())
        named.reverse()
    return [entry for entry in entries if not entry.name] + named


class _Ranking:
    def __init__(self, read: Callable[[Entry], Manifest]) -> None:
        self._read = read
        self._manifests: dict[str, Manifest] = {}  # by writer

    def newest(self, lasts: list[Entry]) -> Entry:
        """Among the last saves of several writers."""
        by_name = sorted(lasts, key=_name, reverse=True)
        for entry in sorted(by_name, key=lambda each: -_name(each).step):
            for later in by_name[: by_name.index(entry)]:
                if not (about := self._about(later)):
                    return later
                if self._supersedes(later, about, entry):
                    break
            else:
                break
        return entry

    def _supersedes(self, later: Entry, about: Manifest, earlier: Entry) -> bool:
        if about.supersedes:
            return _covers(about.supersedes, _name(earlier))
        # Earlier releases went by name. But a folder and its mirror can have used the same numbers
        # on two machines, and then a higher step that was saved afterwards won.
        is_apart = later.reference.store is not earlier.reference.store
        other = self._about(earlier) if is_apart else None
        return not is_apart or bool(other and other.time <= about.time)

    def _about(self, entry: Entry) -> Manifest | None:
        writer = _name(entry).writer
        if writer not in self._manifests:
            try:
                self._manifests[writer] = self._read(entry)
            except SurefootError as error:
                entry.error = error
        return self._manifests.get(writer)


class Seen:
    """What one writer saw when it opened or resumed, and so what its saves supersede."""

    def __init__(self) -> None:
        self._superseded = Superseded(0, {})
        self._unread: dict[Name, Callable[[], Manifest]] = {}

    def add(self, entries: Iterable[Entry], read: Callable[[Entry], Manifest] = describe) -> None:
        """Reads nothing yet, since the checkpoint that is resumed from seldom leaves any need."""
        self._unread |= {e.name: functools.partial(read, e) for e in entries if e.name}

    def add_known(self, name: Name, about: Manifest | None) -> None:
        """Without a record of its own, a checkpoint supersedes all that were numbered before it."""
        theirs = (about and about.supersedes) or Superseded(name.commit - 1, {})
        commits = dict(self._superseded.writers)
        for writer, commit in [*theirs.writers.items(), (name.writer, name.commit)]:
            commits[writer] = max(min(commit, name.commit), commits.get(writer, 0))
        dropped = sorted(commits.values())[:-MOST_WRITERS]
        through = max(self._superseded.through, min(theirs.through, name.commit), *dropped)
        self._superseded = Superseded(through, {w: c for w, c in commits.items() if c > through})

    def superseded(self) -> Superseded:
        for name, read in sorted(self._unread.items(), reverse=True):
            if not _covers(self._superseded, name):
                try:
                    self.add_known(name, read())
                except (OSError, SurefootError):  # An old index must not fail a new save.
                    self.add_known(name, None)
        self._unread = {}
        return self._superseded


def _covers(superseded: Superseded, name: Name) -> bool:
    return name.commit <= max(superseded.through, superseded.writers.get(name.writer, 0))


def _name(entry: Entry) -> Name:
    assert entry.name
    return entry.name
