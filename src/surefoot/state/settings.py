"""Paths, enums and times, as the parts from which they are made again."""

from __future__ import annotations

import contextlib
import datetime
import enum
import functools
import pathlib
import sys
from collections.abc import Callable
from typing import Any

from surefoot.state import classes

_PATHS: dict[type, str] = {
    pathlib.PosixPath: "",  # A concrete path is made again for the system that loads it.
    pathlib.WindowsPath: "",
    pathlib.PurePosixPath: "posix",
    pathlib.PureWindowsPath: "windows",
}
_PATH_MAKERS = {
    "": pathlib.Path,
    "posix": pathlib.PurePosixPath,
    "windows": pathlib.PureWindowsPath,
}
# Subclasses are left out. That of a path may be a URL, and that of a time may be finer.
TYPES = {*_PATHS, datetime.datetime, datetime.date, datetime.time, datetime.timedelta}


def take_apart(value: Any) -> tuple[str, list[Any]]:
    """The kind, and plain parts."""
    cls = type(value)
    if isinstance(value, enum.Enum):
        plain = value._value_ if type(value._value_) in (bool, int, float, str) else None
        is_named = cls.__members__.get(value._name_) is value  # A union of flags is not.
        return "enum", [cls.__module__, cls.__qualname__, value._name_ if is_named else None, plain]
    if cls in _PATHS:
        return "path", [_PATHS[cls], value.as_posix()]
    if cls is datetime.timedelta:
        return "timedelta", [value.days, value.seconds, value.microseconds]
    if cls is datetime.date:
        return "date", [value.isoformat()]
    return cls.__name__, [value.isoformat(), value.fold, *_zone(value.tzinfo)]


def loses_zone(value: Any) -> bool:
    """Whether it is a time whose zone is another library's, and is kept only as an offset."""
    zone = value.tzinfo if isinstance(value, (datetime.datetime, datetime.time)) else None
    return zone is not None and _zone(zone) == [None, None]


def _zone(zone: Any) -> list[str | None]:
    if type(zone) is datetime.timezone:
        return [None, zone.tzname(None)]
    is_named = type(zone) is getattr(sys.modules.get("zoneinfo"), "ZoneInfo", None)
    return [zone.key if is_named else None, None]


def _time(cls: Any, text: str, fold: int, key: str | None, name: str | None) -> Any:
    value = cls.fromisoformat(text).replace(fold=fold)
    if key:
        import zoneinfo

        # Windows has no list of zones, and the offset gives the same instant.
        with contextlib.suppress(zoneinfo.ZoneInfoNotFoundError, OSError):
            return value.replace(tzinfo=zoneinfo.ZoneInfo(key))
    if name and name != value.tzname():
        return value.replace(tzinfo=datetime.timezone(value.utcoffset(), name))
    return value


def member_of(cls: Any, name: str | None, value: Any) -> Any:
    """None if the enum has no such member."""
    if name is not None:
        return cls.__members__.get(name)
    with contextlib.suppress(TypeError, ValueError):
        if issubclass(cls, enum.Flag):  # This passes over any `_missing_` of the class's own.
            made = cls._value2member_map_.get(value)
            return vars(enum.Flag)["_missing_"].__func__(cls, value) if made is None else made
    return None


def _member(module: str, qualified: str, name: str | None, value: Any) -> Any:
    def fits(cls: type) -> bool:
        return issubclass(cls, enum.Enum) and member_of(cls, name, value) is not None

    if cls := classes.find(module, qualified, fits):
        return member_of(cls, name, value)
    return _stand_in(qualified.rpartition(".")[2], name, value)


@functools.lru_cache(1024)
def _stand_in(class_name: str, name: str | None, value: Any) -> Any:
    make: Any = enum.Enum
    cls = make(class_name, {name or "unnamed": name if value is None else value})
    setattr(cls, classes.STAND_IN, True)
    (member,) = cls
    return member


MAKERS: dict[str, Callable[..., Any]] = {
    "enum": _member,
    "path": lambda system, text: _PATH_MAKERS[system](text),
    "timedelta": datetime.timedelta,
    "date": datetime.date.fromisoformat,
    "datetime": functools.partial(_time, datetime.datetime),
    "time": functools.partial(_time, datetime.time),
}
