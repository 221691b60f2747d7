"""Receipts that say how many records a file was written with, which the format itself does not.

A receipt is an empty file whose name says it all. So a listing brings it at no further request,
and a tool whose pattern catches it reads a valid file of no records.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_NAME = re.compile(r"\.(.+)\.(0|[1-9][0-9]{0,18})-([0-9a-f]{8})\.count")


class Count(NamedTuple):
    records: int
    first: int  # The first record's CRC-32C: tells a cut file from another under the same name.

    def name_for(self, file: str) -> str:
        return f".{file}.{self.records}-{self.first:08x}.count"


def counts_in(names: Iterable[str]) -> dict[str, list[Count]]:
    """The receipts among a folder's names, by the file that each is for."""
    found = defaultdict(list)
    for match in filter(None, map(_NAME.fullmatch, names)):
        found[match[1]].append(Count(int(match[2]), int(match[3], 16)))
    return dict(found)
