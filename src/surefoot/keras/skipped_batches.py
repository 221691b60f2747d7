"""Makes `fit` pass over the batches of an epoch that were trained on before it was interrupted.

They are read and dropped, since that is the only way forward that every kind of data has.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class Batches:
    """The first `count` batches of Keras 3's epoch iterator, or of Keras 2's data handler."""

    def __init__(self, source: Any, count: int, is_read_once: bool) -> None:
        self._source, self._count, self._is_read_once = source, count, is_read_once
        self._is_keras_2 = hasattr(source, "enumerate_epochs")

    @classmethod
    def of(cls, fit: Mapping[str, Any], count: int) -> Batches | None:
        """`fit` holds the variables of that method. None if there is nothing to skip."""
        source = fit.get("epoch_iterator", fit.get("data_handler"))
        if source is None or not count:
            return None
        return cls(source, count, isinstance(fit.get("x"), Iterator))

    def are_all(self, steps: float) -> bool:
        """Whether they are the whole epoch. Keras cannot run one that has no batch left."""
        if steps < math.inf or self._is_read_once:
            return self._count >= steps
        if self._is_keras_2:
            data = self._source._dataset
        else:
            data = self._source.data_adapter.get_numpy_iterator()
        return _drop(iter(data), self._count + 1) <= self._count

    def skip(self, fit: Mapping[str, Any], then: Callable[[], None]) -> int:
        """For the epoch's start. Gives their number, and calls `then` once they are read."""
        source = self._source
        if self._is_keras_2:
            source._initial_step = _drop(fit["iterator"], self._count)
            then()
            return int(source._initial_step)

        group = source.steps_per_execution
        # Up to Keras 3.6 the generator of an epoch's steps had the public name.
        name = next(n for n in ("_enumerate_iterator", "enumerate_epoch") if hasattr(source, n))
        all_steps = getattr(source, name)

        def later_steps() -> Iterator[Any]:
            delattr(source, name)  # The next epoch is whole.
            steps = all_steps()
            for *_, data in itertools.islice(steps, self._count // group):
                _drop(data, 1 if self._joins_groups() else group)
            then()
            yield from steps

        setattr(source, name, later_steps)
        return int(self._count // group * group)

    def _joins_groups(self) -> bool:
        """On JAX, later releases make one item of the batches that are executed together."""
        options = inspect.signature(self._source.data_adapter.get_jax_iterator).parameters
        return type(self._source).__name__ == "JAXEpochIterator" and "super_batch" in options


def shuffler_of(fit: Mapping[str, Any]) -> Any:
    """What seeds its shuffle with a count of passes, `_epoch`, in recent releases of Keras 3."""
    adapter = getattr(fit.get("epoch_iterator"), "data_adapter", None)
    return adapter if hasattr(adapter, "_epoch") else None


def _drop(data: Any, count: int) -> int:
    return sum(1 for _ in itertools.islice(data, count))
