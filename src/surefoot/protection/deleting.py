"""Deletes what it can now, and the rest when its holder leaves.

A file that has to stay gets a tombstone beside it, so that no protected process, now or later,
resumes from what the script believes to be gone.
"""

import contextlib
import errno
import os
from collections.abc import Callable

from surefoot._text import quoted
from surefoot.protection import backlog, report
from surefoot.protection.destinations import identity
from surefoot.storage import staging

TOMBSTONE = ".surefoot-deleted"  # after a dot and the file's name


def _fingerprint(path: str) -> bytes:
    entry = backlog.files().stat(path)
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
            backlog.files().remove(self.path, patient=False)
        backlog.files().remove(self.tombstone, patient=False)
        return True

    def give_up(self) -> None:
        if self.stands() and not self._spared():
            report.warn(
                f"{quoted(self.path)} could not be deleted: {report.holder(self.path)} has it "
                "open. The next protected run that uses the folder deletes it."
            )


class _EmptyFolder:
    """Removed only at exit, since the script may have made it again and be about to fill it."""

    def __init__(self, path: str) -> None:
        self.path, self.identity = path, identity(path)

    def stands(self) -> bool:
        names = backlog.files().names(self.path)
        return all(is_hidden(os.path.join(self.path, name)) for name in names)

    def attempt(self, *, last: bool) -> bool:
        return last and (backlog.files().remove_folder(self.path) or not self.stands())

    def give_up(self) -> None:
        pass


def _waiting(path: str) -> list[_Deletion | _EmptyFolder]:
    jobs = [job for job in list(backlog.jobs) if isinstance(job, (_Deletion, _EmptyFolder))]
    wanted = identity(path) if jobs else ""
    return [job for job in jobs if job.identity == wanted]


def is_deleted(path: str) -> bool:
    return any(job.stands() for job in _waiting(path))


def is_hidden(path: str) -> bool:
    return staging.is_private(os.path.basename(path)) or is_deleted(path)


def revive_folder(path: str) -> None:
    while backlog.jobs and path != os.path.dirname(path):
        for job in _waiting(path):
            if isinstance(job, _EmptyFolder):
                backlog.drop(job)
        path = os.path.dirname(path)


def adopt(folder: str, tombstone: str, spared: Callable[[str], bool]) -> None:
    """Takes over a deletion that another process had to leave."""
    path = os.path.join(folder, tombstone[1:].removesuffix(TOMBSTONE))
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if not _waiting(path):
            fingerprint = backlog.files().read(os.path.join(folder, tombstone), 100)
            backlog.add(_Deletion(path, fingerprint, lambda: spared(path)))


def delete_later(path: str, spared: Callable[[], bool] = lambda: False) -> None:
    files, job = backlog.files(), _Deletion(path, _fingerprint(path), spared)
    for earlier in _waiting(path):
        backlog.drop(earlier)
    with contextlib.suppress(OSError):  # Without its tombstone it is still gone for this process.
        files.remove(job.tombstone)
        files.write(job.tombstone, job.fingerprint, flush=True)
    backlog.add(job)


def delete(path: str, *, patient: bool = False, via: str | None = None) -> bool:
    """False if it had to be put off. Raises for a refusal that is not a holder's doing."""
    files = backlog.files()
    with backlog.locked():
        try:
            files.remove(path, patient=patient, via=via)
        except OSError as error:
            if not files.is_held(error, path):
                raise
            delete_later(path)
            return False
    return True


def delete_tree(folder: str) -> None:
    files, patient = backlog.files(), True

    def delete_entry(path: str, via: str | None) -> None:
        nonlocal patient
        if files.is_folder(path) and not files.is_link(path):
            delete_folder(path, via)
        elif not staging.is_private(path[len(folder) :].replace(os.sep, "/")):
            # A holder that stays, stays on many files: it gets one wait.
            patient &= delete(path, patient=patient, via=via)
        elif not path.endswith(TOMBSTONE):
            with contextlib.suppress(OSError):
                files.remove(path, patient=False, via=via)

    def delete_folder(path: str, via: str | None) -> None:
        listed = files.names(path)
        for name in listed:
            delete_entry(files.join(path, name), via)
        if files.remove_folder(path):
            return
        if files.is_read_only(files.parent(path)) or files.is_read_only(path):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        for name in set(files.all_names(path)).difference(listed):  # The listing may have lagged.
            delete_entry(files.join(path, name), via)
        if not files.remove_folder(path):
            backlog.add(_EmptyFolder(path))

    with backlog.locked():
        delete_folder(folder, files.way_out(folder))
