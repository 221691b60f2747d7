"""Puts a draft that is whole, closed and flushed under its name."""

import contextlib
import os

from surefoot.protection import destinations
from surefoot.protection.session import session
from surefoot.protection.stage import transaction
from surefoot.storage import drafts, local, retry


def waiting_for(path: str) -> list[transaction.Waiting]:
    return [job for job in transaction.waiting() if job.identity == destinations.identity(path)]


def publish(draft: str, path: str, *, flush: bool, in_place: bool) -> None:
    """`in_place` says that the old file has links or an owner that a new one would lack."""
    folder, place = os.path.dirname(path), os.path.dirname(draft)
    if place == folder and not in_place:
        try:
            if not waiting_for(path):
                local.SYSTEM.rename(draft, path)
                return local.SYSTEM.flush_folder(folder) if flush else None
        except OSError as error:
            if retry.is_absent(error) or not drafts.status(draft):
                raise
        # A mere reader forbids a rename on Windows, and would not have stopped plain Python.
        in_place = _takes_writers(path)
    with transaction.begin(path, lone_file=True, place=None if place == folder else place) as stage:
        _move(draft, stage.staged(stage.subject))
        if in_place and not stage.overwrites:
            stage.choose_overwriting()


def _takes_writers(path: str) -> bool:
    try:
        return not drafts.is_held(path)
    except OSError:
        return False


def _move(source: str, target: str) -> None:
    disk = session.disk
    try:
        disk.rename(source, target)
    except OSError as error:
        if not (disk.is_held(error, source) or local.cannot_rename(error)):
            raise
        disk.copy(source, target)
        discard(source)


def discard(draft: str) -> None:
    with contextlib.suppress(OSError):  # The next process clears away what is left.
        local.SYSTEM.remove(draft)
