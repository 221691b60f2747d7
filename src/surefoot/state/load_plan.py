"""Renames a checkpoint's tree as asked, and plans its loading into a target."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from surefoot.codec.dtypes import TensorInfo
from surefoot.codec.tensors import Stored
from surefoot.state import containers, dialects, frameworks, graphs, nodes, renames
from surefoot.state.adapters import Stateful
from surefoot.state.matcher import Plan
from surefoot.state.nodes import ABSENT, Branch, Object, Tensor
from surefoot.state.options import Options, Rename
from surefoot.state.partial_load import LenientPlan
from surefoot.state.places import Place
from surefoot.state.renames import Renaming
from surefoot.state.workers import Worker


def saved_tree(stored: Stored, rename: Rename | None, rank: int | None = None) -> Any:
    """A checkpoint of TensorFlow's has no tree, and is taken as a dict of its tensors."""
    if stored.tree is None:
        return Branch(
            "dict", {new: _tensor(stored, old) for new, old in _flat(stored, rename).items()}
        )
    root = nodes.parse(stored, rank)
    return _renaming(stored, rename, root).tree(root) if rename else root


class Fitting:
    """One checkpoint and one target. Planning assigns nothing, so several plans may be tried."""

    def __init__(self, stored: Stored, target: Any, worker: Worker) -> None:
        containers.check_size(target, Place())
        self.stored, self.target, self._worker = stored, target, worker
        self.root = saved_tree(stored, None, worker.rank)
        # An object is asked for its state only once, since under FSDP all workers must join in.
        self.adapters: dict[int, Stateful] = {}
        self._graph = functools.cache(lambda: graphs.read(stored))

    def plan(self, options: Options) -> Plan:
        stored, root, graph = self.stored, self.root, self._graph
        if options.rename:
            names = _renaming(stored, options.rename, root)
            graph = functools.cache(lambda: names.graph(self._graph()))
            root = root if stored.tree is None else names.tree(root)
        if stored.tree is None:
            flat = _flat(stored, options.rename)
            root = _tree_like(self.target, stored, flat, graph, Place())
            if not options.strict and isinstance(root, Branch) and root.kind in containers.MAPPINGS:
                _add_the_rest(root, stored, flat, graph)
        root = dialects.conform(root, self.target, stored, self.adapters)
        kind = Plan if options.strict else LenientPlan
        return kind(root, self.target, stored, graph, self._worker, self.adapters)

    def top_level(self) -> dict[Any, Any]:
        """The checkpoint's outermost entries, which for one of TensorFlow's are in its graph."""
        if self.stored.tree is None and graphs.KEY in self.stored.tensors:
            children = self._graph()[0].children.items()
            return {key: Object(None, None, number=number) for key, number in children}
        branch = renames.opened(self.root)
        return branch.entries if branch else {}

    def fits(self, node: Any, target: Any) -> bool:
        return not Plan(
            node, target, self.stored, self._graph, self._worker, self.adapters
        ).problems


def _renaming(stored: Stored, rename: Rename, root: Any) -> Renaming:
    names = [entry.name for entry in renames.entries(root)]
    in_graph = list(stored.tensors) if graphs.KEY in stored.tensors else []
    return Renaming(rename, names + in_graph, stored.path)


def _flat(stored: Stored, rename: Rename | None) -> dict[str, str]:
    if rename:
        return Renaming(rename, stored.tensors, stored.path).flat(stored.tensors)
    return {name: name for name in stored.tensors}


def _tree_like(
    target: Any,
    stored: Stored,
    names: dict[str, str],
    graph: Callable[[], graphs.Graph],
    place: Place,
) -> Any:
    """The target's own structure, with the tensor or object that each path names, or `ABSENT`."""
    kind = None if frameworks.is_trackable(target) else containers.kind_of(target)
    if kind is not None:
        place = place.inside(target)
        items = containers.entries(target, kind).items()
        return Branch(
            kind, {k: _tree_like(v, stored, names, graph, place.child(k)) for k, v in items}
        )
    if place.path in names:
        return _tensor(stored, names[place.path])
    if graphs.KEY not in stored.tensors:
        return ABSENT
    number = 0
    for key in place.keys:
        number = graph()[number].children.get(str(key), -1)
        if number < 0:
            return ABSENT
    if name := graph()[number].tensors.get(graphs.VALUE):
        return _tensor(stored, name, number)
    if not frameworks.is_trackable(target):
        return ABSENT
    return Object(None, None, number=number)


def _add_the_rest(
    root: Branch, stored: Stored, names: dict[str, str], graph: Callable[[], graphs.Graph]
) -> None:
    """Puts in the tensors that the target has no place for, so that they are reported."""
    used = set()
    for node in nodes.descendants(root):
        if isinstance(node, Tensor):
            used.add(node.name)
        elif node.number is not None:
            for number, _ in graphs.below(graph(), node.number):
                owners = [number, *(slot.node for slot in graph()[number].slots)]
                used.update(name for n in owners for name in graph()[n].tensors.values())
    for new, old in names.items():
        if old not in used and not old.startswith((graphs.KEY, "save_counter/")):
            root.entries.setdefault(new, _tensor(stored, old))


def _tensor(stored: Stored, name: str, number: int | None = None) -> Tensor:
    dtype, shape = stored.tensors[name]
    info = TensorInfo(dtype.removeprefix("q"), shape)  # Quantized types are read as integers.
    return Tensor(name, info, number=number)
