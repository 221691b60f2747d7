"""What a generation changes in the mirror, and what a start brings back. Pure functions."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from surefoot.protection.mirror.records import FOUND, LEFT, LOST, OWN, Entry, Record, Version
from surefoot.protection.mirror.trees import Kind, in_order, kind, may_be_checkpoint


class Instant(NamedTuple):
    """The local folder, by how it differs from what it last had in common with the mirror."""

    base: Mapping[str, Version]
    taken: dict[str, Entry]  # the files that were pinned and read
    saved: set[str]  # those of them that are new, and neither logs, links nor empty
    doubted: set[str]  # those that are damaged, or could not be taken
    gone: set[str]  # what the script has deleted
    spared: Collection[str]  # what may have gone with the disk instead

    def is_save(self) -> bool:
        return any(map(may_be_checkpoint, self.saved))

    def theirs(self, record: Record) -> set[str]:
        """What has reached the mirror from elsewhere, and was never in this folder."""
        here = {name: entry.version for name, entry in self.taken.items()}
        there = record.generation().items()
        return {name for name, each in there if each not in (self.base.get(name), here.get(name))}

    def has_rival(self, record: Record) -> bool:
        return any(
            record.files[n].state == OWN and may_be_checkpoint(n) for n in self.theirs(record)
        )


def generation(record: Record, number: int, run: str, instant: Instant, *, is_last: bool) -> Record:
    """The next record. Of what is `outgoing`, only entries that are still OWN get deleted."""
    files, outgoing, there = dict(record.files), {}, record.generation()
    theirs, is_save = instant.theirs(record), instant.is_save()
    for name, entry in instant.taken.items():
        old, is_new = files.get(name), entry.version != instant.base.get(name)
        if old and there.get(name) == entry.version:
            files[name] = old._replace(mode=entry.mode, modified=entry.modified)
            continue
        if is_save:  # It brings back what another run has pruned, but not what a user has edited.
            is_sent = is_new or not old or (old.state != FOUND and entry.version.size > 0)
        else:  # A run that has not saved takes nothing from one that has.
            is_sent = is_new and (name not in theirs or (is_last and kind(name) == Kind.LOG))
        if is_sent:
            files[name] = entry._replace(number=number, earlier=old and old.version)
            if old:
                is_kept = name in theirs or name in instant.doubted
                outgoing[name] = old._replace(state=FOUND) if is_kept else old

    if is_save and instant.has_rival(record):
        for name in theirs - instant.taken.keys():
            if files[name].state == OWN and kind(name) != Kind.LOG:
                outgoing[name] = files.pop(name)._replace(state=FOUND)
    gone = (instant.gone & there.keys()) - theirs
    if gone and _has_successor(gone, there, instant):
        for name in gone:
            if files[name].state == OWN and name not in instant.spared:
                outgoing[name] = files.pop(name)
            else:
                files[name] = files[name]._replace(state=LEFT)
    owner = max(record.owner, run) if is_save else record.owner
    return record._replace(owner=owner, files=files, outgoing=outgoing)


def _has_successor(gone: set[str], there: Collection[str], instant: Instant) -> bool:
    """Whether the generation brings a checkpoint, of no lesser kind than any that has gone."""
    needed = max(*map(kind, gone), min(max(map(kind, there)), Kind.UNKNOWN))
    is_sound = not any(map(may_be_checkpoint, instant.doubted))
    return is_sound and any(kind(name) >= needed for name in instant.saved)


class Start(NamedTuple):
    fetch: list[str]
    stale: list[str]  # unchanged here, and pruned by a run elsewhere
    ours: list[str]  # If both sides have changed, this and `theirs` say in which files.
    theirs: list[str]


def start(here: Mapping[str, Version | None], base: Mapping[str, Version], record: Record) -> Start:
    """`here` has each local file's version, or None if neither `base` nor `record` names it."""
    there = record.generation()
    theirs = {name for name, each in there.items() if each not in (base.get(name), here.get(name))}
    lost = {name: entry for name, entry in record.files.items() if entry.state == LOST}
    agreed = there | {name: entry.version for name, entry in lost.items()}
    ours = {n for n, v in here.items() if v is None or v not in (base.get(n), agreed.get(n))}
    rivals = {name for name in ours & theirs if kind(name) != Kind.LOG}
    ours_saved, theirs_saved = (
        {n for n in s if kind(n) == Kind.CHECKPOINT} for s in (ours, theirs)
    )
    if ours_saved and theirs_saved:  # Two histories must not mix, whatever their files are called.
        return Start([], [], sorted(ours_saved | rivals), sorted(theirs_saved | rivals))
    if rivals:
        return Start([], [], sorted(rivals), sorted(rivals))

    # A folder that is ahead lacks what the script has pruned, and the mirror has yet to.
    lacking = set() if ours_saved else there.keys() - here.keys()
    # What was pruned elsewhere may be the last good one, if what followed it is not whole.
    last = max((e.number for n, e in record.files.items() if may_be_checkpoint(n)), default=0)
    is_whole = not any(entry.number == last and may_be_checkpoint(n) for n, entry in lost.items())
    stale = here.keys() - agreed.keys() - ours if is_whole else set()
    return Start(in_order(theirs | lacking), in_order(stale), [], [])
