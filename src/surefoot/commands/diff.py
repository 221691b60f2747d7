"""`diff`: how two checkpoints differ."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from surefoot._text import counted, quoted
from surefoot._zipping import zip_exactly
from surefoot.catalog import leases
from surefoot.codec import dtypes
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.commands.contents import WEIGHTS, plain_values, tensor_keys
from surefoot.commands.finding import use_entry
from surefoot.commands.others import kind_of
from surefoot.commands.progress import Progress
from surefoot.commands.show import as_numbers
from surefoot.formats.base import Reader


class Change(NamedTuple):
    name: str
    change: str  # added, removed, reshaped, retyped or changed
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
        self.values = plain_values(reader)
        self.nan: dict[str, int] = {}

    def info(self, key: str) -> TensorInfo | None:
        return self._reader.tensors[self.names[key]] if key in self.names else None

    def blocks(self, key: str) -> Iterator[Array]:
        self.nan[key] = 0
        for block in self._reader.blocks(self.names[key]):
            with np.errstate(invalid="ignore"):
                self.nan[key] += int(np.count_nonzero(block != block))
            yield block

    def count_nan(self, key: str) -> int:
        """Reads the tensor, unless comparing it has."""
        info = self.info(key)
        if info and key not in self.nan and ("float" in info.dtype or "complex" in info.dtype):
            collections.deque(self.blocks(key), maxlen=0)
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
        changes = [change for name in names if (change := _change(name, first, second))]
        counts = [NaNs(name, first.count_nan(name), second.count_nan(name)) for name in names]
    values = _value_changes(first.values, second.values)
    nan = [each for each in counts if each.first or each.second]
    same = len(names) - len(changes)
    notes, formats = [note] if note else [], [kind_of(a), kind_of(b)]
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
    # `strict` also drives the second tensor to its end, where its checksum is checked.
    pairs = zip_exactly(first.blocks(name), second.blocks(name))
    numeric = [bool(dtypes.BY_NAME[info.dtype].width) for info in (before, after)]
    if all(numeric):
        change = _measured(change, pairs)
    elif not any(numeric):
        change = change._replace(elements=sum(int((a != b).sum()) for a, b in pairs))
    return change if change.elements or before != after else None


def _measured(change: Change, pairs: Iterable[tuple[Array, Array]]) -> Change:
    elements, largest, distance, size = 0, 0.0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for first, second in pairs:
            a, b = as_numbers(first), as_numbers(second)
            # Large integers that differ may round to one float.
            integers = first.dtype.kind in "iu" and first.dtype == second.dtype
            differs = first != second if integers else (a != b) & ~(np.isnan(a) & np.isnan(b))
            size += float(np.square(np.abs(a)).sum(where=np.isfinite(a)))
            if differs.any():
                first, second = first[differs], second[differs]
                if integers:
                    exact = np.maximum(first, second) - np.minimum(first, second)
                    gaps = exact.view(f"u{exact.itemsize}").astype(np.float64)
                else:
                    gaps = np.abs(a[differs] - b[differs])
                elements += len(gaps)
                largest = float(np.maximum(largest, gaps.max()))  # A NaN stays.
                distance += float(np.square(gaps).sum())
    relative = math.sqrt(distance / size) if size else None
    return change._replace(elements=elements, largest=largest, relative=relative)
