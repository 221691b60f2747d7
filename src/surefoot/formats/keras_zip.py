"""Keras's `.keras` files: a zip of the model's configuration and its weights."""

from __future__ import annotations

from surefoot.codec import hdf5
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.formats import archive, read_errors
from surefoot.formats.base import Reference
from surefoot.formats.foreign import Deferred, FileFormat, ForeignReader, Sample, Summary
from surefoot.formats.hdf5 import Contents
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, read_bytes

_WEIGHTS = "model.weights.h5"


class _Keras(FileFormat):
    name = "Keras"

    def claims(self, sample: Sample) -> bool:
        if not sample.head.startswith(archive.MAGIC):
            return False
        is_marked = archive.first_name(sample.head) == "metadata.json"
        return sample.ends_with(".keras") or (is_marked and b'"keras_version"' in sample.head)

    def open(self, reference: Reference) -> ForeignReader:
        return _Reader(reference)


class _Reader(Deferred):
    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        store, file = reference.store, reference.index_file
        self._archive = archive.Archive(store, file)
        members = self._archive.members
        with read_errors.explained(store, file):
            # A save that fails still closes the zip, around whatever it had written.
            for needed in (("config.json",), (_WEIGHTS, "model.weights.npz")):
                if members.keys().isdisjoint(needed):
                    raise MalformedError(f"it has no member {quoted(needed[0])}")
            if _WEIGHTS in members and not members[_WEIGHTS].is_deflated:
                hdf5.check(self._weights(), members[_WEIGHTS].size)
        resume = "keras.saving.load_model({})"
        self.summary = Summary(
            "Keras", self._archive.checksummed, None, resume, _WEIGHTS in members
        )

    def _weights(self) -> hdf5.Read:
        """Reads within the member, which has to be held in memory if it is compressed."""
        if not (span := self._archive.span(_WEIGHTS)):
            whole = self._archive.read([_WEIGHTS])[0]
            return lambda at, size: whole[at : at + size].tobytes()
        store, file, start = self.reference.store, self.reference.index_file, span.offset
        return lambda at, size: read_bytes(store, file, start + at, size)

    def open_contents(self) -> ForeignReader:
        if not self.summary.is_loadable:
            remedy = "If you trust it, use `keras.saving.load_model`."
            raise RefusedError("its weights are pickled in a .npz", remedy=remedy)
        self.verify()  # One checksum covers all the weights, and h5py reads only parts.
        return Contents(self.reference, self._weights(), self._archive.sizes[_WEIGHTS])

    def verify(self, copy: Store | None = None) -> None:
        self._archive.verify()


KERAS = _Keras()
