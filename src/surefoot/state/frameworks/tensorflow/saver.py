"""Gives a state's TensorFlow objects the keys and graph of `tf.train.Checkpoint(**state)`.

Keras 3's objects keep their own names, except those inside a `tf.Module` and an optimizer that
trains plain variables. The random state of Keras's layers is added to the graph, and TensorFlow's
`assert_consumed` reports that of Keras 3's as unused.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from surefoot.codec.tensors import Source
from surefoot.runtime.wording import printable
from surefoot.state import graphs
from surefoot.state.frameworks.tensorflow import objects
from surefoot.state.frameworks.tensorflow.adapters import source_of, type_of
from surefoot.state.frameworks.tensorflow.loader import Waiting, waiting_in
from surefoot.state.graphs import Node, Slot
from surefoot.state.places import Place
from surefoot.state.sources import ArraySource, StringSource


class _Group(dict[str, Any]):
    """Stands for one of the state's own containers."""


class Saving:
    """`entries` are the objects in the tree, with their places."""

    def __init__(self, entries: list[tuple[Any, Place]]) -> None:
        self.tensors: dict[str, Source] = {}
        self.names: dict[int, str] = {}  # Each variable's tensor, by the variable's id.
        self.replicated: set[str] = set()  # the tensors that a strategy keeps equal on all workers
        self.buffers: set[str] = set()  # those that a module holds and does not train
        self._in_modules: set[int] = set()
        self._graph: graphs.Graph = []
        self._items: list[tuple[Any, Place]] = []
        self._paths: list[str] = []
        self._numbers: dict[int, int] = {}
        self._add(_root(entries), Place(), "")
        # The list grows meanwhile, so the walk is breadth first.
        for number, (item, place) in enumerate(self._items):
            with place.named_in_refusals():
                self._add_children(number, item, place)
        self._add_slots()
        for number, (item, place) in enumerate(self._items):
            with place.named_in_refusals():
                self._add_values(number, item)
        data = graphs.encode(self._graph, [path + graphs.ATTRIBUTES for path in self._paths])
        self.tensors[graphs.KEY] = StringSource(np.array(data, object))

    def node(self, item: Any) -> dict[str, Any]:
        """An entry's node in the tree. Its state is for loading without TensorFlow's objects."""
        start = self._numbers[id(item)]
        if isinstance(item, tf.Variable):
            return {"kind": "tensor", "name": self.names[id(item)], "node": start}
        names = {}
        for number, path in graphs.below(self._graph, start):
            node = self._graph[number]
            for ending, name in node.tensors.items():
                names["/".join(path if path and ending == graphs.VALUE else (*path, ending))] = name
            for slot in node.slots:
                key = "/".join((*path, slot.name, self._paths[slot.variable]))
                names[key] = self._graph[slot.node].tensors[graphs.VALUE]
        items = [{"kind": "tensor", "name": name} for name in names.values()]
        state = {"kind": "dict", "keys": list(names), "items": items}
        return {"kind": "object", "type": type_of(item), "state": state, "node": start}

    def _add(self, item: Any, place: Place, path: str) -> int:
        if id(item) not in self._numbers:
            self._numbers[id(item)] = len(self._items)
            self._items.append((item, place))
            self._paths.append(path)
            self._graph.append(Node({}, {}, {}, []))
        return self._numbers[id(item)]

    def _add_children(self, number: int, item: Any, place: Place) -> None:
        if isinstance(item, np.ndarray):
            return
        if isinstance(item, _Group):
            children = dict(sorted(item.items()) if number == 0 else item)
        elif isinstance(item, Waiting):
            children = item.children()
        else:
            children = {**objects.children(item), **objects.generators(item)}
            # What was loaded but has no variable yet would otherwise be lost by this save.
            children.update((n, w) for n, w in waiting_in(item).items() if n not in children)
        # TensorFlow's `restore` looks for this counter.
        if number == 0 and "save_counter" not in children:
            children["save_counter"] = np.zeros((), np.int64)
        prefix = f"{self._paths[number]}/" if number else ""
        for name, child in children.items():
            path = prefix + printable(graphs.escape(name))
            self._graph[number].children[name] = self._add(child, place.child(name), path)
            if isinstance(item, tf.Module) or number in self._in_modules:
                self._in_modules.add(self._numbers[id(child)])

    def _add_slots(self) -> None:
        items = [item for item, _ in self._items]
        found = [(item, *slot) for item in items for slot in objects.slots(item, items)]
        for loading in {item.loading for item in items if isinstance(item, Waiting)}:
            found += loading.waiting_slots()
        for optimizer, variable, name, slot in found:
            if id(optimizer) in self._numbers and id(variable) in self._numbers:
                owner, original = self._numbers[id(optimizer)], self._numbers[id(variable)]
                path = f"{self._paths[original]}/.OPTIMIZER_SLOT/{self._paths[owner]}/"
                place = self._items[owner][1].child(name)
                number = self._add(slot, place, path + graphs.escape(name))
                self._graph[owner].slots.append(Slot(original, name, number))

    def _add_values(self, number: int, item: Any) -> None:
        node = self._graph[number]
        sources: dict[str, Source] = {}
        if isinstance(item, np.ndarray):
            node.attributes[graphs.VALUE] = graphs.VALUE
            sources[graphs.VALUE] = ArraySource(item, "int64", 8)
        elif isinstance(item, Waiting):
            node.attributes.update(item.node.attributes)
            sources = {end: source_of(t, frozen=True) for end, t in item.value_tensors().items()}
        elif not isinstance(item, _Group):
            for value in objects.values(item):
                node.attributes.update(value.attributes)
                sources.update((ending, source_of(value.read(ending))) for ending in value.dtypes)
        for ending, source in sources.items():
            name = self._paths[number] + graphs.ATTRIBUTES + ending
            node.tensors[ending], self.tensors[name], self.names[id(item)] = name, source, name
            if isinstance(item, tf.Variable) and isinstance(item, tf.distribute.DistributedValues):
                self.replicated.add(name)
            elif (
                isinstance(item, tf.Variable) and number in self._in_modules and not item.trainable
            ):
                self.buffers.add(name)


def _root(entries: list[tuple[Any, Place]]) -> Any:
    groups: dict[tuple[Any, ...], _Group] = {(): _Group()}
    for item, place in entries:
        if not place.keys:
            return item
        for depth in range(1, len(place.keys) + 1):
            keys = place.keys[:depth]
            if keys not in groups:
                groups[keys], parent = _Group(), groups[keys[:-1]]
                name = printable(Place(keys[-1:]).path)
                while name in parent:  # The keys 1 and "1" are spelt alike.
                    name += "~"
                parent[name] = item if keys == place.keys else groups[keys]
    return groups[()]
