"""Shards that a folder's other names say should be there."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from surefoot._text import quoted
from surefoot.records.counts import Count
from surefoot.storage import Store

_OUR_SHARD = re.compile(r"(.+)-[0-9]{5,}")
_ONE_OF_SO_MANY = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(?:\..*)?")


def lost_shards(
    folder: Store, listing: Collection[str], counts: Mapping[str, list[Count]]
) -> dict[str, str]:
    """By name, a message for each shard that has left its count and its fellows behind.

    A count alone shows nothing: it is hidden, and stays when a file is renamed or removed.
    """
    gone = [_OUR_SHARD.fullmatch(name) for name in sorted(counts) if name not in listing]
    sets = {match[1] for match in map(_OUR_SHARD.fullmatch, listing if gone else ()) if match}
    return {
        name: f"{quoted(folder.locate(name))} is missing from its set. Restore it from a copy or, "
        f"if it was removed on purpose, delete {quoted(counts[name][0].name_for(name))}."
        for name in (match[0] for match in gone if match and match[1] in sets)
    }


def short_sets(chosen: Iterable[str], present: Iterable[str]) -> Iterator[str]:
    """A message for each set, named like `train-00001-of-00008`, that lacks some of its shards."""
    numbers = defaultdict(set)
    for match in filter(None, map(_ONE_OF_SO_MANY.fullmatch, present)):
        numbers[match[1], int(match[3])].add(match[2])
    matches = filter(None, map(_ONE_OF_SO_MANY.fullmatch, chosen))
    for name, total in dict.fromkeys((match[1], int(match[3])) for match in matches):
        if (found := len(numbers[name, total])) < total:
            yield (
                f"Found only {found} of the {total} shards of {quoted(name)}. Unless that is "
                "meant, restore the others from a copy."
            )
