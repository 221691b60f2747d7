"""Takes containers apart and puts them together."""

from __future__ import annotations

import argparse
import collections
import copy
import dataclasses
import functools
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

from surefoot.runtime.compatibility import zip_exactly
from surefoot.state import records, scalars
from surefoot.state.places import MAX_DEPTH, Place, Refusal

SEQUENCES = ("list", "tuple", "deque")
MAPPINGS = ("dict", "OrderedDict", "Counter", "defaultdict", "Namespace", "SimpleNamespace")
RECORDS = ("namedtuple", "dataclass")
# The attributes that a subclass adds to one of these are saved with it.
SUBCLASSED = (*SEQUENCES, "namedtuple", "dict", "OrderedDict", "Counter", "defaultdict")

NAMESPACES = {"Namespace": argparse.Namespace, "SimpleNamespace": types.SimpleNamespace}

# Each value takes two bytes or more of an index block, which holds 2 GiB at most.
_MAX_VALUES = 1 << 30

# A file may name one of these as a defaultdict's factory, and nothing else.
_FACTORIES = {cls.__name__: cls for cls in (bool, int, float, str, list, tuple, set, dict)}


def kind_of(value: Any) -> str | None:
    """A `pytree` is any other class that is registered with JAX. It is stored as a `dict`."""
    jax = sys.modules.get("jax")
    builtin = value is None or isinstance(value, (tuple, list, dict, collections.deque))
    if jax and not builtin and not jax.tree_util.all_leaves([value]):
        return "pytree"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "dataclass"
    if isinstance(value, tuple):
        return "namedtuple" if hasattr(value, "_fields") else "tuple"
    for cls in (collections.OrderedDict, collections.Counter, collections.defaultdict, dict):
        if isinstance(value, cls):
            return cls.__name__
    if isinstance(value, collections.deque):
        return "deque"
    for name, namespace in NAMESPACES.items():
        if isinstance(value, namespace):
            return name
    return "list" if isinstance(value, list) else None


def entries(value: Any, kind: str) -> dict[Any, Any]:
    if kind == "pytree":
        return _flatten(value)[0]
    if kind == "dataclass":
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if kind == "namedtuple":
        return dict(zip_exactly(value._fields, value))
    if kind in NAMESPACES:
        return dict(vars(value))
    return dict(enumerate(value) if kind in SEQUENCES else value.items())


def unsaved_attributes(value: Any, kind: str) -> list[str]:
    """What a registered dataclass, or one that is also a dict, adds to its fields."""
    if kind == "pytree":
        return list(records.extras(value)) if dataclasses.is_dataclass(value) else []
    keys = value if isinstance(value, dict) else ()
    if kind == "dataclass":
        return [str(key) for key in keys if key not in value.__dataclass_fields__]
    return []


def check_size(state: Any, place: Place) -> None:
    """Refuses a state that could never be walked, as a few containers that share children make."""
    counts: dict[int, int] = {}

    def count(value: Any, place: Place) -> int:
        if id(value) not in counts:
            counts[id(value)] = 1  # This ends a cycle, which the walk then refuses.
            fields = entries(value, "dataclass") if dataclasses.is_dataclass(value) else value
            children = fields.values() if isinstance(fields, dict) else fields
            total, nesting = len(fields), set(filter(_nests, set(map(type, children))))
            if nesting and len(place.keys) <= MAX_DEPTH:
                for key, child in fields.items() if isinstance(fields, dict) else enumerate(fields):
                    total += count(child, place.child(key)) if type(child) in nesting else 0
            if total > _MAX_VALUES:
                reason = (
                    f"holds over {_MAX_VALUES:,} values, counting a shared container once for each "
                    "place that it is in."
                )
                remedy = "Save shared parts once, or put the values in arrays."
                raise place.unsupported(Refusal(reason, remedy))
            counts[id(value)] = total
        return counts[id(value)]

    if _nests(type(state)):
        count(state, place)


def _nests(cls: type) -> bool:
    return issubclass(cls, (dict, list, tuple, collections.deque)) or dataclasses.is_dataclass(cls)


def _flatten(pytree: Any) -> tuple[dict[Any, Any], Any]:
    """A pytree's own children, by their keys if those are plain and distinct, else by position."""
    flatten = sys.modules["jax"].tree_util.tree_flatten_with_path
    visits = itertools.count()  # JAX's first visit is to the pytree itself.
    children, structure = flatten(pytree, is_leaf=lambda _: next(visits) > 0)
    keys = [
        next((getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name)), key)
        for (key,), _ in children
    ]
    if not all(map(scalars.is_scalar, keys)) or len(set(keys)) < len(keys):
        keys = list(range(len(keys)))
    return {key: child for key, (_, child) in zip_exactly(keys, children)}, structure


def details(value: Any, kind: str) -> dict[str, Any]:
    """What `maker` needs beyond the entries."""
    if kind in RECORDS or (kind == "pytree" and dataclasses.is_dataclass(value)):
        return {"name": scalars.encode(type(value).__name__), "class": class_of(value)}
    if kind == "deque":
        return {"maxlen": value.maxlen}
    if kind == "defaultdict" and value.default_factory in _FACTORIES.values():
        return {"default": value.default_factory.__name__}
    return {}


def class_of(value: Any) -> list[Any]:
    return [scalars.encode(str(type(value).__module__)), scalars.encode(type(value).__qualname__)]


def maker(node: dict[str, Any], keys: list[Any]) -> Callable[[dict[Any, Any]], Any]:
    """Makes a node's container from its entries, for when there is no target to go by."""
    kind = node["kind"]
    if kind in RECORDS or (kind == "dict" and "class" in node):
        where = tuple(map(scalars.decode, node.get("class", ())))
        count = node.get("fields", len(keys)) if kind == "dataclass" else len(keys)
        aliases = tuple((keys[extra], keys[field]) for extra, field in node.get("aliases", ()))
        return records.maker(kind, scalars.decode(node["name"]), where, tuple(keys), count, aliases)
    if kind in NAMESPACES:
        if not all(type(key) is str for key in keys):
            raise TypeError("an attribute has a name that is not text")
        return lambda items: refill(NAMESPACES[kind](), kind, items, in_place=True)
    if kind == "deque":
        maxlen = collections.deque(maxlen=node["maxlen"]).maxlen
        return lambda items: collections.deque(items.values(), maxlen)
    if kind == "defaultdict":
        return functools.partial(collections.defaultdict, _FACTORIES.get(node.get("default", "")))
    if kind in SEQUENCES:
        return lambda items: (list if kind == "list" else tuple)(items.values())
    return {"OrderedDict": collections.OrderedDict, "Counter": collections.Counter}.get(kind, dict)


def may_copy(target: Any, kind: str) -> bool:
    """Whether `refill` runs code of the user's, which may look at the values of the items."""
    is_stock = type(target).__module__ in ("builtins", "collections")
    return not (is_stock or kind in RECORDS or kind in NAMESPACES)


def refill(target: Any, kind: str, items: dict[Any, Any], in_place: bool) -> Any:
    """A container of the target's own type that holds `items`: itself, if allowed and mutable."""
    if kind == "pytree":
        own, structure = _flatten(target)
        return structure.unflatten([items[key] for key in own])
    if kind == "tuple":
        return tuple(items.values())
    if kind == "namedtuple":
        return target._replace(**items)
    if not in_place or (kind == "dataclass" and target.__dataclass_params__.frozen):
        target = copy.copy(target)
    if kind == "dataclass":
        for name, item in items.items():
            if name in target.__dataclass_fields__:
                object.__setattr__(target, name, item)
            else:
                records.set_attribute(target, name, item)
        return target
    if kind in NAMESPACES:
        vars(target).update(items)
        return target
    target.clear()
    if kind in SEQUENCES:
        target.extend(items.values())
    else:
        for key, item in items.items():
            target[key] = item
    return target
