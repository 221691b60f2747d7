"""Parses many Examples at once, by walking all of them in step with NumPy.

Only the form that TensorFlow writes is followed. Anything else, valid or not, raises `Irregular`
and is left to `example.decode`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from itertools import count
from typing import Any, NamedTuple, TypeVar

import numpy as np

from surefoot.codec import example, protos
from surefoot.codec.dtypes import Array
from surefoot.codec.wire import MalformedError, read_varint, varint
from surefoot.runtime.compatibility import zip_exactly

Bytes = TypeVar("Bytes", bytes, memoryview)

_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A  # The tags of length-delimited fields.
_BYTES, _FLOATS, _INTS = _FIRST, _SECOND, _THIRD
# This many bytes of numbers are decoded at a time, so that they stay in the cache.
_PIECE = 64 << 10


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

    found = {}
    for key, own in _by_key(joined, rows, key_starts, key_ends, len(records)).items():
        name = example.name_of(key)
        if wanted is not None and name not in wanted:
            continue
        kind = kinds[own][0]
        _require((typed[own] & (kinds[own] == kind)).all())
        if kind == _BYTES and not single[own].all():
            counts, values = _many_strings(_cut(joined, lists[own], ends[own]))
        elif kind == _BYTES:
            counts = np.ones_like(rows[own])
            values = example.objects(_cut(joined, starts[own], ends[own]))
        else:
            _require(kind in (_FLOATS, _INTS) and (single[own] | empty[own]).all())
            counts, values = (_floats if kind == _FLOATS else _ints)(joined, starts[own], ends[own])
        found[name] = Column(rows[own], counts, values)
    return found


def _by_key(joined: bytes, rows: Array, starts: Array, ends: Array, total: int) -> dict[bytes, Any]:
    """For each key, an index that picks its entries in the order of their records."""
    if _in_one_order(joined, rows, starts, ends, total):
        keys = _cut(joined, starts[::total], ends[::total])
        _require(len(set(keys)) == len(keys))
        return {key: slice(n * total, (n + 1) * total) for n, key in enumerate(keys)}
    numbers: dict[bytes, int] = defaultdict(count().__next__)
    numbered = np.fromiter(map(numbers.__getitem__, _cut(joined, starts, ends)), np.int64)
    ranks = numbered * total + rows
    # A stable sort is the quickest on what is mostly in order.
    order = ranks.argsort(kind="stable")
    _require(np.diff(ranks[order]).all())  # No key comes twice.
    bounds = np.bincount(numbered).cumsum().tolist()
    return {key: order[a:b] for key, a, b in zip(numbers, [0, *bounds], bounds)}


def _in_one_order(joined: bytes, rows: Array, starts: Array, ends: Array, total: int) -> bool:
    """Whether all records have the same keys in the same order, as one writer's mostly do."""
    if len(rows) % total or not (rows.reshape(-1, total) == np.arange(total)).all():
        return False
    starts, sizes = starts.reshape(-1, total), (ends - starts).reshape(-1, total)
    if not (sizes == sizes[:, :1]).all():
        return False
    for own, size in zip_exactly(starts, sizes[:, 0].tolist()):
        keys = _gather(joined, own, size).tobytes()
        if keys != keys[:size] * total:
            return False
    return True


def _require(condition: object) -> None:
    if not condition:
        raise Irregular


def _field(data: Array, places: Array) -> tuple[Array, Array, Array]:
    """The tag, start and end of the field at each place. What is no field gives nonsense."""
    digits = data.take(places + 1, mode="clip").astype(np.int64)
    starts, lengths, more = places + 2, digits & 0x7F, digits >> 7
    for shift in (7, 14, 21, 28):
        if not np.count_nonzero(more):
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
    rows, starts, ends = map(np.concatenate, zip_exactly(*found))
    return rows, starts, ends


def _cut(joined: Bytes, starts: Array, ends: Array) -> list[Bytes]:
    return [joined[a:b] for a, b in zip_exactly(starts.tolist(), ends.tolist())]


def _gather(joined: bytes, starts: Array, size: int) -> Array:
    """Runs of one size, copied with no Python object for each."""
    return np.ndarray(len(joined) - size + 1, f"V{size}", joined, 0, (1,))[starts]


def _floats(joined: bytes, starts: Array, ends: Array) -> tuple[Array, Array]:
    sizes = ends - starts
    _require(not (sizes & 3).any())
    if (size := int(sizes[0])) and (sizes == size).all():
        runs: Any = _gather(joined, starts, size)
    else:
        runs = bytearray().join(_cut(memoryview(joined), starts, ends))
    return sizes >> 2, np.frombuffer(runs, "<f4").astype(np.float32, copy=False)


def _ints(joined: bytes, starts: Array, ends: Array) -> tuple[Array, Array]:
    sizes = ends - starts
    if (labels := _one_each(joined, starts, sizes)) is not None:
        return np.ones_like(sizes), labels
    # The zero makes the first number follow an end like any other, and the rest complete a word.
    runs = b"".join([b"\0", *_cut(memoryview(joined), starts, ends), bytes(3)])
    digits = np.frombuffer(runs, np.uint8)[:-3]
    is_last = digits < 0x80
    total = np.count_nonzero(is_last) - 1
    if total == len(digits) - 1:
        return sizes, digits[1:].astype(np.int64)
    ends = sizes.cumsum()
    _require(is_last[ends].all())
    values, totals, done = np.empty(total, np.int64), np.zeros_like(ends), 0
    for first in range(0, len(digits) - 1, _PIECE):
        (places,) = is_last[:-1][first : first + _PIECE].nonzero()
        if len(places):
            values[done : done + len(places)] = _varints(memoryview(runs)[first + 1 :], places)
        ending = slice(*ends.searchsorted((first, first + _PIECE), "right"))
        totals[ending] = done + places.searchsorted(ends[ending] - first)
        done += len(places)
    return np.diff(totals, prepend=0), values


def _one_each(joined: bytes, starts: Array, sizes: Array) -> Array | None:
    """For the commonest case, such as a label: each run is one number of up to eight bytes."""
    if sizes.min() < 1 or (longest := int(sizes.max())) > 8:
        return None
    places = np.arange(longest)[:, None]
    digits = np.frombuffer(joined, np.uint8).take(starts + places, mode="clip") * (places < sizes)
    if not ((digits > 0x7F) == (places < sizes - 1)).all():
        return None
    values: Array = ((digits & 0x7F).astype(np.int64) << 7 * places).sum(axis=0)
    return values


def _varints(run: memoryview, starts: Array) -> Array:
    """Works in place, since fresh arrays for each step take a third longer."""
    last = int(starts[-1])
    words: Array = np.ndarray(last + 1, "<u4", run, 0, (1,)).take(starts, mode="wrap")
    spare = words | 0x7F7F7F7F
    if spare.max() < 0xFFFFFFFF:  # Every number ends within its word.
        spare ^= spare + 1  # The carry stops in the number's last byte.
        words &= spare
        words &= 0x7F7F7F7F
        np.bitwise_and(words, 0x7F007F00, out=spare)  # Close up each pair of bytes,
        spare >>= 1
        words -= spare
        np.right_shift(words, 16, out=spare)  # and then the two pairs.
        spare *= (1 << 16) - (1 << 14)
        words -= spare
        return words
    try:
        run = run[starts[0] : read_varint(run, last)[1]]
        packed = b"\n" + varint(len(run)) + run
        return np.array(protos.parse(example.messages.Int64List, packed).value, np.int64)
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
