"""`show`: what is inside one checkpoint."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from surefoot.catalog import leases
from surefoot.codec import dtypes
from surefoot.codec.dtypes import Array
from surefoot.commands.finding import use_entry
from surefoot.commands.progress import Progress
from surefoot.formats.base import Reader
from surefoot.state import nodes
from surefoot.state.places import Place


class Statistics(NamedTuple):
    """The first four are of the finite elements, and of a complex tensor's magnitudes."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    inf: int


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    statistics: Statistics | None


class Contents(NamedTuple):
    path: str
    step: int
    time: float
    bytes: int
    metrics: dict[str, float]
    tensors: dict[str, Tensor]
    values: dict[str, Any]  # the plain values of the tree, by path
    problems: list[str]


def show_checkpoint(path: str, progress: Progress, *, statistics: bool) -> Contents:
    entry = use_entry(path, lambda entry: entry)
    if statistics:
        progress.begin(entry.prefix, entry.size)
    with leases.while_reading(entry.reference):
        reader, described = progress.open(entry), {}
        for name, (dtype, shape) in reader.tensors.items():
            wanted = statistics and dtypes.BY_NAME[dtype].width
            summary = _statistics(reader.blocks(name)) if wanted else None
            described[name] = Tensor(dtype, shape, reader.stored_size(name), summary)
    about = entry.path, entry.about.step, entry.about.time, entry.size, entry.metrics
    problems = [str(entry.error)] if entry.error else []
    return Contents(*about, described, plain_values(reader), problems)


def plain_values(reader: Reader) -> dict[str, Any]:
    return {} if reader.tree is None else dict(_plain(nodes.parse(reader), Place()))


def as_numbers(block: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return block.astype(np.complex128 if block.dtype.kind == "c" else np.float64)


def _plain(node: Any, place: Place) -> Iterator[tuple[str, Any]]:
    if isinstance(node, nodes.Object):
        yield from _plain(node.state, place)
    elif isinstance(node, nodes.Branch):
        items = list(node.entries.values())
        if node.kind in ("list", "tuple") and all(type(item) in (int, float) for item in items):
            yield place.tensor_name, items  # One line for a generator's 625 numbers.
        else:
            for key, child in node.entries.items():
                yield from _plain(child, place.child(key))
    elif not isinstance(node, nodes.Tensor):
        yield place.tensor_name, node


def _statistics(blocks: Iterable[Array]) -> Statistics:
    count = nan = inf = 0
    low, high, mean, squares = math.inf, -math.inf, 0.0, 0.0
    with np.errstate(all="ignore"):
        for block in blocks:
            values = np.abs(as_numbers(block)) if block.dtype.kind == "c" else as_numbers(block)
            if not (finite := np.isfinite(values)).all():
                nan += int(np.isnan(values).sum())
                inf += int(np.isinf(values).sum())
                values = values[finite]
            if not (size := len(values)):
                continue
            low, high = min(low, float(values.min())), max(high, float(values.max()))
            # Merging each block's deviations stays exact where a sum of squares would cancel.
            own_mean = float(values.mean())
            values -= own_mean
            shift, count = own_mean - mean, count + size
            squares += float(np.square(values, out=values).sum())
            squares += shift * (shift * ((count - size) * size / count))
            mean += shift * (size / count)
    if not count:
        return Statistics(None, None, None, None, nan, inf)
    return Statistics(low, high, mean, math.sqrt(squares / count), nan, inf)
