"""What differs between workers though nobody marked it: finding it, and giving each its own.

The tree and the tensors under their plain names are worker 0's, so a reader that knows nothing of
this gets that worker's state. A record on the tree's root says where the others differ.
"""

from __future__ import annotations

import copy
import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, cast

from surefoot.codec.dtypes import Array
from surefoot.codec.manifest import dump_json
from surefoot.codec.slices import Region
from surefoot.codec.tensors import Memory, Source, Stored, Streamed, Window, Windowed
from surefoot.state import nodes
from surefoot.state.workers import Worker

KEY = "differences"
_COPY = re.compile(r"worker\.\d+:")
_CHILDREN = ("items", "state", "metadata")

Route = tuple[Any, ...]  # the keys and indexes that lead to a node in the tree's JSON


def copy_name(name: str, rank: int) -> str:
    """The name of a worker's copy of a tensor, which is stored only if it is unlike worker 0's."""
    return f"worker.{rank}:{name}"


def copies(stored: Stored) -> set[str]:
    """The names of all such copies."""
    has_record = isinstance(stored.tree, dict) and KEY in stored.tree
    return set(filter(_COPY.match, stored.tensors)) if has_record else set()


def tensor_digest(source: Source) -> str:
    """It stands for bytes that are not stored, so a checksum would be too short."""
    digest = hashlib.sha256()
    for chunk in source.chunks():
        if chunk.dtype == object:
            for item in chunk:
                digest.update(b"%d:%b" % (len(item), item))
        else:
            digest.update(chunk.data)
    return digest.hexdigest()[:32]


def tree_digest(tree: Any) -> str:
    return hashlib.sha256(dump_json(tree)).hexdigest()[:32]


def recorded(trees: list[Any], tensors: Collection[str], buffers: Collection[str]) -> Any:
    """Worker 0's tree, with a record if the `trees` differ or there are `tensors` that do."""
    if not isinstance(trees[0], dict):  # A list or a number has no room for a record.
        roots = [{"kind": "root", "state": tree} for tree in trees]
    else:
        roots = trees
    values = [
        {"kind": "at", "route": list(route), "items": items} for route, items in _unlike(roots, ())
    ]
    if not (values or tensors):
        return trees[0]
    record = {
        "kind": KEY,
        "workers": len(trees),
        "values": values,
        "tensors": sorted(name for name in tensors if name not in buffers),
        "buffers": sorted(name for name in tensors if name in buffers),
    }
    return {**roots[0], KEY: record}


def _unlike(each: list[Any], route: Route) -> Iterator[tuple[Route, list[Any]]]:
    """The innermost nodes that differ, with every worker's version of each."""
    if len({dump_json(node) for node in {id(node): node for node in each}.values()}) == 1:
        return
    children = [_children(node, each[0]) for node in each]
    if children[0] and all(other.keys() == children[0].keys() for other in children):
        for step in children[0]:
            yield from _unlike([other[step] for other in children], route + step)
    elif len({_canonical(node) for node in each}) > 1:
        yield route, each


def _children(node: Any, first: Any) -> dict[Route, Any]:
    """A node's children by their routes in `first`. Nothing, if the two are compared whole."""
    if isinstance(node, list) and isinstance(first, list):
        return {(n,): item for n, item in enumerate(node)} if _nests(first) else {}
    if not (isinstance(node, dict) and isinstance(first, dict)):
        return {}
    if node["kind"] == first["kind"] == "dict" and node["keys"] != first["keys"]:
        # A dict that was filled from a set has another order in each process.
        items = dict(zip(map(dump_json, node["keys"]), node["items"]))
        if items.keys() != set(map(dump_json, first["keys"])):
            return {}
        ordered = [items[dump_json(key)] for key in first["keys"]]
        node = {**node, "keys": first["keys"], "items": ordered}
    frames = [{k: v for k, v in each.items() if k not in _CHILDREN} for each in (node, first)]
    if dump_json(frames[0]) != dump_json(frames[1]):
        return {}
    if "items" in first and "keys" not in first and not _nests(first["items"]):
        return {}
    found: dict[Route, Any] = {("items", n): item for n, item in enumerate(node.get("items", ()))}
    return found | {(key,): node[key] for key in ("state", "metadata") if key in node}


def _nests(items: list[Any]) -> bool:
    """A row of plain numbers, such as a shuffled order, counts as one value."""
    return any(isinstance(item, (list, dict)) for item in items)


def _canonical(node: Any) -> bytes:
    """A set's members come in another order in each process."""
    if isinstance(node, dict) and node["kind"] in ("set", "frozenset"):
        return dump_json([node["kind"], sorted(_canonical(m).decode() for m in node["value"])])
    return dump_json(node)


def as_seen_by(stored: Stored, worker: Worker) -> Stored:
    """The checkpoint with this worker's own values in place of worker 0's."""
    if not (isinstance(stored.tree, dict) and KEY in stored.tree):
        return stored
    try:
        return Own(stored, worker)
    except (*nodes.MALFORMED, RecursionError) as error:
        raise nodes.malformed(stored, error) from error


class Own:
    """On another number of workers, what differed is flagged, and buffers stay worker 0's."""

    def __init__(self, stored: Stored, worker: Worker) -> None:
        self._stored, self.path, self.tensors = stored, stored.path, stored.tensors
        top = [copy.deepcopy(stored.tree)]
        record = top[0].pop(KEY)
        self.count = record["workers"]
        if type(self.count) is not int:
            raise TypeError("its number of workers is no number")
        is_same = self.count == worker.size
        rank = worker.rank if worker.rank < self.count else 0
        names = record["tensors"] + (record["buffers"] if is_same else [])
        self._copies = {n: own for n in names if (own := copy_name(n, rank)) in self.tensors}
        if any(self.tensors[name] != self.tensors[own] for name, own in self._copies.items()):
            raise ValueError("a worker's copy of a tensor has another shape or type")
        for value in record["values"]:
            *steps, last = [0, *list(value["route"])]
            parent: Any = top
            for step in steps:
                parent = parent[step]
            item = value["items"][rank]
            parent[last] = item if is_same else self._flag(item)
        self.tree = top[0] if is_same else self._flagged(top[0], set(record["tensors"]))

    def _flag(self, node: Any) -> Any:
        return {"kind": "workers", "items": [node], "unmarked": self.count}

    def _flagged(self, node: Any, tensors: set[str]) -> Any:
        if isinstance(node, list):
            return [self._flagged(item, tensors) for item in node]
        if not isinstance(node, dict) or node["kind"] == "workers":
            return node
        if node["kind"] == "tensor":
            return self._flag(node) if node["name"] in tensors else node
        below = (*_CHILDREN, "attributes")
        node = {k: self._flagged(v, tensors) if k in below else v for k, v in node.items()}
        # An object takes its state in one piece.
        state = node.get("state")
        return self._flag(node) if isinstance(state, dict) and "unmarked" in state else node

    def _name(self, name: str) -> str:
        return self._copies.get(name, name)

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        wanted = {name: self._name(name) for name in names}
        arrays = self._stored.read(list(wanted.values()))
        return {name: arrays[stored] for name, stored in wanted.items()}

    def read_windows(self, windows: Iterable[Window]) -> dict[Window, Array]:
        wanted = {(name, box): (self._name(name), box) for name, box in windows}
        arrays = cast(Windowed, self._stored).read_windows(list(wanted.values()))
        return {window: arrays[stored] for window, stored in wanted.items()}

    @property
    def _streamed(self) -> Streamed:
        return cast(Streamed, self._stored)  # Only Surefoot's own format has such a record.

    @property
    def is_slow(self) -> bool:
        return self._streamed.is_slow

    def check(self, names: Iterable[str]) -> None:
        self._streamed.check([self._name(name) for name in names])

    def is_in_one_piece(self, name: str) -> bool:
        return self._streamed.is_in_one_piece(self._name(name))

    def read_into(self, targets: Mapping[str, Memory]) -> None:
        self._streamed.read_into({self._name(name): array for name, array in targets.items()})

    def regions(self, name: str) -> Iterator[tuple[Region, Array]]:
        return self._streamed.regions(self._name(name))
