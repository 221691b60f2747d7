"""Parses many Examples at once, by walking all of them in step with NumPy.

Only the form that TensorFlow writes is followed. Anything else, valid or not, raises `Irregular`
and is left to `example.decode`.
"""

from collections import defaultdict
from collections.abc import Container
from itertools import count
from typing import NamedTuple, TypeVar

import numpy as np

from surefoot.formats import example, protos
from surefoot.formats.dtypes import Array
from surefoot.formats.wire import MalformedError, varint

Bytes = TypeVar("Bytes", bytes, memoryview)

_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A  # The tags of length-delimited fields.
_BYTES, _FLOATS, _INTS = _FIRST, _SECOND, _THIRD
_PIECE = 16 << 10  # Numbers decoded at a time: few enough to stay in the cache.


class Irregular(Exception):
    pass


class Column(NamedTuple):
    """One feature throughout a batch."""

    rows: Array  # The records that have it, in order.
    counts: Array  # How many values each of those has.
    values: Array


def columns(records: list[bytes], wanted: Container[str] | None) -> dict[str, Column]:
    joined = b"".join(records)
    _require(joined)
    data = np.frombuffer(joined, np.uint8)
    sizes = np.fromiter(map(len, records), np.int64, len(records))
    ends = sizes.cumsum()
    tags, starts, stops = _field(data, ends - sizes)
    _require(((tags == _FIRST) & (stops == ends)).all())
    rows, starts, ends = _entries(data, starts, ends)

    tags, key_starts, key_ends = _field(data, starts)
    value_tags, starts, stops = _field(data, key_ends)
    _require(((tags == _FIRST) & (value_tags == _SECOND) & (stops == ends)).all())
    kinds, lists, stops = _field(data, starts)
    typed = starts < ends
    _require(((stops == ends) | ~typed).all())
    tags, starts, stops = _field(data, lists)
    empty = lists >= ends
    _require((empty | ((tags == _FIRST) & (stops <= ends))).all())
    single = ~empty & (stops == ends)
    starts = np.where(empty, ends, starts)

    numbers: dict[bytes, int] = defaultdict(count().__next__)
    keys = np.fromiter(map(numbers.__getitem__, _cut(joined, key_starts, key_ends)), np.int64)
    order = np.lexsort((rows, keys))
    _require((np.diff((keys * len(records) + rows)[order]) > 0).all())  # No key comes twice.
    bounds = np.bincount(keys).cumsum().tolist()
    found = {}
    for key, first, last in zip(numbers, [0, *bounds], bounds, strict=False):
        name, own = example.name_of(key), order[first:last]
        if wanted is not None and name not in wanted:
            continue
        kind = kinds[own[0]]
        _require((typed[own] & (kinds[own] == kind)).all())
        if kind == _BYTES and not single[own].all():
            counts, values = _many_strings(_cut(joined, lists[own], ends[own]))
        elif kind == _BYTES:
            counts = np.ones(len(own), np.int64)
            values = example.objects(_cut(joined, starts[own], ends[own]))
        else:
            _require(kind in (_FLOATS, _INTS) and (single[own] | empty[own]).all())
            runs = bytearray().join(_cut(memoryview(joined), starts[own], ends[own]))
            counts, values = (_floats if kind == _FLOATS else _ints)(runs, ends[own] - starts[own])
        found[name] = Column(rows[own], counts, values)
    return found


def _require(condition: object) -> None:
    if not condition:
        raise Irregular


def _field(data: Array, places: Array) -> tuple[Array, Array, Array]:
    """The tag, start and end of the field at each place. What is no field gives nonsense."""
    digits = data.take(places + 1, mode="clip").astype(np.int64)
    starts, lengths, more = places + 2, digits & 0x7F, digits >> 7
    for shift in (7, 14, 21, 28):
        if not more.any():
            break
        digits = data.take(starts, mode="clip") * more
        starts += more
        lengths |= (digits & 0x7F) << shift
        more = digits >> 7
    else:
        lengths |= more << 40
    return data.take(places, mode="clip"), starts, starts + lengths


def _entries(data: Array, places: Array, ends: Array) -> tuple[Array, Array, Array]:
    """The record, start and end of every entry of every map."""
    rows = np.arange(len(places))
    found = []
    while True:
        if not (going := places < ends).all():
            rows, places, ends = rows[going], places[going], ends[going]
            if not len(rows):
                break
        tags, starts, places = _field(data, places)
        _require(((tags == _FIRST) & (places <= ends)).all())
        found.append((rows, starts, places))
    _require(found)
    rows, starts, ends = map(np.concatenate, zip(*found, strict=True))
    return rows, starts, ends


def _cut(joined: Bytes, starts: Array, ends: Array) -> list[Bytes]:
    return [joined[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]


def _floats(runs: bytearray, sizes: Array) -> tuple[Array, Array]:
    _require(not (sizes & 3).any())
    return sizes >> 2, np.frombuffer(runs, "<f4").astype(np.float32, copy=False)


def _ints(runs: bytearray, sizes: Array) -> tuple[Array, Array]:
    size = len(runs)
    runs += bytes(3)  # So that a word can be read at every byte.
    digits = np.frombuffer(runs, np.uint8, size)
    is_last = digits < 0x80
    if is_last.all():
        return sizes, digits.astype(np.int64)
    ends = sizes.cumsum()
    _require(is_last[ends[sizes > 0] - 1].all())
    values = np.flatnonzero(is_last).astype(np.int64, copy=False)
    counts = np.diff(values.searchsorted(ends), prepend=0)
    # Each piece of `values` holds where its numbers end, until the numbers take their place.
    start = 0
    for first in range(0, len(values), _PIECE):
        piece = values[first : first + _PIECE]
        end = int(piece[-1]) + 1
        piece[:] = _varints(runs, start, end, piece)
        start = end
    return counts, values


def _varints(runs: bytearray, start: int, end: int, lasts: Array) -> Array:
    starts = np.concatenate(([0], lasts[:-1] + (1 - start)))
    words: Array = np.ndarray(end - start, "<u4", runs, start, (1,)).take(starts)
    stops = ~words & np.uint32(0x80808080)
    if stops.all():  # Every number fits four bytes: drop what follows it, and close up the rest.
        words &= stops ^ (stops - 1)
        words = words & 0x007F007F | (words & 0x7F007F00) >> 1
        return words & 0x3FFF | (words & 0x3FFF0000) >> 2
    try:
        run = b"\n" + varint(end - start) + runs[start:end]
        return np.array(protos.parse(example.messages.Int64List, run).value, np.int64)
    except MalformedError:
        raise Irregular from None


def _many_strings(lists: list[bytes]) -> tuple[Array, Array]:
    try:
        parsed = [protos.parse(example.messages.BytesList, each) for each in lists]
    except MalformedError:
        raise Irregular from None
    # Alone, a list can end on a stray tag that protobuf 3.19 would refuse inside its record.
    _require([each.ByteSize() for each in parsed] == list(map(len, lists)))
    counts = np.fromiter((len(each.value) for each in parsed), np.int64)
    return counts, example.objects([item for each in parsed for item in each.value])
