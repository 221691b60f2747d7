"""`shutil`: deleting a folder whose files are open, and copying a save that is still waiting."""

import contextlib
import errno
import os
from types import ModuleType
from typing import Any

from surefoot._text import quoted
from surefoot.protection import backlog, destinations, hooks, publishing, recovery, report
from surefoot.storage import local


@hooks.on_import("shutil", protects="shutil.rmtree")
def _shutil(module: ModuleType) -> None:
    hooks.intercept(module, "rmtree", _rmtree, "path")
    hooks.map_argument(module, "copyfile", "src", _newest)


def _newest(source: Any) -> Any:
    text = destinations.local_text(source) if publishing.waiting() else None
    return (text and recovery.staged_version(destinations.absolute(text))) or source


def _rmtree(call: hooks.Call) -> Any:
    """The real `rmtree` has the last word, so whatever remains is reported as it always was."""
    files, text = backlog.files(), destinations.local_text(call["path"])
    if text is None or call["dir_fd"] is not None or not _is_real_folder(folder := _whole(text)):
        return call()
    with backlog.locked():
        publishing.withdraw(folder)
    if local.SYSTEM.windows:
        # It has to come first: a file that is deleted while open can no longer be moved.
        with contextlib.suppress(OSError):
            _move_files_out(folder, files.way_out(folder), patient=not call["ignore_errors"])
        return call()
    try:
        return call()
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOTEMPTY):  # as NFS and SMB report open files
            raise
    with contextlib.suppress(OSError):
        _move_files_out(folder, os.path.dirname(folder), patient=True)
    return call()


def _is_real_folder(path: str) -> bool:
    try:
        return backlog.files().is_folder(path) and not backlog.files().is_link(path)
    except OSError:
        return False  # The real `rmtree` reports the error, or ignores it if it was told to.


def _whole(text: str) -> str:
    try:
        return destinations.absolute(text)
    except FileNotFoundError:  # The working directory is gone.
        return text


def _move_files_out(folder: str, via: str | None, *, patient: bool) -> None:
    files = backlog.files()
    before = set(files.names(via)) if via else set()
    for name, is_folder in list(files.walk(folder)):
        path = files.join(folder, name)
        if not is_folder and not files.is_link(path):
            try:
                files.remove(path, patient=patient, via=via)
            except OSError:
                patient = False  # A holder that stays, stays on many files: it gets one wait.
    if via and any(name.endswith(".surefoot-old") for name in set(files.names(via)) - before):
        report.averted(f"Deleted {quoted(folder)}, though files in it were still open.")
