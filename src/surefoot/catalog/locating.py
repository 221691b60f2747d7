"""From a path to a folder or a checkpoint, whatever form the path takes."""

from collections.abc import Callable
from typing import TypeVar

from surefoot._text import quoted
from surefoot.catalog.scan import Catalog
from surefoot.errors import DamagedError, NotFoundError, PathError
from surefoot.formats import FORMATS, reading
from surefoot.formats.base import Listing, Reference
from surefoot.storage import Store, open_store, read_bytes, retry
from surefoot.storage.paths import PathArgument

T = TypeVar("T")


def resolve(path: PathArgument) -> Store | Reference:
    """The folder, or the one checkpoint, that a path means. An absent path is an empty folder."""
    store = open_store(path)
    listing, (parent, name) = Listing(store), store.parent()
    if listing.entries or not name:
        return _ask_formats(listing, "") or store
    try:
        beside = Listing(parent)
    except PathError as error:
        # Access to a bucket is often given for one folder, and this one did list, as empty.
        if store.is_remote and retry.is_refusal(retry.origin(error)):
            return store
        raise
    if found := _ask_formats(beside, name):
        return found
    if beside.has_file(name):
        raise _not_a_checkpoint(parent, name)
    return store


def _ask_formats(listing: Listing, name: str) -> Store | Reference | None:
    return next(filter(None, (format.resolve(listing, name) for format in FORMATS.values())), None)


def use_path(path: PathArgument, use: Callable[[Reference], T]) -> T:
    """Calls `use` on one checkpoint, or on a folder's newest in which it finds no damage."""
    target = resolve(path)
    if isinstance(target, Reference):
        return use(target)
    if found := Catalog(target).newest(use):
        return found[1]
    raise NotFoundError(
        f"There is no checkpoint at {quoted(target.locate())}.",
        path=target.locate(),
        remedy="Check the path: it may be a run's folder, a checkpoint's prefix or one of its "
        "files, or a SavedModel's folder.",
    )


def _not_a_checkpoint(store: Store, file: str) -> DamagedError:
    with reading.explained(store, file):
        start = read_bytes(store, file, 0, 2)
    path = store.locate(file)
    if start == b"PK" or start[:1] == b"\x80":
        return DamagedError(
            f"{quoted(path)} is a pickle or a zip archive, not a checkpoint that Surefoot reads: "
            "unpickling can run code.",
            path=path,
            remedy="If you trust it, load it with the library that wrote it.",
        )
    return DamagedError(
        f"{quoted(path)} is not a checkpoint of Surefoot's or TensorFlow's, or is one that was cut "
        "short.",
        path=path,
        remedy="Pass a run's folder or a checkpoint's prefix.",
    )
