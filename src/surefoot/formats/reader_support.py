"""What the readers of all formats share: explaining failures, opening tables, joining slices."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from surefoot.codec import slices
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.table import Table
from surefoot.codec.wire import MalformedError, NewerFormatError, RefusedError
from surefoot.errors import DamagedError, NotFoundError, SurefootError
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, read_bytes
from surefoot.storage.explanations import unreadable

T = TypeVar("T")

_TAIL = 64 << 10  # One read serves the footer, the manifest and all of a small index.
_MAX_BLOCK = 2 << 30  # Protobuf's own limit.


def damage(store: Store, name: str, reason: object) -> DamagedError:
    path, remedy = store.locate(name), "Use an earlier checkpoint, or restore this one from a copy."
    return DamagedError(f"{quoted(path)} is damaged: {reason}.", path=path, remedy=remedy)


@contextlib.contextmanager
def explained(store: Store, name: str) -> Iterator[None]:
    """Gives the errors of reading `name` their path and remedy. Unreadable is not damaged."""
    try:
        yield
    except MalformedError as error:
        raise damage(store, name, error) from None
    except NewerFormatError as error:
        path = store.locate(name)
        reason = f"Cannot read {quoted(path)}: {error}, which this release does not know."
        raise SurefootError(reason, path=path, remedy="Upgrade Surefoot.") from None
    except RefusedError as error:
        path = store.locate(name)
        remedy = error.remedy or "If you trust it, open it with the library that wrote it."
        reason = f"Cannot read {quoted(path)}: {error.reason}."
        raise SurefootError(reason, path=path, remedy=remedy) from None
    except SurefootError:
        raise
    except FileNotFoundError:
        path = store.locate(name)
        reason = f"{quoted(path)} is not there; it may just have been pruned."
        raise NotFoundError(reason, path=path, remedy="List the folder again.") from None
    except OSError as error:
        raise unreadable(store, name, error) from error


def twice(attempt: Callable[[], T]) -> T:
    """A fault may lie in one read and not on the disk, so damage has to show twice."""
    with contextlib.suppress(DamagedError):
        return attempt()
    return attempt()


def from_table(store: Store, name: str, use: Callable[[Table], T]) -> T:
    """Calls `use` on the table in a file. A fault may lie in one read, so it has to show twice."""
    with explained(store, name):
        with contextlib.suppress(MalformedError):
            return use(_open_table(store, name))
        return use(_open_table(store, name))


def _open_table(store: Store, name: str) -> Table:
    size = store.stat(name).size
    tail_start = max(0, size - _TAIL)
    tail = read_bytes(store, name, tail_start, size - tail_start)

    def read(offset: int, count: int) -> bytes:
        if count > _MAX_BLOCK:
            raise MalformedError("it claims a block of over 2 GiB")
        if offset >= tail_start:
            return tail[offset - tail_start : offset - tail_start + count]
        return read_bytes(store, name, offset, count)

    return Table(read, size)


def known_names(path: str, names: Iterable[str], tensors: Mapping[str, TensorInfo]) -> list[str]:
    wanted = list(dict.fromkeys(names))
    for name in wanted:
        if name not in tensors:
            reason = f"{quoted(path)} has no tensor {quoted(name)}."
            raise NotFoundError(reason, path=path, remedy="Its `tensors` lists those it has.")
    return wanted


def require_cover(name: str, regions: Sequence[slices.Region], shape: tuple[int, ...]) -> None:
    if not (regions and slices.cover(regions, shape)):
        raise MalformedError(f"the slices of {quoted(name)} leave part of it out")


def assemble(name: str, parts: Sequence[tuple[slices.Region, Array]], info: TensorInfo) -> Array:
    """A tensor from its slices, which have been read, so its size is known to be real."""
    require_cover(name, [region for region, _ in parts], info.shape)
    first = parts[0][1]
    if first.size == math.prod(info.shape):
        return first.reshape(info.shape)
    whole = np.empty(info.shape, first.dtype)
    for region, values in parts:
        whole[region] = values
    return whole
