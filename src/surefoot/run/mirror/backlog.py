"""Decides, from a scan of each place, what the mirror still lacks."""

from __future__ import annotations

from typing import NamedTuple

from surefoot.catalog import order, retention
from surefoot.catalog.entries import Entry, Scan
from surefoot.catalog.retention import Keep
from surefoot.formats.native import Name

_SOON_SUPERSEDED = {"last", "waiting"}


class Head(NamedTuple):
    """The checkpoint that the run last saved, or resumed from."""

    name: Name
    history: str


class Backlog(NamedTuple):
    newest: Entry | None  # the head, unless the mirror has it
    lasting: list[Entry]  # kept whatever is saved next, such as the best; newest first
    recent: list[Entry]  # newest first

    def in_order(self, *, lasting_first: bool) -> list[Entry]:
        newest = [self.newest] if self.newest else []
        first = [*self.lasting, *newest] if lasting_first else [*newest, *self.lasting]
        return first + self.recent


def plan(here: Scan | None, there: Scan, head: Head, keep: Keep | None) -> Backlog:
    """What `keep` wants of both places taken together, and only the run's own folder has.

    One that is damaged in the mirror is left alone there, like any other, so it is not copied.
    """
    ours = _history(here, head) if here else {}
    history = order.oldest_first((_history(there, head) | ours).values())
    # Like pruning, it leaves what a second writer has saved further on to that writer.
    while any(entry.name == head.name for entry in history[:-1]):
        history.pop()
    taken = {e.name for e in there.entries if e.condition != "unfinished"}
    if keep and history:
        reasons = retention.reasons_to_keep(history, [keep])
    else:
        reasons = {entry: ["all"] for entry in history}
    lacking = [e for e in reversed(history) if e in reasons and e.name not in taken]
    older = [entry for entry in lacking if entry.name != head.name]
    return Backlog(
        next((entry for entry in lacking if entry.name == head.name), None),
        [entry for entry in older if not _SOON_SUPERSEDED.issuperset(reasons[entry])],
        [entry for entry in older if _SOON_SUPERSEDED.issuperset(reasons[entry])],
    )


def _history(scan: Scan, head: Head) -> dict[Name, Entry]:
    return {
        entry.name: entry
        for entry in scan.checkpoints
        if entry.name and entry.name <= head.name
        if entry.is_sound and entry.about.history == head.history
    }
