"""Checks that an Orbax checkpoint is complete, and reads its items as one tree."""

from __future__ import annotations

import collections
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from surefoot.codec import documents, trees
from surefoot.codec.dtypes import Array
from surefoot.codec.views import View
from surefoot.codec.wire import RefusedError
from surefoot.formats import archive, folders, foreign, ranges, read_errors
from surefoot.formats.base import Reference
from surefoot.formats.foreign import Deferred, ForeignReader, Summary
from surefoot.formats.orbax.folder import (
    ABOUT,
    COMMITTED,
    MANIFEST,
    OLD_TREE,
    STRINGS,
    TEMPORARY,
    TREE,
    Folder,
)
from surefoot.formats.orbax.item import Item
from surefoot.formats.view_reader import ViewReader
from surefoot.runtime.threads import for_each
from surefoot.runtime.wording import quoted
from surefoot.storage import Store

MAX_RATIO = 32_768  # Zstandard shrinks an array of zeros by this much.
_JSON = re.compile(r"(.*/)?(_METADATA|_sharding|_strings\.json|array_metadatas/process_[0-9]+)")
_TREE_HANDLERS = (".PyTreeCheckpointHandler", ".StandardCheckpointHandler", ".PyTreeHandler")
_V1 = "orbax.checkpoint"  # marks what `orbax.checkpoint.v1` saved
_METRICS = "metrics/metrics"  # what a CheckpointManager was given with a save


class OrbaxReader(Deferred):
    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        self._folder = folder = Folder(reference)
        self._documents: dict[str, Any] = {}  # the items that are JSON
        if TEMPORARY in reference.prefix:
            raise folder.incomplete("it was never finalised, and still has its temporary name")
        folders.require(reference, "Orbax", [*folder.names][-1:])
        if ABOUT in folder.names:
            self._check_items(folder.json(ABOUT))
        places = [posixpath.split(name) for name in folder.names]
        items = {item for item, name in places if name in (TREE, OLD_TREE) and "/" not in item}
        self._items = {
            item: Item(folder, item) for item in ([""] if "" in items else sorted(items))
        }
        for name in folder.names:
            if _JSON.fullmatch(name) and posixpath.basename(name) not in (TREE, STRINGS):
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
        if about.get("commit_timestamp_nsecs", 0) is None and COMMITTED not in folder.names:
            raise folder.incomplete("it was never finalised")
        handlers = about.get("item_handlers")
        for item, handler in (handlers if isinstance(handlers, dict) else {"": handlers}).items():
            start = posixpath.join(item, "")
            names = [name for name in folder.names if name.startswith(start)]
            names = [name for name in names if not name.endswith((COMMITTED, ABOUT))]
            if str(handler).endswith(_TREE_HANDLERS):
                if start + TREE not in names:
                    raise folder.incomplete(f"it has no {quoted(start + TREE)}")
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
            if posixpath.basename(name) == MANIFEST:
                folder.database(name, every_version=True)
            ranges.verify(folder.store, folder.file(name), [ranges.Range(0, folder.size(name))])
        for item in self._items.values():
            for name in item.layouts:
                collections.deque(item.decoded(name), 0)


class _Runs:
    def __init__(self, items: dict[str, Item], size: int, threads: int) -> None:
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
