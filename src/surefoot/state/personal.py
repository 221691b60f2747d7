"""Entries of a state that differ between workers."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.tensors import Stored

T = TypeVar("T")


@dataclass
class PerWorker(Generic[T]):
    """Marks an entry that differs between workers, such as a data position.

    Every worker saves its own `value`, and gets that one back in `value`.
    """

    value: T


class Worker(NamedTuple):
    rank: int
    size: int  # how many there are


ALONE = Worker(0, 1)


def scope_of(rank: int) -> str:
    """What the names of a worker's own tensors start with."""
    return f"worker.{rank}/"


class Scoped:
    """One worker's own tensors, as if they were a checkpoint by themselves."""

    def __init__(self, stored: Stored, scope: str) -> None:
        self._stored, self._scope = stored, scope
        self.path, self.tree = stored.path, stored.tree
        self.tensors: Mapping[str, TensorInfo] = dict(self.inside(stored.tensors))

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        return dict(self.inside(self._stored.read(self._scope + name for name in names)))

    def inside(self, named: Mapping[Any, T]) -> Iterator[tuple[str, T]]:
        for name, value in named.items():
            if isinstance(name, str) and name.startswith(self._scope):
                yield name.removeprefix(self._scope), value
