"""Turns an inert pickle into plain values, a `View` for each tensor, and stand-ins for the rest."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from surefoot.codec import trees, views
from surefoot.codec.dtypes import BY_NAME, numpy_dtype
from surefoot.codec.trees import MAX_DEPTH, MAX_VALUES, StandIn
from surefoot.codec.unpickler import MAX_INSTRUCTIONS, WRONG_FORM, Call, Name, unpickle
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import byte_size

MAX_SIZE = 1 << 30  # of a pickle, which is read into memory
FREE_GROWTH, MAX_RATIO = 32 << 20, 20  # for a pickle that is compressed, or that repeats its bytes
MAX_KEY = 256  # values in one key of a dict, and keys that share one hash

# A builder gives the value of a call. If the call has another form, that becomes a stand-in.
Builder = Callable[["Converter", Call], Any]

_NUMBERS = (int, float, bool, type(None))
_SCALARS = (*_NUMBERS, str, bytes, complex, range, frozenset, np.generic)


def read(data: bytes, limit: int = MAX_INSTRUCTIONS) -> Any:
    """The tree in a bare pickle. Raises `MalformedError`, or `RefusedError` past a limit."""
    value = Converter(len(data)).convert(unpickle(data, 0, limit).value)
    return trees.rebuild(value, lambda leaf, _: leaf)


def check_size(size: int, file_size: int) -> None:
    """Refuses a pickle before it is read into memory."""
    if size > MAX_SIZE:
        raise RefusedError(f"its pickle is over the limit of {byte_size(MAX_SIZE)}")
    _check_growth(size, file_size)


def _check_growth(size: int, original: int) -> None:
    if size > FREE_GROWTH + MAX_RATIO * original:
        limit = f"{byte_size(FREE_GROWTH)} plus {MAX_RATIO} times its size"
        raise RefusedError(f"its pickle would expand past the limit of {limit}")


class Converter:
    """What it gives has no cycle, but may hold one container in several places.

    An object that is met again inside itself becomes an empty stand-in there. So does any later
    mention of an object that leads into a cycle, since a web of them has countless paths.
    """

    def __init__(
        self,
        size: int,
        builders: Mapping[str, Builder] | None = None,
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        self._builders, self._constants = {**_BUILDERS, **(builders or {})}, constants or {}
        self._size = size
        self._open: set[int] = set()
        self._done: dict[int, tuple[Any, Any, int]] = {}  # the original, its value and its count
        self._hashes: dict[int, set[Any]] = collections.defaultdict(set)
        self._count = self._cycles = self._copied = 0

    def convert(self, raw: Any) -> Any:
        kind = type(raw)
        if kind is str or kind is bytes:
            self._count += len(raw) >> 10  # Long text is written out for each place that it is in.
            return raw
        if kind is Name:
            return self._constants.get(raw.name) or StandIn(raw.name)
        if kind in _NUMBERS:
            return raw
        identity = id(raw)
        if identity in self._done:
            _, value, count = self._done[identity]
            self.spend(count)
            return value
        if identity in self._open:
            self._cycles += 1
            return _mention(raw)
        if len(self._open) > MAX_DEPTH:
            raise trees.too_deep()
        count, cycles = self._count, self._cycles
        self._open.add(identity)
        try:
            value = self._build(raw) if kind is Call else kind(self.each(raw))
        finally:
            self._open.remove(identity)
        if self._cycles > cycles and isinstance(value, StandIn):
            self._done[identity] = raw, _mention(raw), 0
        else:
            self._done[identity] = raw, value, self._count - count
        return value

    def each(self, items: Any) -> list[Any]:
        if type(items) not in (list, tuple):
            raise TypeError
        self.spend(len(items))
        return [item if type(item) in _NUMBERS else self.convert(item) for item in items]

    def spend(self, values: int) -> None:
        self._count += values
        if self._count > MAX_VALUES:
            raise trees.too_many()

    def copying(self, size: int) -> None:
        self._copied += size
        _check_growth(self._copied, self._size)

    def fill(self, mapping: dict[Any, Any], pairs: list[Any]) -> Any:
        self.spend(len(pairs) // 2)
        for number, (raw, value) in enumerate(zip_exactly(pairs[::2], pairs[1::2])):
            key = self.key(raw)
            mapping[_label(raw, number) if key is _NO_KEY else key] = self.convert(value)
        return mapping

    def key(self, raw: Any) -> Any:
        """A value that is safe to hash and to print, or `_NO_KEY` for an object."""
        if type(raw) is str or (type(raw) is int and raw.bit_length() < 61):
            return self.convert(raw)
        if type(raw) is Call and raw.name not in self._builders:
            return _NO_KEY
        count, key = self._count, self.convert(raw)
        parts = [key]
        for part in parts:
            if isinstance(part, (tuple, frozenset)):
                parts.extend(part)
            elif not isinstance(part, _SCALARS) or isinstance(part, np.void):
                return _NO_KEY
            elif type(part) is int:
                count -= part.bit_length() >> 5
            if len(parts) > MAX_KEY or self._count - count > MAX_KEY:
                raise RefusedError(f"a key in it is over the limit of {MAX_KEY} values")
        try:
            alike = self._hashes[hash(key)]
        except ValueError:  # NumPy cannot hash a time that has no unit.
            return _NO_KEY
        alike.add(key)
        if len(alike) > MAX_KEY:
            raise RefusedError(f"it is over the limit of {MAX_KEY} keys with one hash")
        return key

    def _build(self, call: Call) -> Any:
        if builder := self._builders.get(call.name):
            try:
                return builder(self, call)
            except MalformedError:
                raise
            except WRONG_FORM:
                pass
        return _stand_in(self, call)


_NO_KEY = object()


def _mention(raw: Any) -> StandIn:
    return StandIn(_class_of(raw) if type(raw) is Call else f"builtins.{type(raw).__name__}")


def _label(raw: Any, number: int) -> str:
    """What stands for a key that was an object."""
    return f"<{raw.name if type(raw) is Name else _mention(raw).type} {number}>"


def _class_of(call: Call) -> str:
    is_indirect = call.name in ("copyreg._reconstructor", "copy_reg._reconstructor")
    return getattr(call.args[0], "name", "") if is_indirect and call.args else call.name


def _stand_in(converter: Converter, call: Call) -> StandIn:
    """It holds the object's attributes and entries, and its `args`, `items` or other `state`."""
    made, state = StandIn(_class_of(call)), call.state
    args = call.args if made.type == call.name else call.args[2:]
    converter.spend(3)
    if args and (len(args) > 1 or args[0] is not None):
        made["args"] = converter.convert(args)
    if call.items:
        made["items"] = converter.each(call.items)
    # An object with slots has two dicts of attributes.
    halves = state if type(state) is tuple and len(state) == 2 else (state,)
    if all(half is None or _is_dict(half) for half in halves):
        for half in filter(None, halves):
            converter.fill(made, half.pairs)
    else:
        made["state"] = converter.convert(state)
    converter.fill(made, call.pairs)
    return made


def _is_dict(raw: Any) -> bool:
    return type(raw) is Call and raw.name == "builtins.dict" and not raw.args


def _mapping(kind: type, converter: Converter, call: Call) -> Any:
    mapping = kind()
    if call.args and call.name != "collections.defaultdict":
        (first,) = call.args
        if _is_dict(first):
            converter.fill(mapping, first.pairs)
        else:  # Python 2 gave an OrderedDict a list of pairs.
            converter.spend(len(first))
            converter.fill(mapping, [part for key, value in first for part in (key, value)])
    converter.fill(mapping, call.pairs)
    if kind is collections.OrderedDict and call.state is not None:
        metadata = converter.convert(call.state).get("_metadata")
        mapping._metadata = metadata
    return mapping


def _set(kind: type, converter: Converter, call: Call) -> Any:
    members = call.args[0] if call.args else call.items
    converter.spend(len(members))
    keys = [converter.key(member) for member in members]
    return converter.each(members) if any(key is _NO_KEY for key in keys) else kind(keys)


def _bytes(converter: Converter, call: Call) -> bytes:
    """Protocol 2 spells bytes as text, and a bytearray as a call on those."""
    data = converter.convert(call.args[0]) if call.args else b""
    if type(data) is bytes:
        return data
    if type(data) is not str or call.args[1] not in ("latin1", "latin-1"):
        raise TypeError
    converter.copying(len(data))
    return data.encode("latin-1")


def _of_numbers(kind: type, converter: Converter, call: Call) -> Any:
    if len(call.args) > 3 or not all(type(n) in (int, float) for n in call.args):
        raise TypeError
    if any(type(n) is int and n.bit_length() > 64 for n in call.args):
        raise OverflowError
    return kind(*call.args)


def _dtype(converter: Converter, call: Call, depth: int = 0) -> np.dtype[Any]:
    """NumPy's own `__setstate__` trusts what it is given, so the type is made from its parts."""
    converter.spend(1)
    code, (_, order, subarray, names, fields, size, *rest) = call.args[0], call.state
    if call.name != "numpy.dtype" or depth > 8 or order not in ("<", ">", "|", "="):
        raise TypeError
    if type(code) is Name:
        if not code.name.startswith("ml_dtypes.") or order == ">":
            raise TypeError
        return numpy_dtype(BY_NAME[code.name.removeprefix("ml_dtypes.")].name)
    if type(code) is not str or len(code) > 12 or type(size) is not int:
        raise TypeError
    if subarray is not None:
        return np.dtype((_dtype(converter, subarray[0], depth + 1), _integers(subarray[1])))
    if names is not None:
        return _record(converter, fields.pairs, size, depth + 1)
    if code[0] in "mM":
        unit, count = converter.convert(rest[2][1])[:2]
        if type(count) is not int or len(unit) > 8:
            raise TypeError
        code += "" if unit == b"generic" else f"[{count}{unit.decode()}]"
    elif code[0] == "U":
        code = f"U{size // 4}"
    try:
        return views.plain_dtype(order + code)
    except RefusedError:
        raise TypeError from None


def _record(converter: Converter, pairs: list[Any], size: int, depth: int) -> np.dtype[Any]:
    converter.spend(10 * len(pairs))
    names, formats, offsets = pairs[::2], [], []
    if not all(type(name) is str and len(name) <= 1000 for name in names):
        raise TypeError
    for field, offset in pairs[1::2]:
        formats.append(_dtype(converter, field, depth))
        offsets.append(offset)
    spec: Any = {"names": names, "formats": formats, "offsets": _integers(offsets, len(offsets))}
    spec["itemsize"] = size
    dtype: np.dtype[Any] = np.dtype(spec)
    dtype.descr  # noqa: B018  # This raises for fields that overlap or are out of order.
    return dtype


def _integers(items: Any, most: int = views.MAX_AXES) -> tuple[int, ...]:
    if len(items) > most or not all(type(n) is int and 0 <= n < 1 << 62 for n in items):
        raise TypeError
    return tuple(items)


def _buffer(converter: Converter, raw: Any) -> bytes:
    data = converter.convert(raw)
    if type(data) is str:  # Python 2's bytes were taken for text, since they happened to decode.
        converter.copying(len(data))
        return data.encode()
    if type(data) is not bytes:
        raise TypeError
    return data


def _view(converter: Converter, data: Any, dtype: Any, shape: Any, is_fortran: bool) -> views.View:
    source = _buffer(converter, data)
    view = views.of_numpy(source, _dtype(converter, dtype), _integers(shape), is_fortran)
    if view.size != len(source):
        raise MalformedError("an array in its pickle has the wrong number of bytes")
    return view


def _array(converter: Converter, call: Call) -> Any:
    shape, dtype, is_fortran, data = call.state[-4:]
    if type(data) is not list:
        return _view(converter, data, dtype, shape, is_fortran is True)
    # An array of objects becomes nested lists, or its one object if it has no axes.
    items, shape = converter.each(data), _integers(shape)
    if len(items) != math.prod(shape):
        raise ValueError
    for size in shape[:0:-1] if items else ():
        converter.spend(len(items) // size)
        items = [items[start : start + size] for start in range(0, len(items), size)]
    return items if shape else items[0]


def _array_in_buffer(converter: Converter, call: Call) -> views.View:
    data, dtype, shape, order = call.args
    return _view(converter, data, dtype, shape, order == "F")


def _scalar(converter: Converter, call: Call) -> Any:
    view = _view(converter, call.args[1], call.args[0], (), False)
    assert isinstance(view.source, bytes)
    if view.stored.type is np.void:
        return view
    converter.copying(view.size)
    raw = np.frombuffer(view.source, np.uint8)
    if view.type != "string":
        return raw.view(view.stored)[0]
    text = view.array(raw, False).item()
    return text.decode("utf-8", "surrogatepass") if view.stored.kind == "U" else text


def _numpy(name: str) -> Iterable[str]:
    return f"numpy.core.{name}", f"numpy._core.{name}"


_BUILDERS: dict[str, Builder] = {
    "builtins.dict": functools.partial(_mapping, dict),
    "collections.defaultdict": functools.partial(_mapping, dict),
    "collections.OrderedDict": functools.partial(_mapping, collections.OrderedDict),
    "collections.Counter": functools.partial(_mapping, collections.Counter),
    "collections.deque": lambda converter, call: converter.each(
        call.items or (*call.args[:1], ())[0]
    ),
    "builtins.set": functools.partial(_set, set),
    "builtins.frozenset": functools.partial(_set, frozenset),
    "builtins.complex": functools.partial(_of_numbers, complex),
    "builtins.range": functools.partial(_of_numbers, range),
    "builtins.xrange": functools.partial(_of_numbers, range),
    "torch.Size": lambda converter, call: tuple(converter.each(call.args[0])),
    **dict.fromkeys(("_codecs.encode", "builtins.bytes", "builtins.bytearray"), _bytes),
    **dict.fromkeys(_numpy("multiarray._reconstruct"), _array),
    **dict.fromkeys(_numpy("numeric._frombuffer"), _array_in_buffer),
    **dict.fromkeys(_numpy("multiarray.scalar"), _scalar),
}
