"""Walks a live state, and gives its tree and its tensors.

A checkpoint leaves these out, and one warning for each `Run` names them:

- An attribute that is no field or item, if it cannot be saved or belongs to a dataclass that is
  registered with JAX.
- The repeats of such an attribute that many records share, once they pass 16 MiB. One of up to 4 kB
  is always saved.
- An item of a dataclass that is also a dict, unless it is a field.
- The class of a subclass of a plain value, or of a `tuple` with no attributes.
- A time zone of pytz or dateutil, which comes back as a fixed offset.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from surefoot.codec.dtypes import BY_NAME, byte_count
from surefoot.codec.tensors import Dense, Source
from surefoot.runtime.wording import quoted
from surefoot.state import containers, frameworks, graphs, records, scalars, workers
from surefoot.state.adapters import Leaf, Stateful
from surefoot.state.frameworks.numpy import ArrayLeaf
from surefoot.state.nodes import Frozen
from surefoot.state.places import Place, Refusal
from surefoot.state.sources import Sharded, tie
from surefoot.state.trainable import Ask, Trainable, without_base
from surefoot.state.workers import PerWorker, Worker, scope_of

# Safetensors and TensorFlow each give one name a meaning of their own.
_RESERVED_NAMES = ("__metadata__", graphs.KEY)
_MAX_INLINE_BYTES = 4096
_MAX_REPEATED_BYTES = 16 << 20
_BYTES_PER_VALUE = 64
_CHECKED_FROM = 100_000  # A state with fewer values is spared the time that checking takes.
_COMMON = {float, int, str, bool, type(None)}
_SCOPED = re.compile(r"worker\.\d+[/:]")
# A module's bare `state_dict()` does not say which entries are buffers. These are PyTorch's own.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(frozen=True)
class Captured:
    tree: Any
    tensors: dict[str, Source]
    share: workers.Share | None = None  # This is set where several workers save together.
    omissions: tuple[str, ...] = ()  # what the checkpoint will lack, in words


def capture(state: Any, worker: Worker | None = None, ask: Ask | None = None) -> Captured:
    """The tree is a copy. The tensors are not: write or snapshot them before training goes on.

    With `worker`, the tensors are only those that it may have to write, and the nodes of kind
    `workers` have no items yet. Through `ask`, the workers agree on what a `Trainable` leaves out.
    """
    own = _Walk(None, False)
    own.takes_shortcuts = worker is None
    walk = _Walk(own, several=worker is not None, ask=ask)
    tree = walk.visit_all(state, Place())
    tree = {"kind": "none", "value": None} if tree is None else tree
    tensors, own_tensors = walk.finish(), own.finish()
    if (worker or own_tensors) and (taken := next(filter(_SCOPED.match, tensors), None)):
        refusal = Refusal("has a name that is kept for PerWorker.", "Rename it.")
        raise Place((taken,)).unsupported(refusal)
    omissions = tuple({**own.omissions, **walk.omissions}.values())
    if worker:
        mine, share = workers.divide(
            tie(tensors), own_tensors, walk.entries, worker, *walk.declared()
        )
        return Captured(tree, tie(mine), share, omissions)
    tensors |= {scope_of(0) + name: source for name, source in own_tensors.items()}
    return Captured(tree, tie(tensors), None, omissions)


def can_save(value: Any, place: Place) -> bool:
    return type(value) in _COMMON or _try(value, place, several=True)[0] is not None


def _try(value: Any, place: Place, several: bool) -> tuple[int | None, bool]:
    """About how many bytes it takes, or None if it cannot be saved; and if it holds dataclasses."""
    trial = _Walk(None, several)
    trial._is_trial = True
    try:
        trial.visit_all(value, place)
        sizes = [byte_count(each.dtype, each.shape) for each in trial.finish().values()]
    except Exception:  # An object's own `state_dict` may raise anything.
        return None, False
    return sum(sizes) + _BYTES_PER_VALUE * trial._value_count, trial._has_records


@dataclass
class _Extra:
    """The value of a dataclass's attribute that is no field. Many records may share one."""

    value: Any  # It is kept, so that no other object takes its `id`.
    size: int | None
    has_records: bool
    places: int = 1


class _Walk:
    """`own` walks the entries that are this worker's alone; inside those there is none."""

    def __init__(self, own: _Walk | None, several: bool, ask: Ask | None = None) -> None:
        self._own, self._several, self._ask = own, several, ask
        self._replicated: set[str] = set()
        self._buffers: set[str] = set()
        self.entries: list[tuple[str, Any]] = []
        self.omissions: dict[str, str] = {}  # by what is left out, with its first place added
        # Workers share tensors out in slices, and so need them as `visit` gives them.
        self.takes_shortcuts = not several
        self._is_trial = False
        self._extras_open = 0
        self._extras_seen: dict[int, _Extra] = {}
        self._has_records = False
        self._leaves: dict[str, Leaf | Dense] = {}
        # Keys are kept and places are not, since the garbage collector skips plain tuples.
        self._keys: dict[str, tuple[Any, ...]] = {}
        self._objects: list[tuple[Stateful, dict[str, Any]]] = []
        self._holders: list[tuple[dict[Any, Any], list[Any]]] = []  # of tensors, with their nodes
        self._tracked: list[tuple[Any, Place, dict[str, Any]]] = []
        self._value_count = 0
        self._unchecked: list[tuple[Any, Place]] = []  # states whose size is yet to be checked

    def visit_all(self, state: Any, place: Place) -> Any:
        self._unchecked.append((state, place))
        return self.visit(state, place)

    def visit(self, value: Any, place: Place) -> Any:
        try:
            if type(value) is np.ndarray:  # Arrays are the commonest values, so they go first.
                return self._tensor(ArrayLeaf(value), place)
            if isinstance(value, bytes) and len(value) > _MAX_INLINE_BYTES:
                leaf = ArrayLeaf(np.frombuffer(value, np.uint8))
                return {**self._tensor(leaf, place), "from": "bytes"}
            if scalars.is_scalar(value):
                return self._plain(value, place)
            if type(value) is Frozen:
                return value.as_json()
            if isinstance(value, PerWorker):
                return self._per_worker(value.value, place.inside(value))
            adapter = frameworks.adapt(value)
            if self._several and isinstance(adapter, Stateful) and adapter.per_worker:
                return self._per_worker(value, place)
            if not isinstance(adapter, str) and adapter.tracked:
                self._tracked.append((adapter.value, place, {}))
                # `finish` fills this node in, once it knows the whole graph.
                return self._tracked[-1][2]
            if isinstance(adapter, Leaf):
                return self._tensor(adapter, place)
            if isinstance(adapter, Stateful):
                return self._object(adapter, place.inside(adapter.value))
            return self._container(value, adapter, place.inside(value))
        except Refusal as refusal:
            raise place.unsupported(refusal) from None

    def finish(self) -> dict[str, Source]:
        """What has to wait for the whole walk, since one entry can depend on a later one."""
        slow = {name: self._leaves[name] for name in self._keys}
        names = {id(leaf.value): name for name, leaf in slow.items() if isinstance(leaf, Leaf)}
        sources: dict[str, Source] = {}
        if self._tracked:
            from surefoot.state.frameworks.tensorflow.saver import Saving

            saving = Saving([(value, place) for value, place, _ in self._tracked])
            for value, _, node in self._tracked:
                node.update(saving.node(value))
            names, sources = {**saving.names, **names}, saving.tensors
            self._replicated |= saving.replicated
            self._buffers |= saving.buffers
        for adapter, node in self._objects:
            parameters = adapter.parameters(lambda variable: names.get(id(variable), ""))
            if parameters is not None:
                node["parameters"] = parameters
        if optimizers := [(adapter, node) for adapter, node in self._objects if adapter.follows]:
            names = self._names_of_variables()
            for adapter, node in optimizers:
                if any(trained := [names.get(id(each), "") for each in adapter.trained()]):
                    node["trained"] = trained
        if sources and (taken := sources.keys() & self._leaves.keys()):
            refusal = Refusal("has the name of one of TensorFlow's tensors.", "Rename it.")
            raise Place(self._keys.get(min(taken), (min(taken),))).unsupported(refusal)
        sources.update(cast("dict[str, Source]", self._leaves))
        for name, leaf in slow.items():
            try:
                sources[name] = self._checked_sharding(cast(Leaf, leaf).source())
            except Refusal as refusal:
                raise Place(self._keys[name]).unsupported(refusal) from None
        return sources

    def declared(self) -> tuple[set[str], set[str]]:
        """The tensors that an engine keeps equal on all workers, and those that are buffers."""
        objects = [adapter for adapter, _ in self._objects]
        equal = {id(array) for each in objects for array in each.replicated()}
        equal |= {id(array) for each in objects for array in each.kept_for(equal)}
        buffers = {id(array) for each in objects for array in each.buffers()}
        ids = {n: id(leaf.value) for n, leaf in self._leaves.items() if isinstance(leaf, Leaf)}
        return (
            self._replicated | {name for name in ids if ids[name] in equal},
            self._buffers | {name for name in ids if ids[name] in buffers},
        )

    def _names_of_variables(self) -> dict[int, str]:
        """By `id`, a tensor's name for each variable that is in a model or stands by itself."""
        pairs = [pair for entries, items in self._holders for pair in zip(entries.values(), items)]
        for adapter, node in self._objects:
            if variables := adapter.variables():
                saved = zip(node["state"].get("keys", ()), node["state"].get("items", ()))
                pairs += [(variables.get(key), item) for key, item in saved if type(key) is str]
        return {
            id(variable): item["name"]
            for variable, item in pairs
            if type(item) is dict and item.get("kind") == "tensor"
        }

    def _checked_sharding(self, source: Source) -> Source:
        if self._several or not isinstance(source, Sharded):
            return source
        if source.parts and source.parts[0].source.shape == source.shape:
            return source.parts[0].source
        raise Refusal(
            "is sharded across workers.",
            "Save it from all of them, with distributed=True and outside any PerWorker, or "
            "gather it first.",
        )

    def _plain(self, value: Any, place: Place) -> Any:
        node = scalars.encode(value)
        if type(value) not in _COMMON and (loss := scalars.loss_in(value)):
            self._omit(loss, place)
        return node

    def _per_worker(self, value: Any, place: Place) -> Any:
        if self._own is None:
            return self.visit(value, place)
        item = self._own.visit(value, place)
        self.entries.append((place.path, item))
        # Worker 0 finds the other workers' items by this number.
        rest = {"entry": len(self.entries) - 1} if self._several else {"items": [item]}
        return {"kind": "workers", **rest}

    def _tensor(self, leaf: Leaf, place: Place) -> dict[str, Any]:
        name = wanted = place.tensor_name
        count = 1
        while name in self._leaves or name in _RESERVED_NAMES:
            count += 1
            name = f"{wanted}~{count}"
        self._leaves[name], self._keys[name] = leaf, place.keys
        node = {"kind": "tensor", "name": name, **leaf.annotations()}
        if leaf.dtype not in BY_NAME:
            node["dtype"] = leaf.dtype
        return node

    def _object(self, adapter: Stateful, place: Place) -> Any:
        if adapter.transparent:
            return self.visit_all(adapter.state(), place)
        for earlier, node in self._objects if adapter.once else ():
            if earlier.value is adapter.value:
                return node
        has_base = isinstance(adapter.value, Trainable)
        own = without_base(adapter, self._ask) if has_base else adapter.state()
        state = self.visit_all(own, place)
        node = {"kind": "object", "type": adapter.type, "state": state}
        self._objects.append((adapter, node))
        return node

    def _container(self, value: Any, kind: str, place: Place) -> Any:
        entries = containers.entries(value, kind)
        self._value_count += len(entries)
        while self._value_count > _CHECKED_FROM and self._unchecked:
            containers.check_size(*self._unchecked.pop())
        items = self._items(entries, place)
        self._has_records |= kind == "dataclass" or (
            self._is_trial and kind in containers.SUBCLASSED and bool(records.extras(value))
        )
        more: dict[str, Any] = {}
        if type(value) not in (dict, list, tuple):
            if kind in containers.SUBCLASSED and not self._is_trial:
                more = self._attributes(value, entries, place)
            for name in containers.unsaved_attributes(value, kind):
                self._omit(f"the attribute {quoted(name)} of {type(value).__name__}", place)
            if kind == "tuple" and not more:
                self._omit(f"the class of a {type(value).__name__}", place)
        if kind == "list" and not more:
            return items
        stored_kind = "dict" if kind == "pytree" else kind
        node = {"kind": stored_kind, "items": items, **containers.details(value, kind), **more}
        if kind not in containers.SEQUENCES:
            kinds = set(map(type, entries))
            is_text = kinds == {str} and "".join(entries).isascii()
            node["keys"] = list(entries if is_text else map(scalars.encode, entries))
            if not _COMMON.issuperset(kinds):
                for loss in filter(None, map(scalars.loss_in, entries)):
                    self._omit(loss, place)
        if kind == "dataclass" and not self._is_trial:
            self._add_extras(value, entries, node, place)
        if kind == "OrderedDict" and hasattr(value, "_metadata"):
            node["metadata"] = self.visit(value._metadata, place.child("_metadata"))
            for key in entries if self._several else ():
                if str(key).rpartition(".")[2] in _STATISTICS:
                    self._buffers.add(place.child(key).tensor_name)
        return node

    def _items(self, entries: dict[Any, Any], place: Place) -> list[Any]:
        """Small arrays take a shortcut, which gives just what `visit` would."""
        items, leaves, start = [], self._leaves, None
        count = len(leaves)
        shortcut_for = (frameworks.shortcuts if self.takes_shortcuts else {}).get
        for key, item in entries.items():
            if shortcut := shortcut_for(type(item)):
                if start is None:
                    start = f"{place.path}/" if place.keys else ""
                name = start + key if type(key) is str else place.child(key).path
                is_free = name and name not in leaves and name not in _RESERVED_NAMES
                if is_free and name.isprintable() and (dense := shortcut.dense(item)):
                    leaves[name] = dense
                    items.append({"kind": "tensor", "name": name, **shortcut.annotations})
                    continue
            items.append(self.visit(item, place.child(key)))
        if len(leaves) > count:
            self._holders.append((entries, items))
        return items

    def _attributes(self, value: Any, entries: dict[Any, Any], place: Place) -> dict[str, Any]:
        node: dict[str, Any] = {"kind": "dict", "keys": [], "items": []}
        self._add_extras(value, entries, node, place)
        node.pop("fields", None)
        return {"attributes": {**node, "class": containers.class_of(value)}} if node["keys"] else {}

    def _add_extras(
        self, record: Any, fields: dict[str, Any], node: dict[str, Any], place: Place
    ) -> None:
        for name, value in records.extras(record).items():
            same = (number for number, each in enumerate(fields.values()) if each is value)
            field = None if scalars.is_scalar(value) else next(same, None)
            if field is None and not self._can_save_extra(value, place.child(name)):
                self._omit(f"the attribute {quoted(name)} of {type(record).__name__}", place)
                continue
            node.setdefault("fields", len(node["keys"]))
            if field is not None:
                node.setdefault("aliases", []).append([len(node["keys"]), field])
            self._extras_open += 1
            node["items"].append(self.visit(value, place.child(name)) if field is None else None)
            self._extras_open -= 1
            node["keys"].append(scalars.encode(name))

    def _can_save_extra(self, value: Any, place: Place) -> bool:
        if type(value) in _COMMON:
            return True
        if not (extra := self._extras_seen.get(id(value))):
            extra = self._extras_seen[id(value)] = _Extra(value, *_try(value, place, self._several))
            return extra.size is not None
        # Records that all refer to each other would be saved once for each path among them.
        if extra.size is None or (self._extras_open and extra.has_records):
            return False
        extra.places += 1
        return extra.size <= _MAX_INLINE_BYTES or extra.places * extra.size <= _MAX_REPEATED_BYTES

    def _omit(self, what: str, place: Place) -> None:
        if what not in self.omissions:
            self.omissions[what] = f"{what}, at {place}"
