"""Record files that a folder's other names say should be there."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from surefoot._text import quoted
from surefoot.records.counts import counts_in
from surefoot.storage import Store

MOST = 10_000  # Each name can claim 99,999 others.
_SHARD = re.compile(r"(.*-)([0-9]{5})(-of-([0-9]{5})(?:\..*)?)")


class Absence(NamedTuple):
    name: str
    count_file: str | None = None  # Without one, it is the other shards' names that tell.

    def explain(self, folder: Store, others: str = "") -> str:
        start = f"{quoted(folder.locate(self.name))} is missing{others}"
        if self.count_file is None:
            return f"{start}, to go by the names of the other shards. Restore it from a copy."
        return (
            f"{start}, but was once written. Restore it from a copy or, if it was removed on "
            f"purpose, delete {quoted(self.count_file)}."
        )


def absences(listing: Collection[str], records: Iterable[str] = ()) -> list[Absence]:
    """Up to `MOST` that a folder's count files, or the names of its `records`, call for."""
    found = {
        name: Absence(name, each[0].name_for(name))
        for name, each in counts_in(listing).items()
        if name not in listing
    }
    for name in islice((name for name in _siblings(records) if name not in listing), MOST):
        found.setdefault(name, Absence(name))
    return [found[name] for name in sorted(found)[:MOST]]


def _siblings(names: Iterable[str]) -> Iterator[str]:
    sets: dict[tuple[str, str, int], list[int]] = {}
    for match in filter(None, map(_SHARD.fullmatch, names)):
        sets.setdefault((match[1], match[3], int(match[4])), []).append(int(match[2]))
    for (start, end, total), numbers in sets.items():
        first = 1 if 0 not in numbers and total in numbers else 0  # Some writers count from 1.
        yield from (f"{start}{number:05d}{end}" for number in range(first, first + total))
