"""Orbax's folders. They show whether every array is there in full, but arrays have no checksum.

A folder has one item or several. An item's tree is in `_METADATA`, or in older releases in the
msgpack file `checkpoint`. Its arrays are Zarr's, in OCDBT or with a file for each chunk.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from surefoot.codec import documents, ocdbt, trees, zarr
from surefoot.codec.dtypes import Array
from surefoot.codec.views import View
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.errors import SurefootError
from surefoot.formats import archive, flax, folders, foreign, ranges, read_errors
from surefoot.formats.base import Listing, Reference
from surefoot.formats.folders import FolderFormat, subfolders, under
from surefoot.formats.foreign import Deferred, ForeignReader, Summary
from surefoot.formats.view_reader import ViewReader
from surefoot.runtime.threads import for_each
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, find, read_bytes, retry

MAX_RATIO = 32_768  # Zstandard shrinks an array of zeros by this much.

_ABOUT, _TREE, _MANIFEST = "_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"
_OLD_TREE, _SHARDING, _STRINGS = "checkpoint", "_sharding", "_strings.json"
_COMMITTED, _TEMPORARY = "commit_success.txt", ".orbax-checkpoint-tmp"
_IN_OLD_ITEM = {_OLD_TREE, _TREE, _MANIFEST, _SHARDING, _STRINGS, _COMMITTED}
_JSON = re.compile(r"(.*/)?(_METADATA|_sharding|_strings\.json|array_metadatas/process_[0-9]+)")
_PLAIN_PATH = re.compile(r"([\w-][\w.-]{0,200}/)*[\w-][\w.-]{0,200}", re.ASCII)
_STEP_FOLDER = re.compile(r"([a-z]+_)?[0-9]+")
_PLACEHOLDER = re.compile(r"(?:PLACEHOLDER|AGGREGATED)://(.*)", re.S)
_EMPTY: dict[str, Any] = {
    "None": type(None),
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
    "NamedTuple": dict,
}
_TREE_HANDLERS = (".PyTreeCheckpointHandler", ".StandardCheckpointHandler", ".PyTreeHandler")
_V1 = "orbax.checkpoint"  # marks what `orbax.checkpoint.v1` saved
_METRICS = "metrics/metrics"  # what a CheckpointManager was given with a save
_LONGEST_KEY = 4096
_DEEPEST = 12  # A link may lead back up.


class _Orbax(FolderFormat):
    name = "Orbax"

    def recognise(self, folder: Listing, name: str) -> list[str] | None:
        if _TEMPORARY in name or folder.lists_file(_ABOUT):
            return folders.with_last(_walk(folder), _ABOUT)
        # Older releases wrote nothing of their own beside the items.
        if tree := _tree_file(folder, name):
            return folders.with_last(_walk(folder), tree)
        if _STEP_FOLDER.fullmatch(name) and not {*folder.files} - {_COMMITTED}:
            for item, inner in subfolders(folder).items():
                if not inner.lists_file(_ABOUT) and (tree := _tree_file(inner, item)):
                    return folders.with_last(_walk(folder), f"{item}/{tree}")
        return None

    def named_step(self, prefix: str) -> int | None:
        return super().named_step(prefix.partition(_TEMPORARY)[0])

    def reader(self, reference: Reference) -> ForeignReader:
        return _Reader(reference)


def _tree_file(folder: Listing, name: str) -> str | None:
    """The file with the tree, if the folder is an item."""
    files = {*folder.files}
    has_arrays = not files.isdisjoint((_MANIFEST, _SHARDING))
    if _TREE in files and (has_arrays or _OLD_TREE in files):
        return _TREE
    if files.isdisjoint((_TREE, _OLD_TREE)) or files - _IN_OLD_ITEM:
        return None
    inner = subfolders(folder).values()
    if has_arrays or any(any(map(each.lists_file, zarr.DESCRIPTIONS)) for each in inner):
        return _TREE if _TREE in files else _OLD_TREE
    if _TREE in files:
        return None
    # TensorFlow's state file has the same name, and is text.
    try:
        with read_errors.explained(folder.store, _OLD_TREE):
            head = read_bytes(folder.store, _OLD_TREE, 0, 64)
    except OSError as error:
        if isinstance(error, FileNotFoundError) or not retry.is_passing(retry.origin(error)):
            return None
        raise
    is_named_so = name == "default" or foreign.FLAX_NAME.fullmatch(name)
    is_torn = is_named_so and not inner and (len(head) < 8 or not any(head))
    return _OLD_TREE if flax.starts_like(head) or is_torn else None


def _walk(folder: Listing, depth: int = 0) -> Iterator[str]:
    yield from folder.files
    for name, inner in subfolders(folder).items() if depth < _DEEPEST else ():
        yield from under(name, _walk(inner, depth + 1))


class _Folder:
    """A checkpoint's files. A name that its metadata gives is read only if it stays inside."""

    def __init__(self, reference: Reference) -> None:
        self.reference, self.store = reference, reference.store
        self.names = dict.fromkeys(folders.names_in(reference))
        self._sizes: dict[str, int] = {}

    def incomplete(self, reason: str) -> Exception:
        return folders.incomplete(self.reference, "Orbax", reason)

    def explained(self, name: str) -> contextlib.AbstractContextManager[None]:
        return read_errors.explained(self.store, self.file(name))

    def file(self, name: str) -> str:
        return posixpath.join(self.reference.prefix, name)

    def size(self, name: str) -> int:
        if name not in self._sizes:
            with self.explained(name):
                is_inside = name in self.names or _PLAIN_PATH.fullmatch(name)
                info = find(self.store, self.file(name)) if is_inside else None
            if not info or info.is_folder:
                raise self.incomplete(f"it has no {quoted(name)}")
            self._sizes[name] = info.size
        return self._sizes[name]

    def whole(self, name: str) -> bytes:
        return folders.read_whole(self.store, self.file(name))

    def json(self, name: str) -> dict[str, Any]:
        with self.explained(name):
            return documents.parse_object(self.whole(name))

    def require(self, place: ocdbt.Place) -> None:
        if (size := self.size(place.file)) < (end := place.offset + place.size):
            with self.explained(place.file):
                raise MalformedError(f"it is cut short, with {size:,} of {end:,} bytes")

    def read(self, place: ocdbt.Place) -> bytes:
        self.require(place)
        return read_bytes(self.store, self.file(place.file), place.offset, place.size)

    def database(self, manifest: str, *, every_version: bool = False) -> dict[str, Any]:
        """Each key's value, or its place, which is known to lie within a file of the folder."""
        folder, found, seen = posixpath.dirname(manifest), {}, set()

        def inside(place: ocdbt.Place) -> ocdbt.Place:
            if not _PLAIN_PATH.fullmatch(place.file):
                with self.explained(manifest):
                    raise MalformedError(f"it names {quoted(place.file)}, which is not within it")
            self.require(place := place._replace(file=posixpath.join(folder, place.file)))
            return place

        with self.explained(manifest):
            roots = ocdbt.roots(self.whole(manifest))
        nodes = [(b"", root) for root in (roots if every_version else roots[-1:]) if root]
        while nodes:
            prefix, node = nodes.pop()
            if (node := inside(node)) in seen:
                continue
            seen.add(node)
            with self.explained(node.file):
                if node.size > ocdbt.MAX_NODE:
                    raise RefusedError(f"it has a node of over {ocdbt.MAX_NODE >> 20} MiB")
                below, values = ocdbt.children(self.read(node), node.base)
            nodes += [(prefix + start, place) for start, place in below]
            for key, value in values.items():
                name = (prefix + key).decode(errors="replace")
                found[name] = value if isinstance(value, bytes) else inside(value)
        return found


class _Item:
    """One tree, whose arrays are known to have all their chunks once it has been made."""

    def __init__(self, folder: _Folder, name: str) -> None:
        self._folder, self._start = folder, posixpath.join(name, "")
        own = [each[len(self._start) :] for each in folder.names if each.startswith(self._start)]
        self._fields = folder.json(self._start + _TREE) if _TREE in own else {}
        self._strings = folder.json(self._start + _STRINGS) if _STRINGS in own else {}
        self._old = None
        if _OLD_TREE in own:
            self._old = flax.parse(folder.store, folder.file(self._start + _OLD_TREE))
        # A value is its bytes, its place, or None for a whole file.
        self._values: dict[str, Any] = dict.fromkeys(own)
        if _MANIFEST in own:
            self._values |= folder.database(self._start + _MANIFEST)
        self._chunks: dict[str, list[str]] = collections.defaultdict(list)
        arrays = {
            array
            for array, _, file in (key.rpartition("/") for key in self._values)
            if file in zarr.DESCRIPTIONS
        }
        for key in self._values:  # Both an array's name and a chunk's may hold slashes.
            starts = (key[: slash.start()] for slash in re.finditer("/", key[:_LONGEST_KEY]))
            for array in [start for start in starts if start in arrays][-1:]:
                self._chunks[array].append(key[len(array) + 1 :])
        self.layouts: dict[str, zarr.Layout] = {}
        self.sizes: dict[str, int] = {}
        self._scalars: set[str] = set()
        with folder.explained(self._start + (_TREE if _TREE in own else _OLD_TREE)):
            self.tree = self._tree()

    def _tree(self) -> Any:
        old = self._old and trees.rebuild(self._old[1], self._old_leaf)
        if "tree_metadata" not in self._fields:
            return old if self._old else {}
        try:
            return self._described(self._fields["tree_metadata"], old)
        except (OSError, SurefootError):
            raise
        except (AttributeError, LookupError, TypeError, ValueError):
            raise MalformedError("it does not describe a tree") from None

    def _old_leaf(self, leaf: Any, keys: object) -> Any:
        if isinstance(leaf, str) and (placeholder := _PLACEHOLDER.fullmatch(leaf)):
            name = placeholder[1]
            return self._strings[name] if name in self._strings else self._array(name)
        return self._as_run(leaf, "/") if type(leaf) is View else leaf

    def _described(self, leaves: dict[str, Any], old: Any) -> Any:
        root: dict[Any, Any] = {}
        for leaf in leaves.values():
            keys = [int(k["key"]) if k["key_type"] == 1 else k["key"] for k in leaf["key_metadata"]]
            if len(keys) > trees.MAX_DEPTH:
                raise trees.too_deep()
            about, name = leaf["value_metadata"], ".".join(map(str, keys))
            if (kind := about["value_type"]) in _EMPTY and not self._old:
                value = _EMPTY[kind]()
            elif about.get("skip_deserialize"):  # It is in the older file.
                value = functools.reduce(_entry, keys, old)
            elif kind == "string":
                if name not in self._strings:
                    raise self._folder.incomplete(f"it lacks the text {quoted(name)}")
                value = self._strings[name]
            else:
                value = self._array(name)
                if kind == "scalar" and not value.shape:
                    self._scalars.add(str(value.source))
            if not keys:
                return value
            functools.reduce(lambda at, key: at.setdefault(key, {}), keys[:-1], root)[keys[-1]] = (
                value
            )
        return _with_lists(root)

    def _as_run(self, view: View, mark: str) -> View:
        """A run's name is the item's, one character for where it lies, and its name there."""
        run = f"{self._start}{mark}{view.source!s}"
        self.sizes[run] = view.size
        return dataclasses.replace(view, source=run)

    def _array(self, name: str) -> View:
        files = [file for file in zarr.DESCRIPTIONS if f"{name}/{file}" in self._values]
        if not files:
            raise self._folder.incomplete(f"it lacks the array {quoted(name)}")
        with self._explained(key := f"{name}/{files[0]}"):
            layout = self.layouts[name] = zarr.Layout(files[0], self._value(key))
        has_all = self._fields.get("store_array_data_equal_to_fill_value")
        stored = {layout.position(key) for key in self._chunks[name]} - {None}
        if len(stored) < layout.chunks and (has_all or not layout.has_fill_value):
            raise self._folder.incomplete(f"it lacks a chunk of {quoted(name)}")
        return self._as_run(dataclasses.replace(layout.view, source=name), ":")

    def _explained(self, key: str) -> contextlib.AbstractContextManager[None]:
        if isinstance(value := self._values[key], ocdbt.Place):
            return self._folder.explained(value.file)
        return self._folder.explained(self._start + (key if value is None else _MANIFEST))

    def _value(self, key: str) -> bytes:
        if (value := self._values[key]) is None:
            value = ocdbt.Place(self._start + key, "", 0, self._folder.size(self._start + key))
        return value if isinstance(value, bytes) else self._folder.read(value)

    def decoded(self, name: str) -> Iterator[tuple[Any, Array]]:
        """Each stored chunk of an array, with its region."""
        for chunk in self._chunks[name]:
            if (position := self.layouts[name].position(chunk)) is not None:
                with self._explained(key := f"{name}/{chunk}"):
                    found = self.layouts[name].decode(chunk, self._value(key), position)
                yield found

    def read(self, run: str) -> Array:
        name = run[len(self._start) + 1 :]
        if self._old and run[len(self._start)] == "/":
            return self._old[0].read([name])[0]
        layout, whole = self.layouts[name], None
        if len({layout.position(key) for key in self._chunks[name]} - {None}) < layout.chunks:
            whole = layout.filled()
        elif layout.chunks != 1:
            whole = np.empty(layout.view.shape, layout.view.stored)
        for region, values in self.decoded(name):
            if whole is None:
                whole = values
            else:
                whole[region] = values
        assert whole is not None
        return whole.reshape(-1).view(np.uint8)

    def with_scalars(self, leaf: Any, keys: object) -> Any:
        """What was saved as a Python number comes back as one."""
        if type(leaf) is View and leaf.source in self._scalars:
            return leaf.array(self.read(str(leaf.source)), True).item()
        return leaf


def _entry(tree: Any, key: Any) -> Any:
    return tree[str(key) if isinstance(tree, dict) and key not in tree else key]


def _with_lists(value: Any) -> Any:
    if type(value) is not dict or not value:
        return value
    if all(type(key) is int for key in value):
        return [_with_lists(value[position]) for position in range(len(value))]
    return {key: _with_lists(item) for key, item in value.items()}


class _Reader(Deferred):
    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        self._folder = folder = _Folder(reference)
        self._documents: dict[str, Any] = {}  # the items that are JSON
        if _TEMPORARY in reference.prefix:
            raise folder.incomplete("it was never finalised, and still has its temporary name")
        folders.require(reference, "Orbax", [*folder.names][-1:])
        if _ABOUT in folder.names:
            self._check_items(folder.json(_ABOUT))
        places = [posixpath.split(name) for name in folder.names]
        items = {item for item, name in places if name in (_TREE, _OLD_TREE) and "/" not in item}
        self._items = {
            item: _Item(folder, item) for item in ([""] if "" in items else sorted(items))
        }
        for name in folder.names:
            if _JSON.fullmatch(name) and posixpath.basename(name) not in (_TREE, _STRINGS):
                folder.json(name)
            elif "" not in items and (name == _METRICS or re.fullmatch("[^/]+/metadata", name)):
                self._read_document(name)
        layouts = [layout for item in self._items.values() for layout in item.layouts.values()]
        self._padded_size = sum(layout.padded_size for layout in layouts)
        metrics = foreign.recorded_metrics(self._documents.pop("metrics", None))
        self.summary = Summary("Orbax", False, None, "checkpointer.restore({})", metrics=metrics)
        # A CheckpointManager's number for a folder is what Orbax itself goes by.
        if not (reference.prefix.isdigit() or foreign.says_step(reference.prefix)):
            self.summary = self.summary._replace(step=self._recorded_step())

    def _read_document(self, name: str) -> None:
        with self._folder.explained(name):
            documents.require_few_values(data := self._folder.whole(name), trees.MAX_VALUES)
            self._documents[name.partition("/")[0]] = documents.parse_json(data)

    def _check_items(self, about: dict[str, Any]) -> None:
        folder = self._folder
        # On a bucket nothing is renamed, and only these two show that a save has ended.
        if about.get("commit_timestamp_nsecs", 0) is None and _COMMITTED not in folder.names:
            raise folder.incomplete("it was never finalised")
        handlers = about.get("item_handlers")
        for item, handler in (handlers if isinstance(handlers, dict) else {"": handlers}).items():
            start = posixpath.join(item, "")
            names = [name for name in folder.names if name.startswith(start)]
            names = [name for name in names if not name.endswith((_COMMITTED, _ABOUT))]
            if str(handler).endswith(_TREE_HANDLERS):
                if start + _TREE not in names:
                    raise folder.incomplete(f"it has no {quoted(start + _TREE)}")
            elif str(handler).endswith((".JsonCheckpointHandler", ".JsonHandler")):
                if not names:
                    raise folder.incomplete(f"it has no item {quoted(item)}")
                if len(names) == 1:
                    self._read_document(names[0])

    def _recorded_step(self) -> int | None:
        for item in self._items.values():
            step = item.tree.get("step") if isinstance(item.tree, dict) else None
            if type(step) is View and not step.shape:
                self._check_size()
                with self._folder.explained(""):
                    step = step.array(item.read(str(step.source)), True).item()
            if (step := foreign.recorded_step({"step": step})) is not None:
                return step
        return None

    def _check_size(self) -> int:
        size = sum(map(self._folder.size, self._folder.names))
        with read_errors.explained(self.reference.store, self.reference.prefix):
            archive.check_expansion(self._padded_size, size, MAX_RATIO)
        return size

    def open_contents(self) -> ForeignReader:
        runs = _Runs(self._items, self._check_size(), self.reference.store.read_threads)
        tree = {name: trees.rebuild(i.tree, i.with_scalars) for name, i in self._items.items()}
        if not (tree := tree | self._documents):
            raise RefusedError("it has no item that is a tree or JSON")
        # Orbax gives these items names of its own, and returns them without.
        unnamed = ["", "default", *(["state", "pytree"] if _V1 in self._folder.names else [])]
        is_bare = len(tree) == 1 and next(iter(tree)) in unnamed
        return _Contents(self.reference, runs, next(iter(tree.values())) if is_bare else tree)

    def verify(self, copy: Store | None = None) -> None:
        folder = self._folder
        self._check_size()
        for name in folder.names:
            if posixpath.basename(name) == _MANIFEST:
                folder.database(name, every_version=True)
            ranges.verify(folder.store, folder.file(name), [ranges.Range(0, folder.size(name))])
        for item in self._items.values():
            for name in item.layouts:
                collections.deque(item.decoded(name), 0)


class _Runs:
    def __init__(self, items: dict[str, _Item], size: int, threads: int) -> None:
        self.size, self._threads = size, threads
        self._owners = {run: item for item in items.values() for run in item.sizes}
        self.sizes = {run: item.sizes[run] for run, item in self._owners.items()}

    def span(self, name: str) -> None:
        return None

    def read(self, names: Sequence[str]) -> list[Array]:
        found: dict[str, Array] = {}

        def read_one(run: str) -> None:
            found[run] = self._owners[run].read(run)

        for_each(read_one, names, self._threads)
        return [found[name] for name in names]

    def chunks(self, name: str) -> Iterator[Array]:
        return iter(self.read([name]))

    def verify(self) -> None:
        for name in self.sizes:
            self.read([name])


class _Contents(ViewReader):
    dialect, max_ratio = "jax", MAX_RATIO


ORBAX = _Orbax()
