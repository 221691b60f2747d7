"""Values that live in the tree itself, as JSON that any strict parser reads without loss."""

from __future__ import annotations

import base64
import enum
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from surefoot.state import elements, settings
from surefoot.state.places import MAX_DEPTH, Refusal

_TYPES = (type(None), int, float, complex, str, bytes, np.generic, range, set, frozenset)
_EXACT = {*_TYPES, bool, *settings.TYPES}


def is_scalar(value: Any) -> bool:
    return type(value) in _EXACT or isinstance(value, (*_TYPES, enum.Enum))


def loss_in(value: Any) -> str | None:
    """What a scalar, or a key, will lack when it comes back."""
    members = value if isinstance(value, (tuple, set, frozenset)) else ()
    if inner := next(filter(None, map(loss_in, members)), None):
        return inner
    if type(value) in _EXACT or type(value) is tuple or isinstance(value, enum.Enum):
        return "a time zone, but for its offset" if settings.loses_zone(value) else None
    if isinstance(value, np.generic) and not isinstance(value, (str, bytes)):
        return None
    return f"the class of a {type(value).__name__}, which comes back as its built-in base"


def encode(value: Any, depth: int = 0) -> Any:
    """Encodes a scalar, or a dict's key, which may also be a tuple of scalars."""
    if type(value) is float and math.isfinite(value):  # Long lists are mostly floats.
        return value
    if type(value) is str and value.isascii():  # Nearly every key is ASCII text.
        return value
    if depth > MAX_DEPTH or not (is_scalar(value) or isinstance(value, tuple)):
        raise Refusal(
            f"has a key or set member of type {type(value).__name__}.",
            "Use strings, numbers or shallow tuples of them.",
        )
    if value is None or isinstance(value, bool):
        return value
    if type(value) in settings.TYPES or isinstance(value, enum.Enum):
        kind, parts = settings.take_apart(value)
        return _node(kind, [encode(part) for part in parts])
    if isinstance(value, str):
        try:
            return value.encode().decode()  # This also turns a subclass into a plain `str`.
        except UnicodeEncodeError:
            return _node("str", _base64(value.encode("utf-8", "surrogatepass")))
    if isinstance(value, bytes):
        return _node("bytes", _base64(value))
    if isinstance(value, np.generic):
        data = np.asarray(value).astype(value.dtype.newbyteorder("<")).tobytes()
        return _node("numpy", [elements.name_of(value.dtype), _base64(data)])
    if isinstance(value, int):
        return int(value) if abs(value) < 2**53 else _node("int", hex(value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else _node("float", str(float(value)))
    if isinstance(value, complex):
        return _node("complex", [encode(value.real), encode(value.imag)])
    if isinstance(value, range):
        return _node("range", [encode(n) for n in (value.start, value.stop, value.step)])
    kind = "key" if isinstance(value, tuple) else "set" if isinstance(value, set) else "frozenset"
    return _node(kind, [encode(item, depth + 1) for item in value])


def decode(node: Any) -> Any:
    if node is None or isinstance(node, (int, float, str)):
        return node
    return DECODERS[node["kind"]](node["value"])


def _node(kind: str, value: Any) -> dict[str, Any]:
    return {"kind": kind, "value": value}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _numpy(value: list[str]) -> Any:
    name, data = value
    dtype = elements.find(name)
    if dtype is None:
        return _bytes(data)
    (scalar,) = np.frombuffer(bytearray(_bytes(data)), dtype)
    return scalar


def _setting(make: Callable[..., Any], parts: list[Any]) -> Any:
    return make(*map(decode, parts))


DECODERS: dict[str, Callable[[Any], Any]] = {
    **{kind: functools.partial(_setting, make) for kind, make in settings.MAKERS.items()},
    "none": lambda _: None,
    "str": lambda text: _bytes(text).decode("utf-8", "surrogatepass"),
    "bytes": _bytes,
    "numpy": _numpy,
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": lambda parts: complex(*map(decode, parts)),
    "range": lambda parts: range(*map(decode, parts)),
    "key": lambda items: tuple(map(decode, items)),
    "set": lambda items: set(map(decode, items)),
    "frozenset": lambda items: frozenset(map(decode, items)),
}
