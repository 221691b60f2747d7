"""Deletes and sets aside in a mirror, which may be a bucket, and in the folder that it restores.

Only a file that is proved to be the version which a record names is deleted or written over.
Anything else goes to `.surefoot-aside/kept-N/NAME` at the top, so that its folder can go too.
"""

from __future__ import annotations

import contextlib
import itertools
import posixpath
from collections.abc import Iterable, Iterator

from surefoot.errors import PathError
from surefoot.protection.disposal.aside import ASIDE, KEPT
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted, some
from surefoot.storage import Store, local, pinned_files
from surefoot.storage.local import LocalStore

_CHUNK = 32 << 20  # A bucket fetches so much in several requests at once.


def new_shelf(store: Store) -> str:
    require_no_link(store, ASIDE)
    taken = store.list(ASIDE)
    return f"{ASIDE}/" + next(n for i in itertools.count(1) if (n := f"{KEPT}-{i}") not in taken)


def require_no_link(store: Store, name: str) -> None:
    """A folder may come from anywhere, and must not lead a write or a deletion outside itself."""
    if store.is_link(name):
        path = store.locate(name)
        raise PathError(f"{quoted(path)} is a link.", path=path, remedy="Delete it.")


class Changes(contextlib.AbstractContextManager["Changes"]):
    """One generation's changes to a folder. What they set aside stays together."""

    def __init__(self, store: Store) -> None:
        self._store, self._shelf = store, ""
        self._aside: list[str] = []
        self._emptied: set[str] = set()

    def in_the_way(self, name: str) -> str | None:
        """A file or a link that stands where `name` needs a folder."""
        for folder in () if self._store.is_remote else _folders_above(name):
            if (found := pinned_files.stamp(self._store, folder)) and not found.is_folder:
                return folder
        return None

    def remove(self, name: str, *, is_proved: bool) -> None:
        if is_proved:
            self._store.delete(name)
        else:
            self._shelf = self._shelf or new_shelf(self._store)
            move(self._store, name, f"{self._shelf}/{name}")
            self._aside.append(name)
        self._emptied.update(_folders_above(name))

    def put(self, hidden: str, name: str, *, is_proved: bool) -> None:
        """Gives a file its name. `is_proved` is about what has that name now."""
        if other := self.in_the_way(name) or (not is_proved and self._find(name)):
            self.remove(other, is_proved=False)
        move(self._store, hidden, name)

    def _find(self, name: str) -> str | None:
        return name if pinned_files.stamp(self._store, name) else None

    def __exit__(self, *_: object) -> None:
        for folder in sorted(self._emptied, reverse=True):
            with contextlib.suppress(OSError):
                self._store.remove_folder(folder)
        if self._aside:
            where, shelf = (quoted(self._store.locate(each)) for each in ("", self._shelf))
            log.warning("set aside %s of %s, in %s.", some(self._aside), where, shelf)


def delete_private(store: Store, folder: str, names: Iterable[str] | None = None) -> None:
    """For the mirror's own records and copies: those named, or the whole folder. Never raises."""
    with contextlib.suppress(OSError):
        if not store.is_link(folder):
            for name in store.list(folder) if names is None else names:
                store.delete(f"{folder}/{name}")
            if names is None:
                store.remove_folder(folder)


def _folders_above(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


def chunks(store: Store, name: str) -> Iterator[memoryview]:
    """Each is valid until the next is taken."""
    buffer, offset = memoryview(bytearray(min(store.stat(name).size + 1, _CHUNK))), 0
    while count := store.read_into(name, offset, buffer):
        yield buffer[:count]
        if count < len(buffer):
            return
        offset += count


def move(store: Store, old: str, new: str) -> None:
    """Where nothing can be renamed, the bytes are copied."""
    if isinstance(store, LocalStore):
        store.make_folders(posixpath.dirname(new))
        try:
            return store.rename(old, new, flush=True)
        except OSError as error:
            if not local.cannot_rename(error):
                raise
    if not (store.is_remote and _copy_in_bucket(store, old, new)):
        with store.replace(new, store.stat(old).size) as sink:
            for part in chunks(store, old):
                sink.write(part)
    store.delete(old)


def _copy_in_bucket(store: Store, old: str, new: str) -> bool:
    from surefoot.storage.bucket import BucketStore  # Most processes never need it.

    assert isinstance(store, BucketStore)
    try:
        store.copy(old, new)
        # A gateway that does not know the request takes it for the upload of an empty object.
        return store.stat(new).size == store.stat(old).size
    except OSError:
        return False
