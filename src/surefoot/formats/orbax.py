"""Orbax's folders. They show whether every array is there in full, but arrays have no checksum."""

from __future__ import annotations

import collections
import functools
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from surefoot._text import quoted
from surefoot.codec import documents, ocdbt, zarr
from surefoot.codec.wire import RefusedError
from surefoot.formats import folders, reading, spans
from surefoot.formats.base import Listing, Reference
from surefoot.formats.folders import FolderFormat, subfolders, under
from surefoot.formats.foreign import CheckedOnly, Summary
from surefoot.storage import Store, find, read_bytes

_ABOUT, _TREE, _MANIFEST = "_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"
_COMMITTED, _TEMPORARY = "commit_success.txt", ".orbax-checkpoint-tmp"
_JSON = re.compile(r"(.*/)?(_METADATA|_sharding|_strings\.json|array_metadatas/process_[0-9]+)")
_PLAIN_PATH = re.compile(r"([\w-][\w.-]{0,200}/)*[\w-][\w.-]{0,200}", re.ASCII)
_ARRAYS = ("jax.Array", "np.ndarray", "scalar")
_DEEPEST = 12  # A link may lead back up.


class _Orbax(FolderFormat):
    name = "Orbax"

    def recognise(self, folder: Listing, name: str) -> list[str] | None:
        if _TEMPORARY in name or folder.lists_file(_ABOUT):
            return folders.with_last(_walk(folder), _ABOUT)
        # Older releases wrote nothing of their own beside the items.
        if _is_item(folder):
            return folders.with_last(_walk(folder), _TREE)
        if re.fullmatch(r"([a-z]+_)?[0-9]+", name) and not {*folder.files} - {_COMMITTED}:
            for item, inner in subfolders(folder).items():
                if _is_item(inner) and not inner.lists_file(_ABOUT):
                    return folders.with_last(_walk(folder), f"{item}/{_TREE}")
        return None

    def named_step(self, prefix: str) -> int | None:
        return super().named_step(prefix.partition(_TEMPORARY)[0])

    def reader(self, reference: Reference) -> CheckedOnly:
        return _Reader(reference)


def _is_item(folder: Listing) -> bool:
    return folder.lists_file(_TREE) and any(map(folder.lists_file, (_MANIFEST, "_sharding")))


def _walk(folder: Listing, depth: int = 0) -> Iterator[str]:
    yield from folder.files
    for name, inner in subfolders(folder).items() if depth < _DEEPEST else ():
        yield from under(name, _walk(inner, depth + 1))


class _Reader(CheckedOnly):
    summary = Summary("Orbax", False, None, "checkpointer.restore({})", is_loadable=False)
    remedy = "Use Orbax's `restore`."

    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        self._store, self._names = reference.store, folders.names_in(reference)
        self._chunks: dict[str, zarr.Layout] = {}
        self._sizes: dict[str, int] = {}
        self._seen: set[tuple[str, ocdbt.Place]] = set()
        if _TEMPORARY in reference.prefix:
            raise self._incomplete("it was never finalised, and still has its temporary name")
        folders.require(reference, "Orbax", self._names[-1:])
        if self._names[-1] == _ABOUT:
            self._check_items(self._json(_ABOUT))
        for name in filter(_JSON.fullmatch, self._names):
            fields = self._json(name)
            if posixpath.basename(name) == _TREE:
                self._check_arrays(posixpath.dirname(name), fields)

    def _incomplete(self, reason: str) -> Exception:
        return folders.incomplete(self.reference, "Orbax", reason)

    def _file(self, *names: str) -> str:
        return posixpath.join(self.reference.prefix, *names)

    def _json(self, name: str) -> dict[str, Any]:
        with reading.explained(self._store, file := self._file(name)):
            return documents.parse_object(folders.read_whole(self._store, file))

    def _check_items(self, about: dict[str, Any]) -> None:
        # On a bucket nothing is renamed, and only these two show that a save has ended.
        if about.get("commit_timestamp_nsecs", 0) is None and _COMMITTED not in self._names:
            raise self._incomplete("it was never finalised")
        handlers = about.get("item_handlers")
        for item, handler in (handlers if isinstance(handlers, dict) else {"": handlers}).items():
            start = posixpath.join(item, "")
            names = [name for name in self._names if name.startswith(start)]
            names = [name for name in names if not name.endswith((_COMMITTED, _ABOUT))]
            if str(handler).endswith((".PyTreeCheckpointHandler", ".StandardCheckpointHandler")):
                if start + _TREE not in names:
                    raise self._incomplete(f"it has no {quoted(start + _TREE)}")
            elif str(handler).endswith(".JsonCheckpointHandler"):
                if not names:
                    raise self._incomplete(f"it has no item {quoted(item)}")
                if len(names) == 1:
                    with reading.explained(self._store, file := self._file(names[0])):
                        documents.parse_json(folders.read_whole(self._store, file))

    def _check_arrays(self, item: str, tree: dict[str, Any]) -> None:
        manifest, expected = posixpath.join(item, _MANIFEST), _count_arrays(tree)
        if manifest in self._names or (tree.get("use_ocdbt") and expected):
            folders.require(self.reference, "Orbax", [manifest])
            self._check_database(item, every_version=False)
            return
        names = [name for name in self._names if name.startswith(posixpath.join(item, ""))]
        arrays = {
            posixpath.dirname(name): name
            for name in names
            if posixpath.basename(name) in zarr.DESCRIPTIONS
        }
        if len(arrays) < expected:
            raise self._incomplete(f"it has {len(arrays):,} of its {expected:,} arrays")
        chunks = collections.defaultdict(list)
        for name in names:
            if chunk := re.fullmatch(r"(.*?)/(c[/0-9]*|[0-9.]+)", name):
                chunks[chunk[1]].append(name)
        for array, name in arrays.items():
            with reading.explained(self._store, self._file(name)):
                layout = zarr.layout(self._json(name))
            # Without this setting, a chunk of zeros is left out.
            has_all = tree.get("store_array_data_equal_to_fill_value")
            if has_all and len(chunks[array]) < layout.chunks:
                raise self._incomplete(f"it lacks a chunk of {quoted(array)}")
            self._chunks |= dict.fromkeys(chunks[array], layout)

    def _check_database(self, folder: str, *, every_version: bool) -> None:
        with reading.explained(self._store, file := self._file(folder, _MANIFEST)):
            roots = ocdbt.roots(folders.read_whole(self._store, file))
        nodes = roots if every_version else roots[-1:]
        while nodes:
            if (folder, node := nodes.pop()) in self._seen:
                continue
            self._seen.add((folder, node))
            with reading.explained(self._store, file := self._holding(folder, node)):
                if node.size > ocdbt.MAX_NODE:
                    raise RefusedError(f"it has a node of over {ocdbt.MAX_NODE >> 20} MiB")
                data = read_bytes(self._store, file, node.offset, node.size)
                below, values = ocdbt.children(data, node.base)
            nodes += below
            for value in values:
                self._holding(folder, value)

    def _holding(self, folder: str, place: ocdbt.Place) -> str:
        """The file that a node or a value lies in, once it is known to be long enough."""
        if (file := self._file(folder, place.file)) not in self._sizes:
            with reading.explained(self._store, file):
                info = find(self._store, file) if _PLAIN_PATH.fullmatch(place.file) else None
            if not info or info.is_folder:
                raise self._incomplete(f"it has no {quoted(posixpath.join(folder, place.file))}")
            self._sizes[file] = info.size
        if (size := self._sizes[file]) < (end := place.offset + place.size):
            raise reading.damage(
                self._store, file, f"it is cut short, with {size:,} of {end:,} bytes"
            )
        return file

    def verify(self, copy: Store | None = None) -> None:
        for name in self._names:
            if posixpath.basename(name) == _MANIFEST:
                self._check_database(posixpath.dirname(name), every_version=True)
            with reading.explained(self._store, file := self._file(name)):
                size = self._store.stat(file).size
                if layout := self._chunks.get(name):
                    zarr.check_chunk(layout, functools.partial(read_bytes, self._store, file), size)
            spans.verify(self._store, file, [spans.Span(0, size)])


def _count_arrays(tree: dict[str, Any]) -> int:
    leaves = tree.get("tree_metadata")
    values = [
        leaf.get("value_metadata")
        for leaf in (leaves.values() if isinstance(leaves, dict) else ())
        if isinstance(leaf, dict)
    ]
    return sum(
        value.get("value_type") in _ARRAYS and not value.get("skip_deserialize")
        for value in values
        if isinstance(value, dict)
    )


ORBAX = _Orbax()
