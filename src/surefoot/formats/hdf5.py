"""HDF5 files, such as Keras's `.h5` and `.weights.h5`. Their arrays have no checksum to check."""

from __future__ import annotations

import contextlib
import functools
import io
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from surefoot.codec import hdf5, optional_imports, trees, views
from surefoot.codec.dtypes import Array
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.errors import SurefootError
from surefoot.formats import archive, ranges, read_errors
from surefoot.formats.base import Reference
from surefoot.formats.foreign import Deferred, FileFormat, ForeignReader, Sample, Summary
from surefoot.formats.view_reader import ViewReader
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import Store, read_bytes

MAX_OBJECTS = 250_000

# Deflate, shuffle, Fletcher-32 and LZF. For any other, HDF5 would look for a plugin to load.
_FILTERS = (1, 2, 3, 32000)
_PIECE = 8 << 20


class _Hdf5(FileFormat):
    name = "HDF5"

    def claims(self, sample: Sample) -> bool:
        if not sample.ends_with(".h5", ".hdf5"):
            return sample.head.startswith(hdf5.SIGNATURE)
        with read_errors.explained(sample.store, sample.name):
            read = functools.partial(read_bytes, sample.store, sample.name)
            return hdf5.find_superblock(read, sample.size) is not None

    def open(self, reference: Reference) -> ForeignReader:
        return _Reader(reference)


class _Reader(Deferred):
    """Checking needs no h5py, which could not tell a file that was never closed."""

    summary = Summary("HDF5", False, resume="model.load_weights({})")

    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        store, file = reference.store, reference.index_file
        self._read = functools.partial(read_bytes, store, file)
        with read_errors.explained(store, file):
            self._size = store.stat(file).size
            hdf5.check(self._read, self._size)

    def open_contents(self) -> ForeignReader:
        return Contents(self.reference, self._read, self._size)

    def verify(self, copy: Store | None = None) -> None:
        ranges.verify(
            self.reference.store, self.reference.index_file, [ranges.Range(0, self._size)]
        )


class Contents(ViewReader):
    """The groups of an HDF5 file as dicts, and its datasets as tensors."""

    dialect = "keras"

    def __init__(self, reference: Reference, read: hdf5.Read, size: int) -> None:
        datasets = _Datasets(reference, read, size)
        super().__init__(reference, datasets, read_errors.twice(datasets.walk))


class _Datasets:
    """The `Runs` of an HDF5 file. h5py gets no path, and has the file only during a call."""

    def __init__(self, reference: Reference, read: hdf5.Read, size: int) -> None:
        self._h5py = optional_imports.library("h5py")
        self._reference, self._read, self.size = reference, read, size
        self.sizes: dict[str, int] = {}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        source = _File(self._read, self.size)
        with read_errors.explained(self._reference.store, self._reference.index_file):
            try:
                with self._h5py.File(source, "r") as file:
                    yield file
            except SurefootError:
                raise
            except Exception as error:  # h5py raises many kinds for a malformed file.
                if isinstance(error, MemoryError):
                    raise
                raise MalformedError(f"HDF5 cannot read it ({cause(error)})") from None
            finally:
                if source.error:  # The storage failed, which is no damage.
                    raise source.error

    def walk(self) -> Any:
        seen: set[Any] = set()

        def visit(group: Any, path: str, depth: int) -> dict[str, Any]:
            if depth > trees.MAX_DEPTH:
                raise trees.too_deep()
            found: dict[str, Any] = {}
            for key in group:
                name = f"{path}/{key}"
                # HDF5 would follow each step of a path, and a step may be a link.
                if "/" in key or not isinstance(group.get(key, getlink=True), self._h5py.HardLink):
                    raise RefusedError(f"{quoted(name)} is a link, and no link is followed")
                if len(seen) + len(self.sizes) > MAX_OBJECTS:
                    raise RefusedError(f"it is over the limit of {MAX_OBJECTS:,} objects")
                if isinstance(item := group[key], self._h5py.Dataset):
                    found[key] = self._view(item, name)
                elif isinstance(item, self._h5py.Group):
                    if item.id in seen:
                        raise RefusedError(f"the group {quoted(name)} is in it twice")
                    seen.add(item.id)
                    found[key] = visit(item, name, depth + 1)
            return found

        with self._opened() as file:
            return visit(file, "", 0)

    def _view(self, dataset: Any, name: str) -> views.View | None:
        settings = dataset.id.get_create_plist()
        if settings.get_layout() == self._h5py.h5d.VIRTUAL or settings.get_external_count():
            raise RefusedError(f"{quoted(name)} keeps its data in other files, which are not read")
        if any(settings.get_filter(n)[0] not in _FILTERS for n in range(settings.get_nfilters())):
            raise RefusedError(f"{quoted(name)} is compressed by a plugin")
        if (dtype := dataset.dtype).kind not in "biufcSV" or dtype.names or dtype.subdtype:
            raise RefusedError(f"{quoted(name)} holds records, references or text of any length")
        if dataset.shape is None:
            return None
        archive.check_expansion(math.prod(dataset.chunks or ()) * dtype.itemsize, self.size)
        if dtype == "V2" and "dtype" in dataset.attrs:  # Keras marks only bfloat16 so.
            view = views.of_type_name(name, "bfloat16", dataset.shape)
        else:
            view = views.of_numpy(name, np.dtype(dtype.str), dataset.shape, False)
        if self.sizes.setdefault(name, view.size) != view.size:
            raise MalformedError(f"{quoted(name)} has changed since the file was opened")
        return view

    def span(self, name: str) -> None:
        return None

    def read(self, names: Sequence[str]) -> list[Array]:
        with self._opened() as file:
            return [self._bytes(file, name) for name in names]

    def _bytes(self, file: Any, name: str) -> Array:
        # The file may have been saved again since the walk, so nothing is taken on trust.
        for step in name.split("/")[1:]:
            if not isinstance(file.get(step, getlink=True), self._h5py.HardLink):
                raise MalformedError(f"{quoted(name)} has changed since the file was opened")
            file = file[step]
        self._view(file, name)
        return np.asarray(file[...]).reshape(-1).view(np.uint8)

    def chunks(self, name: str) -> Iterator[Array]:
        return iter(self.read([name]))

    def verify(self) -> None:
        for name in self.sizes:
            self.read([name])


class _File(io.RawIOBase):
    """What h5py reads from. An error is kept for later, since HDF5 would lose its kind."""

    def __init__(self, read: hdf5.Read, size: int) -> None:
        self._read, self._size, self._position = read, size, 0
        self.error: OSError | None = None

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view, wanted = memoryview(buffer).cast("B"), len(buffer)
        try:
            for start in range(0, wanted, _PIECE):
                size, at = min(_PIECE, wanted - start), self._position + start
                data = self._read(at, min(size, self._size - at)) if at < self._size else b""
                view[start : start + size] = data.ljust(size, b"\0")
                if len(data) < min(size, self._size - at):
                    raise MalformedError("it was cut short while being read")
        except OSError as error:
            self.error = error
            raise
        self._position += wanted
        return wanted


HDF5 = _Hdf5()
