"""From a path to checkpoints, whatever form the path takes."""

import errno
from collections.abc import Callable
from typing import Any, TypeVar

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.codec import state_file
from surefoot.errors import DamagedError, NotFoundError, PathError
from surefoot.run import names, reading, stock
from surefoot.run.checkpoint import Checkpoint, Location
from surefoot.run.fallback import use_newest
from surefoot.run.folder import Folder
from surefoot.run.reports import Reports
from surefoot.run.survey import Survey
from surefoot.storage import Store, is_bucket, open_store, read_bytes
from surefoot.storage.paths import PathArgument

T = TypeVar("T")

_SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


def checkpoints(path: PathArgument) -> list[Checkpoint]:
    """The checkpoints in a folder, oldest first, TensorFlow's own before Surefoot's.

    Their data is not verified. One whose index does not parse is left out, with a warning.
    """
    target = resolve(path)
    if isinstance(target, Location):
        return [target.open()]
    found, reports = [], Reports(target).refresh()
    for location, unfinished in Survey(target).candidates:
        try:
            found.append(location.open(reports))
        except NotFoundError:
            continue
        except DamagedError as error:
            if not unfinished:
                log.warning("%s", error)
    return found


def load(path: PathArgument, into: Any = None) -> Any:
    """Loads one checkpoint, or a folder's newest that verifies.

    `path` is a folder, a prefix, any one file of a checkpoint, or a SavedModel's folder.
    """
    return use_path(path, lambda checkpoint: checkpoint.load(into))[1]


def use_path(path: PathArgument, use: Callable[[Checkpoint], T]) -> tuple[Checkpoint, T]:
    target = resolve(path)
    if isinstance(target, Location):
        checkpoint = target.open()
        return checkpoint, use(checkpoint)
    if found := use_newest(target, use):
        return found
    raise NotFoundError(
        f"There is no checkpoint at {quoted(target.locate())}. Check the path: it may be a "
        "run's folder, a checkpoint's prefix or one of its files, or a SavedModel's folder."
    )


def resolve(path: PathArgument) -> Store | Location:
    """The folder, or the one checkpoint, that a path means. An absent path is an empty folder."""
    store = open_store(path)
    inside = Folder(store)
    if any(map(inside.has_file, _SAVED_MODEL_FILES)) and not inside.saves:
        return store.child("variables")
    parent, base = store.parent()
    if inside.entries or not base:
        return store
    try:
        beside = Folder(parent)
    except PathError as error:
        # Access to a bucket is often given for one folder, and this one did list, as empty.
        closed = getattr(error.__cause__, "errno", None) in (errno.EACCES, errno.EILSEQ)
        if closed and is_bucket(store):
            return store
        raise
    prefix, suffix = names.split(base)
    if beside.has_file(base + names.INDEX):
        return Location(parent, base)
    if suffix and beside.has_file(prefix + names.INDEX):
        return Location(parent, prefix)
    if base in (state_file.NAME, *_SAVED_MODEL_FILES) and beside.has_file(base):
        return resolve(parent.locate())
    if suffix.startswith(".data-") and beside.has_file(base):
        raise reading.damage(parent, base, "its index is missing")
    for file in beside.others:
        meant = prefix in (file, names.v1_pattern(file), names.stem(file))
        if meant and stock.is_table(parent, file, beside.entries[file].size):
            return Location(parent, names.v1_pattern(file), is_v1=True)
    if beside.has_file(base):
        raise _not_a_checkpoint(parent, base)
    return store


def _not_a_checkpoint(store: Store, file: str) -> DamagedError:
    with reading.explained(store, file):
        start = read_bytes(store, file, 0, 2)
    if start == b"PK" or start[:1] == b"\x80":
        return DamagedError(
            f"{quoted(store.locate(file))} is a pickle or a zip archive, not a checkpoint that "
            "Surefoot reads: unpickling can run code. If you trust it, load it with the library "
            "that wrote it."
        )
    return DamagedError(
        f"{quoted(store.locate(file))} is not a checkpoint of Surefoot's or TensorFlow's, or is "
        "one that was cut short. Pass a run's folder or a checkpoint's prefix."
    )
