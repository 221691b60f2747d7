"""Finds a class that the program has already defined. Nothing is imported or called."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

STAND_IN = "_is_stand_in"  # an attribute of the classes that take the place of those not found


def find(module: str | None, name: str, fits: Callable[[type], bool]) -> Any:
    """`name` is qualified if `module` is known. None if no class fits, or several do.

    A class may be local to a function, or have moved to another module since it was saved.
    """
    found: Any = sys.modules.get(module or "")
    for part in name.split("."):
        # `getattr` could make a lazy module import something.
        found = _namespace(found).get(part)
    if _is_class(found) and fits(found):
        return found
    fitting = list(filter(fits, _by_name().get(name.rpartition(".")[2], ())))
    same = [cls for cls in fitting if (cls.__module__, cls.__qualname__) == (module, name)]
    # A function or a notebook's cell that has run again has defined its class again.
    is_one = len({(cls.__module__, cls.__qualname__) for cls in fitting}) == 1
    return same[-1] if same else fitting[-1] if is_one else None


def forget() -> None:
    """Each load looks afresh, since the program may have defined more."""
    _by_name.cache_clear()


def _is_class(value: Any) -> bool:
    return issubclass(type(value), type)


def _namespace(value: Any) -> Any:
    if _is_class(value):
        return vars(value)
    return object.__getattribute__(value, "__dict__") if issubclass(type(value), type(sys)) else {}


@functools.lru_cache(maxsize=1)
def _by_name() -> dict[str, list[type]]:
    """The subclasses of one class come in the order in which they were defined."""
    found: dict[str, list[type]] = defaultdict(list)
    classes: list[type] = [object]
    seen = set()
    for cls in classes:  # The list grows as it is read.
        if id(cls) not in seen and not vars(cls).get(STAND_IN):
            seen.add(id(cls))
            found[cls.__name__].append(cls)
            classes += type.__subclasses__(cls)
    return found
