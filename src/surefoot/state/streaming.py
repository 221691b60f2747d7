"""The second pass of a large load, which takes verified tensors straight to their targets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from surefoot.codec import dtypes
from surefoot.codec.dtypes import Array
from surefoot.codec.tensors import Streamed
from surefoot.errors import SurefootError
from surefoot.state.adapters import Leaf
from surefoot.state.nodes import Tensor

LARGE = 1 << 20  # Smaller tensors are read in batches, and copied to their targets.
_BATCH = 16 << 20


def size_of(node: Tensor) -> int:
    return dtypes.byte_count(*node.info) if node.info.dtype in dtypes.BY_NAME else 0


class Stream:
    def __init__(self, stored: Streamed) -> None:
        self._stored = stored
        self._waiting: list[tuple[Tensor, Leaf]] = []

    def read(self, name: str) -> Array:
        with _partly_filled():
            return self._stored.read([name])[name]

    def add(self, node: Tensor, leaf: Leaf) -> None:
        """The leaf is filled by the next `flush`."""
        self._waiting.append((node, leaf))

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        with _partly_filled():
            self._fill_in_batches([each for each in waiting if size_of(each[0]) < LARGE])
            self._fill_large([each for each in waiting if size_of(each[0]) >= LARGE])

    def _fill_in_batches(self, waiting: list[tuple[Tensor, Leaf]]) -> None:
        start = size = 0
        for end, (node, _) in enumerate(waiting, 1):
            size += size_of(node)
            if size >= _BATCH or end == len(waiting):
                arrays = self._stored.read(node.name for node, _ in waiting[start:end])
                for node, leaf in waiting[start:end]:
                    leaf.fill(arrays[node.name])
                start, size = end, 0
                del arrays

    def _fill_large(self, waiting: list[tuple[Tensor, Leaf]]) -> None:
        direct: dict[str, Array] = {}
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
            self._stored.read_into(direct)
        for node, leaf in by_blocks:
            for region, block in self._stored.regions(node.name):
                leaf.fill_region(region, block)


def _address(memory: Array | None) -> int:
    return 0 if memory is None else int(memory.ctypes.data)


@contextlib.contextmanager
def _partly_filled() -> Iterator[None]:
    try:
        yield
    except SurefootError as error:
        reason = f"{error.reason} It had verified a moment before, so the target is partly filled."
        remedy = f"Do not use the target until a load has succeeded. {error.remedy}"
        raise type(error)(reason, path=error.path, remedy=remedy.rstrip()) from error
