"""`read_examples`: records parsed into NumPy, singly or in batches."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from surefoot.codec import example, example_batch
from surefoot.codec.example_batch import Column, Irregular
from surefoot.codec.wire import MalformedError
from surefoot.errors import MismatchError
from surefoot.records.features import Feature, Misfit, as_found, specification
from surefoot.records.order import Window
from surefoot.records.reader import Paths, Reader
from surefoot.records.scanner import MAX_RECORD_BYTES
from surefoot.runtime.arguments import whole_number
from surefoot.runtime.wording import quoted

# Parsing a batch at once pays from this many records, while they are no larger than this.
_FEWEST_IN_STEP = 16
_LARGEST_IN_STEP = 16 << 10
_MANY_INTEGERS = 4096  # NumPy decodes this many integers faster than protobuf, in any batch.
_PIECE = 1 << 20
_LARGEST_RESERVED = 1 << 30  # A larger batch may never fill, so it is not allocated in advance.
_NAMES_SHOWN = 20

_Locate = Callable[[int], tuple[str, int]]  # gives the file and the record's number for a row


class ExampleReader(Reader):
    def __init__(self, features: Any, batch_size: int | None, *reading: Any) -> None:
        self._features = None if features is None else specification(features)
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self._many_integers = any(
            feature.dtype == np.int64 and math.prod(feature.shape) >= _MANY_INTEGERS
            for feature in (self._features or {}).values()
        )
        super().__init__(*reading)

    def __next__(self) -> dict[str, Any]:
        if self._taken >= len(self._records) and not self._advance():
            raise StopIteration
        count, size = self._batch_size or 1, len(self._records[self._taken])
        with self._all_or_nothing():
            if self._features and count > 1 and 2 * _PIECE < count * size <= _LARGEST_RESERVED:
                return self._in_pieces(self._features, count, max(1, _PIECE // size))
            return self._parse(*self._take(count))

    def _in_pieces(self, features: dict[str, Feature], count: int, step: int) -> dict[str, Any]:
        """Parses records while they are in the cache, and frees them before reading more."""
        batch = {name: _room_for(feature, count) for name, feature in features.items()}
        filled = 0
        while (taken := self._take(min(step, count - filled)))[0]:
            end = filled + len(taken[0])
            rooms = {name: values[filled:end] for name, values in batch.items()}
            try:
                piece = self._parse(*taken, rooms)
            except MismatchError:
                self._take(count - end)
                raise
            for name, values in piece.items():
                # This costs nothing if `_parse` has filled `rooms`.
                batch[name][filled:end] = values
            filled = end
        return {name: values[:filled] for name, values in batch.items()}

    def _parse(
        self,
        records: list[bytes],
        places: list[tuple[Window, range]],
        rooms: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The result may be `rooms`, filled."""

        def locate(row: int) -> tuple[str, int]:
            window, index = [(window, n) for window, indexes in places for n in indexes][row]
            file, number = window.source_of(index)
            return file.path, number

        if self._batch_size is None:
            row = self._row(records, 0, locate)
            return {k: v[()] if isinstance(v, np.ndarray) else v for k, v in row.items()}
        count = len(records)
        small = count >= _FEWEST_IN_STEP and sum(map(len, records)) <= count * _LARGEST_IN_STEP
        if small or self._many_integers:
            # If this fails, parsing one by one finds the record at fault.
            with contextlib.suppress(Irregular, Misfit):
                return self._from_columns(example_batch.columns(records, self._features), count)
        return self._from_rows(records, locate, rooms)

    def _row(self, records: list[bytes], row: int, locate: _Locate) -> Any:
        try:
            found = example.decode(records[row], self._features)
        except MalformedError:
            path, number = locate(row)
            raise MismatchError(
                f"Cannot parse record {number} of {quoted(path)}: it is intact, but is not an "
                "Example or a SequenceExample.",
                path=path,
                remedy="Use read_records to get its bytes.",
            ) from None
        if self._features is None:
            return {name: as_found(value) for name, value in found.items()}
        fitted = {}
        for name, feature in self._features.items():
            try:
                fitted[name] = feature.fit(found, name)
            except Misfit as misfit:
                names = sorted(example.decode(records[row]))
                shown = ", ".join(map(quoted, names[:_NAMES_SHOWN])) or "no features"
                path, number = locate(row)
                alternative = "" if name in found else ", or give it a default"
                raise MismatchError(
                    f"Feature {quoted(name)} {misfit}, in record {number} of {quoted(path)}. That "
                    f"record has {shown}{' and more' if len(names) > _NAMES_SHOWN else ''}.",
                    path=path,
                    remedy=f"Correct the entry in `features`{alternative}.",
                ) from None
        return fitted

    def _from_rows(
        self, records: list[bytes], locate: _Locate, rooms: dict[str, Any] | None
    ) -> dict[str, Any]:
        rows = (self._row(records, row, locate) for row in range(len(records)))
        if self._features is None:
            found = list(rows)
            names = dict.fromkeys(itertools.chain.from_iterable(found))
            return {name: [row.get(name) for row in found] for name in names}
        batch = rooms or {k: _room_for(each, len(records)) for k, each in self._features.items()}
        for number, row in enumerate(rows):  # Each row is stored while it is still in the cache.
            for name, feature in self._features.items():
                batch[name][number] = row[name][()] if feature.fixed else row[name]
        return batch

    def _from_columns(self, columns: dict[str, Column], count: int) -> dict[str, Any]:
        if self._features is None:
            return {name: _by_row(column, count) for name, column in columns.items()}
        return {
            name: _fit_column(columns.get(name), feature, count)
            for name, feature in self._features.items()
        }


def _room_for(feature: Feature, count: int) -> Any:
    return np.empty((count, *feature.shape), feature.dtype) if feature.fixed else [None] * count


def _by_row(column: Column, count: int) -> list[Any]:
    rows: list[Any] = [None] * count
    ends = column.counts.cumsum().tolist()
    for row, start, end in zip(column.rows.tolist(), [0, *ends], ends):
        rows[row] = column.values[start:end]
    return rows


def _fit_column(column: Column | None, feature: Feature, count: int) -> Any:
    if column is None:
        column = Column(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, feature.dtype))
    complete = len(column.rows) == count
    if column.values.dtype != feature.dtype or (not complete and feature.default is None):
        raise Misfit
    if not feature.fixed:
        rows = _by_row(column, count)
        if complete and feature.shape == (-1,):
            return rows
        return [feature.fit({} if row is None else {"": row}, "") for row in rows]
    if (column.counts != math.prod(feature.shape)).any():
        raise Misfit
    values = column.values.reshape(len(column.rows), *feature.shape)
    if complete:
        return values
    batch = _room_for(feature, count)
    batch[...] = feature.default
    batch[column.rows] = values
    return batch


def read_examples(
    paths: Paths,
    features: Mapping[str, Any] | None = None,
    *,
    batch_size: int | None = None,
    shuffle: int = 0,
    seed: int = 0,
    epochs: int | None = 1,
    worker: tuple[int, int] = (0, 1),
    skip_damaged: int = 0,
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> ExampleReader:
    """Like `read_records`, but parses Examples and SequenceExamples into dicts of NumPy arrays.

    Args:
        features: For each name a type, `(type, shape)` or `(type, shape, default)`. None gives
            every feature, flat.
        batch_size: Records in a batch; the last may be short. A feature of fixed shape is then
            one array, and any other is a list with an item for each record.

    Raises:
        MismatchError: While iterating, at a record that does not fit `features`.

    The other arguments and errors are those of `read_records`.

    >>> with surefoot.RecordWriter("labels.tfrecord") as writer:
    ...     for label in (3, 5, 8):
    ...         writer.write({"label": label})
    >>> batches = surefoot.read_examples("labels.tfrecord", {"label": "int64"}, batch_size=2)
    >>> [batch["label"].tolist() for batch in batches]
    [[3, 5], [8]]
    """
    reading = paths, shuffle, seed, epochs, worker, skip_damaged, max_record_bytes
    return ExampleReader(features, batch_size, *reading)
