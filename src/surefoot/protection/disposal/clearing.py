"""Lists what is aside in a folder of any store, and deletes it once the user has said so.

No link is followed, so a folder from anywhere cannot lead a deletion outside.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from surefoot.protection.disposal.aside import ASIDE, EARLIER, KEPT, SPARED, UNFINISHED
from surefoot.storage import FileInfo, Store
from surefoot.storage.local import LocalStore

# The mirror of the first release named its shelves with eight hexadecimal digits.
_SHELF = re.compile(rf"({EARLIER}|{UNFINISHED}|{SPARED})|{KEPT}-[0-9]+|[0-9a-f]{{8}}")
_LINK = FileInfo(0, 0.0)


class Item(NamedTuple):
    """A file or a folder that was set aside."""

    folder: Store  # where it was
    name: str  # which it had there
    kind: str
    place: str  # where it is, relative to `folder`
    contents: dict[str, FileInfo]  # relative to `folder`, each folder after what is in it

    @property
    def path(self) -> str:
        return self.folder.locate(self.place)

    @property
    def size(self) -> int:
        return sum(info.size for info in self.contents.values() if not info.is_folder)


def items_in(folder: Store) -> Iterator[Item]:
    """What lies in `.surefoot-aside` but on none of its shelves is not ours, and is left out."""
    for shelf, about in {} if folder.is_link(ASIDE) else _entries(folder, ASIDE).items():
        if about.is_folder and (match := _SHELF.fullmatch(shelf)):
            for name, info in _entries(folder, f"{ASIDE}/{shelf}").items():
                place = f"{ASIDE}/{shelf}/{name}"
                yield Item(folder, name, match[1] or KEPT, place, dict(_walk(folder, place, info)))


def _entries(store: Store, folder: str) -> dict[str, FileInfo]:
    """A link counts as an empty file, wherever it leads. `list` leaves out those that dangle."""
    listed = store.list(folder)
    names = store.names(folder) if isinstance(store, LocalStore) else sorted(listed)
    found = {n: _LINK if store.is_link(f"{folder}/{n}") else listed.get(n) for n in names}
    return {name: info for name, info in found.items() if info}


def _walk(store: Store, top: str, info: FileInfo) -> Iterator[tuple[str, FileInfo]]:
    for name, inner in _entries(store, top).items() if info.is_folder else ():
        yield from _walk(store, f"{top}/{name}", inner)
    yield top, info


def clear(item: Item) -> None:
    """Deletes just what was listed, and the shelf if that empties it. Raises `OSError`."""
    for name, info in item.contents.items():
        with contextlib.suppress(FileNotFoundError):
            item.folder.remove_folder(name) if info.is_folder else item.folder.delete(name)
    with contextlib.suppress(OSError):
        item.folder.remove_folder(item.place.rpartition("/")[0])
        item.folder.remove_folder(ASIDE)
