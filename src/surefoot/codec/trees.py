"""The tree in another library's file: ordinary Python values, with a `Slot` for each tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from surefoot.codec.wire import RefusedError
from surefoot.runtime.wording import printable

MAX_DEPTH = 60  # A folder puts its files' trees one level down, and a state may be 64 deep.
MAX_VALUES = 2_000_000


class Slot:
    """The place of a tensor. `origin` names the framework whose array it was, if that is known.

    `dtype` is its real type if it is read as bytes, and `strings` is how its array held text.
    """

    __slots__ = ("dtype", "name", "origin", "strings")

    def __init__(
        self, name: str, origin: str | None = None, dtype: str | None = None, strings: str = "bytes"
    ) -> None:
        self.name, self.origin, self.dtype, self.strings = name, origin, dtype, strings

    def renamed(self, name: str) -> Slot:
        return Slot(name, self.origin, self.dtype, self.strings)


class StandIn(dict[Any, Any]):
    """What a pickle held of an object whose class was never imported. `type` names that class."""

    def __init__(self, type: str, entries: Any = ()) -> None:
        super().__init__(entries)
        self.type = type

    def __repr__(self) -> str:
        return f"<stand-in for {printable(self.type)} {super().__repr__()}>"


class Plain(NamedTuple):
    """A `Stored.tree` that is not JSON.

    It holds scalars, `Slot`, `StandIn`, list, tuple, dict, Counter and OrderedDict, the last with
    PyTorch's `_metadata`. It has no cycle, and keeps within `MAX_DEPTH` and `MAX_VALUES`.
    """

    value: Any
    # "jax" or "keras", whose files name the parts of a live object in ways of their own.
    dialect: str = ""


def too_deep() -> RefusedError:
    return RefusedError(f"it is nested past the limit of {MAX_DEPTH} levels")


def too_many() -> RefusedError:
    return RefusedError(f"it is over the limit of {MAX_VALUES:,} values")


def rebuild(value: Any, leaf: Callable[[Any, tuple[Any, ...]], Any]) -> Any:
    """A copy of the containers in `value`, with `leaf(item, keys)` in place of everything else."""
    count = 0

    def visit(value: Any, keys: tuple[Any, ...]) -> Any:
        nonlocal count
        if not isinstance(value, (dict, list, tuple)):
            return leaf(value, keys)
        if len(keys) >= MAX_DEPTH:
            raise too_deep()
        if (count := count + len(value)) > MAX_VALUES:
            raise too_many()
        if not isinstance(value, dict):
            return type(value)(visit(item, (*keys, n)) for n, item in enumerate(value))
        copy = StandIn(value.type) if isinstance(value, StandIn) else type(value)()
        for key, item in value.items():
            copy[key] = visit(item, (*keys, key))
        if (metadata := getattr(value, "_metadata", None)) is not None:
            copy._metadata = visit(metadata, (*keys, "_metadata"))  # type: ignore[attr-defined]
        return copy

    return visit(value, ())
