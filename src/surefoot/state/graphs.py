"""TensorFlow's object graph, which says what object each tensor of a checkpoint belongs to."""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from surefoot.codec import protos
from surefoot.codec.tensors import Stored
from surefoot.codec.wire import MalformedError
from surefoot.runtime.compatibility import zip_exactly
from surefoot.state import nodes

KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES = "/.ATTRIBUTES/"
VALUE = "VARIABLE_VALUE"

Message = protos.define(
    Child="1 node int32; 2 name string",
    Attribute="1 name string; 3 key string",
    Slot="1 variable int32; 2 name string; 3 node int32",
    Node="1 children Child*; 2 attributes Attribute*; 3 slots Slot*",
    Graph="1 nodes Node*",
).Graph


class Slot(NamedTuple):
    """A variable (`node`) that an optimizer keeps for another."""

    variable: int
    name: str
    node: int


class Node(NamedTuple):
    children: dict[str, int]
    attributes: dict[str, str]  # Each value's name in TensorFlow, with the ending of its key.
    tensors: dict[str, str]  # Each tensor's name, by what follows `ATTRIBUTES` in it.
    slots: list[Slot]


Graph = list[Node]  # The first node is the root.


def escape(name: str) -> str:
    return name.replace(".", "..").replace("/", ".S")


def read(stored: Stored) -> Graph:
    if stored.tensors.get(KEY) != ("string", ()):
        raise nodes.malformed(stored, ValueError("its object graph is missing"))
    data = stored.read([KEY])[KEY].item()
    try:
        return _parse(protos.parse(Message, data), stored)
    except MalformedError as error:
        raise nodes.malformed(stored, error) from error


def encode(graph: Graph, prefixes: list[str]) -> bytes:
    message = Message()
    for node, prefix in zip_exactly(graph, prefixes):
        message.nodes.add(
            children=[{"node": number, "name": name} for name, number in node.children.items()],
            attributes=[{"name": n, "key": prefix + end} for n, end in node.attributes.items()],
            slots=[slot._asdict() for slot in node.slots],
        )
    return bytes(message.SerializeToString())


def below(
    graph: Graph, start: int, follow: Callable[[str, int], bool] = lambda name, number: True
) -> Iterator[tuple[int, tuple[str, ...]]]:
    """A node and those under it, each once and with its shortest path."""
    queue = collections.deque[tuple[int, tuple[str, ...]]]([(start, ())])
    seen = {start}
    while queue:
        number, path = queue.popleft()
        yield number, path
        for name, child in graph[number].children.items():
            if child not in seen and follow(name, child):
                seen.add(child)
                queue.append((child, (*path, name)))


def _parse(message: Any, stored: Stored) -> Graph:
    # An attribute's key may be only the start of its tensors' names, as an iterator's is.
    owned: dict[str, dict[str, str]] = {}
    for name in stored.tensors:
        path, found, ending = name.rpartition(ATTRIBUTES)
        if found:
            owned.setdefault(path, {})[ending] = name
    graph = []
    for part in message.nodes:
        node = Node({child.name: child.node for child in part.children}, {}, {}, [])
        for attribute in part.attributes:
            path, _, ending = attribute.key.rpartition(ATTRIBUTES)
            # Early releases of TensorFlow wrote this attribute, and none reads it.
            if attribute.name != "OBJECT_CONFIG_JSON":
                node.attributes[attribute.name] = ending
                tensors = owned.get(path, {}).items()
                node.tensors.update(item for item in tensors if item[0].startswith(ending))
        node.slots.extend(Slot(slot.variable, slot.name, slot.node) for slot in part.slots)
        graph.append(node)
    numbers = [0, *(n for node in graph for n in node.children.values())]
    numbers += [n for node in graph for slot in node.slots for n in (slot.variable, slot.node)]
    if not all(0 <= number < len(graph) for number in numbers):
        raise MalformedError("its object graph names a node that it lacks")
    return graph
