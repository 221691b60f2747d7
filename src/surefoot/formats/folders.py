"""What the formats share whose checkpoint is a folder: finding one, and naming what it lacks."""

from __future__ import annotations

import posixpath
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from surefoot.codec.seal import SEAL, UNSEALED
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.errors import DamagedError, PathError
from surefoot.formats import read_errors, seals
from surefoot.formats.base import Listing, Reference
from surefoot.formats.foreign import ForeignFormat, ForeignReader
from surefoot.runtime.wording import byte_size, quoted, some
from surefoot.storage import Store, find, read_bytes, retry

_MAX_DOCUMENT = 256 << 20


class FolderFormat(ForeignFormat):
    """A checkpoint's store is the folder above, which is never listed: a bucket may forbid it."""

    @abstractmethod
    def recognise(self, folder: Listing, name: str) -> Sequence[str] | None:
        """The files in `folder` that one save wrote, if it is this format's, whole or not.

        The file that commits is the last, whether or not it exists.
        """

    @abstractmethod
    def reader(self, reference: Reference) -> ForeignReader:
        """Raises `DamagedError` if the folder is incomplete."""

    def open(self, reference: Reference) -> ForeignReader:
        """Lists the folder anew, since its save may have gone on, or its library pruned it."""
        store, name = reference.store, reference.prefix
        folder = Listing(store.child(name))
        with read_errors.explained(store, name):
            if not _exists(reference, folder):
                raise FileNotFoundError
        reference = self.reference(store, name, folder) or reference
        is_marked = SEAL in folder.entries or UNSEALED in folder.entries
        seal = seals.in_force(folder.store, names_in(reference)[-1]) if is_marked else None
        reader = self.reader(reference)
        if names_in(reference)[-1].partition("/")[0] not in folder.entries:
            raise incomplete(reference, reader.summary.kind, "its last file is not listed yet")
        return seals.SealedReader(reader, seal, names_in(reader.reference)) if seal else reader

    def discover(self, listing: Listing) -> list[Reference]:
        """The listed folder comes first, so that it keeps the parts that it has in subfolders."""
        own = self.reference(*listing.store.parent(), listing)
        inner = [self.reference(listing.store, *each) for each in subfolders(listing).items()]
        return list(filter(None, [own if own and _exists(own, listing) else None, *inner]))

    def resolve(self, listing: Listing, name: str) -> None:
        """A folder that a user names is listed, and `discover` finds it then."""

    def reference(self, store: Store, name: str, folder: Listing) -> Reference | None:
        files = self.recognise(folder, name)
        return Reference(self, store, name, tuple(under(name, files))) if files else None


def _exists(reference: Reference, folder: Listing) -> bool:
    """A folder that is absent lists like one that is empty."""
    with read_errors.explained(reference.store, reference.prefix):
        return bool(folder.entries or find(reference.store, reference.prefix))


def subfolders(listing: Listing) -> dict[str, Listing]:
    """The listings of the folders directly in one, but for those that are hidden or forbidden."""
    names = [name for name, entry in listing.entries.items() if entry.is_folder and name[0] != "."]
    return {name: folder for name in sorted(names) if (folder := subfolder(listing, name))}


def subfolder(listing: Listing, name: str) -> Listing | None:
    """Lists a folder once for all formats. None if it is not listed, or is forbidden."""
    known = listing.derived(_subfolders)
    if name not in known and name in listing.entries and listing.entries[name].is_folder:
        try:
            known[name] = Listing(listing.store.child(name))
        except PathError as error:
            if not retry.is_refusal(retry.origin(error)):
                raise
            known[name] = None
    return known.get(name)


def _subfolders(listing: Listing) -> dict[str, Listing | None]:
    return {}


def under(folder: str, names: Iterable[str]) -> Iterator[str]:
    return (posixpath.join(folder, name) for name in names)


def names_in(reference: Reference) -> list[str]:
    """A checkpoint's files, without the name of its folder."""
    return [file.removeprefix(f"{reference.prefix}/") for file in reference.files]


def with_last(names: Iterable[str], last: str) -> list[str]:
    return [*sorted(set(names) - {last}), last]


def _is_present(reference: Reference, name: str) -> bool:
    file = posixpath.join(reference.prefix, name)
    with read_errors.explained(reference.store, file):
        return bool((info := find(reference.store, file)) and not info.is_folder)


def require(reference: Reference, kind: str, names: Sequence[str]) -> Reference:
    """The reference with these files too. A listing may lag, so each is asked for by name."""
    if missing := [name for name in dict.fromkeys(names) if not _is_present(reference, name)]:
        raise incomplete(reference, kind, f"it has no {some(missing)}")
    files = with_last([*reference.files, *under(reference.prefix, names)], reference.index_file)
    return reference._replace(files=tuple(files))


def incomplete(reference: Reference, kind: str, reason: str) -> DamagedError:
    return DamagedError(
        f"{quoted(reference.path)} is an incomplete {kind} checkpoint: {reason}.",
        path=reference.path,
        remedy="Unless it is being saved just now, use an earlier one, or restore it from a copy.",
    )


def read_whole(store: Store, file: str, most: int = _MAX_DOCUMENT) -> bytes:
    """A file that describes a checkpoint. Call this where its errors are explained."""
    if not (size := store.stat(file).size):
        raise MalformedError("it is empty")
    if size > most:
        raise RefusedError(f"it is over {byte_size(most)}, the most that is parsed")
    return read_bytes(store, file, 0, size)
