"""Keras's `.keras` files: a zip of the model's configuration and its weights."""

from __future__ import annotations

from surefoot._text import quoted
from surefoot.codec import hdf5
from surefoot.codec.wire import MalformedError
from surefoot.formats import archive, reading
from surefoot.formats.base import Reference
from surefoot.formats.foreign import CheckedOnly, FileFormat, Sample, Summary
from surefoot.storage import Store, read_bytes

_WEIGHTS = "model.weights.h5"


class _Keras(FileFormat):
    name = "Keras"

    def claims(self, sample: Sample) -> bool:
        if not sample.head.startswith(archive.MAGIC):
            return False
        is_marked = archive.first_name(sample.head) == "metadata.json"
        return sample.ends_with(".keras") or (is_marked and b'"keras_version"' in sample.head)

    def open(self, reference: Reference) -> CheckedOnly:
        return _Reader(reference)


class _Reader(CheckedOnly):
    remedy = "Use `keras.saving.load_model`."

    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        store, file = reference.store, reference.index_file
        self._archive = archive.Archive(store, file)
        members = self._archive.members
        with reading.explained(store, file):
            # A save that fails still closes the zip, around whatever it had written.
            for needed in (("config.json",), (_WEIGHTS, "model.weights.npz")):
                if members.keys().isdisjoint(needed):
                    raise MalformedError(f"it has no member {quoted(needed[0])}")
            if _WEIGHTS in members and not members[_WEIGHTS].is_deflated:
                [span] = self._archive.spans([_WEIGHTS])
                hdf5.check(lambda at, n: read_bytes(store, file, span.offset + at, n), span.size)
        resume = "keras.saving.load_model({})"
        self.summary = Summary("Keras", self._archive.checksummed, None, resume, is_loadable=False)

    def verify(self, copy: Store | None = None) -> None:
        self._archive.verify()


KERAS = _Keras()
