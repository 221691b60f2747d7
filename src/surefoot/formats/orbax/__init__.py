"""Orbax's folders. They show whether every array is there in full, but arrays have no checksum.

A folder has one item or several. An item's tree is in `_METADATA`, or in older releases in the
msgpack file `checkpoint`. Its arrays are Zarr's, in OCDBT or with a file for each chunk.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from surefoot.codec import zarr
from surefoot.formats import flax, folders, foreign, read_errors
from surefoot.formats.base import Listing, Reference
from surefoot.formats.folders import FolderFormat, subfolders, under
from surefoot.formats.foreign import ForeignReader
from surefoot.formats.orbax.folder import (
    ABOUT,
    COMMITTED,
    MANIFEST,
    OLD_TREE,
    SHARDING,
    STRINGS,
    TEMPORARY,
    TREE,
)
from surefoot.formats.orbax.reader import OrbaxReader
from surefoot.storage import read_bytes, retry

_IN_OLD_ITEM = {OLD_TREE, TREE, MANIFEST, SHARDING, STRINGS, COMMITTED}
_STEP_FOLDER = re.compile(r"([a-z]+_)?[0-9]+")
_DEEPEST = 12  # A link may lead back up.


class _Orbax(FolderFormat):
    name = "Orbax"

    def recognise(self, folder: Listing, name: str) -> list[str] | None:
        if TEMPORARY in name or folder.lists_file(ABOUT):
            return folders.with_last(_walk(folder), ABOUT)
        # Older releases wrote nothing of their own beside the items.
        if tree := _tree_file(folder, name):
            return folders.with_last(_walk(folder), tree)
        if _STEP_FOLDER.fullmatch(name) and not {*folder.files} - {COMMITTED}:
            for item, inner in subfolders(folder).items():
                if not inner.lists_file(ABOUT) and (tree := _tree_file(inner, item)):
                    return folders.with_last(_walk(folder), f"{item}/{tree}")
        return None

    def named_step(self, prefix: str) -> int | None:
        return super().named_step(prefix.partition(TEMPORARY)[0])

    def reader(self, reference: Reference) -> ForeignReader:
        return OrbaxReader(reference)


def _tree_file(folder: Listing, name: str) -> str | None:
    """The file with the tree, if the folder is an item."""
    files = {*folder.files}
    has_arrays = not files.isdisjoint((MANIFEST, SHARDING))
    if TREE in files and (has_arrays or OLD_TREE in files):
        return TREE
    if files.isdisjoint((TREE, OLD_TREE)) or files - _IN_OLD_ITEM:
        return None
    inner = subfolders(folder).values()
    if has_arrays or any(any(map(each.lists_file, zarr.DESCRIPTIONS)) for each in inner):
        return TREE if TREE in files else OLD_TREE
    if TREE in files:
        return None
    # TensorFlow's state file has the same name, and is text.
    try:
        with read_errors.explained(folder.store, OLD_TREE):
            head = read_bytes(folder.store, OLD_TREE, 0, 64)
    except OSError as error:
        if isinstance(error, FileNotFoundError) or not retry.is_passing(retry.origin(error)):
            return None
        raise
    is_named_so = name == "default" or foreign.FLAX_NAME.fullmatch(name)
    is_torn = is_named_so and not inner and (len(head) < 8 or not any(head))
    return OLD_TREE if flax.starts_like(head) or is_torn else None


def _walk(folder: Listing, depth: int = 0) -> Iterator[str]:
    yield from folder.files
    for name, inner in subfolders(folder).items() if depth < _DEEPEST else ():
        yield from under(name, _walk(inner, depth + 1))


ORBAX = _Orbax()
