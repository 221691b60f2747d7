"""What a folder's names say about its record files: their counts, and which shards there are.

The format does not say how many records a file was written with, so a count file does. It is empty
and its name says it all. A listing therefore brings it at no further request, and a tool whose
pattern catches it reads a valid file of no records.
"""

import contextlib
import fnmatch
import os
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from surefoot.runtime.wording import quoted
from surefoot.storage import FileInfo, Store

_COUNT_FILE = re.compile(r"\.(.+)\.(0|[1-9][0-9]{0,18})-([0-9a-f]{8})\.count")
_OUR_SHARD = re.compile(r"(.+)-([0-9]{5,})")
_ONE_OF_SO_MANY = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(?:\..*)?")
_ANY_SHARD = re.compile(r"(.*?-)([0-9]{5})(-of-[0-9]{5}(?:\..*)?)?")

_just_written: deque[str] = deque(maxlen=4096)  # paths


class Count(NamedTuple):
    records: int
    first: int  # The first record's CRC-32C tells a cut file from another under the same name.

    def name_for(self, file: str) -> str:
        return f".{file}.{self.records}-{self.first:08x}.count"


def counts_in(names: Iterable[str]) -> dict[str, list[Count]]:
    """The counts among a folder's names, by the file that each is for."""
    found = defaultdict(list)
    for match in filter(None, map(_COUNT_FILE.fullmatch, names)):
        found[match[1]].append(Count(int(match[2]), int(match[3], 16)))
    return dict(found)


def surplus_mark(file: str) -> str:
    """An empty file that says that this shard is being deleted on purpose."""
    return f".{file}.surplus"


def mixed_mark(stem: str) -> str:
    """An empty file that says that a set is being written over an older one."""
    return f".{stem}.mixed"


def note_written(folder: Store, name: str) -> None:
    """Lets `list_folder` find a file that this process has made, even if it does not list yet."""
    _just_written.append(folder.locate(name))


def list_folder(folder: Store, expected: Iterable[str] = ()) -> dict[str, FileInfo]:
    """A listing, with the new files that a mount's listing may lag behind.

    These are looked for by name: the `expected` ones, those that this process wrote, those that
    have a count, and the shard after each shard.
    """
    listing = folder.list()
    if folder.is_remote:  # A bucket's listing never lags.
        return listing
    start = os.path.join(folder.locate(), "")
    below = (path.removeprefix(start) for path in _just_written.copy() if path.startswith(start))
    wanted = {*expected, *(path.partition(os.sep)[0] for path in below)}
    wanted.update(counts_in(listing), map(_next_shard, listing))
    while wanted:
        if (name := wanted.pop()) not in listing:
            with contextlib.suppress(FileNotFoundError):
                listing[name] = folder.stat(name)
                wanted.add(_next_shard(name))
    return listing


def _next_shard(name: str) -> str:
    """The name itself if it is not a shard's."""
    match = _ANY_SHARD.fullmatch(name)
    return f"{match[1]}{int(match[2]) + 1:05d}{match[3] or ''}" if match else name


def lost_shards(
    folder: Store, listing: Collection[str], counts: Mapping[str, list[Count]]
) -> dict[str, str]:
    """By name, a message for each shard that is gone while its count and other shards are there.

    A count alone shows nothing: it is hidden, and stays when a file is renamed or removed.
    """

    def is_shard(match: "re.Match[str]") -> bool:
        """A set starts at 0 and has no gaps, which tells its numbers from dates."""
        earlier = f"{match[1]}-{'00000' if len(match[2]) == 5 else '99999'}"
        return earlier in counts or earlier in listing

    def shards(names: Iterable[str]) -> list[tuple[str, str]]:
        matches = filter(None, map(_OUR_SHARD.fullmatch, names))
        return [(match[0], match[1]) for match in matches if is_shard(match)]

    gone = shards(n for n in sorted(counts) if n not in listing and surplus_mark(n) not in listing)
    sets = {stem for _, stem in shards(listing if gone else ())}
    return {
        name: f"{quoted(folder.locate(name))} is missing from its set. Restore it from a copy or, "
        f"if it was removed on purpose, delete {quoted(counts[name][0].name_for(name))}."
        for name, stem in gone
        if stem in sets
    }


def short_sets(chosen: Iterable[tuple[str, str]], present: Iterable[str]) -> Iterator[str]:
    """A message for each set, named like `train-00001-of-00008`, of which a pattern lacks a shard.

    `chosen` has each name that was matched, with its pattern.
    """
    numbers = defaultdict(set)
    for match in filter(None, map(_ONE_OF_SO_MANY.fullmatch, present)):
        numbers[match[1], int(match[3])].add(int(match[2]))
    matches = [(m, part) for name, part in chosen if (m := _ONE_OF_SO_MANY.fullmatch(name))]
    for (stem, total, part), match in {(m[1], int(m[3]), p): m for m, p in matches}.items():
        found, ending = numbers[stem, total], match.string[match.end(2) :]
        first = int(total in found)  # Some programs count from 1.
        absent = (f"{stem}-{n:05}{ending}" for n in range(first, first + total) if n not in found)
        if wanted := fnmatch.filter(absent, part):
            yield (
                f"Found only {len(found)} of the {total} shards of {quoted(stem)}, and not "
                f"{quoted(wanted[0])}."
            )


def mixed_sets(chosen: Iterable[str], listing: Collection[str]) -> Iterator[str]:
    """A message for each set among one folder's `chosen` names that has shards of two writings."""
    totals, stems = defaultdict(set), set()
    for name in chosen:
        if match := _ONE_OF_SO_MANY.fullmatch(name):
            totals[match[1]].add(int(match[3]))
        elif match := _OUR_SHARD.fullmatch(name):
            stems.add(match[1])
    for stem, found in totals.items():
        if len(found) > 1:
            sizes = " and of ".join(map(str, sorted(found)))
            yield f"The shards of {quoted(stem)} are from sets of {sizes}."
    for stem in sorted(stems):
        if mixed_mark(stem) in listing:
            yield (
                f"Only some shards of {quoted(stem)} have been written again, as "
                f"{quoted(mixed_mark(stem))} records."
            )
