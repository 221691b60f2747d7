"""Takes containers apart and puts them together. JAX's pytrees would join these."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from surefoot.state import scalars

SEQUENCES = ("list", "tuple", "deque")
MAPPINGS = ("dict", "OrderedDict", "Counter", "defaultdict")
RECORDS = ("namedtuple", "dataclass")

# A file chooses among these, and can name nothing else.
_FACTORIES = {cls.__name__: cls for cls in (bool, int, float, str, list, tuple, set, dict)}


def kind_of(value: Any) -> str | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "dataclass"
    if isinstance(value, tuple):
        return "namedtuple" if hasattr(value, "_fields") else "tuple"
    for cls in (collections.OrderedDict, collections.Counter, collections.defaultdict, dict):
        if isinstance(value, cls):
            return cls.__name__
    if isinstance(value, collections.deque):
        return "deque"
    return "list" if isinstance(value, list) else None


def entries(value: Any, kind: str) -> dict[Any, Any]:
    if kind == "dataclass":
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if kind == "namedtuple":
        return dict(zip(value._fields, value, strict=True))
    return dict(enumerate(value) if kind in SEQUENCES else value.items())


def annotations(value: Any, kind: str) -> dict[str, Any]:
    """What `maker` needs beyond the entries."""
    if kind in RECORDS:
        return {"name": scalars.encode(type(value).__name__)}
    if kind == "deque":
        return {"maxlen": value.maxlen}
    if kind == "defaultdict" and value.default_factory in _FACTORIES.values():
        return {"default": value.default_factory.__name__}
    return {}


def maker(node: dict[str, Any], keys: list[Any]) -> Callable[[dict[Any, Any]], Any]:
    """Makes a node's container from its entries, for when there is no target to go by."""
    kind = node["kind"]
    if kind in RECORDS:
        cls = _stand_in(kind, scalars.decode(node["name"]), tuple(keys))
        return lambda items: cls(*items.values())
    if kind == "deque":
        maxlen = collections.deque(maxlen=node["maxlen"]).maxlen
        return lambda items: collections.deque(items.values(), maxlen)
    if kind == "defaultdict":
        return functools.partial(collections.defaultdict, _FACTORIES.get(node.get("default", "")))
    if kind in SEQUENCES:
        return lambda items: (list if kind == "list" else tuple)(items.values())
    return {"OrderedDict": collections.OrderedDict, "Counter": collections.Counter}.get(kind, dict)


@functools.lru_cache(256)
def _stand_in(kind: str, name: str, fields: tuple[str, ...]) -> Any:
    """A new class with the same fields. Both makers refuse a field that is not an identifier."""
    name = name if name.isidentifier() else "Record"
    if kind == "namedtuple":
        return collections.namedtuple(name, fields, rename=True)
    return dataclasses.make_dataclass(name, fields)


def refill(target: Any, kind: str, items: dict[Any, Any], in_place: bool) -> Any:
    """A container of the target's own type that holds `items`: itself, if allowed and mutable."""
    if kind == "tuple":
        return tuple(items.values())
    if kind == "namedtuple":
        return target._replace(**items)
    if not in_place or (kind == "dataclass" and target.__dataclass_params__.frozen):
        target = copy.copy(target)
    if kind == "dataclass":
        for name, item in items.items():
            object.__setattr__(target, name, item)
        return target
    target.clear()
    if kind in SEQUENCES:
        target.extend(items.values())
    else:
        for key, item in items.items():
            target[key] = item
    return target
