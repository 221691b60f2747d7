"""Tensors that are stored in rectangular parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.wire import MalformedError
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import quoted

Extents = tuple[tuple[int, int], ...]  # start and length in each dimension; length -1 means all
Region = tuple[slice, ...]


def extents_of(message: Any) -> Extents:
    return tuple((e.start, e.length if e.HasField("length") else -1) for e in message.extent)


def key(name: bytes, extents: Extents) -> bytes:
    """The table key of one part, in TensorFlow's order-preserving code."""
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_signed(number) for extent in extents for number in extent)
    return b"\0" + escaped + b"\0\1" + rank + numbers


def _signed(value: int) -> bytes:
    size = (value if value >= 0 else ~value).bit_length() // 7 + 1
    marker = ((1 << size) - 1) << (7 * size)
    return ((value % (1 << 8 * size)) ^ marker).to_bytes(size, "big")


def region(extents: Extents, shape: tuple[int, ...]) -> Region:
    if len(extents) != len(shape):
        raise MalformedError("a slice has another rank than its tensor")
    bounds = [
        (0, size) if length == -1 else (start, start + length)
        for (start, length), size in zip_exactly(extents, shape)
    ]
    if not all(0 <= a <= b <= size for (a, b), size in zip_exactly(bounds, shape)):
        raise MalformedError("a slice lies outside its tensor")
    return tuple(slice(*bound) for bound in bounds)


def shape_of(part: Region) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in part)


def crop(array: Array, extents: Extents) -> Array:
    """A view. Axes beyond the extents are left whole."""
    return array[tuple(slice(a, a + length) for a, length in extents)] if extents else array


def overlap(first: Region, second: Region) -> Region | None:
    pairs = zip_exactly(first, second)
    both = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return both if all(span.start < span.stop for span in both) else None


def within(part: Region, outer: Region) -> Region:
    """Where a part lies, counted from the corner of a region that holds it."""
    pairs = zip_exactly(part, outer)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def cover(parts: Sequence[Region], shape: tuple[int, ...]) -> bool:
    """Whether every element is in some part. Call it only once the parts are known to exist."""
    if sum(math.prod(shape_of(part)) for part in parts) < math.prod(shape):
        return False
    if not math.prod(shape):
        return True
    # The grid has a cell for each box between the parts' edges, and not for each element.
    edges = [
        sorted({0, size, *(edge for part in parts for edge in (part[d].start, part[d].stop))})
        for d, size in enumerate(shape)
    ]
    cells = [{edge: cell for cell, edge in enumerate(axis)} for axis in edges]
    covered = np.zeros([len(axis) - 1 for axis in edges], bool)
    for part in parts:
        covered[tuple(slice(c[s.start], c[s.stop]) for c, s in zip_exactly(cells, part))] = 1
    return bool(covered.all())


def require_cover(name: str, regions: Sequence[Region], shape: tuple[int, ...]) -> None:
    if not (regions and cover(regions, shape)):
        raise MalformedError(f"the slices of {quoted(name)} leave part of it out")


def assemble(name: str, parts: Sequence[tuple[Region, Array]], info: TensorInfo) -> Array:
    """A tensor from its slices, which have been read, so its size is known to be real."""
    require_cover(name, [region for region, _ in parts], info.shape)
    first = parts[0][1]
    if first.size == math.prod(info.shape):
        return first.reshape(info.shape)
    whole = np.empty(info.shape, first.dtype)
    for region, values in parts:
        whole[region] = values
    return whole
