"""Opens the sorted table in a file, such as a bundle's index."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from surefoot.codec.table import Table
from surefoot.codec.wire import MalformedError
from surefoot.formats.read_errors import explained
from surefoot.storage import Store, read_bytes

T = TypeVar("T")

_TAIL = 64 << 10  # One read serves the footer, the manifest and all of a small index.
_MAX_BLOCK = 2 << 30  # Protobuf's own limit.


def from_table(store: Store, name: str, use: Callable[[Table], T]) -> T:
    """Calls `use` on the table in a file. A fault may lie in one read, so it has to show twice."""
    with explained(store, name):
        with contextlib.suppress(MalformedError):
            return use(_open_table(store, name))
        return use(_open_table(store, name))


def _open_table(store: Store, name: str) -> Table:
    size = store.stat(name).size
    tail_start = max(0, size - _TAIL)
    tail = read_bytes(store, name, tail_start, size - tail_start)

    def read(offset: int, count: int) -> bytes:
        if count > _MAX_BLOCK:
            raise MalformedError("it claims a block of over 2 GiB")
        if offset >= tail_start:
            return tail[offset - tail_start : offset - tail_start + count]
        return read_bytes(store, name, offset, count)

    return Table(read, size)
