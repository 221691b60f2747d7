"""`diff`: how two checkpoints differ."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from surefoot.catalog import leases
from surefoot.codec import dtypes
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.commands.finding import use_entry
from surefoot.commands.progress import Progress
from surefoot.commands.show import as_numbers, plain_values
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


class Comparison(NamedTuple):
    first: str
    second: str
    tensors: list[Change]
    values: list[ValueChange]
    same: int  # tensors


def compare(first_path: str, second_path: str, progress: Progress) -> Comparison:
    a, b = (use_entry(path, lambda entry: entry) for path in (first_path, second_path))
    progress.begin(f"{a.prefix} and {b.prefix}", a.size + b.size)
    with leases.while_reading(a.reference), leases.while_reading(b.reference):
        first, second = progress.open(a), progress.open(b)
        names = sorted({*first.tensors, *second.tensors})
        changes = [change for name in names if (change := _change(name, first, second))]
    values = _value_changes(plain_values(first), plain_values(second))
    return Comparison(a.path, b.path, changes, values, len(names) - len(changes))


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


def _change(name: str, first: Reader, second: Reader) -> Change | None:
    before, after = first.tensors.get(name), second.tensors.get(name)
    if before is None or after is None:
        return Change(name, "removed" if before else "added", before, after)
    if before.shape != after.shape:
        return Change(name, "reshaped", before, after)
    change = Change(name, "changed" if before == after else "retyped", before, after)
    # `strict` also drives the second tensor to its end, where its checksum is checked.
    pairs = zip(first.blocks(name), second.blocks(name), strict=True)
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
