"""`show`: what is inside one checkpoint."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from surefoot.catalog import leases
from surefoot.codec import dtypes
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.commands import foreign_checkpoints
from surefoot.commands.contents import frozen_in, plain_values
from surefoot.commands.progress import Progress
from surefoot.commands.targets import use_entry
from surefoot.formats.foreign import CheckedOnly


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
    step: int | None
    time: float
    bytes: int
    metrics: dict[str, float]
    tensors: dict[str, Tensor]
    values: dict[str, Any]  # the plain values of the tree, by path
    problems: list[str]
    format: str | None  # what wrote it, if that is another library
    nan: list[str]  # the tensors that are known to hold NaN, or without statistics inf or NaN
    notes: list[str]
    frozen: dict[str, TensorInfo]  # what a `Trainable` left out


def show_checkpoint(path: str, progress: Progress, *, statistics: bool) -> Contents:
    entry = use_entry(path, lambda entry: entry)
    if statistics:
        progress.begin(entry.prefix, entry.size)
    with leases.while_reading(entry.reference):
        reader, described = progress.open(entry), {}
        is_loadable = not entry.summary or entry.summary.is_loadable
        for name, (dtype, shape) in reader.tensors.items() if is_loadable else ():
            wanted = statistics and dtypes.BY_NAME[dtype].width
            summary = _statistics(reader.blocks(name)) if wanted else None
            described[name] = Tensor(dtype, shape, reader.stored_size(name), summary)
    counted = [name for name, each in described.items() if each.statistics and each.statistics.nan]
    notes = [] if is_loadable else ["`surefoot verify` checks it, but Surefoot does not load it."]
    if isinstance(reader, CheckedOnly):
        notes = [f"{notes[0]} {reader.remedy}"]
    return Contents(
        entry.path,
        foreign_checkpoints.step_of(entry),
        entry.about.time,
        entry.size,
        entry.metrics,
        described,
        plain_values(reader) if is_loadable else {},
        [str(entry.error)] if entry.error else [],
        foreign_checkpoints.kind_of(entry),
        counted if statistics else list(entry.about.nan),
        notes,
        {name: node.info for name, node in frozen_in(reader).items()} if is_loadable else {},
    )


def as_numbers(block: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return block.astype(np.complex128 if block.dtype.kind == "c" else np.float64)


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
