"""HDF5 files, such as Keras's `.h5` and `.weights.h5`. Their arrays have no checksum to check."""

from __future__ import annotations

import functools

from surefoot.codec import hdf5
from surefoot.formats import reading, spans
from surefoot.formats.base import Reference
from surefoot.formats.foreign import CheckedOnly, FileFormat, Sample, Summary
from surefoot.storage import Store, read_bytes


class _Hdf5(FileFormat):
    name = "HDF5"

    def claims(self, sample: Sample) -> bool:
        if not sample.ends_with(".h5", ".hdf5"):
            return sample.head.startswith(hdf5.SIGNATURE)
        with reading.explained(sample.store, sample.name):
            read = functools.partial(read_bytes, sample.store, sample.name)
            return hdf5.find_superblock(read, sample.size) is not None

    def open(self, reference: Reference) -> CheckedOnly:
        return _Reader(reference)


class _Reader(CheckedOnly):
    summary = Summary("HDF5", False, resume="model.load_weights({})", is_loadable=False)
    remedy = "Use Keras's `model.load_weights`, or `h5py.File`."

    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        store, file = reference.store, reference.index_file
        with reading.explained(store, file):
            self._size = store.stat(file).size
            hdf5.check(functools.partial(read_bytes, store, file), self._size)

    def verify(self, copy: Store | None = None) -> None:
        spans.verify(self.reference.store, self.reference.index_file, [spans.Span(0, self._size)])


HDF5 = _Hdf5()
