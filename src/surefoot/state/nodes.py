"""A stored tree, checked once so that the code that uses it can trust it.

A node is a `Tensor`, `Frozen`, `Branch`, `Object` or `WorkerItem`. Any other value stands for
itself.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from surefoot.codec import trees
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.tensors import Stored
from surefoot.errors import DamagedError, SurefootError
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import cause, printable, quoted
from surefoot.state import adapters, classes, containers, elements, records, scalars
from surefoot.state.places import MAX_DEPTH, Place
from surefoot.state.workers import scope_of

T = TypeVar("T")

ABSENT = object()  # This is the node of an entry that the checkpoint lacks.

# Python raises one of these when data has the wrong form.
MALFORMED = (ArithmeticError, AttributeError, LookupError, SyntaxError, TypeError, ValueError)


@dataclass
class Tensor:
    name: str
    info: TensorInfo  # The real type and shape, even if it is stored as bytes.
    origin: str | None = None
    as_bytes: bool = False
    strings: str = "bytes"
    number: int | None = None  # Its node in TensorFlow's object graph.

    def decode(self, array: Array) -> Array:
        if self.as_bytes:
            return elements.from_bytes(array, self.info.dtype)
        return elements.from_strings(array, self.strings) if self.info.dtype == "string" else array


@dataclass(frozen=True)
class Frozen:
    """A tensor that a `Trainable` left out."""

    info: TensorInfo
    digests: tuple[str, ...]  # one, or else each worker's
    is_sharded: bool

    def as_json(self) -> dict[str, Any]:
        node = {"kind": "frozen", "dtype": self.info.dtype, "shape": list(self.info.shape)}
        sharded = {"sharded": True} if self.is_sharded else {}
        return {**node, "digests": list(self.digests), **sharded}


@dataclass
class Branch:
    kind: str
    entries: dict[Any, Any]
    make: Callable[[dict[Any, Any]], Any] = dict
    metadata: Any = None
    stand_in: str | None = None  # the class of a pickled object, which was never imported
    attributes: Branch | None = None  # those of a subclass of a built-in container

    @property
    def extras(self) -> tuple[str, ...]:
        """The keys of a dataclass's attributes that were not fields."""
        return getattr(self.make, "extras", ())

    @property
    def aliases(self) -> dict[str, str]:
        """Those of them that were the very object of a field, each with that field."""
        return getattr(self.make, "aliases", {})


@dataclass
class Object:
    type: str | None
    state: Any
    parameters: list[str] | None = None
    number: int | None = None  # Its node in TensorFlow's object graph.
    trained: tuple[str, ...] = ()  # The tensor of each of an optimizer's parameters, or "".


@dataclass
class WorkerItem:
    """One worker's item of an entry that each of `count` workers saved for itself."""

    state: Any
    scope: str
    count: int
    alike: bool  # Whether they all saved the same.
    marked: bool = True  # If not, it was found to differ, and another number of workers is loading.


def parse(stored: Stored, rank: int | None = None) -> Any:
    """Without a `rank`, what each worker saved for itself becomes a list."""
    if isinstance(stored.tree, trees.Plain):
        return _from_plain(stored.tree.value, stored)
    classes.forget()
    records.maker.cache_clear()
    try:
        root = _parse(stored.tree, stored, 0, rank, "")
        _check_repeats([node for node in descendants(root) if isinstance(node, Tensor)])
        return root
    except SurefootError:
        raise
    except (*MALFORMED, RecursionError) as error:
        raise malformed(stored, error) from error


def malformed(stored: Stored, error: Exception) -> DamagedError:
    return DamagedError(
        f"Cannot load {quoted(stored.path)}: its tree is malformed "
        f"({type(error).__name__}: {cause(error)}).",
        path=stored.path,
        remedy="Load an earlier checkpoint.",
    )


def descendants(node: Any) -> Iterator[Tensor | Object]:
    if isinstance(node, Branch):
        for child in (*node.entries.values(), node.metadata, node.attributes):
            if type(child) is Tensor:
                yield child
            elif isinstance(child, (Branch, Object, WorkerItem)):
                yield from descendants(child)
    elif isinstance(node, Object):
        yield node
        yield from descendants(node.state)
    elif isinstance(node, WorkerItem):
        yield from descendants(node.state)
    elif isinstance(node, Tensor):
        yield node


def left_out(node: Any, place: Place) -> Iterator[tuple[Place, Frozen]]:
    if isinstance(node, Frozen):
        yield place, node
    elif isinstance(node, (Object, WorkerItem)):
        yield from left_out(node.state, place)
    elif isinstance(node, Branch):
        for key, child in node.entries.items():
            if isinstance(child, (Frozen, Branch, Object, WorkerItem)):
                yield from left_out(child, place.child(key))
        yield from left_out(node.attributes, place)


def build(
    node: Any,
    tensor: Callable[[Tensor], Any],
    revive: Callable[[Object, Any], Any] = lambda _, state: state,
    own: bool = False,
) -> Any:
    """Makes a node's value with no target to go by. With `own`, records get the program's class.

    It has no entries for the tensors that were left out.
    """
    if isinstance(node, Tensor):
        return tensor(node)
    if isinstance(node, Object):
        return revive(node, build(node.state, tensor, revive, own))
    if isinstance(node, WorkerItem):
        return build(node.state, tensor, revive, own)
    if not isinstance(node, Branch):
        return node
    make = getattr(node.make, "own", node.make) if own else node.make
    stored = (item for item in node.entries.items() if type(item[1]) is not Frozen)
    value = make({key: build(child, tensor, revive, own) for key, child in stored})
    if node.attributes:
        value = build(node.attributes, tensor, revive, own)(value)
    if node.metadata is not None:
        value._metadata = build(node.metadata, tensor, revive, own)
    return value


def sharing(make: Callable[[Tensor, Array], Any]) -> Callable[[Tensor, Array], Any]:
    """Tied names that share a read-only array also share the copy that `make` may make."""
    made: dict[Any, Any] = {}

    def make_once(node: Tensor, array: Array) -> Any:
        if array.flags.writeable:
            return make(node, array)
        if (key := (array.ctypes.data, node.origin, node.info)) not in made:
            made[key] = array, make(node, array)  # While the array lives, its address is its own.
        return made[key][1]

    return make_once


def describe(node: Any) -> str:
    if isinstance(node, WorkerItem):
        return describe(node.state)
    if isinstance(node, Tensor):
        return adapters.describe(*node.info)
    if isinstance(node, Frozen):
        return f"the digest of a frozen {adapters.describe(*node.info)}"
    if isinstance(node, Object):
        return f"a {printable(node.type)}" if node.type else "an object's state"
    if isinstance(node, Branch) and node.stand_in:
        return f"a pickled {printable(node.stand_in)}"
    if isinstance(node, Branch):
        return f"a {node.kind} of {len(node.entries)}"
    return f"a value of type {type(node).__name__}"


def stand_in_within(node: Any) -> Branch | None:
    if not isinstance(node, Branch):
        return None  # Only another library's tree has stand-ins, and it has no objects.
    if node.stand_in:
        return node
    return next(filter(None, map(stand_in_within, node.entries.values())), None)


def unmarked_within(node: Any) -> WorkerItem | None:
    if isinstance(node, WorkerItem):
        return None if node.marked else node
    if isinstance(node, Object):
        return unmarked_within(node.state)
    children = (*node.entries.values(), node.attributes) if isinstance(node, Branch) else ()
    return next(filter(None, map(unmarked_within, children)), None)


def accepted(node: Any) -> Any:
    """The node with what was found to differ in it as ordinary values."""
    if isinstance(node, WorkerItem) and not node.marked:
        return accepted(node.state)
    if isinstance(node, Object):
        return dataclasses.replace(node, state=accepted(node.state))
    if isinstance(node, Branch):
        entries = {key: accepted(child) for key, child in node.entries.items()}
        return dataclasses.replace(node, entries=entries, attributes=accepted(node.attributes))
    return node


def _check_repeats(tensors: list[Tensor]) -> None:
    """A tensor may be named again, but is read and decoded only once."""
    seen: dict[str, Tensor] = {}
    for node in tensors:
        first = seen.setdefault(node.name, node)
        if first is node:
            continue
        # Bytes are copied for each mention, so repeats could exhaust the memory.
        if "bytes" in (first.origin, node.origin):
            raise ValueError("it names the same bytes twice")
        if (first.info, first.as_bytes, first.strings) != (node.info, node.as_bytes, node.strings):
            raise ValueError(f"it names {node.name!r} in two forms")


def _from_plain(value: Any, stored: Stored) -> Any:
    if isinstance(value, trees.Slot):
        info = stored.tensors[value.name]
        info = TensorInfo(value.dtype, info.shape[:-1]) if value.dtype else info
        return Tensor(value.name, info, value.origin, bool(value.dtype), value.strings)
    if not isinstance(value, (dict, list, tuple)):
        return value
    kind = containers.kind_of(value) or "dict"
    entries = {k: _from_plain(v, stored) for k, v in containers.entries(value, kind).items()}
    if isinstance(value, trees.StandIn):
        return Branch(kind, entries, functools.partial(trees.StandIn, value.type), None, value.type)
    metadata = _from_plain(getattr(value, "_metadata", None), stored)
    return Branch(kind, entries, containers.maker({"kind": kind}, []), metadata)


def _parse(node: Any, stored: Stored, depth: int, rank: int | None, scope: str) -> Any:
    if type(node) is dict and node["kind"] == "tensor":
        return _tensor(node, stored, scope)
    if isinstance(node, list):
        node = {"kind": "list", "items": node}
    if not isinstance(node, dict) or node["kind"] in scalars.DECODERS:
        return scalars.decode(node)
    kind = _expect(node["kind"], str)
    if depth >= MAX_DEPTH:
        raise ValueError("nested too deeply")
    if kind == "root":
        return _parse(node["state"], stored, depth, rank, scope)
    if kind == "workers" and "unmarked" in node:
        state = _parse(node["items"][0], stored, depth, rank, scope)
        return WorkerItem(state, scope, _expect(node["unmarked"], int), alike=False, marked=False)
    if kind == "workers":
        return _workers(node, stored, depth + 1, rank)
    if kind == "frozen":
        return _frozen(node)
    if kind == "object":
        parameters = node.get("parameters")
        return Object(
            None if node["type"] is None else _expect(node["type"], str),
            _parse(node["state"], stored, depth + 1, rank, scope),
            None if parameters is None else [_expect(p, str) for p in _expect(parameters, list)],
            _number(node),
            tuple(_expect(name, str) for name in _expect(node.get("trained", []), list)),
        )
    if kind not in containers.SEQUENCES + containers.MAPPINGS + containers.RECORDS:
        raise SurefootError(
            f"Cannot load {quoted(stored.path)}: it holds a value of kind {quoted(kind)}, "
            "which a newer Surefoot wrote.",
            path=stored.path,
            remedy="Upgrade Surefoot.",
        )
    items = [_parse(item, stored, depth + 1, rank, scope) for item in _expect(node["items"], list)]
    if kind in containers.SEQUENCES:
        keys = list(range(len(items)))
    else:
        keys = [scalars.decode(key) for key in _expect(node["keys"], list)]
    entries = dict(zip_exactly(keys, items))
    if len(entries) < len(keys):
        raise ValueError("a key comes twice")
    if kind not in containers.MAPPINGS and Frozen in set(map(type, items)):
        raise ValueError("a frozen parameter is in no module")
    metadata = node.get("metadata") if kind == "OrderedDict" else None
    metadata = _parse(metadata, stored, depth + 1, rank, scope)
    branch = Branch(kind, entries, containers.maker(node, keys), metadata)
    if kind in containers.SUBCLASSED and (more := node.get("attributes")):
        named = {"kind": "dict", "keys": more["keys"], "items": more["items"]}
        branch.attributes = own = _parse(named, stored, depth, rank, scope)
        names = tuple(own.entries)
        aliases = {names[name]: keys[item] for name, item in more.get("aliases", ())}
        own.make = records.Subclass(tuple(map(scalars.decode, more["class"])), names, aliases)
    return branch


def _workers(node: dict[str, Any], stored: Stored, depth: int, rank: int | None) -> Any:
    items = _expect(node["items"], list)
    if rank is None:
        parsed = [_parse(item, stored, depth, None, scope_of(n)) for n, item in enumerate(items)]
        return Branch("list", dict(enumerate(parsed)), containers.maker({"kind": "list"}, []))
    chosen = rank if rank < len(items) else 0
    state = _parse(items[chosen], stored, depth, rank, scope_of(chosen))
    return WorkerItem(state, scope_of(chosen), len(items), node.get("alike") is True)


def _tensor(node: dict[str, Any], stored: Stored, scope: str) -> Tensor:
    name = scope + node["name"]
    info = stored.tensors[name]
    if len(node) == 2 or (len(node) == 3 and type(node.get("from")) is str):  # the usual ones
        return Tensor(name, info, node.get("from", ""))
    strings = node.get("strings", "bytes")
    if not re.fullmatch(r"bytes|str|T|[SU]\d{1,9}", strings):
        raise ValueError(f"{strings!r} is not a type of string")
    if "dtype" in node:
        dtype = elements.find(_expect(node["dtype"], str))
        width = info.shape[-1]
        fits = node["dtype"] != "string" if dtype is None else dtype.itemsize == width
        if info.dtype != "uint8" or not fits:
            raise ValueError(f"{node['name']!r} does not hold {node['dtype']!r}")
        info = TensorInfo(node["dtype"], info.shape[:-1])
    origin = _expect(node.get("from", ""), str)
    return Tensor(name, info, origin, "dtype" in node, strings, _number(node))


def _frozen(node: dict[str, Any]) -> Frozen:
    shape = tuple(_expect(length, int) for length in _expect(node["shape"], list))
    digests = tuple(_expect(digest, str) for digest in _expect(node["digests"], list))
    if not digests:
        raise ValueError("a frozen parameter has no digest")
    return Frozen(TensorInfo(_expect(node["dtype"], str), shape), digests, "sharded" in node)


def _number(node: dict[str, Any]) -> int | None:
    return _expect(node["node"], int) if "node" in node else None


def _expect(value: Any, cls: type[T]) -> T:
    if not isinstance(value, cls):
        raise TypeError(f"expected {cls.__name__}, found {type(value).__name__}")
    return value
