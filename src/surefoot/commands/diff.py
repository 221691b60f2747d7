"""`diff`: how two checkpoints differ."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from surefoot.catalog import leases
from surefoot.codec import dtypes
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.commands.contents import WEIGHTS, frozen_in, plain_values, tensor_keys
from surefoot.commands.foreign_checkpoints import kind_of
from surefoot.commands.progress import Progress
from surefoot.commands.show import as_numbers
from surefoot.commands.targets import use_entry
from surefoot.formats.base import Reader
from surefoot.runtime import threads
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import counted, quoted
from surefoot.state import digests
from surefoot.state.nodes import Frozen

_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80}


class Change(NamedTuple):
    name: str
    change: str  # added, removed, reshaped, retyped, changed or unknown
    before: TensorInfo | None
    after: TensorInfo | None
    elements: int | None = None  # how many differ
    largest: float | None = None  # absolute difference
    relative: float | None = None  # the norm of the difference over the norm of the first


class ValueChange(NamedTuple):
    name: str
    change: str  # added, removed or changed
    before: Any
    after: Any


class NaNs(NamedTuple):
    """How many elements of a tensor are NaN on each side."""

    name: str
    first: int
    second: int


class Comparison(NamedTuple):
    first: str
    second: str
    tensors: list[Change]
    values: list[ValueChange]
    same: int  # tensors
    nan: list[NaNs]
    notes: list[str]
    formats: list[str | None]  # what wrote each, if that is another library


class _Side:
    """One checkpoint's tensors and values, under the keys by which they are paired."""

    def __init__(self, reader: Reader, *, as_exported: bool) -> None:
        self._reader = reader
        self.names = tensor_keys(reader) if as_exported else {n: n for n in reader.tensors}
        self._frozen = frozen_in(reader)
        self.names |= {name: name for name in self._frozen if name not in self.names}
        self.values = plain_values(reader)
        self.nan: dict[str, int] = {}

    def info(self, key: str) -> TensorInfo | None:
        if frozen := self.frozen(key):
            return frozen.info
        return self._reader.tensors[self.names[key]] if key in self.names else None

    def frozen(self, key: str) -> Frozen | None:
        name = self.names.get(key, "")
        return None if name in self._reader.tensors else self._frozen.get(name)

    def digests(self, key: str) -> tuple[str, ...]:
        if frozen := self.frozen(key):
            return frozen.digests
        return (digests.of_bytes(map(_words, self.blocks(key))),)

    def blocks(self, key: str) -> Iterator[Array]:
        return self._reader.blocks(self.names[key])

    def count_nan(self, key: str) -> int:
        """Reads the tensor, unless comparing it has."""
        info = self.info(key)
        if info and key not in self.nan and _is_float(info.dtype) and not self.frozen(key):
            self.nan[key] = sum(map(_count_nan, self.blocks(key)))
        return self.nan.get(key, 0)

    def narrow_to(self, other: _Side) -> str | None:
        """Keeps only the subtree that has most of the other's keys, and says so."""
        starts = collections.Counter(
            key[: n + 1]
            for key in self.names
            for n, character in enumerate(key[:200])
            if character in "/." and key[n + 1 :] in other.names
        )
        start = max(starts, key=lambda each: (starts[each], each[:-1] in WEIGHTS), default="")
        if 2 * starts[start] <= len(other.names):
            return None
        self.names, before = _below(self.names, start), len(self.names)
        self.values = _below(self.values, start)
        return (
            f"Only what is under {quoted(start[:-1])} in {quoted(self._reader.path)} was compared, "
            f"which leaves out {counted(before - len(self.names), 'tensor')}."
        )


def _below(named: dict[str, Any], start: str) -> dict[str, Any]:
    return {key[len(start) :]: item for key, item in named.items() if key.startswith(start)}


def compare(first_path: str, second_path: str, progress: Progress) -> Comparison:
    a, b = (use_entry(path, lambda entry: entry) for path in (first_path, second_path))
    progress.begin(f"{a.prefix} and {b.prefix}", a.size + b.size)
    is_foreign = a.reference.format.is_foreign or b.reference.format.is_foreign
    with leases.while_reading(a.reference), leases.while_reading(b.reference):
        first, second = (_Side(progress.open(entry), as_exported=is_foreign) for entry in (a, b))
        note = None
        if is_foreign and first.names.keys().isdisjoint(second.names):
            note = first.narrow_to(second) or second.narrow_to(first)
        names = sorted({*first.names, *second.names})
        found: dict[str, Change | None] = {}
        threads.for_each(lambda name: found.setdefault(name, _change(name, first, second)), names)
        changes = [change for name in names if (change := found[name])]
        counts = [NaNs(name, first.count_nan(name), second.count_nan(name)) for name in names]
    values = _value_changes(first.values, second.values)
    nan = [each for each in counts if each.first or each.second]
    same = len(names) - len(changes)
    notes, formats = [note] if note else [], [kind_of(a), kind_of(b)]
    if frozen := sum(bool(first.frozen(name) or second.frozen(name)) for name in names):
        notes.append(f"Compared only the digests of {counted(frozen, 'frozen tensor')}.")
    return Comparison(a.path, b.path, changes, values, same, nan, notes, formats)


def _value_changes(first: dict[str, Any], second: dict[str, Any]) -> list[ValueChange]:
    changes = []
    for name in sorted({*first, *second}):
        kind = "added" if name not in first else "removed" if name not in second else "changed"
        if kind != "changed" or not _same(first[name], second[name]):
            changes.append(ValueChange(name, kind, first.get(name), second.get(name)))
    return changes


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) is type(b) and bool(a == b or (a != a and b != b))


def _change(name: str, first: _Side, second: _Side) -> Change | None:
    before, after = first.info(name), second.info(name)
    if before is None or after is None:
        return Change(name, "removed" if before else "added", before, after)
    if before.shape != after.shape:
        return Change(name, "reshaped", before, after)
    change = Change(name, "changed" if before == after else "retyped", before, after)
    if first.frozen(name) or second.frozen(name):
        return _by_digests(change, first, second)
    # `zip_exactly` also drives the second tensor to its end, where its checksum is checked.
    pairs = zip_exactly(first.blocks(name), second.blocks(name))
    numeric = [bool(dtypes.BY_NAME[info.dtype].width) for info in (before, after)]
    if all(numeric):
        change = _measured(change, pairs, first, second)
    elif not any(numeric):
        change = change._replace(elements=sum(int((a != b).sum()) for a, b in pairs))
    return change if change.elements or before != after else None


def _by_digests(change: Change, first: _Side, second: _Side) -> Change | None:
    if change.before != change.after:
        return change
    if first.digests(change.name) == second.digests(change.name):
        return None
    # The same values have other digests when they are cut into other shards.
    are_shards = any(each.is_sharded for s in (first, second) if (each := s.frozen(change.name)))
    return change._replace(change="unknown") if are_shards else change


def _measured(
    change: Change, pairs: Iterable[tuple[Array, Array]], one: _Side, other: _Side
) -> Change:
    name, elements, largest, distance, size = change.name, 0, 0.0, 0.0, 0.0
    one.nan[name] = other.nan[name] = 0
    equal: set[int] = set()
    with np.errstate(all="ignore"):
        for number, (first, second) in enumerate(pairs):
            one.nan[name] += (count := _count_nan(first))
            if _have_same_bytes(first, second):
                other.nan[name] += count
                equal.add(number)
                continue
            other.nan[name] += _count_nan(second)
            size += _squared_norm(first)
            if first.dtype == second.dtype:  # Only where the bits differ can the values.
                unlike = np.flatnonzero(_words(first) != _words(second))
                if first.itemsize <= 8 and len(unlike) < len(first) // 2:
                    first, second = first[unlike], second[unlike]
            if len(gaps := _gaps(first, second)):
                elements += len(gaps)
                largest = float(np.maximum(largest, gaps.max()))  # A NaN stays.
                distance += float(np.square(gaps).sum())
        if equal and elements:  # Only a tensor that has changed needs its norm.
            size += sum(_squared_norm(b) for n, b in enumerate(one.blocks(name)) if n in equal)
    relative = math.sqrt(distance / size) if size else None
    return change._replace(elements=elements, largest=largest, relative=relative)


def _gaps(first: Array, second: Array) -> Array:
    """How far apart each pair of elements that differ is."""
    if first.dtype.kind in "iu" and first.dtype == second.dtype:
        # Large integers that differ may round to one float.
        exact = (np.maximum(first, second) - np.minimum(first, second))[first != second]
        return np.asarray(exact.view(f"u{exact.itemsize}"), np.float64)
    a, b = as_numbers(first), as_numbers(second)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    return np.asarray(np.abs(a[differs] - b[differs]))


def _words(block: Array) -> Array:
    return np.ascontiguousarray(block).view(f"u{min(block.itemsize, 8)}")


def _have_same_bytes(first: Array, second: Array) -> bool:
    if first.dtype != second.dtype:
        return False
    word = "u8" if first.nbytes % 8 == 0 else "u1"
    return bool(np.array_equal(_words(first).view(word), _words(second).view(word)))


def _is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def _count_nan(block: Array) -> int:
    """Nearly every block has none, which shows far sooner than each element can be tested."""
    if not (_is_float(block.dtype.name) and block.size):
        return 0
    with np.errstate(invalid="ignore"):
        if block.dtype.name in _INFINITY:
            # As integers, NaN lies beyond the infinity of its sign.
            bits, most = _words(block), _INFINITY[block.dtype.name]
            if bits.view("i2").max() <= most and bits.max() <= 0x8000 | most:
                return 0
        elif block.dtype.kind == "f" and block.itemsize >= 4 and not np.isnan(block.max()):
            return 0
        return int(np.count_nonzero(block != block))


def _squared_norm(block: Array) -> float:
    values = as_numbers(block)
    values = np.abs(values) if values.dtype.kind == "c" else values
    total = float(np.einsum("i,i", values, values))
    return (
        total if math.isfinite(total) else float(np.square(values).sum(where=np.isfinite(values)))
    )
