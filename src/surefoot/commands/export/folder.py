"""Makes a folder appear whole or not at all, and never in place of one that has files."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager

from surefoot.catalog import collect, sidecars
from surefoot.commands.export.files import Create
from surefoot.errors import PathError
from surefoot.formats import read_errors
from surefoot.formats.base import Listing
from surefoot.runtime import waits
from surefoot.runtime.wording import quoted, some
from surefoot.storage import Sink, Store, find, local, private_names

_WRITER, _FILES = "writer", "files"  # in a stage


def require_free(target: Store, but: Collection[str] = ()) -> None:
    above, name = target.parent()
    with read_errors.explained(above, name):
        # In a bucket a file and a folder may share a name, and the folder above may be forbidden.
        is_file = not target.is_remote and (info := find(above, name)) and not info.is_folder
    ours = {file.partition("/")[0] for file in but}
    there = [] if is_file else sorted(Listing(target).entries.keys() - ours)
    there = [each for each in there if not private_names.is_leftover(each, of=name)]
    if is_file or there:
        path, holding = target.locate(), f" with {some(there)} in it" * bool(there)
        reason = f"{quoted(path)} exists{holding}, and is left alone."
        raise PathError(reason, path=path, remedy="Choose another name, or move it away.")


def filling(target: Store) -> AbstractContextManager[Create]:
    """Gives the call that creates each file. The one that a loader looks for must be the last."""
    return _staged(target) if isinstance(target, local.LocalStore) else _in_place(target)


@contextlib.contextmanager
def _in_place(target: Store) -> Iterator[Create]:
    """A bucket cannot rename, so there the last file commits."""
    written: list[str] = []

    @contextlib.contextmanager
    def create(name: str, size: int | None) -> Iterator[Sink]:
        with target.create(name, size) as sink:
            yield sink
            require_free(target, but=written)
        written.append(name)

    try:
        yield create
    except BaseException:
        collect.apply(target, map(collect.leftover, reversed(written)))
        raise


@contextlib.contextmanager
def _staged(target: local.LocalStore) -> Iterator[Create]:
    above, name = target.parent()
    for folder in (above, target):
        with contextlib.suppress(OSError):
            _clear_dead_stages(folder, name)
    # An empty folder stays itself: it may be a mount, a link, private, or the working folder.
    home = target if above.is_folder(name) else above
    stage = home.child(stage_name := private_names.staged_name(name))
    written: list[str] = []

    def create(file: str, size: int | None) -> AbstractContextManager[Sink]:
        written.append(file)
        return stage.create(f"{_FILES}/{file}", size)

    try:
        sidecars.sign(stage, _WRITER)
        yield create
        for file in written:  # Somebody may have cleared the stage meanwhile.
            stage.stat(f"{_FILES}/{file}")
        require_free(target)
        if above.is_folder(name) or not _renamed(above, f"{stage_name}/{_FILES}", name):
            _move_each(stage.child(_FILES), target, written)
    finally:
        home.remove_scratch(stage_name)


def _renamed(store: local.LocalStore, old: str, new: str) -> bool:
    try:
        store.rename(old, new, flush=True)
    except OSError as error:
        if not local.cannot_rename(error):
            raise
        return False
    return True


def _move_each(source: local.LocalStore, target: local.LocalStore, files: list[str]) -> None:
    disk, moved = target.by_path(), []
    try:
        for file in files:
            target.make_folders(target.folder_of(file))
            if not _renamed(disk, source.locate(file), target.locate(file)):
                disk.copy(source.locate(file), target.locate(file))
            moved.append(file)
    except BaseException:
        collect.apply(target, map(collect.leftover, reversed(moved)))
        raise


def _clear_dead_stages(folder: local.LocalStore, name: str) -> None:
    """What a killed export left may be as large as the model."""
    for each in folder.names():
        if private_names.is_leftover(each, of=name) and folder.is_real_folder(each):
            stage = folder.child(each)
            if (is_alive := sidecars.is_alive(stage, _WRITER)) is None:
                infos = [folder.stat(each), *stage.list(_FILES).values()]
                is_alive = folder.now() - max(i.modified for i in infos) <= waits.ABANDONED
            if not is_alive:
                folder.remove_scratch(each)
