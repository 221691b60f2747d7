"""Deletes what it can now, and the rest when its holder leaves.

A file that has to stay gets a tombstone beside it, so that no protected process, now or later,
resumes from what the script believes to be gone.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable

from surefoot.protection.destinations import identity
from surefoot.protection.report import holder
from surefoot.protection.session import session
from surefoot.runtime.wording import quoted
from surefoot.storage import drafts, local, private_names, staging

TOMBSTONE = ".surefoot-deleted"  # after a dot and the file's name


def _fingerprint(path: str) -> bytes:
    entry = session.disk.find(path)
    return f"{entry.size} {entry.modified!r}".encode() if entry else b""


class _Deletion:
    def __init__(self, path: str, fingerprint: bytes, spared: Callable[[], bool]) -> None:
        self.path, self.identity, self.fingerprint = path, identity(path), fingerprint
        folder, name = os.path.split(path)
        self.tombstone = os.path.join(folder, f".{name}{TOMBSTONE}")
        self._spared = spared

    def stands(self) -> bool:
        """False once the name has been written again, or is gone."""
        return _fingerprint(self.path) == self.fingerprint != b""

    def attempt(self, *, last: bool) -> bool:
        if self.stands():
            if self._spared():
                return False
            session.disk.delete(self.path, patient=False)
        session.disk.delete(self.tombstone, patient=False)
        return True

    def give_up(self) -> None:
        if self.stands() and not self._spared():
            session.report.warn(
                f"{quoted(self.path)} could not be deleted: {holder(self.path)} has it "
                "open. The next protected run that uses the folder deletes it."
            )


class _EmptyFolder:
    """Removed only at exit, since the script may have made it again and be about to fill it."""

    def __init__(self, path: str) -> None:
        self.path, self.identity = path, identity(path)

    def stands(self) -> bool:
        names = session.disk.names(self.path)
        return all(is_hidden(os.path.join(self.path, name)) for name in names)

    def attempt(self, *, last: bool) -> bool:
        return last and (session.disk.remove_if_empty(self.path) or not self.stands())

    def give_up(self) -> None:
        pass


def _waiting(path: str) -> list[_Deletion | _EmptyFolder]:
    jobs = [job for job in list(session.backlog.jobs) if isinstance(job, (_Deletion, _EmptyFolder))]
    wanted = identity(path) if jobs else ""
    return [job for job in jobs if job.identity == wanted]


def is_deleted(path: str) -> bool:
    return any(job.stands() for job in _waiting(path))


def is_hidden(path: str) -> bool:
    return private_names.is_private(os.path.basename(path)) or is_deleted(path)


def revive_folder(path: str) -> None:
    while session.backlog.jobs and path != os.path.dirname(path):
        for job in _waiting(path):
            if isinstance(job, _EmptyFolder):
                session.backlog.drop(job)
        path = os.path.dirname(path)


def adopt(folder: str, tombstone: str, spared: Callable[[str], bool]) -> None:
    """Takes over a deletion that another process had to leave."""
    path = os.path.join(folder, tombstone[1:].removesuffix(TOMBSTONE))
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if not _waiting(path):
            fingerprint = session.disk.read(os.path.join(folder, tombstone), 100)
            session.backlog.add(_Deletion(path, fingerprint, lambda: spared(path)))


def delete_later(path: str, spared: Callable[[], bool] = lambda: False) -> None:
    disk, job = session.disk, _Deletion(path, _fingerprint(path), spared)
    for earlier in _waiting(path):
        session.backlog.drop(earlier)
    with contextlib.suppress(OSError):  # Without its tombstone it is still gone for this process.
        disk.delete(job.tombstone)
        disk.write(job.tombstone, job.fingerprint, flush=True)
    session.backlog.add(job)


def delete_now(disk: local.LocalStore, path: str, *, patient: bool, trash: str | None) -> None:
    if local.SYSTEM.windows and disk.is_read_only(path):  # A rename would get past that.
        raise PermissionError(errno.EACCES, "The file is read-only", path)
    disk.delete(path, patient=patient, trash=trash)


def delete(
    path: str,
    *,
    patient: bool = False,
    trash: str | None = None,
    disk: local.LocalStore | None = None,
) -> None:
    """Puts the deletion off if the file is held, and raises for any other refusal."""
    disk = disk or session.disk
    with session.backlog.lock:
        try:
            delete_now(disk, path, patient=patient, trash=trash)
        except OSError as error:
            if not disk.is_held(error, path):
                raise
            delete_later(path)


def delete_tree(folder: str) -> None:
    disk = session.disk
    trash = disk.trash_folder(folder)

    def delete_entry(path: str) -> None:
        if disk.is_real_folder(path):
            delete_folder(path)
        elif not private_names.is_private(path[len(folder) :].replace(os.sep, "/")):
            delete(path, patient=True, trash=trash, disk=disk)
        elif not path.endswith(TOMBSTONE):
            with contextlib.suppress(OSError):
                disk.delete(path, patient=False, trash=trash)

    def delete_folder(path: str) -> None:
        listed = disk.names(path)
        for name in listed:
            delete_entry(disk.join(path, name))
        if disk.remove_if_empty(path):
            return
        if disk.is_read_only(disk.folder_of(path)) or disk.is_read_only(path):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        for name in set(disk.all_names(path)).difference(listed):  # The listing may have lagged.
            delete_entry(disk.join(path, name))
        if not disk.remove_if_empty(path):
            session.backlog.add(_EmptyFolder(path))

    with session.backlog.lock:
        delete_folder(folder)


def delete_hidden(folder: str) -> bool:
    """The script removes a folder in which it sees nothing. False if a save is under way there."""
    disk = session.disk
    names = disk.names(folder)
    stages = [
        staging.Stage(disk.child(folder), n) for n in filter(private_names.STAGE.fullmatch, names)
    ]
    if any(stage.is_sealed() or stage.is_writer_alive() for stage in stages):
        return False
    if any(draft.is_writer_alive() for draft in drafts.among(folder, names)):
        return False
    for path in (disk.join(folder, name) for name in names):
        if disk.is_real_folder(path):
            disk.remove_scratch(path)
        else:
            disk.delete(path, patient=False)
    return True


def delete_all_but(path: str, last: str) -> None:
    """Empties a folder that the script prunes, except for the file that says so."""
    folder = session.disk.child(path)
    for name, is_folder in list(folder.walk()):
        if is_folder:
            folder.remove_folder(name)
        elif name != last:
            folder.delete(name, patient=False, trash=folder.trash_folder(""))
    folder.flush_folder("")
