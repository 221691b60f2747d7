"""Protects any saver that takes a path and writes files at or beside it."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Callable
from typing import Any

from surefoot.errors import SaveError
from surefoot.protection import calls, destinations, failures, outage, patch, sets
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.storage import file_kinds as file_tools
from surefoot.storage import local, paths
from surefoot.storage.staging import Stage

_MAX_PATH = 240  # Windows allows 259 characters, and a saver may add to the name.


def save(
    call: patch.Call,
    parameter: str,
    *,
    saver: str,
    lone_file: bool = False,
    is_file: bool = False,
    makes_folders: bool = True,
    accepts_file: bool = False,
    fails_as: Callable[[SaveError], Exception] | None = None,
) -> Any:
    """Makes the call with a staged path, which has the same name as the one that it was given.

    `saver` is the name that the save is counted under. `is_file` says that the path itself is to
    be a file, as it is with `lone_file`. `accepts_file` says that an open file will do in its
    place. `fails_as` makes the library's own error, if that is not an `OSError`.
    """
    if (given := destinations.local_text(call[parameter])) is None:
        return call()
    disk, text = session.disk, os.fsdecode(destinations.respelt(given))

    def plainly() -> Any:
        return call() if text == given else call(**{parameter: text})

    spelt = destinations.absolute(text)
    if transaction.is_staged(spelt) or sets.is_inside(spelt):
        # An outer saver is already being protected.
        return outage.outlast(spelt, plainly, writing=True)
    name = os.path.basename(spelt)
    ending = os.sep if os.path.basename(text) in ("", ".") else ""

    def write(stage: Stage) -> Any:
        new = stage.staged(stage.subject)
        # A saver may go by the name's suffix or its final slash, or record the name.
        written = stage.staged(name) if stage.subject else new
        # The stage adds 19 characters, which may pass a limit that the script's path did not.
        is_long = local.SYSTEM.windows and len(written) >= _MAX_PATH and (is_file or lone_file)
        result = call(**{parameter: (paths.extended(written) if is_long else written) + ending})
        if written != new:
            disk.rename(written, new)
        return result

    def measure() -> int:
        call(**{parameter: (counter := _Counter())})
        return counter.most(name)

    def attempt() -> Any:
        sets.release(spelt)
        try:
            with failures.as_save_error(spelt):
                is_special = file_tools.is_special(text)
                if not is_special:
                    destinations.checked(given)
                    path, is_folder, in_place = _prepare(spelt)
        except SaveError as error:
            if not failures.is_forbidden(error):
                raise
            return transaction.unprotected(error, plainly)
        if is_special:
            return plainly()
        if is_folder and (is_file or lone_file):  # In a stage, the saver would not see the folder.
            folder = IsADirectoryError(errno.EISDIR, "A folder has that name")
            return transaction.unprotected(failures.refusal(path, folder), plainly)
        if in_place:
            result = plainly()
            disk.flush(path)
            return result
        return transaction.save(
            path,
            write,
            plainly,
            saver=saver,
            measure=measure if accepts_file else None,
            inside=is_folder,
            lone_file=lone_file,
            makes_folders=makes_folders,
        )

    with failures.failing_as(fails_as):
        return calls.save(spelt, attempt, lambda other: call(**{parameter: other + ending}))


def _prepare(path: str) -> tuple[str, bool, bool]:
    """Where the saver's bytes go, whether that is a folder, and whether it is a placeholder."""
    disk = session.disk
    if problem := destinations.unshared(os.path.dirname(path)):
        # This is only a warning, since one file may be on its way to somewhere else.
        session.report.warn(str(problem))
    disk.require_mount(path)
    in_place = file_tools.is_placeholder(path) and not recovery.staged_version(path, pin=False)
    if disk.is_link(path):
        path = os.path.realpath(path)  # Savers write through a link.
    if disk.is_read_only(path):  # A rename would get past that, and must not.
        raise PermissionError(errno.EACCES, "It is read-only")
    if not in_place:
        recovery.recover_around(path, saving=True)
    return path, disk.is_folder(path), in_place


class _Counter(io.RawIOBase):
    """A file that keeps only its size."""

    size = writes = 0

    def write(self, data: Any) -> int:
        count = memoryview(data).nbytes
        self.size, self.writes = self.size + count, self.writes + 1
        return count

    def most(self, name: str) -> int:
        """The size if every piece named the file, as the entries of PyTorch's archive do."""
        return self.size + self.writes * len(os.fsencode(name))


def protect_saver(owner: Any, name: str, parameter: str, **traits: Any) -> None:
    """`traits` are for `save`. The saver's name is by default its package's and its own."""
    traits.setdefault("saver", f"{getattr(owner, name).__module__.partition('.')[0]}.{name}")
    patch.intercept(owner, name, lambda call: save(call, parameter, **traits), parameter)


def protect_loader(owner: Any, name: str, parameter: str) -> None:
    def load(call: patch.Call) -> Any:
        given = call[parameter]

        def attempt() -> Any:
            newest = recovery.readable(given)
            return call() if newest is given else call(**{parameter: newest})

        return calls.load(given, attempt)

    patch.intercept(owner, name, load, parameter)
