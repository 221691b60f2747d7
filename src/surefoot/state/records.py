"""Makes records and subclasses of containers again, where the target has none to fill."""

import collections
import contextlib
import dataclasses
import functools
from typing import Any

from surefoot.state import classes

STALE = object()  # in place of a cached property's value, which is to be worked out again

# Python, PyTorch and TensorFlow each put attributes of their own on containers.
_BOOKKEEPING = ("__", "_metadata", "_self_")


class Maker:
    """Called, it makes a look-alike. `own` prefers the program's class."""

    def __init__(
        self, kind: str, name: str, where: Any, keys: tuple[str, ...], count: int, aliases: Any = ()
    ) -> None:
        """The first `count` of `keys` are fields. `where` is the module and the qualified name.

        `aliases` pairs each attribute that was the very object of a field with that field.
        """
        self._kind, self._fields, self.extras = kind, keys[:count], keys[count:]
        self.aliases: dict[str, str] = dict(aliases)
        self._module: Any = where[0] if where else None
        self._name: Any = where[1] if where else name
        if not all(type(each) is str for each in (self._module or "", self._name, *self.extras)):
            raise TypeError("a class or an attribute has a name that is not text")
        self._stand_in = None if kind == "dict" else _stand_in(kind, name, self._fields)

    def __call__(self, items: dict[Any, Any]) -> Any:
        return self._make(self._stand_in, items) if self._stand_in else dict(items)

    def own(self, items: dict[Any, Any]) -> Any:
        # A class may lack a slot for an attribute, or have a base that `object` cannot make.
        with contextlib.suppress(AttributeError, TypeError):
            if (
                self._class
                and tuple(key for key in items if key not in self.extras) == self._fields
            ):
                return self._make(self._class, items)
        return self(items)

    @functools.cached_property
    def _class(self) -> Any:
        return classes.find(self._module, self._name, self._fits)

    def _fits(self, cls: type) -> bool:
        if self._kind == "namedtuple":
            return issubclass(cls, tuple) and getattr(cls, "_fields", None) == self._fields
        if not dataclasses.is_dataclass(cls):
            return False
        # A field that `__init__` does not take may never have been set.
        fields = dataclasses.fields(cls)
        needed = {field.name for field in fields if field.init}
        return needed <= set(self._fields) <= {field.name for field in fields}

    def _make(self, cls: Any, items: dict[Any, Any]) -> Any:
        if self._kind == "namedtuple":
            return tuple.__new__(cls, items.values())
        made = object.__new__(cls)
        for name, item in with_aliases(items, self.aliases).items():
            set_attribute(made, name, item)
        return made


class Subclass:
    """Given its attributes, it gives a function from a container to one that has them too."""

    def __init__(self, where: Any, names: tuple[str, ...], aliases: dict[str, Any]) -> None:
        (self._module, self._name), self.extras, self.aliases = where, names, aliases
        if not all(type(each) is str for each in (*where, *names)):
            raise TypeError("a class or an attribute has a name that is not text")

    def __call__(self, attributes: dict[str, Any]) -> Any:
        return functools.partial(self._look_alike, attributes)

    def own(self, attributes: dict[str, Any]) -> Any:
        def make(value: Any) -> Any:
            with contextlib.suppress(AttributeError, TypeError):  # As for a record.
                base = type(value)
                if cls := classes.find(self._module, self._name, lambda c: base in c.__mro__):
                    return self._make(cls, attributes, value)
            return self._look_alike(attributes, value)

        return make

    def _look_alike(self, attributes: dict[str, Any], value: Any) -> Any:
        cls = _stand_in_subclass(self._name.rpartition(".")[2], value.__class__)
        return self._make(cls, attributes, value)

    def _make(self, cls: Any, attributes: dict[str, Any], value: Any) -> Any:
        """Only the methods of the built-in class are called."""
        base: Any = type(value)
        made = tuple.__new__(cls, value) if isinstance(value, tuple) else base.__new__(cls)
        if base is collections.defaultdict:
            base.__init__(made, value.default_factory)
        if isinstance(value, dict):
            for key, item in value.items():
                base.__setitem__(made, key, item)
        elif not isinstance(value, tuple):
            base.__init__(made, value, *[value.maxlen] if base is collections.deque else ())
        keys = getattr(base, "_fields", range(len(value)))
        items = value if isinstance(value, dict) else dict(zip(keys, value))
        shared = {name: items[key] for name, key in self.aliases.items() if key in items}
        for name, item in (attributes | shared).items():
            set_attribute(made, name, item)
        return made


def tuple_like(target: Any, items: Any) -> Any:
    """The tuple `items` with the class and the attributes of `target`, if that can have any."""
    if not type(target).__dictoffset__:
        return items
    with contextlib.suppress(TypeError):  # A class that is written in C may refuse.
        items = tuple.__new__(type(target), items)
        vars(items).update(vars(target))
    return items


@functools.lru_cache(256)
def _stand_in_subclass(name: str, base: type) -> type:
    return type(name if name.isidentifier() else "Subclass", (base,), {classes.STAND_IN: True})


def with_aliases(items: dict[Any, Any], aliases: dict[str, str]) -> dict[Any, Any]:
    shared = {name: items[field] for name, field in aliases.items() if field in items}
    return items | shared if shared else items


def is_cached(record: Any, name: str) -> bool:
    return isinstance(getattr(type(record), name, None), functools.cached_property)


def set_attribute(record: Any, name: str, value: Any) -> None:
    """Runs no setter of the class's own."""
    slot = next((vars(cls)[name] for cls in type(record).__mro__ if name in vars(cls)), None)
    if type(slot).__name__ == "member_descriptor":
        slot.__set__(record, value)  # type: ignore[union-attr]
    elif value is STALE:
        object.__getattribute__(record, "__dict__").pop(name, None)
    else:
        object.__getattribute__(record, "__dict__")[name] = value


def can_hold(record: Any, name: str) -> bool:
    cls: Any = type(record)
    return bool(cls.__dictoffset__) or name in _slots(cls)


def extras(record: Any) -> dict[str, Any]:
    """A dataclass's attributes that are not fields, or a container's that are not its items."""
    cls: Any = type(record)
    found = dict(record.__dict__) if cls.__dictoffset__ else {}
    # A tuple has no slots. What looks like them, as in `time.struct_time`, are its items.
    for name in () if isinstance(record, tuple) else _slots(cls):
        with contextlib.suppress(AttributeError):
            found[name] = getattr(record, name)
    if not dataclasses.is_dataclass(record):
        items = record if isinstance(record, dict) else {}  # Some repeat their keys as attributes.
        return {
            name: value
            for name, value in found.items()
            if dict.get(items, name, STALE) is not value and not name.startswith(_BOOKKEEPING)
        }
    fields = _field_names(cls)
    return {k: v for k, v in found.items() if k not in fields and not k.startswith("__")}


def repeated_items(container: Any) -> list[str]:
    """The keys whose items a dict also has as attributes, which are not saved a second time."""
    if not (isinstance(container, dict) and type(container).__dictoffset__):
        return []
    own = (item for item in vars(container).items() if type(item[0]) is str)
    return [name for name, value in own if dict.get(container, name, STALE) is value]


@functools.lru_cache(256)
def _field_names(cls: Any) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(cls))


@functools.lru_cache(256)
def _slots(cls: Any) -> list[str]:
    bases = (base for base in cls.__mro__ if base is not collections.defaultdict)
    members = (item for base in bases for item in vars(base).items())
    return [name for name, member in members if type(member).__name__ == "member_descriptor"]


maker = functools.lru_cache(256)(Maker)


@functools.lru_cache(256)
def _stand_in(kind: str, name: str, fields: tuple[str, ...]) -> Any:
    """A new class with the same fields. Both makers refuse a field that is not an identifier."""
    name = name if name.isidentifier() else "Record"
    make_tuple: Any = collections.namedtuple
    if kind == "namedtuple":
        cls = make_tuple(name, fields, rename=True)
    else:
        cls = dataclasses.make_dataclass(name, fields)
        cls(*[None] * len(fields))  # A field such as `__class__` fails before anything is loaded.
    setattr(cls, classes.STAND_IN, True)
    return cls
