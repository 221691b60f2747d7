"""`shutil`: deleting a folder whose files are open, and copying a save that is still waiting."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from surefoot.protection import destinations, disposal, patch
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.runtime.wording import quoted
from surefoot.storage import local, private_names, retry


def copyfile(call: patch.Call) -> Any:
    text = destinations.local_text(call["src"]) if transaction.waiting() else None
    waiting = text and recovery.staged_version(destinations.absolute(text))
    return call(src=waiting) if waiting else call()


def rmtree(call: patch.Call) -> Any:
    """The real `rmtree` has the last word, so whatever remains is reported as it always was."""
    disk, text = session.disk, destinations.local_text(call["path"])
    if text is None or call["dir_fd"] is not None or not _is_real_folder(folder := _whole(text)):
        return call()
    with session.backlog.lock:
        transaction.withdraw(folder)
    if local.SYSTEM.windows:
        # It has to come first: a file that is deleted while open can no longer be moved.
        with contextlib.suppress(OSError):
            _move_files_out(folder, disk.trash_folder(folder), patient=not call["ignore_errors"])
        return call()
    try:
        return call()
    except OSError as error:
        if not retry.may_hold_open_files(error):
            raise
    with contextlib.suppress(OSError):
        _move_files_out(folder, os.path.dirname(folder), patient=True)
    return call()


def _is_real_folder(path: str) -> bool:
    try:
        return session.disk.is_real_folder(path)
    except OSError:
        return False  # The real `rmtree` reports the error, or ignores it if it was told to.


def _whole(text: str) -> str:
    try:
        return destinations.absolute(text)
    except FileNotFoundError:  # The working directory is gone.
        return text


def _move_files_out(folder: str, trash: str | None, *, patient: bool) -> None:
    disk = session.disk
    before = set(disk.names(trash)) if trash else set()
    for name, is_folder in list(disk.walk(folder)):
        path = disk.join(folder, name)
        if not is_folder and not disk.is_link(path):
            with contextlib.suppress(OSError):
                disposal.delete_now(disk, path, patient=patient, trash=trash)
    if trash and any(
        name.endswith(private_names.DELETED) for name in set(disk.names(trash)) - before
    ):
        session.report.averted(f"Deleted {quoted(folder)}, though files in it were still open.")
