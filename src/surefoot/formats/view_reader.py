"""The reader of a file whose tensors are views of runs of bytes, as PyTorch's and NumPy's are."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from surefoot.codec import blocks, trees
from surefoot.codec.dtypes import Array, byte_count
from surefoot.codec.views import View
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.formats import archive, ranges
from surefoot.formats.base import Reference
from surefoot.formats.foreign import ForeignReader, recorded_step
from surefoot.formats.read_errors import explained, known_names
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import byte_size, printable, quoted
from surefoot.storage import Store

MAX_NAMES = 64 << 20  # characters in the names of all the tensors

_SMALL = 1 << 20  # A run of up to this size is read whole, however little of it is wanted.


class Runs(Protocol):
    """The named runs of bytes in a file. An `Archive` is one."""

    size: int  # of the file

    @property
    def sizes(self) -> Mapping[str, int]: ...

    def span(self, name: str) -> ranges.Range | None:
        """None for a run that is compressed."""

    def read(self, names: Sequence[str]) -> list[Array]: ...

    def chunks(self, name: str) -> Iterator[Array]: ...

    def verify(self) -> None: ...


class PlainRuns:
    """Runs that lie in a file as they are, with no checksum."""

    def __init__(self, store: Store, file: str, size: int, places: dict[str, ranges.Range]) -> None:
        self._store, self._file, self.size, self._places = store, file, size, places
        self.sizes = {name: span.size for name, span in places.items()}
        if (needed := max((s.offset + s.size for s in places.values()), default=0)) > size:
            raise MalformedError(f"it is cut short at {size:,} of {needed:,} bytes")

    def span(self, name: str) -> ranges.Range:
        return self._places[name]

    def read(self, names: Sequence[str]) -> list[Array]:
        return ranges.read(self._store, self._file, [self._places[name] for name in names])

    def chunks(self, name: str) -> Iterator[Array]:
        return ranges.chunks(self._store, self._file, self._places[name])

    def verify(self) -> None:
        ranges.verify(self._store, self._file, [ranges.Range(0, self.size)])


class ViewReader(ForeignReader):
    dialect = ""  # as in `trees.Plain`
    max_ratio = archive.MAX_RATIO

    def __init__(self, reference: Reference, runs: Runs, value: Any) -> None:
        """`value` is a tree with a `View` for each tensor. Call this inside `explained`."""
        super().__init__(reference)
        self._store, self._file, self._runs = reference.store, reference.index_file, runs
        self._views: dict[str, View] = {}
        self._repeats: collections.Counter[str] = collections.Counter()
        self._checked: set[str] = set()
        self._name_size = 0
        self.tree = trees.Plain(trees.rebuild(value, self._place), self.dialect)
        self.tensors = {name: view.info for name, view in self._views.items()}
        # Tensors that are tied or expanded take more memory than they do of the file.
        sizes = (view.size or 8 * math.prod(view.shape) for view in self._views.values())
        archive.check_expansion(sum(sizes), runs.size, self.max_ratio)

    def recorded_step(self) -> int | None:
        """The step at the top of the tree, which may be a NumPy scalar or a tensor with no axes."""
        top = self.tree.value if isinstance(self.tree.value, dict) else {}
        return recorded_step({key: self._integer(top.get(key)) for key in ("global_step", "step")})

    def number(self, value: Any) -> Any:
        """A value of the tree, with a tensor that is one number read."""
        if isinstance(value, trees.Slot):
            view = self._views[value.name]
            is_small = isinstance(view.source, bytes) or self._runs.sizes[view.source] <= _SMALL
            is_real = view.type.startswith(("int", "uint", "float", "bfloat"))
            if is_small and is_real and not view.shape and not value.dtype:
                return self.read([value.name])[value.name][()]
        return value

    def stored_size(self, name: str) -> int:
        return self._views[name].size or byte_count(*self.tensors[name])

    def verify(self, copy: Store | None = None) -> None:
        self._runs.verify()

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        wanted = known_names(self.path, names, self.tensors)
        users: dict[str, list[str]] = collections.defaultdict(list)
        arrays: dict[str, Array] = {}
        with explained(self._store, self._file):
            for name in wanted:
                view = self._views[name]
                if isinstance(view.source, bytes):
                    arrays[name] = view.array(np.frombuffer(view.source, np.uint8), False)
                else:
                    users[view.source].append(name)
            for run in [run for run in users if self._is_mostly_unwanted(run, users[run])]:
                parts = {name: self._part(self._views[name]) for name in users.pop(run)}
                raws = ranges.read(self._store, self._file, list(parts.values()))
                for name, raw in zip_exactly(parts, raws):
                    arrays[name] = self._views[name].array(raw, True)
            raws = self._runs.read(list(users))
            for sharing in reversed(users.values()):
                raw = raws.pop()  # Each is let go as soon as its tensors have been copied from it.
                for name in sharing:
                    view = self._views[name]
                    may_keep = name is sharing[-1] and 2 * view.size >= len(raw)
                    arrays[name] = view.array(raw[view.offset :], may_keep)
        return {name: arrays[name] for name in wanted}

    def blocks(self, name: str) -> Iterator[Array]:
        view = self._views[known_names(self.path, [name], self.tensors)[0]]
        is_plain = view.strides is None and view.shape == self.tensors[name].shape
        if isinstance(view.source, bytes) or view.size <= _SMALL or not is_plain:
            yield from super().blocks(name)
            return
        if self._is_mostly_unwanted(view.source, [name]):
            stream = _Stream(ranges.chunks(self._store, self._file, self._part(view)))
        else:
            stream = _Stream(self._runs.chunks(view.source))
            stream.skip(view.offset)
        for count in blocks.sizes(view.shape):
            block = dataclasses.replace(view, shape=(count,))
            with explained(self._store, self._file):
                array = block.array(stream.take(block.size), True)
            yield array
        stream.finish()

    def _is_mostly_unwanted(self, run: str, names: list[str]) -> bool:
        size = self._runs.sizes[run]
        if size <= _SMALL or 2 * sum(self._views[name].extent for name in names) > size:
            return False
        return self._runs.span(run) is not None

    def _part(self, view: View) -> ranges.Range:
        """Where a view lies. Its run is checked only once, since it may hold a whole model."""
        assert isinstance(view.source, str)
        whole = self._runs.span(view.source)
        assert whole is not None
        if whole.crc is not None and view.source not in self._checked:
            ranges.verify(self._store, self._file, [whole])
            self._checked.add(view.source)
        return ranges.Range(whole.offset + view.offset, view.extent)

    def _place(self, leaf: Any, keys: tuple[Any, ...]) -> Any:
        if type(leaf) is not View:
            return leaf
        path = "/".join([key if type(key) is str else _spelled(key) for key in keys]) or "value"
        self._name_size += len(path)
        if self._name_size > MAX_NAMES:
            raise RefusedError(f"its tensors' names are over the limit of {byte_size(MAX_NAMES)}")
        name = path = path if path.isprintable() else printable(path)
        while name in self._views:
            self._repeats[path] += 1
            name = f"{path}#{self._repeats[path] + 1}"
        if isinstance(leaf.source, str):
            if leaf.source not in self._runs.sizes:
                raise MalformedError(f"the data of tensor {quoted(name)} is missing")
            if leaf.size and leaf.offset + leaf.extent > self._runs.sizes[leaf.source]:
                raise MalformedError(f"tensor {quoted(name)} reaches past the end of its data")
        self._views[name] = leaf
        return leaf.slot(name)

    def _integer(self, value: Any) -> Any:
        value = self.number(value)
        is_whole = isinstance(value, np.floating) and float(value).is_integer()
        return (
            int(value)
            if is_whole or (isinstance(value, np.generic) and value.dtype.kind in "iu")
            else value
        )


def _spelled(key: Any) -> str:
    return key.decode("utf-8", "backslashreplace") if isinstance(key, bytes) else str(key)


class _Stream:
    """Cuts chunks anew."""

    def __init__(self, chunks: Iterator[Array]) -> None:
        self._chunks = chunks
        self._rest: Array = np.empty(0, np.uint8)

    def _pieces(self, size: int) -> Iterator[Array]:
        while size:
            rest = self._rest if len(self._rest) else next(self._chunks)
            piece, self._rest = rest[:size], rest[size:]
            size -= len(piece)
            yield piece

    def take(self, size: int) -> Array:
        return np.concatenate(list(self._pieces(size)))

    def skip(self, size: int) -> None:
        collections.deque(self._pieces(size), 0)

    def finish(self) -> None:
        """The checksum is compared once the last chunk has gone."""
        collections.deque(self._chunks, 0)
