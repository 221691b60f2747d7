"""Opens one file of another library's by its contents, whichever format it is in."""

from surefoot import formats
from surefoot.formats import read_errors, unclaimed
from surefoot.formats.base import Reference
from surefoot.formats.foreign import FileFormat, ForeignReader, Sample, sample_of
from surefoot.storage import Store, find


def open_file(store: Store, name: str, *, is_expected: bool = True) -> ForeignReader:
    """Raises `DamagedError` if the file is missing, is incomplete, or is no checkpoint.

    Unless the caller knows that one is expected there, the last may be `UnknownFormatError`.
    """
    with read_errors.explained(store, name):
        info = find(store, name)
    if not info or info.is_folder:
        raise read_errors.damage(store, name, "it is missing")
    sample = sample_of(store, name, info.size)
    for format in formats.FORMATS.values():
        if isinstance(format, FileFormat) and format is not IMPOSTOR and format.claims(sample):
            return format.open(Reference(format, store, name, (name,)))
    raise unclaimed.refusal(sample, is_expected=is_expected)


class _Impostor(FileFormat):
    """Takes the files that are named like checkpoints and that no other format has claimed."""

    name = "unrecognised"

    def claims(self, sample: Sample) -> bool:
        return sample.is_unreadable or unclaimed.is_impostor(sample)

    def open(self, reference: Reference) -> ForeignReader:
        # The file may have been written, or have become readable, since it was claimed.
        with read_errors.explained(reference.store, reference.index_file):
            reference.store.stat(reference.index_file)
        return open_file(reference.store, reference.index_file, is_expected=False)


IMPOSTOR = _Impostor()
