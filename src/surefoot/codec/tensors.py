"""What the code that handles files and the code that handles objects ask of each other."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Union, runtime_checkable

import numpy as np

from surefoot.codec.dtypes import Array, TensorInfo, byte_count
from surefoot.codec.slices import Extents, Region

SMALL = 64 << 10  # A smaller tensor costs more in Python than in copying.

Window = tuple[str, Extents]  # a tensor's name, and a box in it; further axes are whole


class Source(Protocol):
    """A tensor about to be written."""

    @property
    def dtype(self) -> str:
        """A key of `dtypes.BY_NAME`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def chunks(self) -> Iterator[Array]:
        """Yields the elements in C order, from the start each time that it is called.

        Fixed-width elements come as contiguous one-dimensional `uint8` arrays of little-endian
        bytes. Each is a view of the tensor's own memory or a new copy of at most 16 MiB. Strings
        and variants come as one-dimensional object arrays of `bytes`. Any thread may ask for the
        next, unless the source has an `is_thread_safe` that is false.
        """


class Dense(NamedTuple):
    """A small `Source` that lies whole in the host's memory. Many are handled as one."""

    dtype: str
    shape: tuple[int, ...]
    size: int
    memory: Any  # a contiguous buffer
    owner: Any  # what keeps that alive

    def chunks(self) -> Iterator[Array]:
        return iter((np.frombuffer(b"".join((self.memory,)), np.uint8),))


def untie(tensors: Mapping[str, Source]) -> tuple[Mapping[str, Source], dict[str, str]]:
    """Tied names have one and the same `Source`, which is stored under the first of them.

    Returns the tensors under their first names, and the first name for each of the others.
    """
    if len(set(map(id, tensors.values()))) == len(tensors):
        return tensors, {}
    firsts: dict[int, str] = {}
    named = ((name, firsts.setdefault(id(source), name)) for name, source in tensors.items())
    ties = {name: first for name, first in named if name != first}
    return {name: tensors[name] for name in firsts.values()}, ties


def stored_bytes(tensors: Mapping[str, Source]) -> int:
    return sum(byte_count(each.dtype, each.shape) for each in untie(tensors)[0].values())


class DeviceMemory(Protocol):
    """A tensor's bytes, which lie in a row on a device."""

    @property
    def address(self) -> int: ...

    @property
    def size(self) -> int: ...

    def window(self, start: int, size: int) -> AbstractContextManager[Array]:
        """Host memory to fill, on any thread. It has reached the device when the block ends."""


Memory = Union[Array, DeviceMemory]  # An array is flat, and of `uint8`.


class Stored(Protocol):
    """A checkpoint about to be read."""

    @property
    def path(self) -> str: ...

    @property
    def tree(self) -> Any:
        """Our JSON, another library's `trees.Plain`, or None in a checkpoint of TensorFlow's."""

    @property
    def tensors(self) -> Mapping[str, TensorInfo]: ...

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        """Returns verified, writable arrays that the caller owns. Ask for all in one call."""


@runtime_checkable
class Windowed(Protocol):
    """A checkpoint that can give part of a tensor without reading all of it."""

    def read_windows(self, windows: Iterable[Window]) -> dict[Window, Array]:
        """As `Stored.read`."""


@runtime_checkable
class Streamed(Protocol):
    """A checkpoint that can be verified first, and then read to where its tensors belong."""

    @property
    def is_slow(self) -> bool:
        """Whether reading it twice is dear."""

    def read(self, names: Iterable[str]) -> dict[str, Array]: ...

    def check(self, names: Iterable[str]) -> None:
        """Verifies these tensors in bounded memory."""

    def is_in_one_piece(self, name: str) -> bool:
        """Whether its bytes are stored in a row, just as they lie in memory."""

    def read_into(self, targets: Mapping[str, Memory]) -> None:
        """Fills each target with a tensor that is in one piece, and then checks it."""

    def regions(self, name: str) -> Iterator[tuple[Region, Array]]:
        """A tensor in bounded blocks. None is to be trusted until the last has come."""
