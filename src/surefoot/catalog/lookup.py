"""From a path to a folder or a checkpoint, whatever form the path takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from surefoot.catalog.scan import Catalog
from surefoot.errors import NotFoundError, PathError
from surefoot.formats import FORMATS, foreign, unclaimed
from surefoot.formats.base import Listing, Reference
from surefoot.runtime.wording import quoted
from surefoot.storage import Store, open_store, retry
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
        raise unclaimed.refusal(foreign.sample_of(parent, name, beside.entries[name].size))
    return store


def _ask_formats(listing: Listing, name: str) -> Store | Reference | None:
    return next(filter(None, (format.resolve(listing, name) for format in FORMATS.values())), None)


def use_path(path: PathArgument, use: Callable[[Reference], T]) -> T:
    """Calls `use` on one checkpoint, or on a folder's newest in which it finds no damage."""
    target = resolve(path)
    if isinstance(target, Reference):
        return use(target)
    if found := Catalog(target).newest_or_other(use):
        return found[1]
    raise NotFoundError(
        f"There is no checkpoint at {quoted(target.locate())}.",
        path=target.locate(),
        remedy="Check the path: it may be a folder of checkpoints, one checkpoint's file, prefix "
        "or folder, or a SavedModel's folder.",
    )
