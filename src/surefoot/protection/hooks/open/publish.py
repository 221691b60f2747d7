"""Puts a draft under its name, or aside."""

from __future__ import annotations

import contextlib
import os

from surefoot.protection import destinations, disposal
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.runtime.wording import cause, quoted
from surefoot.storage import drafts, file_kinds, local, retry

# The paths whose latest save this process has kept from its name.
withheld: set[str] = set()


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
        try:
            disposal.move(draft, stage.staged(stage.subject))
        except OSError as error:
            if not session.disk.is_held(error, draft):  # as a scanner holds each new file
                raise
            session.disk.copy(draft, stage.staged(stage.subject))
            disposal.delete_own(draft)
        if in_place and not stage.overwrites:
            stage.choose_overwriting()


def _takes_writers(path: str) -> bool:
    try:
        return not drafts.is_held(path)
    except OSError:
        return False


def second_name(path: str, *, copy: bool) -> str | None:
    """A hidden link to a file, or a copy of it. None where the file system has no links."""
    spare = drafts.new_path(path)
    if not copy:
        return spare if file_kinds.hard_link(path, spare) else None
    try:
        session.disk.copy(path, spare)
    except OSError:
        disposal.delete_own(spare)
        raise
    return spare


def keep_earlier(path: str, source: str | None) -> str:
    """Sets aside what is at `path`, which keeps its name if `source` is a second one.

    An earlier version goes at each clean save. So while one is aside, this is no clean one.
    """
    is_clean = not disposal.aside_version(path, disposal.EARLIER)
    kind = disposal.EARLIER if is_clean else disposal.UNFINISHED
    try:
        return disposal.set_aside(path, kind, source=source)
    except OSError:
        if source:
            disposal.delete_own(source)
        raise


def has_whole_version(path: str) -> bool:
    with contextlib.suppress(OSError):
        if disposal.aside_version(path, disposal.EARLIER):
            return True
    return recovery.first_record(path).is_whole


def withhold(draft: str, path: str, *, is_useless: bool) -> None:
    message = f"Writing {quoted(path)} was cut short, so the earlier version stands."
    if is_useless:
        disposal.delete_own(draft)
    else:
        with contextlib.suppress(OSError):  # Then it stays where it is.
            draft = disposal.set_aside(path, disposal.UNFINISHED, source=draft)
            withheld.add(path)
        message += f" What had been written is at {quoted(draft)}."
    session.report.warn(message)


def resume(path: str) -> None:
    """The script adds to a file that it left cut short, and takes its own bytes to be there."""
    if path in withheld and (unfinished := disposal.aside_version(path, disposal.UNFINISHED)):
        withheld.discard(path)
        disposal.move(unfinished, draft := drafts.new_path(path))
        if drafts.status(path):
            earlier = keep_earlier(path, second_name(path, copy=False))
            session.report.warn(f"The earlier version of {quoted(path)} is at {quoted(earlier)}.")
        disposal.move(draft, path)


def warn_unkept(path: str, error: OSError) -> None:
    if not retry.is_absent(error):  # Another rank may be saving the same file.
        session.report.warn(f"The earlier version of {quoted(path)} is not kept: {cause(error)}.")
