"""Protects any saver that takes a path and writes files at or beside it."""

import errno
import os
from typing import Any

from surefoot._text import quoted
from surefoot.protection import destinations, patching, recovery, transaction
from surefoot.protection.session import session
from surefoot.storage import files as file_tools


def save(
    call: patching.Call, parameter: str, *, lone_file: bool = False, makes_folders: bool = True
) -> Any:
    disk = session.disk
    if (text := destinations.local_text(call[parameter])) is None:
        return call()
    with transaction.as_save_error(text):
        is_special = file_tools.is_special(text)
    if is_special:
        return call()
    path = destinations.absolute(os.fsdecode(destinations.checked(text)))
    if transaction.is_staged(path):
        return call()  # An outer saver is already being protected.
    if problem := destinations.unshared(os.path.dirname(path)):
        # This is only a warning, since one file may be on its way to somewhere else.
        session.report.warn(str(problem))
    name = os.path.basename(path)
    with transaction.as_save_error(path):
        disk.require_mount(path)
        in_place = file_tools.is_placeholder(path) and not recovery.staged_version(path, pin=False)
        if disk.is_link(path):
            path = os.path.realpath(path)  # Savers write through a link.
        entry = disk.find(path)
        is_folder = bool(entry and entry.is_folder)
        if disk.is_read_only(path):  # A rename would get past that, and must not.
            raise PermissionError(errno.EACCES, "It is read-only")
        if entry and not (in_place or is_folder) and disk.is_read_only(disk.folder_of(path)):
            session.report.warn(
                f"The folder of {quoted(path)} is read-only, so it is saved unprotected."
            )
            in_place = True
        if not in_place:
            recovery.recover_around(path)
    if in_place:
        result = call()
        disk.flush(path)
        return result
    with transaction.staged(
        path, inside=is_folder, lone_file=lone_file, makes_folders=makes_folders
    ) as stage:
        new = stage.staged(stage.subject)
        # The name that was asked for, since a saver may go by its suffix or record it.
        written = new if is_folder else stage.staged(name)
        result = call(**{parameter: written})
        if written != new:
            disk.rename(written, new)
        if not is_folder:
            file_tools.copy_permissions(path, new)
    return result


def protect_saver(owner: Any, name: str, parameter: str, **traits: bool) -> None:
    patching.intercept(owner, name, lambda call: save(call, parameter, **traits), parameter)


def protect_loader(owner: Any, name: str, parameter: str) -> None:
    patching.map_argument(owner, name, parameter, recovery.readable)
