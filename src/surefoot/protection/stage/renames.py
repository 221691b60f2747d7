"""Renames that may be a script's way of publishing a save, and so must lose nothing."""

import contextlib
import errno
import os

from surefoot.protection import disposal
from surefoot.protection.destinations import identity
from surefoot.protection.session import session
from surefoot.protection.stage import transaction
from surefoot.storage import private_names, staging
from surefoot.storage.file_kinds import is_special


def rename(source: str, target: str) -> None:
    """Gives a file a name that may be taken. Unlike TensorFlow's own, it never loses both."""
    disk = session.disk
    flushed = disk.is_link(source) or is_special(source) or disk.flush(source)
    with session.backlog.lock:
        session.backlog.retry()
        if flushed and not any(job.identity == identity(target) for job in transaction.waiting()):
            try:
                return disk.rename(source, target, flush=True)
            except OSError as error:
                if not (disk.is_held(error, target) and disk.is_held(error, source)):
                    raise
        with transaction.staged(target, lone_file=True) as stage:
            disk.copy(source, stage.staged(stage.subject))
        disposal.delete(source)


def rename_folder(source: str, target: str) -> None:
    disk = session.disk
    # Renaming a SavedModel is how a script publishes it, so its files are flushed first.
    if any(disk.find(disk.join(source, name)) for name in staging.SAVED_MODEL_FILES):
        for name, is_folder in disk.walk(source, complete=not disk.is_read_only(source)):
            if not (is_folder or disk.is_link(disk.join(source, name))):
                with contextlib.suppress(FileNotFoundError):
                    disk.flush(disk.join(source, name))
    with session.backlog.lock:
        session.backlog.retry()
        newer = transaction.waiting_inside(source)
        if not (newer or disposal.is_deleted(target)):
            try:
                return disk.rename(source, target, flush=True)
            except OSError as error:
                if not disk.is_held(error, source) or disk.find(target):
                    raise
        elif newer and disk.find(target) and not disposal.is_deleted(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
        with transaction.staged(target) as stage:
            copy = stage.staged(stage.subject)
            _copy_folder(source, copy, newer)
            # If the copy is held as well, its files are published one by one.
            with contextlib.suppress(OSError):
                disk.rename(copy, target)
        disk.flush_folder(disk.folder_of(target))  # The source goes next.
        disposal.revive_folder(target)
        transaction.withdraw(source)
        disposal.delete_tree(source)


def _copy_folder(source: str, target: str, newer: dict[str, str]) -> None:
    disk, contents = session.disk, {}
    disk.make_folders(target)
    for name, is_folder in disk.walk(source, complete=True):
        if private_names.is_private(name):
            continue
        if is_folder:
            disk.make_folders(disk.join(target, name))
        elif not disposal.is_deleted(disk.join(source, name)):
            contents[name] = disk.join(source, name)
    for name, path in (contents | newer).items():
        disk.copy(path, disk.join(target, name))
