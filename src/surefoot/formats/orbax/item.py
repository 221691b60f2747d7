"""One item of an Orbax checkpoint: a tree and its arrays."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import posixpath
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from surefoot.codec import ocdbt, trees, zarr
from surefoot.codec.dtypes import Array
from surefoot.codec.views import View
from surefoot.codec.wire import MalformedError
from surefoot.errors import SurefootError
from surefoot.formats import flax
from surefoot.formats.orbax.folder import (
    MANIFEST,
    OLD_TREE,
    STRINGS,
    TREE,
    Folder,
)
from surefoot.runtime.wording import quoted

_PLACEHOLDER = re.compile(r"(?:PLACEHOLDER|AGGREGATED)://(.*)", re.S)
_EMPTY: dict[str, Any] = {
    "None": type(None),
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
    "NamedTuple": dict,
}
_LONGEST_KEY = 4096


class Item:
    """One tree, whose arrays are known to have all their chunks once it has been made."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._start = folder, posixpath.join(name, "")
        own = [each[len(self._start) :] for each in folder.names if each.startswith(self._start)]
        self._fields = folder.json(self._start + TREE) if TREE in own else {}
        self._strings = folder.json(self._start + STRINGS) if STRINGS in own else {}
        self._old = None
        if OLD_TREE in own:
            self._old = flax.parse(folder.store, folder.file(self._start + OLD_TREE))
        # A value is its bytes, its place, or None for a whole file.
        self._values: dict[str, Any] = dict.fromkeys(own)
        if MANIFEST in own:
            self._values |= folder.database(self._start + MANIFEST)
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
        with folder.explained(self._start + (TREE if TREE in own else OLD_TREE)):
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
        return self._folder.explained(self._start + (key if value is None else MANIFEST))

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
