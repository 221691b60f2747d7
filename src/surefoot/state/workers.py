"""A state among several workers: what is each one's own, and which bytes each one writes."""

from __future__ import annotations

import hashlib
import heapq
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from surefoot.codec.dtypes import Array, TensorInfo, byte_count
from surefoot.codec.slices import Extents
from surefoot.codec.tensors import Source, Stored, untie
from surefoot.state.sources import BlockSource, Index, Sharded

T = TypeVar("T")

# Each slice has a checksum, so this bounds what a worker reads beyond either end of its part.
SLICE_BYTES = 16 << 20
# Worker 0 writes replicated tensors up to this size, so that a reader finds them in one place.
SMALL_BYTES = 64 << 10


@dataclass
class PerWorker(Generic[T]):
    """Marks an entry that is each worker's own, in any shape and on any number of workers.

    Args:
        value: Anything that a state may hold. Each worker saves its own, and gets that one back.

    >>> with surefoot.Run("runs/a") as run:
    ...     _ = run.save(1, {"position": surefoot.PerWorker(40)})
    ...     state, _ = run.resume({"position": surefoot.PerWorker(0)})
    >>> state["position"].value
    40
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


class Share(NamedTuple):
    """How one worker's tensors fit into the checkpoint."""

    common: dict[str, TensorInfo]  # the tensors that all workers have, whichever writes them
    slices: dict[str, tuple[str, Extents]]  # each slice's tensor, and its place in that
    entries: list[Any]  # the tree of each of this worker's own entries
    digest: str  # a hash of what has to be the same on every worker
    compared: list[str]  # the tensors that a worker writes only if they are unlike worker 0's
    buffers: Collection[str]  # the tensors of which worker 0's will do on other workers


def divide(
    common: Mapping[str, Source],
    own: Mapping[str, Source],
    entries: list[tuple[str, Any]],
    worker: Worker,
    equal: Collection[str],
    buffers: Collection[str],
) -> tuple[dict[str, Source], Share]:
    """What this worker may have to write.

    `entries` are the paths and trees of its own, and `equal` names what its engine replicates.
    """
    infos = {name: TensorInfo(common[name].dtype, common[name].shape) for name in sorted(common)}
    compared = [n for n in infos if n not in equal and not isinstance(common[n], Sharded)]
    _, ties = untie({name: common[name] for name in common if name in equal})
    structure = infos, [path for path, _ in entries], compared, sorted(ties.items())
    digest = hashlib.sha256(ascii(structure).encode()).hexdigest()
    share = Share(infos, {}, [tree for _, tree in entries], digest[:16], compared, buffers)
    mine = {scope_of(worker.rank) + name: source for name, source in own.items()}
    mine.update((name, common[name]) for name in compared)
    replicated = {}
    for number, name in enumerate(infos):
        source = common[name]
        if not isinstance(source, Sharded):
            if name in equal and name not in ties:
                replicated[name] = byte_count(*infos[name])
            continue
        for part in source.parts:
            if part.replica != number % part.replicas:
                continue
            if part.source.shape == source.shape:
                mine[name] = part.source
                continue
            for index, size in part.source.blocks(SLICE_BYTES):
                extents = _extents(index, part.start, part.source.shape)
                key = f"{name}[{','.join(f'{a}:{a + n}' for a, n in extents)}]"
                while key in common or key in mine:
                    key += "~"
                mine[key] = _Slice(part.source, index, extents, size)
                share.slices[key] = name, extents
    mine.update(
        (n, common[n]) for n, rank in _writers(replicated, worker.size) if rank == worker.rank
    )
    mine.update((name, mine[first]) for name, first in ties.items() if first in mine)
    return mine, share


def _writers(sizes: dict[str, int], count: int) -> Iterator[tuple[str, int]]:
    """The largest first, each to the worker that has least so far."""
    small = {name: size for name, size in sizes.items() if size <= SMALL_BYTES}
    yield from ((name, 0) for name in small)
    loads = sorted([(sum(small.values()), 0), *((0, rank) for rank in range(1, count))])
    for name in sorted(sizes.keys() - small.keys(), key=lambda name: (-sizes[name], name)):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sizes[name], rank))
        yield name, rank


def _extents(index: Index, start: tuple[int, ...], shape: tuple[int, ...]) -> Extents:
    spans = [(i.start, i.stop - i.start) if isinstance(i, slice) else (i, 1) for i in index]
    spans += [(0, length) for length in shape[len(index) :]]
    offsets = (*start, 0)  # A type that is stored as bytes has one more axis.
    return tuple((offset + a, n) for offset, (a, n) in zip(offsets, spans))


class _Slice(BlockSource):
    """One block of a source."""

    def __init__(self, whole: BlockSource, index: Index, extents: Extents, size: int) -> None:
        self._whole, self._index = whole, index
        self.dtype, self.shape, self.size = whole.dtype, tuple(n for _, n in extents), size
        self.stream, self.frozen, self._limit = whole.stream, whole.frozen, size
        self.is_thread_safe = whole.is_thread_safe

    def blocks(self, limit: int | None = None) -> Iterator[tuple[Index, int]]:
        yield (), self.size

    def read(self, index: Index) -> Array:
        return self._whole.read(self._index)

    def location(self) -> Hashable:
        return self._whole.location(), self._whole.shape, repr(self._index)

    def copy(self, index: Index, out: Array) -> None:
        self._whole.copy(self._index, out)
