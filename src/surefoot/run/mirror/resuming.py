"""Puts the checkpoints of a folder and of its mirror in one order."""

from surefoot.catalog.entries import Entry, Scan


def candidates(here: Scan, there: Scan) -> list[Entry]:
    """Surefoot's own checkpoints in both places, with the first to be tried last.

    Of two with one name, the run's own folder's is tried first, since it is the faster to read.
    """
    ours, theirs = ([entry for entry in scan.checkpoints if entry.name] for scan in (here, there))
    shared = {entry.prefix for entry in ours}
    merged = []
    while ours and theirs:
        merged.append((theirs if _is_later(theirs[-1], ours[-1], shared) else ours).pop())
    return [*ours, *theirs, *reversed(merged)]


def _is_later(theirs: Entry, ours: Entry, shared: set[str]) -> bool:
    assert theirs.name and ours.name
    # A job can return to a machine whose last saves never reached the mirror. Another machine has
    # used the same commit numbers meanwhile, so they no longer tell which work is the later.
    has_overtaken = theirs.modified > ours.modified and theirs.name.step > ours.name.step
    return theirs.name > ours.name or (has_overtaken and theirs.prefix not in shared)
