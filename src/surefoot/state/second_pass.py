"""The second pass of a large load, which takes verified tensors straight to their targets.

If it fails, the target is partly filled. A fallback to an earlier checkpoint then succeeds only if
it replaces all that the failed pass may have written.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

import numpy as np

from surefoot.codec import dtypes
from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import Memory, Streamed
from surefoot.errors import SurefootError
from surefoot.state.adapters import Leaf
from surefoot.state.nodes import Tensor
from surefoot.storage.outages import wait_out

T = TypeVar("T")

LARGE = 1 << 20  # Smaller tensors are read in batches, and copied to their targets.
_BATCH = 16 << 20


# By name, the target's tensors that a failed pass may have written to, each with its failure.
_spoilt: contextvars.ContextVar[dict[str, SurefootError]] = contextvars.ContextVar("spoilt")


@contextlib.contextmanager
def one_target() -> Iterator[None]:
    """Surrounds a load that may try several checkpoints.

    If a second pass fails, only a later try that replaces all that it wrote can make up for it.
    """
    spoilt: dict[str, SurefootError] = {}
    token = _spoilt.set(spoilt)
    try:
        yield
    except SurefootError:
        if not spoilt:
            raise
    finally:
        _spoilt.reset(token)
    if spoilt:
        raise next(iter(spoilt.values()))


def note_loaded(tensors: Iterable[Tensor]) -> None:
    if spoilt := _spoilt.get(None):
        for node in tensors:
            spoilt.pop(node.name, None)


def size_of(node: Tensor) -> int:
    return dtypes.byte_count(*node.info) if node.info.dtype in dtypes.BY_NAME else 0


class Stream:
    def __init__(self, stored: Streamed, names: Collection[str]) -> None:
        """`names` are all that the load assigns."""
        self._stored, self._names = stored, names
        self._waiting: list[tuple[Tensor, Leaf]] = []

    def read(self, name: str) -> Array:
        return self._patiently(self._stored.read, [name])[name]

    def add(self, node: Tensor, leaf: Leaf) -> None:
        """The leaf is filled by the next `flush`."""
        self._waiting.append((node, leaf))

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._fill_in_batches([each for each in waiting if size_of(each[0]) < LARGE])
        self._fill_large([each for each in waiting if size_of(each[0]) >= LARGE])

    def _fill_in_batches(self, waiting: list[tuple[Tensor, Leaf]]) -> None:
        start = size = 0
        for end, (node, _) in enumerate(waiting, 1):
            size += size_of(node)
            if size >= _BATCH or end == len(waiting):
                names = [node.name for node, _ in waiting[start:end]]
                arrays = self._patiently(self._stored.read, names)
                for node, leaf in waiting[start:end]:
                    leaf.fill(arrays[node.name])
                start, size = end, 0
                del arrays

    def _fill_large(self, waiting: list[tuple[Tensor, Leaf]]) -> None:
        direct: dict[str, Memory] = {}
        by_blocks, end = [], 0
        located = [(leaf.memory(), node, leaf) for node, leaf in waiting]
        for memory, node, leaf in sorted(located, key=lambda each: _address(each[0])):
            # Tied weights share memory, and a thread must not checksum what another is writing.
            is_own = memory is not None and _address(memory) >= end and node.name not in direct
            if memory is not None and is_own and self._stored.is_in_one_piece(node.name):
                direct[node.name], end = memory, _address(memory) + memory.size
            else:
                by_blocks.append((node, leaf))
        if direct:
            self._patiently(self._stored.read_into, direct)
        for node, leaf in by_blocks:
            self._patiently(self._fill_by_blocks, node, leaf)

    def _fill_by_blocks(self, node: Tensor, leaf: Leaf) -> None:
        for region, block in self._stored.regions(node.name):
            leaf.fill_region(region, block)

    def _patiently(self, read: Callable[..., T], *arguments: object) -> T:
        """An outage is waited out here, since several workers cannot all begin again."""
        try:
            return wait_out(functools.partial(read, *arguments))
        except SurefootError as error:
            failure = type(error)(
                f"{error.reason} It had verified a moment before, so the target is partly filled.",
                path=error.path,
                remedy=f"Do not use the target until a load has succeeded. {error.remedy}".rstrip(),
            )
            _spoilt.get({}).update(dict.fromkeys(self._names, failure))
            raise failure from error


def _address(memory: Memory | None) -> int:
    if isinstance(memory, np.ndarray):
        return int(memory.ctypes.data)
    return memory.address if memory else 0
